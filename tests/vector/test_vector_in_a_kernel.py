"""In a real kernel that has already trained a Keras model."""

import pytest
from support.kernel import trained_kernel  # noqa: F401
from support.waiting import until_ended

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

CELL = """
class Walk(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 99, (4,)), gym.spaces.Discrete(9)
    def reset(self, *, seed=None, options=None):
        return np.zeros(4, "float32"), {}
    def step(self, action):
        if action == 8:
            print("stuck", flush=True)
            time.sleep(3600)
        return np.full(4, action, "float32"), 1 / int(action), False, False, {"tf": "tensorflow" in sys.modules}

gym.register("Walk-v0", Walk)
envs = nbr.make_vec("Walk-v0", 3, vector_kwargs={"context": "fork"}, num_workers=2)
envs.reset()
envs
"""


@pytest.fixture
def kernel(trained_kernel):  # noqa: F811
    return trained_kernel


def test_a_cells_env_runs_shows_its_lines_and_survives_an_interrupt(kernel):
    assert "Walk-v0" in kernel.run(CELL).displays[1]["text/html"]
    _, rewards, _, _, infos = kernel.value("envs.step(tf.constant([1, 2, 4]))")
    assert rewards == [1, 0.5, 0.25] and infos["tf"] == [False] * 3

    failed = kernel.execute("envs.step(np.array([1, 1, 0]))")
    assert failed.error == "WorkerError"
    assert "env 2 (worker 1)" in failed.message and "Cell In[" in failed.message and "1 / int(action)" in failed.message

    request = kernel.start("envs.step(np.array([1, 1, 8]))")
    kernel.wait_for_output(request, "[worker 1] stuck")
    kernel.interrupt()
    assert kernel.wait(request).error == "KeyboardInterrupt"
    _, rewards, _, truncated, infos = kernel.value("envs.step(np.array([2, 2, 2]))")
    assert rewards == [0.5, 0.5, 0] and truncated == infos["worker_lost"] == [False, False, True]
    kernel.run("envs.close()")


def test_an_env_whose_reward_comes_from_keras_gives_the_notebooks_rewards(kernel):
    kernel.run(
        """
score = tf.function(lambda x: trained(x[None])[0, 0])
def make():
    env = gym.make("CartPole-v1")
    return gym.wrappers.TransformReward(env, lambda _: score(np.float32(env.unwrapped.state)))

envs, oracle = nbr.ParallelVectorEnv([make] * 2, num_workers=2), gym.vector.SyncVectorEnv([make] * 2)
rewards = [each.reset(seed=0) and each.step(np.array([0, 1]))[1] for each in (oracle, envs)]
""",
        timeout=300,
    )
    theirs, ours = kernel.value("rewards")
    assert ours == pytest.approx(theirs, abs=1e-6) and theirs[0] != theirs[1]


def test_killing_the_kernel_mid_step_leaves_no_process(kernel):
    kernel.run(CELL)
    kernel.wait_for_output(kernel.start("envs.step(np.array([8, 8, 8]))"), "stuck")
    processes = kernel.descendants()
    kernel.kill()
    assert len(processes) >= 2
    until_ended(processes, 10)
