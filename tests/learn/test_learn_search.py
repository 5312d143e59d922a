"""CEM and CMA-ES with NumPy networks, and through them what all learners share."""

import inspect
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from learn_envs import Echo, Endless

import nbrollout as nbr
from nbrollout import learn

SMALL = {"population": 20, "episodes": 2, "progress": False}


@pytest.fixture(params=["cem", "cma_es"])
def search(request):
    if request.param == "cma_es":
        pytest.importorskip("cma")
    return getattr(learn, request.param)


def pool_of(env=Echo, hidden=4, seed=0, **options):
    policy = nbr.Deterministic(nbr.NumpyMLP([1, hidden, 1], seed=0), **options)
    return nbr.RolloutPool(env, policy, num_envs=2, seed=seed, backend="inline")


def test_a_search_learns_from_observations_that_need_normalizing(search):
    with pool_of(lambda: Echo(offset=1000.0), normalize=nbr.RunningNorm()) as pool:
        history = search(pool, generations=20, population=30, elite_fraction=0.2, episodes=5, progress=False)
        assert pool.episodes(50, seed=1).returns.mean() > -0.1
    assert history.ending == "finished" and history["generations"].tolist() == list(range(1, 21))


def test_the_seed_or_else_the_pools_settles_the_result(search):
    def result(pool_seed, **options):
        with pool_of(seed=pool_seed) as pool:
            search(pool, generations=2, **SMALL, **options)
            return pool.policy.get_flat().tolist()

    assert result(0) == result(0) != result(1)
    assert result(0, seed=5) == result(1, seed=5) != result(0, seed=6)


