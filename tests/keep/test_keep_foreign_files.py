"""Files that are broken or made to do harm, and disks that behave oddly. The tests write every such file themselves."""

import errno
import io
import json
import os
import stat
import struct
import subprocess
import sys
import zipfile

import flatbuffers
import gymnasium as gym
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from gymnasium import spaces
from kept_policies import Sampled
from support.marks import linux_only, posix_only

import nbrollout as nbr
from nbrollout.engines.litert import trial
from nbrollout.engines.litert.operators import kind_of
from nbrollout.files import archive

OPEN_UNDER_A_CAP = """
import json, resource, sys
import ai_edge_litert.interpreter, ai_edge_litert.schema_py_generated, psutil
from nbrollout import load_policy
cap = psutil.Process().memory_info().vms + (1 << 30)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
peak = lambda: int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) >> 10
before, outcomes = peak(), []
for path in sys.argv[1:]:
    try:
        outcomes.append(repr(load_policy(path)))
    except ValueError as error:
        outcomes.append(str(error))
print(json.dumps([outcomes, peak() - before]))
"""


def opened_under_a_cap(*paths):
    """What `load_policy` gives or says for each file, in a process whose time and memory are limited."""
    command = [sys.executable, "-c", OPEN_UNDER_A_CAP, *map(str, paths)]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ran.returncode == 0, ran.stderr
    outcomes, grown_megabytes = json.loads(ran.stdout)
    assert grown_megabytes < 40
    return outcomes


def with_spaces(head, observation_space=spaces.Box(-1, 1, (4,))):  # noqa: B008
    head.observation_space = observation_space
    head.action_space = spaces.Discrete(2)
    return head


def small_head(*space):
    size = int(np.prod(space[0].shape)) if space else 4
    return with_spaces(nbr.Categorical(nbr.NumpyMLP([size, 2], seed=0)), *space)


def members_of(path):
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist()}


def write_members(path, members, methods=None):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in members.items():
            file.writestr(name, content, (methods or {}).get(name))


def declare_size(path, name, size):
    """Makes the archive's directory say that a member unpacks to `size` bytes."""
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, content.rindex(name.encode()) - 22, size)
    path.write_bytes(content)


@linux_only
@pytest.mark.slow
def test_a_member_that_unpacks_to_more_than_it_declares_takes_no_memory(tmp_path):
    small_head().save(tmp_path / "policy.zip")
    members = members_of(tmp_path / "policy.zip")
    long_header = b"\x93NUMPY\x02\x00" + struct.pack("<I", 1 << 31)
    cases = [
        ("manifest.json", zipfile.ZIP_BZIP2, members["manifest.json"]),
        ("manifest.json", zipfile.ZIP_DEFLATED, members["manifest.json"]),
        ("0.npy", zipfile.ZIP_LZMA, members["0.npy"]),
        ("0.npy", zipfile.ZIP_DEFLATED, long_header),
    ]
    paths = [tmp_path / f"{number}.zip" for number in range(len(cases))]
    for path, (name, method, start) in zip(paths, cases):
        write_members(path, members | {name: start + bytes(50 << 20)}, {name: method})
        declare_size(path, name, len(members[name]))
    assert all("is damaged" in outcome for outcome in opened_under_a_cap(*paths))


def test_a_file_that_the_container_cannot_hold_is_refused(tmp_path, monkeypatch):
    images = np.zeros((4, 1024, 1024, 3), np.uint8)
    nbr.Episodes([nbr.Episode(images, np.zeros(3), np.ones(3), True, False, 0)]).save(tmp_path / "a.zip")
    monkeypatch.setenv("MEM_LIMIT", "10MB")
    with pytest.raises(ValueError, match=r"too large to open.*10,485,760 in all"):
        nbr.Episodes.load(tmp_path / "a.zip")


def module_head(compute, number=3.0):
    """A head whose logits are `compute(observations, n)`, where `n` is a weight."""
    import tensorflow as tf

    class Net(tf.Module):
        def __init__(self):
            self.n = tf.Variable(number)

        def __call__(self, x):
            return compute(x, self.n)

    return with_spaces(nbr.Categorical(Net(), from_logits=True))


@linux_only
@pytest.mark.slow
def test_a_graph_that_computes_a_huge_shape_is_refused(tmp_path):
    import tensorflow as tf

    def fill(x, n):
        return tf.fill([n, n], x[0, 0])

    def tile(x, n):
        return tf.tile(x[:1], [n, n])

    def pad(x, n):
        return tf.pad(x, [[0, n * tf.shape(x)[0]], [0, n]])

    def outer_product(x, n):
        line = tf.cast(tf.range(n * tf.shape(x)[0]), tf.float32)
        return line[:, None] * (line[None] + x[0, 0])

    def fill_by_observation(x, n):
        return fill(x, n + tf.cast(x[0, 0] * x[0, 0], tf.int32))

    paths = []
    for make in (fill, tile, pad, outer_product, fill_by_observation):
        head = module_head(lambda x, n, make=make: x[:, :2] + 1e-9 * tf.reduce_max(make(x, tf.cast(n, tf.int32))))
        head.save(path := tmp_path / f"{make.__name__}.zip")
        if make is not fill_by_observation:
            assert nbr.load_policy(path)([0.0, 0.5, 0.0, 0.0], deterministic=True) == 1
            change_constants(path, 3, 12_000)
        paths.append(path)
    *computed, observed = opened_under_a_cap(*paths)
    assert all("absurd size" in outcome for outcome in computed), computed
    assert "any amount of memory" in observed and "policy.load(path)" in observed
    head.net.n.assign(2.0)
    head.load(path)
    assert head.net.n.numpy() == 3.0


