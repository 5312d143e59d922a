"""Policy files: what `load` restores and refuses, and what a bad file gets."""

import io
import json
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from kept_policies import ACTIONS, BOX, CASES, NESTED, dense, make_head, pool_for
from samples import record

import nbrollout as nbr
from nbrollout.files import saved_spaces

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def saved(tmp_path):
    make_head("numpy").save(tmp_path / "policy.zip")
    return tmp_path / "policy.zip"


def rewrite(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {each: archive.read(each) for each in archive.namelist()}
    members[name] = change(members[name])
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for each, content in members.items():
            archive.writestr(each, content)


@pytest.mark.parametrize("name", ["numpy", pytest.param("keras", marks=pytest.mark.slow)])
@pytest.mark.parametrize("version", [1, 2])
def test_files_of_every_format_load(name, version):
    expected = np.load(SAMPLES / f"policy_{version}_actions.npz")[name]
    (head := record.HEADS[name]()).load(SAMPLES / f"policy_{version}_{name}.zip")
    for policy in (nbr.load_policy(SAMPLES / f"policy_{version}_{name}.zip"), head):
        np.testing.assert_allclose(policy(record.OBSERVATIONS, deterministic=True), expected, rtol=1e-5, atol=1e-6)
    assert head.normalize.count == 2 and list(head.log_std) == [-1, -2] and head.critic is not None


@pytest.mark.slow
def test_load_restores_the_default_critic_and_a_log_std_variable(tmp_path):
    import keras

    trained = nbr.Gaussian(dense(2), normalize=nbr.RunningNorm())
    with pool_for("squashed", trained) as pool:
        nbr.learn.ppo(pool, total_steps=60, batch_size=30, jit_compile=False, progress=False)
        batch = pool.collect(5)
    trained.net.layers[0].trainable = False
    trained.save(tmp_path / "policy.zip")
    variable = keras.Variable(np.zeros(2, "f4"))
    for head in (nbr.Gaussian(dense(2)), nbr.Gaussian(dense(2), variable)):
        head.load(tmp_path / "policy.zip")
        np.testing.assert_allclose(head.value(batch.observations), batch.extras["values"], atol=1e-5)
        np.testing.assert_allclose(
            head.log_prob(batch.observations, batch.actions), batch.extras["log_probs"], atol=1e-4
        )
    assert head.log_std is variable and variable.numpy().any()


@pytest.mark.slow
def test_a_mismatch_is_named_and_changes_nothing(tmp_path):
    import keras

    make_head("softmax").save(path := tmp_path / "policy.zip")
    longer = keras.Sequential([dense(4), keras.layers.Dense(4, name="extra")])
    other_spaces = nbr.Categorical(dense(4), critic=dense(1))
    other_spaces.observation_space, other_spaces.action_space = BOX, spaces.Discrete(4)
    for head, text in [
        (nbr.Categorical(dense(4, hidden=9), critic=dense(1)), r"Weight 0 of the network.*kernel.*\(3, 9\).*\(3, 8\)"),
        (nbr.Categorical(dense(4), critic=dense(1, hidden=2)), r"Weight 0 of the critic.*\(3, 2\)"),
        (nbr.Categorical(longer, critic=dense(1)), "extra/kernel' of the network is not in"),
        (nbr.Categorical(dense(4)), "has a critic, and this head has none"),
        (nbr.Categorical(dense(4), critic=dense(1), normalize=nbr.RunningNorm()), "raw observations"),
        (nbr.Categorical(dense(4), critic=dense(1), state=np.zeros(2)), "recurrent state"),
        (nbr.EpsilonGreedy(dense(4), 0.1), "is an nbr.Categorical, and this head is an nbr.EpsilonGreedy"),
        (other_spaces, r"action space Discrete\(4, start=-1\), but this head has Discrete\(4\)"),
    ]:
        weights, attributes = head.get_flat(), dict(vars(head))
        with pytest.raises(ValueError, match=text):
            head.load(path)
        assert (head.get_flat() == weights).all() and vars(head).keys() == attributes.keys()
        assert all(value is attributes[name] for name, value in vars(head).items())
    with pytest.raises(ValueError, match="activations"):
        nbr.Categorical(dense(4, activation="relu", last="softmax"), critic=dense(1)).load(path)


LEAVES = st.sampled_from(
    [
        *(BOX, ACTIONS, NESTED, spaces.Box(-np.inf, np.inf, ()), spaces.Box(-3, 7, (2, 1), np.int16)),
        *(spaces.Discrete(3, start=-5), spaces.MultiDiscrete([[2, 3]], np.int8), spaces.MultiBinary(3)),
        *(spaces.MultiBinary([2, 2]), spaces.Text(5, charset="ab"), spaces.Sequence(BOX, stack=True)),
        *(spaces.Graph(BOX, None), spaces.Graph(BOX, spaces.Discrete(2)), spaces.OneOf([BOX, spaces.Discrete(2)])),
    ]
)


def _containers(parts):
    dicts = st.dictionaries(st.text(max_size=2), parts, min_size=1, max_size=3)
    return st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple) | dicts.map(lambda d: spaces.Dict(list(d.items())))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.recursive(LEAVES, _containers, max_leaves=5))
def test_a_space_comes_back_equal_and_in_the_same_order(space):
    again = saved_spaces.from_record(saved_spaces.to_record(space))
    assert again == space and repr(again) == repr(space)


