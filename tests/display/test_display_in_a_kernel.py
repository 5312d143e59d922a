"""The dashboard's figures for real workers, and what else a cell shows, in a real kernel."""

import functools
import html
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from support.kernel import IMPORTS, Kernel
from support.waiting import until

import nbrollout as nbr
from nbrollout.platform.cells import CellClock

pytestmark = pytest.mark.timeout(300)

README = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
SNIPPET = re.search(r"```python\n(.*?)```", README, re.DOTALL)[1]
WAITED = "min(worker.time_spent.waiting for worker in pool.workers)"


@pytest.fixture(scope="module")
def kernel():
    with Kernel(env={"MEM_LIMIT": "4G"}) as started:
        started.run(IMPORTS)
        yield started


def shown(cell, kind="nbr-table"):
    """The text of the last output of this kind that the cell sent."""
    frame = [data["text/html"] for data in cell.displays if kind in data["text/html"]][-1]
    return html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", "", frame, flags=re.DOTALL))


def figure(pattern, text):
    digits, suffix = re.search(pattern.format(r"([\d.,]+)([kM]?)"), text).groups()
    return float(digits.replace(",", "")) * {"": 1, "k": 1e3, "M": 1e6}[suffix]


@pytest.mark.slow
def test_an_error_and_stop_show_the_users_lines_first_and_few_others(kernel):
    kernel.run("""
def policy(observations):
    return 1 / 0

def train():
    pool.collect(10**6)

pool = nbr.RolloutPool("CartPole-v1", num_envs=1)
""")
    running = kernel.start("threading.Timer(0.3, print, ['begun']).start()\ntrain()")
    kernel.wait_for_output(running, "begun")
    kernel.interrupt()
    lines = kernel.wait(running).traceback.splitlines()
    assert lines[0].startswith("KeyboardInterrupt") and lines[2::2] == ["    train()", "    pool.collect(10**6)"]

    lines = kernel.execute("pool.policy = policy\ntrain()").traceback.splitlines()
    assert lines[0].startswith("WorkerError: ") and re.fullmatch(r"  Cell In\[\d+\], line 2, in policy", lines[1])
    assert lines[2] == "    return 1 / 0" and lines[-1] == "    pool.collect(10**6)" and len(lines) < 14


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "work"),
    [
        ('nbr.RolloutPool("CartPole-v1", num_envs=1)', "pool.collect(5);"),
        ('nbr.make_vec("CartPole-v1", 1); pool.reset()', "pool.step(np.zeros(1, int)); pool.workers;"),
        ("nbr.Executor(1)", "pool.submit(abs, 1).result();"),
    ],
    ids=["pool", "vector env", "executor"],
)
def test_waits_count_inside_cells_however_long_and_not_between_them(kernel, make, work):
    # The clock is put forward by hours, so that no real wait comes near the amounts that are compared.
    kernel.run("from nbrollout.platform import cells\nahead = 0\ncells.monotonic = lambda: time.monotonic() + ahead")
    kernel.run(f"pool = {make}\nahead += 7200\n{work}")
    assert kernel.value(WAITED) < 600, "The time before the first work was counted."
    kernel.run(f"ahead += 3600\n{work}")
    assert 3600 <= kernel.value(WAITED) < 4200
    kernel.run("""
def between_cells(_):
    global ahead
    get_ipython().events.unregister("post_run_cell", between_cells)
    ahead += 7200

get_ipython().events.register("post_run_cell", between_cells)
""")
    kernel.run(work)
    assert 3600 <= kernel.value(WAITED) < 4200


def test_cell_inside_a_cell_does_not_stop_the_clock():
    clock = CellClock()
    clock.cell_ended()
    stopped = clock.seconds()
    assert clock.seconds() == stopped and clock.run_id is None
    clock.cell_began()
    outer = clock.run_id
    clock.cell_began()
    clock.cell_ended()
    assert clock.run_id == outer is not None
    until(lambda: clock.seconds() > stopped)