def change_model(path, change):
    """Replaces the file's `.tflite` model with what `change` makes of its bytes."""
    members = members_of(path)
    (name,) = [name for name, content in members.items() if b"TFL3" in content]
    np.save(changed := io.BytesIO(), np.frombuffer(change(bytearray(np.load(io.BytesIO(members[name])))), np.uint8))
    write_members(path, members | {name: changed.getvalue()})


def change_constants(path, old, new):
    """Changes a number in the constants that the model got from the network's weights."""

    def change(content):
        model = schema.ModelT.InitFromPackedBuf(bytes(content), 0)
        for tensor in model.subgraphs[0].tensors:
            if (buffer := model.buffers[tensor.buffer]).offset > 1:
                dtype = np.int32 if tensor.type == schema.TensorType.INT32 else np.float32
                values = np.frombuffer(content, dtype, buffer.size // 4, buffer.offset)
                values[values == old] = new
        return bytes(content)

    change_model(path, change)


PLAY_IN_A_POOL = """
import sys, gymnasium as gym, nbrollout as nbr
with nbr.RolloutPool("CartPole-v1", nbr.load_policy(sys.argv[1]), num_envs=1, timeout=1) as pool:
    try:
        pool.collect(1) if sys.argv[2] == "collect" else pool.episodes(1)
    except nbr.WorkerTimeout:
        print("timed out")
"""


@linux_only
@pytest.mark.slow
def test_an_endless_loop_is_not_run_on_opening_and_times_out_in_a_pool(tmp_path, monkeypatch):
    import tensorflow as tf

    def loop(x, n):
        # A float32 that counts in ones never passes 2**24.
        return tf.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, tf.tanh(y)), (0.0, x[:, :2]))[1]

    head = module_head(loop)
    head.observation_space = gym.make("CartPole-v1").observation_space
    head.save(path := tmp_path / "loop.zip")
    assert nbr.load_policy(path)([0.0, 0.5, 0.0, 0.0], deterministic=True) == 1
    head.load(path)
    monkeypatch.setattr(trial, "_SECONDS", 0.5)
    change_constants(path, 3, 1e9)
    assert "FrozenPolicy" in opened_under_a_cap(path)[0]
    with pytest.raises(ValueError, match="has a loop that did not end"):
        head.load(path)
    assert head.net.n.numpy() == 3
    for call in ("collect", "episodes"):
        command = [sys.executable, "-c", PLAY_IN_A_POOL, path, call]
        ran = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert ran.stdout == "timed out\n", ran.stderr


@pytest.mark.slow
def test_a_graph_with_a_custom_operation_is_refused(tmp_path):
    def make_custom(content):
        model = schema.ModelT.InitFromPackedBuf(bytes(content), 0)
        code = model.operatorCodes[model.subgraphs[0].operators[0].opcodeIndex]
        code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
        code.customCode = "FlexReadFile"
        assert kind_of(model, model.subgraphs[0].operators[0]) == schema.BuiltinOperator.CUSTOM
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output()).ljust(len(content) + 4096, b"\0")

    module_head(lambda x, n: x[:, :2] * n).save(path := tmp_path / "policy.zip")
    change_model(path, make_custom)
    with pytest.raises(ValueError, match="damaged"):
        nbr.load_policy(path)


def layers_that_compute_shapes():
    import keras
    from keras import layers

    image = keras.Input((8, 8, 1))
    x = layers.Conv2DTranspose(2, 3, 2)(layers.UpSampling2D()(layers.ZeroPadding2D()(image)))
    x = layers.Conv2D(4, 3, dilation_rate=2)(layers.AveragePooling2D(6)(x))
    x = layers.Reshape((-1, 4))(layers.GroupNormalization(2)(x))
    x = layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    x = layers.RepeatVector(3)(layers.Bidirectional(layers.LSTM(4, use_cudnn=False))(x))
    x = layers.GRU(4, return_sequences=True, use_cudnn=False)(x)
    return keras.Model(image, layers.Dense(2)(layers.Flatten()(x)))


@pytest.mark.slow
def test_ordinary_layers_that_compute_shapes_still_open(tmp_path):
    head = with_spaces(nbr.Categorical(layers_that_compute_shapes()), spaces.Box(0, 1, (8, 8, 1)))
    head.save(tmp_path / "policy.zip")
    images = np.random.default_rng(0).random((20, 8, 8, 1), np.float32)
    actions = nbr.load_policy(tmp_path / "policy.zip")(images, deterministic=True)
    assert actions.tolist() == np.argmax(head.net(images), 1).tolist()


