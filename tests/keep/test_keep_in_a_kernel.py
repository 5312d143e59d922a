"""A kernel that is killed in mid-run, and the same cell in a new one."""

import os

import pytest
from support.kernel import IMPORTS, Kernel

CELL = """
import keras
from nbrollout.learn.run import checkpoints
checkpoints.SECONDS_BETWEEN_SAVES = 0
checkpoints._MAX_SHARE_OF_TIME = float("inf")
hidden = [keras.layers.Dense(64, "tanh"), keras.layers.Dense(64, "tanh")]
net = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(2)])
pool = nbr.RolloutPool("CartPole-v1", nbr.Categorical(net, normalize=nbr.RunningNorm()), num_workers=1, seed=0)
history = nbr.learn.ppo(pool, total_steps=102_400, checkpoint="run", eval_every=20_480, eval_episodes=3)
"""
# In the twentieth save, when part of the file has been written, this says so and waits for the kill.
STALL = """
write_array, saves = np.lib.format.write_array, set()
def stalling(*args, **options):
    write_array(*args, **options)
    saves.update(name for name in os.listdir("run") if name.endswith(".part"))
    if len(saves) == 20:
        print("writing", flush=True)
        time.sleep(600)
np.lib.format.write_array = stalling
keras = __import__("keras"); keras.utils.set_random_seed(0)
"""


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_run_that_is_killed_in_mid_write_goes_on_in_a_new_kernel_and_learns(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.run(IMPORTS + STALL)
        kernel.wait_for_output(kernel.start(CELL), "writing", timeout=200)
        kernel.kill()
    assert len(list((tmp_path / "run").glob("*.part"))) == 1
    with Kernel(tmp_path) as kernel:
        kernel.run(IMPORTS)
        assert "ppo goes on from the checkpoint in 'run', after 38,912 steps." in kernel.run(CELL, 200).stdout
        assert kernel.value("history['steps']") == list(range(2048, 102_401, 2048))
        assert kernel.value("pool.policy.normalize.count") == 102_400
        before, after = kernel.value("history['mean_return'][[18, 20]]")
        assert after > before / 2 > 50
        assert kernel.value("pool.episodes(20, seed=1).returns.mean()") >= 475
        kernel.run("history.best.save('best.zip'); pool.policy = nbr.load_policy('best.zip')")
        assert kernel.value("pool.episodes(5, seed=1, deterministic=True).returns.mean()") >= 400
    assert set(os.listdir(tmp_path / "run")) <= {"checkpoint.zip", "checkpoint.lock"}
