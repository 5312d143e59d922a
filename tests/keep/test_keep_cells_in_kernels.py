"""Checkpoints and Stop as a notebook meets them: in real kernels, with cells that are edited and run again."""

import csv

import numpy as np
import pytest
from support.kernel import IMPORTS, Kernel

CELL = """
PRIZE = 2.0
MOVES = {"left", "right", "stay"}

class Walk(gym.Env):
    observation_space = gym.spaces.Box(-99, 99, (2,))
    action_space = gym.spaces.Discrete(2)
    level = 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += "stay" in {"left", "right", "stay"} and len(MOVES) == 3
        return self.observation_space.sample(), PRIZE * self.level, self.time == 2, False, {}

def harder(history):
    pool.set_attr("level", pool.get_attr("level")[0] + 1)

env = gym.wrappers.TransformReward(Walk(), lambda reward: reward / 2)
env.reset()
pool = nbr.RolloutPool(env, nbr.Categorical(nbr.NumpyMLP([2, 2])), num_workers=1)
history = nbr.learn.cem(pool, generations=2, population=4, checkpoint="run", callback=harder, eval_every=1)
"""
SWEEP = """
finished = []
for seed in range(3):
    pool = nbr.RolloutPool("CartPole-v1", nbr.NumpyMLP([4, 2]), seed=seed, num_workers=1)
    tell = lambda history: len(history) == 2 and print("training", flush=True)
    finished.append(nbr.learn.cem(pool, generations=10**6, max_steps=9, checkpoint=f"seed {seed}", callback=tell))
"""


@pytest.mark.slow
def test_the_same_cell_goes_on_in_a_new_kernel_and_an_edited_one_does_not(tmp_path):
    with Kernel(tmp_path) as first, Kernel(tmp_path) as second:
        first.run(IMPORTS)
        first.run(CELL)
        for _ in range(3):  # Other cell numbers.
            second.run(IMPORTS)
        longer = CELL.replace("generations=2", "generations=4")
        for old, new, text in [
            ("PRIZE = 2.0", "PRIZE = 3.0", "the variable PRIZE was 2, and is 3"),
            ("reward / 2", "reward / 4", "env.func has other code"),
            ("self.time == 2", "self.time == 3", "step has other code"),
        ]:
            refused = second.execute(longer.replace(old, new))
            assert refused.error == "ValueError" and text in refused.message
        second.run("# A note.\n" + longer.replace("self.time = 0", "# Another.\n        self.time = 0  # Again."))
        assert second.value("history['mean_return'], history['eval_return']") == [[2, 4, 6, 8], [2, 2, 2, 2]]
        assert second.value("history['seconds'][:2]") == first.value("history['seconds']")

        first.wait_for_output(request := first.start(SWEEP), "training")
        assert "Another run is using" in second.execute(SWEEP).message
        first.interrupt()
        stopped = first.wait(request)
        assert stopped.error == "KeyboardInterrupt" and len(stopped.traceback.splitlines()) == 1
        assert "It is saved in 'seed 0', and its history is pool.partial" in stopped.traceback
        assert first.value("finished, seed, pool.partial.ending") == [[], 0, "interrupted"]
        rows = first.value("len(pool.partial)")
        second.run(SWEEP.replace("10**6", str(rows + 1)).replace("range(3)", "[0]"))
        assert second.value("finished[0]['seconds'][:-1]") == first.value("pool.partial['seconds']")


ATARI = """
import ale_py, keras
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.monitor import Monitor
from nbrollout.learn.run import checkpoints
checkpoints.SECONDS_BETWEEN_SAVES = 0
checkpoints._MAX_SHARE_OF_TIME = float("inf")

def make():
    return AtariWrapper(Monitor(gym.make("SpaceInvadersNoFrameskip-v4"), f"logs/{os.getppid()}/{time.time_ns()}"))

net = keras.Sequential([
    keras.Input((84, 84, 1)), keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(4, 8, 8, activation="relu"),
    keras.layers.Flatten(), keras.layers.Dense(6),
])
pool = nbr.RolloutPool(make, nbr.EpsilonGreedy(net, 1.0), num_envs=1, seed=0)
history = nbr.learn.dqn(
    pool, total_steps=3072, batch_size=512, minibatch_size=16, updates_per_step=1 / 64, final_epsilon=0.5,
    jit_compile=False, checkpoint="run", callback=callback,
)
"""


def monitors_scores(folder):
    """The score of each game in the folder's logs, in the order of their ends."""
    games = []
    for path in sorted(folder.iterdir()):
        games += [float(row["r"]) for row in csv.DictReader(path.read_text().splitlines()[1:])]
    return games


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_dqn_on_space_invaders_is_killed_goes_on_and_shows_monitor_s_scores(tmp_path):
    pytest.importorskip("stable_baselines3")
    wait_at_row_4 = "callback = lambda history: len(history) == 4 and (print('waiting', flush=True), time.sleep(600))"
    with Kernel(tmp_path) as kernel:
        kernel.run(f"{IMPORTS}\n{wait_at_row_4}")
        kernel.wait_for_output(kernel.start(ATARI), "waiting", timeout=280)
        kernel.kill()
    (old_logs,) = (tmp_path / "logs").iterdir()
    with Kernel(tmp_path) as kernel:
        kernel.run(f"{IMPORTS}\ncallback = None")
        assert "dqn goes on from the checkpoint in 'run', after 1,536 steps." in kernel.run(ATARI, 280).stdout
        steps, counts, means = kernel.value("history['steps'], history['episodes'], history['mean_return']")
    (new_logs,) = set((tmp_path / "logs").iterdir()) - {old_logs}
    scores = monitors_scores(old_logs)[: counts[2]] + monitors_scores(new_logs)
    assert steps == list(range(512, 3073, 512)) and 0 < counts[2] < counts[-1] == len(scores)
    assert means[2:] == pytest.approx([np.mean(scores[:count]) for count in counts[2:]]) and means[-1] > 30