@pytest.mark.parametrize("hidden", [4, 150])
def test_a_search_leaves_no_file_no_text_and_the_global_generators(search, hidden, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    with pool_of(lambda: Endless(True), hidden) as pool:
        before = pickle.dumps((np.random.get_state(), random.getstate()))
        assert len(search(pool, generations=6, **SMALL)) == 6
    assert pickle.dumps((np.random.get_state(), random.getstate())) == before
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")


def test_a_search_goes_on_from_weights_that_a_callback_sets(search):
    def move(history):
        if len(history) == 1:
            pool.policy.set_flat(np.full(13, 100.0))

    with pool_of() as pool:
        search(pool, generations=2, callback=move, **SMALL)
    assert np.abs(pool.policy.get_flat() - 100).max() < 10 and (pool.policy.get_flat() != 100).all()


@pytest.mark.slow
def test_cma_es_leaves_the_mean_of_its_candidates_in_the_policy_however_narrow_its_search(monkeypatch):
    """One direction of the weights matters a billion times more than the others."""
    drawn = []

    def evaluate(run, candidates, **options):
        drawn[:] = candidates
        return -np.square(1e9 * (np.sum(candidates, 1) - 1)) - np.square(candidates).sum(1)

    def check(history):
        assert (np.abs(pool.policy.get_flat() - np.mean(drawn, 0)) <= 1e-6 + 2 * np.ptp(drawn, axis=0)).all()

    with pool_of(hidden=2) as pool:
        monkeypatch.setattr(learn.Run, "evaluate", evaluate)
        learn.cma_es(pool, generations=300, elite_fraction=0.5, callback=check, **SMALL)
    assert pool.policy.get_flat().sum() == pytest.approx(1, abs=1e-4)


def test_a_callback_or_the_clock_stops_a_run():
    with pool_of() as pool:
        history = learn.cem(pool, generations=99, callback=lambda history: len(history) == 3, **SMALL)
        assert (len(history), history.ending) == (3, "stopped by the callback")
        history = learn.cem(pool, generations=10**9, max_seconds=0.05, **SMALL)
        assert history.ending == "out of time" and len(history) >= 1


def test_an_interrupt_is_raised_and_leaves_the_history_and_the_policy(search):
    kept = []

    def interrupt(history):
        kept.append(pool.policy.get_flat())
        if len(history) == 2:
            raise KeyboardInterrupt

    with pool_of() as pool:
        with pytest.raises(KeyboardInterrupt, match="interrupted: 2 generations"):
            search(pool, generations=99, callback=interrupt, **SMALL)
        history = pool.partial
    assert (len(history), history.ending) == (2, "interrupted")
    assert pool.policy.get_flat().tolist() == kept[1].tolist() != kept[0].tolist()


def test_an_error_carries_the_history_and_a_nan_return_never_reaches_the_weights(search):
    with pool_of(lambda: Endless(True)) as pool, pytest.raises((FloatingPointError, nbr.WorkerError)) as caught:
        search(pool, generations=9, callback=lambda _: pool.set_attr("reward", np.nan), **SMALL)
    assert (len(caught.value.history), caught.value.history.ending) == (1, "failed")
    assert np.isfinite(pool.policy.get_flat()).all()


def test_a_history_gives_columns_a_table_and_a_picture():
    pytest.importorskip("pandas")
    with pool_of() as pool:
        history = learn.cem(pool, generations=3, **SMALL)
    assert history.to_dataframe().to_dict("records") == list(history)
    assert history["elite_return"][-1] == history[-1]["elite_return"] >= history[-1]["mean_return"]
    assert "<img" in history._repr_html_() and history.plot("std")._repr_html_() != history._repr_html_()
    assert repr(history).startswith("<History of cem, finished: 3 generations, mean return")
    assert list(pickle.loads(pickle.dumps(history))) == list(history)
    with pytest.raises(KeyError, match="mean_return"):
        history["reward"]


@pytest.mark.parametrize(
    "wrong",
    [
        {"generations": 0},
        {"generations": 2.5},
        {"population": 1},
        {"elite_fraction": 5},
        {"init_std": 0},
        {"init_std": float("nan")},
        {"episodes": 0},
        {"max_steps": -1},
        {"seed": -1},
        {"max_seconds": 0},
        {"callback": "print"},
    ],
    ids=str,
)
def test_a_bad_setting_is_named_and_changes_nothing(search, wrong):
    with pool_of() as pool:
        before = pool.policy.get_flat()
        with pytest.raises((ValueError, TypeError), match=next(iter(wrong))):
            search(pool, **{"generations": 1} | wrong)
    assert (pool.policy.get_flat() == before).all()


def test_a_policy_that_does_not_suit_gets_the_head_that_would():
    with pool_of() as pool:
        with pytest.raises(TypeError, match=r"nbr\.Categorical or nbr\.Gaussian.*Deterministic"):
            learn.ppo(pool, total_steps=10)
        pool.policy = nbr.Gaussian(pool.policy.net)
        with pytest.raises(TypeError, match=r"nbr\.SquashedGaussian.*Gaussian"):
            learn.sac(pool, total_steps=10)
        with pytest.raises(TypeError, match="NumpyMLP.*Keras model"):
            learn.ppo(pool, total_steps=10)
        pool.policy = None
        with pytest.raises(TypeError, match=r"nbr\.Categorical\(net\)"):
            learn.cem(pool, generations=1)
    with pytest.raises(TypeError, match="takes a RolloutPool"):
        learn.cem("CartPole-v1", generations=1)


@pytest.mark.parametrize("name", ["cem", "cma_es", "ppo", "trpo", "dqn", "sac"])
def test_a_learner_copied_into_a_cell_needs_only_public_names(name):
    source = inspect.getsource(inspect.getmodule(getattr(learn, name)))
    exec(source, cell := {})
    ours = [line for line in source.splitlines() if "import" in line and "nbrollout" in line and "raise" not in line]
    assert ours[0] == "import nbrollout as nbr" and len(ours) == 2
    assert set(ours[1].removeprefix("from nbrollout.learn import ").split(", ")) <= set(learn.__all__)
    assert "._" not in source and inspect.signature(cell[name]) == inspect.signature(getattr(learn, name))


@pytest.mark.slow
def test_the_manuals_way_to_copy_a_learner_gives_one_that_trains():
    manual = Path(__file__).parents[2].joinpath("docs", "custom.md").read_text(encoding="utf-8")
    script = """
import sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell(sys.argv[1]).raise_error()
copy = shell.rl_next_input
shell.reset()
shell.run_cell(copy.replace('"entropy": entropy', '"mine": entropy')).raise_error()
shell.run_cell('''
import keras
net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
with nbr.RolloutPool("CartPole-v1", nbr.Categorical(net), backend="inline") as pool:
    assert ppo(pool, total_steps=64, jit_compile=False, progress=False)[-1]["mine"] > 0
''').raise_error()
"""
    cell = manual.split("```ipython\n")[1].split("```")[0]
    done = subprocess.run([sys.executable, "-c", script, cell], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_a_search_with_a_numpy_network_never_imports_tensorflow():
    pytest.importorskip("cma")
    script = """
import sys, nbrollout as nbr
from nbrollout.learn import *
with nbr.RolloutPool("CartPole-v1", nbr.Categorical(nbr.NumpyMLP([4, 2])), backend="inline") as pool:
    print(len(cem(pool, generations=1)), len(cma_es(pool, generations=1)), {"tensorflow", "keras"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout == "1 1 set()\n"


def test_a_stop_that_native_code_has_wrapped_is_still_a_stop():
    def wrapped(history):
        raise SystemError("returned a result with an exception set") from KeyboardInterrupt()

    with nbr.RolloutPool("CartPole-v1", nbr.NumpyMLP([4, 2]), backend="inline") as pool:
        with pytest.raises(KeyboardInterrupt):
            nbr.learn.cem(pool, generations=3, population=4, callback=wrapped)
        assert pool.partial.ending == "interrupted" and len(pool.partial) == 1
