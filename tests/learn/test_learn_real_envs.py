"""`ppo` on envs that we didn't write, in a real kernel that has made each of them itself first."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.kernel import trained_kernel  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

LUNAR_LANDER = """
sys.path.insert(0, "elsewhere")
gym.make("LunarLander-v3").reset()
actor = keras.Sequential([keras.Input((8,)), keras.layers.Dense(64, "tanh"), keras.layers.Dense(4)])
pool = nbr.RolloutPool("LunarLander-v3", nbr.Categorical(actor), num_workers=2, seed=0)
"""
MINIGRID = """
import minigrid
gym.make("MiniGrid-Empty-5x5-v0").reset()
image = keras.Input((7, 7, 3), name="image")
hidden = keras.layers.Dense(32, "tanh")(keras.layers.Flatten()(image / 10))
actor = keras.Model({"image": image}, keras.layers.Dense(7)(hidden))
pool = nbr.RolloutPool("MiniGrid-Empty-5x5-v0", nbr.Categorical(actor), num_workers=2, seed=0)
"""
TRAINING = """
warnings.simplefilter("error", nbr.WorkerWarning)
before = pool.episodes(30, seed=1).returns.mean()
nbr.learn.ppo(pool, total_steps=20_000, progress=False)
gain = pool.episodes(30, seed=1).returns.mean() - before
"""


@pytest.fixture
def kernel(trained_kernel):  # noqa: F811
    trained_kernel.run("keras.utils.set_random_seed(0)")
    return trained_kernel


def test_lunar_lander_with_box2d_outside_site_packages(kernel):
    pytest.importorskip("Box2D")
    home = Path(find_spec("Box2D").origin).parent
    for folder in (home, *home.parent.glob("[Bb]ox2[Dd].libs")):
        shutil.copytree(folder, kernel.cwd / "elsewhere" / folder.name)
    kernel.run(LUNAR_LANDER + TRAINING, timeout=500)
    assert "elsewhere" in kernel.value("sys.modules['Box2D'].__file__")
    assert kernel.value("pool.engine") == "litert" and kernel.value("gain") > 20


def test_stock_minigrid_with_the_default_critic(kernel):
    pytest.importorskip("minigrid")
    kernel.run(MINIGRID + TRAINING, timeout=500)
    assert kernel.value("pool.engine") == "litert" and kernel.value("gain") > 0.3
    assert kernel.value("pool.collect(1).observations['mission'][0, 0]") == "get to the green goal square"
