"""Whatever goes wrong with Numba or LLVM, compiled envs lose only their speed."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
from compiled_envs import Corridor, assert_same_batches, in_python, inline

import nbrollout as nbr
from nbrollout.core import shortcuts

pytest.importorskip("numba")
pytestmark = pytest.mark.slow


def remove_private_name():
    from numba.core import cgutils

    del cgutils.for_range


def remove_part_of_llvmlite():
    from llvmlite import binding

    del binding.create_pass_builder


def break_the_import():
    class Refuses:
        def find_spec(self, name, path, target=None):
            if name == "numba":
                raise OSError("Could not load the shared library.")

    del sys.modules["numba"]  # Importing this file has brought it in.
    sys.meta_path.insert(0, Refuses())


@pytest.mark.parametrize(
    ("damage", "warning"),
    [
        (break_the_import, "importing Numba failed with OSError"),
        (remove_part_of_llvmlite, "the compiler failed with AttributeError"),
        (remove_private_name, None),  # Only `evaluate`'s own loop needs this one.
    ],
)
def test_a_worker_whose_compiler_is_damaged_gives_the_data_of_python(damage, warning):
    def make():
        if not hasattr(sys, "is_damaged"):
            sys.is_damaged = True
            damage()
        return Corridor()

    policy = nbr.Categorical(nbr.NumpyMLP([1, 4, 2], seed=0))
    candidates = np.random.default_rng(0).normal(size=(6, len(policy.get_flat())))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with (
            inline(make, policy, backend="spawn", num_workers=1) as ours,
            inline(in_python(Corridor), policy) as theirs,
        ):
            assert_same_batches(ours.collect(30), theirs.collect(30))
            for _ in range(2):
                np.testing.assert_array_equal(ours.evaluate(candidates), theirs.evaluate(candidates))
            assert ours.compiled == (warning is None)
            (taken,) = ours._core.call("switch", lambda: list(ours._core.supervisor.run({0: shortcuts.SwitchOff()})))
    assert shortcuts.COMPILED_EVALUATE.name not in taken
    texts = [str(each.message) for each in caught if each.category is nbr.WorkerWarning]
    assert [warning in text for text in texts] == ([True] if warning else [])


def test_importing_the_kernels_compiles_nothing():
    code = (
        "from nbrollout.envs.compiled import compiler, dense_kernel, episode_kernel;"
        "print(dense_kernel.load.signatures + dense_kernel.choose.signatures)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