def test_no_cut_or_changed_byte_gives_another_policy(saved):
    whole, observations = saved.read_bytes(), np.random.default_rng(0).normal(size=(200, 3))
    expected = nbr.load_policy(saved)(observations, deterministic=True)
    for size in range(43, len(whole), 37):
        saved.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="damaged or was cut short"):
            nbr.load_policy(saved)
    refused = 0
    for at in range(0, len(whole), 7):
        saved.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            assert (nbr.load_policy(saved)(observations, deterministic=True) == expected).all()
        except ValueError as error:
            refused += "policy.zip" in str(error)
    assert refused > len(whole) / 21


def test_foreign_and_newer_files_are_told_apart(saved, tmp_path):
    nbr.Episodes([]).save(tmp_path / "episodes.zip")
    (tmp_path / "model.pkl").write_bytes(b"\x80\x04N.")
    for load in (nbr.load_policy, CASES["numpy"][2]().load):
        with pytest.raises(ValueError, match=r"not a policy file.*It is a file of episodes, which nbr.Episodes.load"):
            load(tmp_path / "episodes.zip")
        with pytest.raises(ValueError, match="not a policy file"):
            load(tmp_path / "model.pkl")
    with pytest.raises(ValueError, match=r"It is a policy file, which nbr\.load_policy reads"):
        nbr.Episodes.load(saved)
    rewrite(saved, "manifest.json", lambda text: json.dumps(json.loads(text) | {"version": 99}))
    with pytest.raises(ValueError, match=r"format 99, from a newer nbrollout.*--upgrade"):
        nbr.load_policy(saved)


def huge_header(_):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (10**15,)}
    )
    return header.getvalue()


@pytest.mark.parametrize(
    ("member", "change", "text"),
    [
        ("0.npy", huge_header, "absurd size"),
        ("manifest.json", lambda text: text + b" " * (65 << 20), "absurd size"),
        ("manifest.json", lambda text: text.replace(b'["n", 4]', b'["n", 1000000000000]'), "damaged"),
        (
            "manifest.json",
            lambda text: text.replace(b'"Discrete"], ["n", 4]', b'"MultiBinary"], ["n", 1000000000000000]'),
            "absurd size",
        ),
        ("manifest.json", lambda text: text.replace(b'{"array": 3}', b'{"array": 2}'), "2.npy twice"),
        ("manifest.json", lambda text: text.replace(b'["width", 3]', b'["width", 30]'), "damaged"),
        ("manifest.json", lambda text: text.replace(b'"Categorical"', b'"os.system"'), "no head called"),
        ("manifest.json", lambda _: b"[" * 100_000, "damaged"),
    ],
    ids=["array", "manifest", "actions", "space", "reused", "input", "head", "nesting"],
)
def test_a_file_that_lies_is_refused(saved, member, change, text):
    rewrite(saved, member, change)
    with pytest.raises(ValueError, match=text):
        nbr.load_policy(saved)


def test_a_graph_that_is_damaged_or_claims_huge_tensors_is_refused(tmp_path):
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    def with_huge_tensor(model):
        unpacked = schema.ModelT.InitFromPackedBuf(model.tobytes(), 0)
        graph, builder = unpacked.subgraphs[0], flatbuffers.Builder()
        graph.tensors[graph.inputs[0]].shape = [2**20, 2**20]
        builder.Finish(unpacked.Pack(builder), b"TFL3")
        return np.frombuffer(bytes(builder.Output()).ljust(len(model) + 4096, b"\0"), np.uint8)

    arrays = np.load(SAMPLES / "policy_1_keras.zip")
    name = next(name for name in arrays if name != "manifest.json" and arrays[name].dtype == np.uint8)
    for change, text in ((lambda model: model[:500], "damaged"), (with_huge_tensor, "absurd size")):
        (path := tmp_path / "policy.zip").write_bytes((SAMPLES / "policy_1_keras.zip").read_bytes())
        np.save(changed := io.BytesIO(), change(arrays[name]))
        rewrite(path, f"{name}.npy", lambda _, changed=changed: changed.getvalue())
        with pytest.raises(ValueError, match=text):
            nbr.load_policy(path)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
@pytest.mark.parametrize(
    "on_limit", ["SIG_IGN", "lambda *_: os.kill(os.getpid(), signal.SIGKILL)"], ids=["full", "kill"]
)
def test_a_full_disk_or_a_kill_in_mid_write_leaves_the_old_file(saved, on_limit):
    before = saved.read_bytes()
    code = f"""
import os, resource, signal, nbrollout as nbr
from signal import SIG_IGN
head = nbr.Categorical(nbr.NumpyMLP([4, 9000, 2]))
nbr.RolloutPool("CartPole-v1", head, backend="inline").close()
signal.signal(signal.SIGXFSZ, {on_limit})
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
head.save({str(saved)!r})
"""
    ran = subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True, timeout=100)
    if on_limit == "SIG_IGN":
        assert "File too large" in ran.stderr and os.listdir(saved.parent) == [saved.name]
    else:
        assert ran.returncode == -signal.SIGKILL and len(os.listdir(saved.parent)) == 2
    assert saved.read_bytes() == before


def test_nan_weights_do_not_replace_a_good_file_and_a_tilde_is_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    head = make_head("numpy")
    head.save("~/policy.zip")
    nbr.load_policy(Path("~/policy.zip")).save(tmp_path / "again.zip")
    head.net.weights[0][0] = np.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        head.save("~/policy.zip")
    assert (tmp_path / "policy.zip").read_bytes() == (tmp_path / "again.zip").read_bytes()