def played(saved, env):
    with nbr.RolloutPool(Sampled(env, spaces.Discrete(2)), small_head(saved).frozen(), backend="inline") as pool:
        return pool.collect(1).steps


def box(low, high, shape=(4,)):
    return spaces.Box(np.full(shape, low, np.float32), np.full(shape, high, np.float32))


@pytest.mark.parametrize(
    ("saved", "env"),
    [
        (box(0, 1), box(0, 255)),
        (box(0, 255), box(0, 1)),
        (box(-1, 1), box(0, 255)),
        (box(0, 1, (2, 2)), box(-1, 1, (2, 2))),
        (box(0, 1), box(0, [1, 1, 100, 1])),
        (box(0, 1), box(10, 11)),
    ],
    ids=str,
)
def test_a_policy_for_observations_on_another_scale_is_refused(saved, env, tmp_path):
    with pytest.raises(ValueError, match=r"with numbers from .* but the env has them from .*RescaleObservation"):
        played(saved, env)
    small_head(saved).save(tmp_path / "policy.zip")
    with pytest.raises(ValueError, match="but this head has them from"):
        small_head(env).load(tmp_path / "policy.zip")


@pytest.mark.parametrize(
    ("saved", "env"),
    [
        (box(-4.8, 4.8), box(-np.inf, np.inf)),
        (box(-np.inf, np.inf), box(0, 1)),
        (box(-1, 1), box(-1e30, 1e30)),
        (box(-1.5, 1.5), box(-2.5, 2.5)),
        (box(0, 4), box(0, 31)),
        (box(-100, 100), box(-1, 1)),
        (box(0, 1), box(-1, 1)),
        (box(0, [0, 1, 1, 1]), box(0, 1)),
    ],
    ids=str,
)
def test_harmless_differences_of_bounds_are_accepted(saved, env):
    assert played(saved, env) == 1


def failing(number, times=10**9, then=None):
    """A stand-in for a system call that fails with this error number so many times, and then works."""
    failures = iter(range(times))

    def call(*arguments, **options):
        if next(failures, None) is not None:
            raise OSError(number, os.strerror(number))
        return then(*arguments, **options)

    return call


def save_episodes(path, count):
    nbr.Episodes([nbr.Episode(np.zeros(2), np.zeros(1), np.ones(1), True, False, 0)] * count).save(path)


@pytest.mark.parametrize(
    ("name", "number", "times"),
    [
        ("chmod", errno.EPERM, 9),
        ("chmod", errno.ENOTSUP, 9),
        ("fsync", errno.EINVAL, 9),
        ("replace", errno.EACCES, 3),
        ("replace", errno.EBUSY, 3),
    ],
)
def test_a_file_is_replaced_on_a_share_or_while_a_scanner_holds_it(name, number, times, tmp_path, monkeypatch):
    save_episodes(tmp_path / "a.zip", 1)
    monkeypatch.setattr(os, name, failing(number, times, getattr(os, name)))
    save_episodes(tmp_path / "a.zip", 2)
    assert len(nbr.Episodes.load(tmp_path / "a.zip")) == 2 and os.listdir(tmp_path) == ["a.zip"]


@pytest.mark.parametrize(
    ("name", "number", "text"), [("replace", errno.EACCES, "another program"), ("fsync", errno.ENOSPC, "No space")]
)
def test_a_lasting_failure_is_reported_and_leaves_the_old_file(name, number, text, tmp_path, monkeypatch):
    save_episodes(tmp_path / "a.zip", 1)
    monkeypatch.setattr(archive, "_RETRY_SECONDS", (0.001, 0.001))
    monkeypatch.setattr(os, name, failing(number))
    with pytest.raises(OSError, match=text):
        save_episodes(tmp_path / "a.zip", 2)
    assert len(nbr.Episodes.load(tmp_path / "a.zip")) == 1 and os.listdir(tmp_path) == ["a.zip"]


@posix_only
def test_a_private_file_stays_private_without_chmod(tmp_path, monkeypatch):
    save_episodes(tmp_path / "a.zip", 1)
    (tmp_path / "a.zip").chmod(0o600)
    monkeypatch.setattr(os, "chmod", failing(errno.EPERM))
    save_episodes(tmp_path / "a.zip", 2)
    assert stat.S_IMODE((tmp_path / "a.zip").stat().st_mode) == 0o600


def test_a_gif_is_never_saved_under_another_formats_name(tmp_path):
    episode = nbr.Episode(np.zeros(2), np.zeros(1), np.ones(1), True, False, 0, np.zeros((2, 4, 4, 3), np.uint8))
    for name in ("x.mp4", "x.gif.png", "x.3gp"):
        with pytest.raises(ValueError, match="writes a GIF.*Name the file"):
            episode.save_gif(tmp_path / name)
    assert os.listdir(tmp_path) == []
    for name in ("x.gif", "y.GIF", "rate_0.5"):
        episode.save_gif(tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(b"GIF8")
