"""`pool.watch` in a real kernel, which all of these tests share. They read the state that the browser would be sent."""

import pytest
from support.kernel import IMPORTS, Kernel
from support.waiting import until_ended

import nbrollout as nbr

pytestmark = pytest.mark.slow

SETUP = """
import psutil
from nbrollout.pool.watching import watch as watching

def frame():
    return watch._widget._frame

def state():
    return frame()["state"]

def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, (frame()["error"], state() | {"envs": len(state()["envs"])})
        time.sleep(0.02)

def linear():
    return nbr.Categorical(nbr.NumpyMLP([4, 2], seed=0))

def our_threads():
    return [each.name for each in threading.enumerate() if each.name.startswith("nbrollout")]

class Moody(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)
    metadata = {"render_modes": ["ansi"], "render_fps": 50}
    mood = "fine"

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.render_mode:
            print("a step")
            if self.mood == "raises":
                1 / 0
            if self.mood == "hangs":
                time.sleep(1000)
            if self.mood == "grows":
                self.hoard = np.ones(160 << 20, np.uint8)
                self.mood = "grown"
            if self.mood == "crashes":
                os._exit(7)
        return np.zeros(1, np.float32), 1.0, False, False, {}

    def render(self):
        if self.mood == "aborts in render":
            os._exit(8)
        return f"I am {self.mood}"
"""


@pytest.fixture(scope="module")
def running():
    with Kernel() as kernel:
        kernel.run(IMPORTS)
        kernel.run(SETUP)
        yield kernel


@pytest.fixture
def kernel(running):
    yield running
    running.run("pool = None; gc.collect(); watching.REST_SECONDS = 60; wait_for(lambda: not our_threads())")
    assert running.descendants() == []


@pytest.mark.timeout(300)
def test_training_gives_the_same_data_and_figures_while_it_is_watched(kernel):
    kernel.run(
        """
import keras

def train(is_watched):
    global watch
    keras.utils.set_random_seed(0)
    net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    with nbr.RolloutPool("CartPole-v1", nbr.Categorical(net), num_envs=4, seed=0, backend="thread") as pool:
        def look(*_):
            if is_watched:
                wait_for(lambda: state()["version"] == str(pool._core.feed.newest.number))
                versions.append(int(state()["version"]))

        if is_watched:
            watch = pool.watch(2)
        nbr.learn.cem(pool, generations=2, population=4, max_steps=20, progress=False)
        look()
        history = nbr.learn.start(nbr.learn.ppo, pool, total_steps=6144, callback=look, progress=False).result()
        rows = [{name: str(value) for name, value in row.items() if "second" not in name} for row in history]
        batch = pool.collect(30)
        steps = sum(worker.steps for worker in pool.workers)
        return [rows, batch.policy_version, batch.observations, pool.policy.get_flat(), steps, np.random.random()]

versions = []
"""
    )
    assert kernel.value("train(True)", timeout=200) == kernel.value("train(False)")
    versions = kernel.value("versions")
    assert versions[0] == 2 and versions == sorted(versions) and len(set(versions)) >= 3


def test_a_search_of_the_users_own_is_followed_within_its_cell(kernel):
    kernel.run(
        """
pool = nbr.RolloutPool("CartPole-v1", linear(), num_envs=1, backend="inline")
watch = pool.watch()
for generation in range(1, 4):
    pool.policy.set_flat(pool.policy.get_flat() + 1)
    pool.evaluate([pool.policy.get_flat() * 2])
    wait_for(lambda: state()["version"] == str(generation))
pool.policy.set_flat(pool.policy.get_flat() + 1)
"""
    )
    kernel.run("wait_for(lambda: state()['version'] == '4')")


def test_an_envs_error_crash_or_hang_shows_in_the_widget_and_spares_the_pool(kernel):
    cells = [
        kernel.run(
            "pool = nbr.RolloutPool(Moody, num_envs=1, timeout=2, backend='inline')\n"
            "pool.set_attr('mood', 'aborts in render')\n"
            "watch = pool.watch()\n"
            "wait_for(lambda: 'Rendering crashed' in state()['note'])"
        )
    ]
    for mood, words in {"raises": "1 / 0", "crashes": "WorkerDied", "hangs": "time.sleep(1000)"}.items():
        cells.append(kernel.run(f"pool.set_attr('mood', {mood!r})"))
        cells.append(kernel.run(f"wait_for(lambda: {words!r} in frame()['error'])"))
        assert kernel.value("state()['mode']") == "stopped" and kernel.descendants() == []
        assert kernel.value("pool.collect(3).rewards.sum()") == 3
    cells.append(kernel.run("pool.set_attr('mood', 'better')"))
    cells.append(kernel.run("wait_for(lambda: state()['envs'][0]['text'] == 'I am better')"))
    assert kernel.value("frame()['error']") == ""
    assert [cell.stdout + cell.stderr for cell in cells] == [""] * len(cells)


def test_its_worker_is_held_to_the_pools_memory_limit(kernel):
    kernel.run("pool = nbr.RolloutPool(Moody, num_envs=1, memory_limit='150MB'); pool.set_attr('mood', 'grows')")
    cell = kernel.run("watch = pool.watch(); wait_for(lambda: 'memory_limit' in frame()['error'])")
    assert cell.stderr == "" and kernel.value("pool.collect(3).rewards.sum()") == 3


def test_it_rests_without_a_worker_and_wakes_and_ends_with_its_cell_or_pool(kernel):
    kernel.run("pool = nbr.RolloutPool(Moody, num_envs=1, backend='inline')")
    source = "watch = pool.watch(); wait_for(lambda: state()['envs'])"
    kernel.run(source)
    first = kernel.descendants()
    kernel.run(source)
    second = kernel.descendants()
    assert len(first) == len(second) == 1 and first != second

    kernel.run("watching.REST_SECONDS = 0.5; wait_for(lambda: state()['mode'] == 'resting')")
    until_ended(second, 10)
    kernel.run("pool.collect(1); watching.REST_SECONDS = 60; wait_for(lambda: 'Episode 2' in str(state()))")
    kernel.run("pool.close()")
    assert kernel.descendants() == [] and "nbrollout_watch" not in kernel.value("our_threads()")
    assert "closed" in kernel.execute("pool.watch()").message


def test_a_restarted_kernel_leaves_no_worker():
    with Kernel() as kernel:
        kernel.run("import nbrollout as nbr; pool = nbr.RolloutPool('CartPole-v1', backend='inline'); pool.watch()")
        workers = kernel.descendants()
        kernel.restart()
        assert len(workers) == 1
        until_ended(workers, 10)


def test_outside_a_notebook_it_says_so_and_starts_nothing(capsys):
    with nbr.RolloutPool("CartPole-v1", backend="inline") as pool:
        assert repr(pool.watch()) == "<Watch of CartPole-v1: closed>"
        assert "outside a notebook" in capsys.readouterr().out
        with pytest.raises(ValueError, match="limit of 16"):
            pool.watch(17)
