"""The learners in a real kernel that has already trained a Keras model, on real workers."""

import pytest
from support.kernel import IMPORTS, Kernel, trained_kernel  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SEARCH = """
pool = nbr.RolloutPool("Pendulum-v1", nbr.Gaussian({net}), num_workers=2, seed=0)
before = pool.episodes(100, seed=1, max_steps=100).returns.mean()
nbr.learn.{name}(pool, generations=12, population=100, elite_fraction=0.05, max_steps=100)
gain = pool.episodes(100, seed=1, max_steps=100).returns.mean() - before
"""
KERAS_NET = (
    "keras.Sequential([keras.Input((3,)), *[keras.layers.Dense(32, 'tanh') for _ in '12'], keras.layers.Dense(1)])"
)


@pytest.fixture
def kernel(trained_kernel):  # noqa: F811
    trained_kernel.run("keras.utils.set_random_seed(0)")
    yield trained_kernel
    trained_kernel.run("pool.close()")


def test_cem_trains_a_keras_gaussian_on_two_workers(kernel):
    cell = kernel.run(SEARCH.format(net=KERAS_NET, name="cem"), timeout=600)
    assert kernel.value("gain") > 50
    assert "cem: 12 of 12" in cell.displays[-1]["text/plain"] and "<img" in cell.displays[-1]["text/html"]
    assert not list(kernel.cwd.iterdir())


def test_cma_es_trains_a_numpy_gaussian_with_no_tensorflow_anywhere():
    pytest.importorskip("cma")
    with Kernel() as fresh:
        fresh.run(IMPORTS)
        fresh.run(SEARCH.format(net="nbr.NumpyMLP([3, 32, 32, 1], seed=0)", name="cma_es"), timeout=600)
        assert fresh.value("gain") > 50
        fresh.run("nbr.learn.cem(pool, generations=1, population=10, max_steps=10)")
        assert fresh.value("'tensorflow' in sys.modules") is False
        for worker in fresh.descendants():
            assert not any("libtensorflow" in each.path for each in worker.memory_maps())


def test_sac_trains_on_a_reward_that_is_a_keras_model(kernel):
    kernel.run(
        """
judge = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, "relu"), keras.layers.Dense(1)])
judge.set_weights([np.float32([[1, -1]]), np.zeros(2), np.float32([[-1], [-1]]), np.zeros(1)])

@tf.function
def reward(miss):
    return judge(miss[None])[0, 0]

reward(np.zeros(1, "f4"))

class Judged(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(-0.8, 0.8, 1).astype("f4")
        return self.goal, {}

    def step(self, action):
        return self.goal, float(reward(action - self.goal)), True, False, {}

actor = keras.Sequential([keras.Input((1,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(2)])
pool = nbr.RolloutPool(Judged, nbr.SquashedGaussian(actor), num_workers=2, seed=0)
before = pool.episodes(100, seed=1).returns.mean()
nbr.learn.sac(pool, total_steps=2500, learning_starts=256)
batch = pool.collect(16)
""",
        timeout=600,
    )
    assert kernel.value("np.allclose(batch.rewards, -np.abs(batch.actions - batch.observations)[..., 0], atol=1e-6)")
    before, after = kernel.value("before, pool.episodes(100, seed=1).returns.mean()")
    assert before < -0.4 and after > -0.2


def test_workers_follow_ppos_actor_and_critic_and_an_interrupt_keeps_both(kernel):
    request = kernel.start(
        """
policy = nbr.Categorical(trained)
pool = nbr.RolloutPool("CartPole-v1", policy, num_workers=2, seed=0)
seen = []

def look(history):
    batch = pool.collect(4)
    own = policy.log_prob(batch.observations, batch.actions), policy.critic(batch.flatten()["observations"])
    gaps = [np.abs(np.ravel(a) - batch.extras[b].ravel()).max() for a, b in zip(own, ("log_probs", "values"))]
    seen.append((max(gaps), batch.policy_version, policy.get_flat().sum(), policy.critic.get_weights()[0].sum()))
    print("update", len(seen), flush=True)

nbr.learn.ppo(pool, total_steps=10**9, callback=look)
"""
    )
    kernel.wait_for_output(request, "update 8", timeout=600)
    kernel.interrupt()
    cell = kernel.wait(request)
    assert cell.error == "KeyboardInterrupt" and "ppo, interrupted" in cell.message
    kernel.run("history = pool.partial")
    gaps, *changing = zip(*kernel.value("seen"))
    assert max(gaps) < 1e-4 and all(len(set(each)) == len(each) for each in changing)
    assert kernel.value("history.ending, len(history) >= 8") == ["interrupted", True]
    assert kernel.value("pool.episodes(20).returns.mean() > 2 * history[0]['mean_return']")
    assert not list(kernel.cwd.iterdir())
