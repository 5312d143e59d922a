import pytest
from two_processes import Raised

WALK = """
class Walk(gym.Env):
    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(2)
    def __init__(self, gain=1.0): self.gain = gain
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, dtype="float32"), {}
    def step(self, action): return np.zeros(1, "float32"), self.gain * BONUS, False, False, {}
class Double(gym.RewardWrapper, gym.utils.RecordConstructorArgs):
    def __init__(self, env):
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
    def reward(self, reward): return 2 * reward
BONUS = 3
"""
PLAY = "env.reset(seed=1)[0].tolist(), float(env.step(0)[1]), isinstance(env.unwrapped, gym.Env)"


@pytest.mark.parametrize(
    ("cell", "reward"),
    [
        ("make = Walk", 3),
        ("env = Double(Walk(2))\nmake = lambda: env", 12),
        ("make = lambda: Double(gym.make('CartPole-v1'))", 2),
        ("env = gym.wrappers.TransformReward(gym.make('CartPole-v1'), lambda r: r * BONUS)\nmake = lambda: env", 3),
        ("gym.register('ByClass-v0', Walk, kwargs={'gain': 2})\nmake = lambda: gym.make('ByClass-v0')", 6),
        ("gym.register('ByText-v0', '__main__:Walk')\nID = 'ByText-v0'\nmake = lambda: gym.make(ID)", 3),
        ("gym.register('ByLambda-v0', lambda: Walk(4))\nmake = functools.partial(gym.make, 'ByLambda-v0')", 12),
        ("gym.register('Bare-v3', Walk)\nmake = lambda: gym.make('Bare')", 3),
        ("gym.register('my/Part-v0', Walk)\nmake = lambda name='Part': gym.make(f'my/{name}-v0')", 3),
        ("gym.register('Key-v0', Walk)\nconfig = {'id': 'Key-v0'}\nmake = lambda: gym.make(config['id'])", 3),
        ("gym.register('Spec-v0', Walk)\nspec = Double(gym.make('Spec-v0')).spec\nmake = lambda: gym.make(spec)", 6),
        (
            "gym.register('In-v0', Walk); gym.register('Out-v0', lambda: Double(gym.make('In-v0')))\n"
            "make = lambda: gym.make('Out-v0')",
            6,
        ),
        (
            "gym.register('Short-v0', 'gymnasium.envs.classic_control:CartPoleEnv', max_episode_steps=5)\n"
            "make = lambda: gym.make('Short-v0')",
            1,
        ),
    ],
)
def test_an_env_gives_in_the_worker_what_it_gives_in_the_notebook(nb, cell, reward):
    nb.cell(WALK + cell)
    nb.send("make")
    result = nb.worker(f"env = make()\n{PLAY}")
    assert result[1:] == (reward, True)
    assert result == nb.cell(f"env = make()\n{PLAY}")


def test_an_id_that_is_registered_again_means_the_new_env(nb):
    for gain in (1, 2):
        nb.cell(f"{WALK}gym.register('Again-v0', Walk, kwargs={{'gain': {gain}}})\nname = 'Again-v0'")
        nb.send("name")
        assert nb.worker("gym.make(name).unwrapped.gain") == gain


def test_an_id_that_an_imported_package_registered_is_found(nb):
    (nb.folder / "my_envs.py").write_text(f"import gymnasium as gym, numpy as np\n{WALK}gym.register('Mine-v0', Walk)")
    nb.cell("import my_envs\nname = 'Mine-v0'")
    nb.send("name")
    code = "import warnings\nwith warnings.catch_warnings(action='error'): env = gym.make(name)\nenv.unwrapped.gain"
    assert nb.worker(code) == 1


def test_an_env_in_mid_episode_carries_on(nb):
    nb.cell("env = gym.make('FrozenLake-v1'); env.reset(seed=0); env.step(1)")
    nb.send("env")
    steps = "[env.step(2)[:3] for _ in range(9)]"
    assert nb.worker(steps) == nb.cell(steps)


@pytest.mark.slow
def test_an_env_that_has_been_drawn_still_travels_and_draws(nb):
    pytest.importorskip("pygame")
    nb.cell("env = gym.make('CartPole-v1', render_mode='rgb_array'); env.reset(seed=0); frame = env.render()")
    nb.send("env")
    assert (nb.worker("env.render()") == nb.cell("env.render()")).all()


SIMULATOR = """
class Simulated(gym.Env, gym.utils.EzPickle):
    def __init__(self, size):
        gym.utils.EzPickle.__init__(self, size)
        self.size, self.simulator, self.gravity = size, (i for i in range(size)), 9.8
class Child(Simulated):
    def __init__(self): super().__init__(4)
"""


@pytest.mark.parametrize("make", ["Simulated(4)", "Child()"])
def test_an_ezpickle_env_keeps_attributes_that_were_set_later(nb, make):
    nb.cell(f"{SIMULATOR}env = {make}; env.gravity, env.bonus = 1.6, lambda: env.gravity")
    nb.send("env")
    assert nb.worker("env.gravity += 1\nenv.bonus(), list(env.simulator)") == (2.6, [0, 1, 2, 3])


def test_an_ezpickle_env_never_loses_an_attribute_silently(nb):
    nb.cell(f"{SIMULATOR}env = Simulated(4); env.log = open('ez.log', 'w')")
    with pytest.raises(Raised, match="TransferError: Can't send Simulated → log: .* open for writing"):
        nb.send("env")


@pytest.mark.slow
def test_a_mujoco_env_keeps_its_changed_physics(nb):
    pytest.importorskip("mujoco")
    nb.cell("env = gym.make('Hopper-v5'); env.unwrapped.model.opt.gravity[2] = -1; env.unwrapped._healthy_reward = 7")
    nb.send("env")
    play = "env.reset(seed=0)\n[env.step(np.ones(3))[1] for _ in range(5)]"
    assert nb.worker(play) == nb.cell(play)


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["make = lambda: gym.make('ALE/Pong-v5')", "e = gym.make(NAME); make = lambda: e"])
def test_an_atari_env_travels(nb, fresh_worker, cell):
    pytest.importorskip("ale_py")
    nb.cell(f"import ale_py\nNAME = 'PongNoFrameskip-v4'\n{cell}")
    play = "env.reset(seed=0)\nint(env.step(0)[0].sum())"
    payload = nb.cell("pack(make, 'env')")
    assert fresh_worker(f"env = payload.open()()\n{play}", payload=payload) == nb.cell(f"env = make()\n{play}")
