"""Errors from copied env instances, and from the envs of other libraries, say what to do."""

import os
import sys
import types

import pytest
from pool_envs import Counter, inline

import nbrollout as nbr

FRONTS = {
    "pool": lambda env: nbr.RolloutPool(env, num_envs=1),
    "vector": lambda env: nbr.ParallelVectorEnv([env]),
}


class Connected(Counter):
    """Works only in the process that made it."""

    def __init__(self, fails_in):
        super().__init__()
        self.pid, self.fails_in = os.getpid(), fails_in

    def need(self, place):
        if place == self.fails_in and os.getpid() != self.pid:
            raise ConnectionError("not connected")

    def __setstate__(self, state):
        vars(self).update(state)
        self.need("copy")

    def reset(self, **options):
        self.need("reset")
        return super().reset(**options)

    def step(self, action):
        self.need("step")
        return super().step(action)


def use(front):
    with front:
        if isinstance(front, nbr.RolloutPool):
            next(front.stream(1))
        else:
            front.reset(), front.step([0])


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("place", ["copy", "reset", "step"])
@pytest.mark.slow
def test_an_error_from_a_copied_instance_suggests_a_factory(front, place):
    with pytest.raises(nbr.WorkerError) as caught:
        use(FRONTS[front](Connected(place)))
    assert "not connected" in str(caught.value) and str(caught.value).count("pass a factory") == 1


def test_only_the_errors_of_copies_suggest_a_factory():
    def text_of(env, policy=None):
        with pytest.raises(nbr.WorkerError) as caught:
            inline(env, policy, num_envs=2).episodes(2)
        return str(caught.value).splitlines()[-1]

    def broken():
        env = Counter()
        env.pay = "much"
        return env

    instance = broken()
    assert "factory" in text_of([Counter, instance]) and "factory" in text_of(lambda: instance)
    assert "factory" not in text_of([Counter(), broken]) and "factory" not in text_of(Counter(), lambda _: 1 / 0)


def test_an_instance_that_cannot_be_sent_suggests_a_factory():
    env = Counter()
    env.source = (each for each in "a")
    with pytest.raises(nbr.TransferError, match="factory"):
        inline(env)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::nbrollout.WorkerWarning")
def test_a_copy_that_ends_its_worker_suggests_a_factory():
    env = Counter()
    env.step = lambda action: os._exit(3)
    with inline(env, backend="spawn", num_envs=1) as pool, pytest.raises(nbr.WorkerDied, match="pass a factory"):
        pool.collect(1)


@pytest.fixture
def games():
    pytest.importorskip("pettingzoo")
    from pettingzoo.test.example_envs import generated_agents_env_v0, generated_agents_parallel_v0

    return {"AEC": generated_agents_env_v0, "parallel": generated_agents_parallel_v0}


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("kind", ["AEC", "parallel"])
@pytest.mark.slow
def test_a_pettingzoo_env_is_named(games, kind, front):
    make = games[kind].env if kind == "AEC" else games[kind].parallel_env
    wrapper = "nbr.TurnBased" if kind == "AEC" else "nbr.MultiAgent"
    for env in (make(), make, type(make().unwrapped)):
        with pytest.raises((TypeError, nbr.WorkerError), match=f"PettingZoo .*{kind}.*{wrapper}"):
            FRONTS[front](env)
    with pytest.raises(nbr.WorkerError, match="PettingZoo"):
        inline(nbr.Batched(lambda n: make()))
    with pytest.raises(TypeError, match="PettingZoo"):
        FRONTS[front](games[kind])


@pytest.fixture
def old_gym(monkeypatch):
    """A stand-in, since the old package changes other libraries by being there. See also `old_gym_checks.py`."""
    module = types.ModuleType("gym.core")
    module.Env = type("Env", (), {"__module__": "gym.core", "reset": Counter.reset, "step": Counter.step})
    module.Discrete = type("Discrete", (), {"__module__": "gym.core"})
    monkeypatch.setitem(sys.modules, "gym.core", module)
    return module


def test_an_env_of_the_old_gym_is_named(old_gym):
    class Old(old_gym.Env):
        observation_space = action_space = old_gym.Discrete()

    with pytest.raises(TypeError, match="Old is an env of the old `gym` package.*shimmy"):
        inline(Old())


def test_an_old_base_class_is_no_fault_if_all_else_is_gymnasium_s(old_gym):
    class Both(Counter, old_gym.Env):
        pass

    assert inline(Both).episodes(1).returns == 3
