"""The shorter loop for a dense `Categorical` head, against the general one."""

import _thread
import threading

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from pool_envs import contents, inline, same

import nbrollout as nbr
from nbrollout.rollout import dense_loop


class Wanders(gym.Env):
    """Its observations depend on its actions. From the step `odd_at` on, they hold `odd`."""

    action_space = spaces.Discrete(5)
    odd, odd_at, age = 0.0, 10**9, 0

    def __init__(self, dtype=np.float32):
        self.observation_space = spaces.Box(0, 9, (3,), dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observed(0), {}

    def step(self, action):
        self.age += 1
        return self.observed(action), float(action), self.np_random.random() < 0.1, False, {"type": type(action)}

    def observed(self, action):
        space = self.observation_space
        values = self.np_random.uniform(0, 5, space.shape) + action
        return np.full(space.shape, self.odd if self.age >= self.odd_at else values, space.dtype)


def head(width=3, actions=5, **options):
    import keras

    layers = [keras.Input((width,)), keras.layers.Dense(18, "relu"), keras.layers.Dense(actions)]
    return nbr.Categorical(keras.Sequential(layers), **options)


@pytest.fixture
def generally(monkeypatch):
    """Makes a call with the general loop."""

    def call(function, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(dense_loop, "can_run", lambda *_: False)
            return function(*arguments)

    return call


@pytest.fixture
def reached(monkeypatch):
    """The steps that the shorter loop has got to."""
    steps, run = [], dense_loop._run_while_finite
    monkeypatch.setattr(dense_loop, "_run_while_finite", lambda *args: steps.append(run(*args)) or steps[-1])
    return steps


@pytest.mark.parametrize(("dtype", "envs"), [(np.float32, 1), (np.float64, 45), (np.uint8, 4)])
def test_it_gives_the_data_of_the_general_loop(dtype, envs, generally, reached):
    policy, sizes = head(critic=nbr.NumpyMLP([3, 1], seed=1)), (16, 1, 37, 600, 17)
    with (
        inline(lambda: Wanders(dtype), policy, num_envs=envs) as ours,
        inline(lambda: Wanders(dtype), policy, num_envs=envs) as theirs,
    ):
        for steps in sizes:
            batch, expected = ours.collect(steps), generally(theirs.collect, steps)
            assert same(contents(batch), contents(expected)) and batch.infos == expected.infos
            policy.set_flat(0.8 * policy.get_flat())
        assert ours.workers[0].steps == theirs.workers[0].steps
    assert set(sizes) - set(reached) == {1}


def test_nan_in_the_middle_of_a_call_gets_the_same_error_and_the_pool_goes_on(generally, reached):
    policy, errors = head(), []
    for call in (generally, lambda function, steps: function(steps)):
        with inline(Wanders, policy) as pool:
            pool.set_attr("odd", np.nan), pool.set_attr("odd_at", 20)
            with pytest.raises(nbr.WorkerError, match=r"(?s)at step 20.*observation holds NaN") as caught:
                call(pool.collect, 40)
            errors.append(str(caught.value))
            pool.set_attr("odd", 1.0)
            assert np.isfinite(pool.collect(3).extras["log_probs"]).all()
    assert errors[0] == errors[1] and reached[-1] == 20


def test_an_action_that_is_ruled_out_in_the_middle_of_a_call_is_never_taken(generally, reached):
    import keras

    policy = nbr.Categorical(keras.Sequential([keras.Input((3,)), keras.layers.Dense(5)]))
    policy.net.set_weights([np.tile(np.float32([-100, 0, 0, 0, 0]), (3, 1)), np.zeros(5)])
    with inline(Wanders, policy) as ours, inline(Wanders, policy) as theirs:
        for pool in (ours, theirs):
            pool.set_attr("odd", 1e37), pool.set_attr("odd_at", 20)  # The first logit overflows to minus infinity.
        batch = ours.collect(40)
        assert same(contents(batch), contents(generally(theirs.collect, 40)))
    assert reached[-1] == 20 and set(batch.actions[20:].flat) == {1, 2, 3, 4}


@pytest.mark.slow
def test_workers_give_the_same_data_in_a_stream_and_survive_stop_and_a_kill(generally):
    policy = head(4, 2)
    with inline("CartPole-v1", policy) as theirs, inline("CartPole-v1", policy, backend="spawn", num_workers=2) as pool:
        for _, batch in zip(range(3), pool.stream(50)):
            assert same(contents(batch), contents(generally(theirs.collect, 50)))
        pids = [worker.pid for worker in pool.workers]
        threading.Timer(0.5, _thread.interrupt_main).start()
        with pytest.raises(KeyboardInterrupt):
            pool.collect(500_000)
        assert pool.collect(20).first[0].all() and [worker.pid for worker in pool.workers] == pids
        psutil.Process(pids[0]).kill()
        with pytest.warns(nbr.WorkerWarning):
            pool.reset(seed=0)
        theirs.reset(seed=0)
        assert same(contents(pool.collect(50)), contents(generally(theirs.collect, 50)))