@pytest.mark.slow
def test_each_of_two_pools_counts_the_other_against_the_shared_limit(kernel):
    kernel.run("""
def heavy():
    env = gym.make("CartPole-v1")
    env.ballast = np.ones(400 << 20, np.uint8)
    return env

pool = nbr.RolloutPool("CartPole-v1", num_envs=1)
other = nbr.RolloutPool(heavy, num_envs=1)
""")
    until(lambda: kernel.value("other.workers[0].memory_bytes") > 400 << 20, "the worker to be measured")
    light, heavy = (figure("{}% of the 4 GiB MEM_LIMIT", shown(kernel.run(f"display({x})"))) for x in ("pool", "other"))
    kernel.run("other.close()")
    assert light > 10 and abs(light - heavy) <= 1


@pytest.mark.slow
def test_error_has_its_time_and_is_over_once_work_has_gone_on(kernel):
    kernel.run('pool = nbr.RolloutPool("CartPole-v1", num_envs=2); pool.collect(5);')
    assert kernel.execute("pool.policy = lambda observations: 1 / 0; pool.collect(1)").error == "WorkerError"
    kernel.run("pool.get_attr('spec');")
    before = shown(kernel.run("display(pool)"), "nbr-logs")
    kernel.run("pool.policy = None; pool.collect(1);")
    after = shown(kernel.run("display(pool)"), "nbr-logs")
    times = [re.search(r"Last error .*?(\d\d:\d\d:\d\d)", each)[1] for each in (before, after)]
    assert times[0] == times[1] and "gone on since" not in before and "gone on since" in after


@pytest.mark.slow
def test_readme_shows_no_logs_and_no_wait_and_ppo_one_curve_and_no_logs(monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    with Kernel() as fresh:
        cell = fresh.run(SNIPPET.replace("nbr.learn.ppo(pool, total_steps=40_000)", "pool.collect(128)"), timeout=250)
    assert not cell.stderr and "Where the time goes" in shown(cell) and "between calls" not in shown(cell)

    # Without the README's first line, TensorFlow logs all that it can.
    with Kernel() as fresh:
        fresh.run("\n".join(SNIPPET.splitlines()[1:-2]), timeout=250)
        assert "seen" in fresh.run("import os, time; os.write(2, b'seen'); time.sleep(1)").stderr
        cell = fresh.run("nbr.learn.ppo(pool, total_steps=64, batch_size=64)", timeout=250)
        assert not cell.stderr
        assert sum(message["msg_type"] == "display_data" for message in cell.messages) == 2  # A stylesheet and a curve.
        assert "text/html" not in cell.result and "History of ppo" in cell.result["text/plain"]
        assert "<img" in fresh.run("_").result["text/html"]


class Maze(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}


def make_maze():
    return Maze()


def maker():
    def thunk():
        return gym.make("Acrobot-v1")

    return thunk


@pytest.mark.parametrize(
    ("env", "title"),
    [
        (lambda: gym.make("CartPole-v1"), "CartPole-v1"),
        (lambda: gym.wrappers.TimeLimit(Maze(), 5), "Maze"),
        (functools.partial(gym.make, "MountainCar-v0"), "MountainCar-v0"),
        (maker(), "Acrobot-v1"),
        (make_maze, "make_maze"),
        ([make_maze, lambda: Maze()], "make_maze, Maze"),
        (nbr.Batched(lambda n: gym.make_vec("CartPole-v1", n)), "CartPole-v1"),
    ],
)
def test_pool_is_titled_by_its_envs_when_their_factory_has_no_telling_name(env, title, capsys):
    with nbr.RolloutPool(env, num_envs=2, backend="inline") as pool:
        pool._ipython_display_()
    assert capsys.readouterr().out.startswith(f"{title}: 1 worker")


def test_vector_env_is_titled_by_its_envs(capsys):
    envs = nbr.ParallelVectorEnv([lambda: Maze()] * 2, backend="inline")
    envs._ipython_display_()
    envs.close()
    assert capsys.readouterr().out.startswith("Maze: 1 worker")


@pytest.mark.parametrize(("count", "animations"), [(1, 1), (3, 3), (9, 4)])
def test_rendered_episodes_show_their_first_few_animations(count, animations):
    episode = nbr.Episode(np.zeros(3), np.zeros(2), np.ones(2), True, False, 0, np.zeros((3, 8, 8, 3), np.uint8))
    page = nbr.Episodes([episode] * count)._repr_html_()
    assert page.count("data:image/gif") == animations and "±" not in page
    assert ("first 4 of 9" in page) == (count == 9)
