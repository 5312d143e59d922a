"""What makes other tools hang or fail to pickle, in a kernel that has already trained a Keras model."""

import pytest
from support.marks import linux_only

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def test_pools_work_after_tensorflow_has_run_again_and_two_at_once(notebook):
    for _ in range(2):
        cell = notebook.run("""
pool = nbr.RolloutPool("CartPole-v1", nbr.Deterministic(trained), num_envs=2, seed=0, progress=False)
other = nbr.RolloutPool("CartPole-v1", nbr.Deterministic(trained), num_envs=2, seed=0, progress=False)
batch, twin = pool.collect(20), other.collect(20)
""")
        assert not cell.stdout + cell.stderr
        assert notebook.value("np.array_equal(batch.observations, twin.observations)")
        assert notebook.value("batch.actions.ravel()") == notebook.value(
            "np.argmax(trained(batch.observations.reshape(-1, 4)), 1)"
        )


def test_a_reward_from_a_called_tf_function_is_the_notebooks_and_can_be_replaced(nb):
    cell = nb.run("""
critic = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
@tf.function
def score(rows): return critic(rows)[:, 0]
score(np.zeros((1, 4), "float32"))

class Judged(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.judge = score
    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, float(self.judge(observation[None])[0]), *rest

def check(batch):
    expected = critic(batch.next_observations.reshape(-1, 4)).numpy().ravel()
    np.testing.assert_allclose(batch.rewards.ravel(), expected, atol=1e-5)

pool = make(Judged, nbr.Categorical(trained), num_envs=1)
check(pool.collect(20))
critic.layers[-1].bias.assign([3.0])
pool.set_attr("judge", score)
check(pool.collect(20))
""")
    lines = (cell.stdout + cell.stderr).splitlines()
    assert not [line for line in lines if "np.object" not in line and 'np, "object"' not in line]  # Keras 3.13's own.


def test_a_sampling_tf_function_has_a_stream_per_worker_and_flat_memory(nb):
    nb.run("""
actor = keras.Sequential([keras.Input((3,)), *[keras.layers.Dense(256, "tanh") for _ in "ab"], keras.layers.Dense(1)])
@tf.function
def act(rows):
    noise = tf.random.normal([tf.shape(rows)[0], 1])
    return actor(rows) + noise, {"noise": noise}
act(np.zeros((1, 3), "float32"))

pool, noises, sizes = make("Pendulum-v1", act, num_envs=2), [], []
for update in range(220):
    actor.layers[-1].bias.assign([update])
    actor.layers[1].kernel.assign(actor.layers[1].kernel * 0.999)
    batch = pool.collect(1)
    noises += batch.extras["noise"].ravel().tolist()
    if update in (19, 219):
        np.testing.assert_allclose(batch.actions[0] - batch.extras["noise"][0], actor(batch.observations[0]), atol=1e-3)
        sizes.append([psutil.Process(pid).memory_info().rss for pid in pids(pool)])
""")
    assert nb.value("len(set(noises))") > 435
    assert nb.value("np.diff(sizes, axis=0).max()") < 10 << 20  # Keeping each update would take 50 MB.


def test_a_tensorflow_1_session_is_refused_with_a_way_out_that_works(notebook):
    notebook.run("""
def build():
    with tf.Graph().as_default():
        inputs = tf.compat.v1.placeholder(tf.float32, (None, 4))
        actions = tf.cast(inputs[:, 2] > 0, tf.int64)
        session = tf.compat.v1.Session()
    return session, inputs, actions
session, inputs, actions = build()
""")
    cell = notebook.execute("make('CartPole-v1', lambda rows: session.run(actions, {inputs: rows}))")
    assert cell.error == "TransferError"
    assert "session" in cell.message
    assert "@functools.cache" in cell.message
    notebook.run("""
build = functools.cache(build)
def policy(rows):
    session, inputs, actions = build()
    return session.run(actions, {inputs: rows})
policy(np.zeros((1, 4)))
batch = make("CartPole-v1", policy, num_envs=1, backend="auto").collect(20)
assert np.array_equal(batch.actions, batch.observations[..., 2] > 0)
""")


def test_workers_do_not_load_a_library_just_because_the_notebook_did(nb):
    (nb.cwd / "only_once.py").write_text("open('loaded', 'x').close()")
    nb.run("""
import importlib; importlib.invalidate_caches()
import only_once
class Lists(Ledger):
    def modules(self): return list(sys.modules)
pool = make(Lists, num_envs=1)
pool.collect(3)
""")
    (modules,) = nb.value("pool.call('modules')")
    assert not {"only_once", "ipykernel"} & set(modules)


@linux_only
def test_a_keras_head_puts_no_tensorflow_in_its_workers(notebook):
    notebook.run("pool = make('CartPole-v1', nbr.Categorical(trained), num_envs=1, backend='auto'); pool.collect(3)")
    assert not notebook.value(
        "[m.path for m in psutil.Process(*pids(pool)).memory_maps() if 'libtensorflow' in m.path]"
    )
