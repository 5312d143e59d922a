import re
import time

import psutil
import pytest

jupyter_client = pytest.importorskip("jupyter_client")
pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]


@pytest.fixture(scope="module")
def kernel():
    manager, client = jupyter_client.manager.start_new_kernel()

    def run(source, interrupt_at=None):
        """What the cell printed or raised."""
        shown = []

        def take(message):
            content = message["content"]
            shown.extend([content.get("text", ""), *content.get("traceback", ())])
            if interrupt_at and interrupt_at in content.get("text", ""):
                manager.interrupt_kernel()

        client.execute_interactive(source, output_hook=take, timeout=200, stop_on_error=False)
        return re.sub(r"\x1b\[[\d;]*m", "", "".join(shown))

    run.manager = manager
    run("import os, sys, time, nbrollout as nbr\nexecutor = nbr.Executor(2)")
    yield run
    client.stop_channels()
    if manager.has_kernel:
        manager.shutdown_kernel(now=True)


def test_prints_and_the_cells_own_lines_come_back_to_the_cell(kernel):
    kernel("def divide(x):\n    print('dividing', x)\n    return 1 / x")
    shown = kernel("executor.submit(divide, 0).result()")
    assert "[worker 0] dividing 0" in shown
    assert re.search(r"Cell In\[2\], line 3, in divide\n +return 1 / x", shown)
    assert "ZeroDivisionError: division by zero" in shown


def test_seeds_train_as_they_do_in_the_notebook_on_workers_from_the_fork_server(kernel):
    shown = kernel("""
import keras, numpy as np
data = np.linspace(-1, 1, 32, dtype="float32")[:, None]
def train(seed):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(data, 3 * data, epochs=2, verbose=0)
    return model
expected = train(1)(data)
with nbr.Executor(2) as trainers:
    before = trainers.backend
    models = list(trainers.map(train, range(3)))
same = [np.allclose(model(data), expected, atol=1e-5) for model in models]
print("result", before, trainers.backend, same, [worker.restarts for worker in trainers.workers])
""")
    assert f"result spawn {'forkserver' if psutil.LINUX else 'spawn'} [False, True, False] [0, 0]" in shown


def test_task_makes_its_own_pool_from_the_notebooks_env_without_tensorflow(kernel):
    shown = kernel("""
import gymnasium as gym
class Doubled(gym.RewardWrapper):
    def reward(self, reward): return 2 * reward
def total(seed):
    with nbr.RolloutPool(lambda: Doubled(gym.make("CartPole-v1")), num_envs=2, num_workers=1, seed=seed) as pool:
        return float(pool.collect(5).rewards.sum()), "tensorflow" in sys.modules
print("result", list(executor.map(total, range(2))))
""")
    assert "result [(20.0, False), (20.0, False)]" in shown


def test_interrupted_map_leaves_the_executor_ready(kernel):
    source = "list(executor.map(lambda n: (print('asleep', n), time.sleep(600)), range(5)))"
    assert "KeyboardInterrupt" in kernel(source, interrupt_at="asleep 1")
    assert "result [1, 2]" in kernel("print('result', list(executor.map(abs, [-1, -2])))")


def test_kernel_shuts_down_by_itself_and_takes_running_tasks_with_it(kernel):
    pid = int(kernel("print(executor.submit(os.getpid).result())\nfuture = executor.submit(time.sleep, 600)"))
    worker = psutil.Process(pid)
    kernel.manager.request_shutdown()
    deadline = time.monotonic() + 60
    while kernel.manager.is_alive() or (worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE):
        assert time.monotonic() < deadline
        time.sleep(0.1)
