"""A user's compiled env gives the data of the same class in Python, with every feature of a pool."""

import _thread
import os
import signal
import sys
import threading
from functools import partial

import numpy as np
import psutil
import pytest
from compiled_envs import Corridor, Maze, assert_same_batches, assert_same_episodes, in_python, inline, maze_policy
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import nbrollout as nbr

pytest.importorskip("numba")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:This CompiledEnv")]


def test_by_itself_it_is_an_ordinary_env():
    check_env(Corridor(length=7), skip_render_check=True)
    env, other = Maze(), Maze()
    env.reset(seed=0)
    assert env.grid.any() and not other.grid.any() and not Maze.grid.any() and not Maze.place.any()
    assert Corridor(length=np.int32(4)).length == 4
    with pytest.raises(TypeError, match="no field 'size'. It has length, position"):
        Corridor(size=3)
    with pytest.raises(ValueError, match="action 0 is not in Discrete"):
        env.step(0)


def test_the_data_is_python_s_however_the_steps_are_cut():
    policy = maze_policy(critic=nbr.NumpyMLP([16, 1], seed=1), normalize=nbr.RunningNorm())
    with inline(Maze, policy) as ours, inline(in_python(Maze), policy) as theirs:
        assert ours.compiled and not theirs.compiled
        for steps in [*np.random.default_rng(0).integers(1, 90, 8), 1, 1200]:
            assert_same_batches(batch := ours.collect(steps), theirs.collect(steps))
            policy.normalize.update(batch)
        assert batch.terminated.any() and (batch.extras["mask"] != batch.extras["next_mask"]).any()
        assert_same_episodes(ours.episodes(40, seed=3), theirs.episodes(40, seed=3))
        ours.reset(seed=4), theirs.reset(seed=4)
        for _, one, other in zip(range(3), ours.stream(9), theirs.stream(9)):
            assert_same_batches(one, other)


def test_attributes_are_read_and_set_between_calls():
    with inline(Corridor, num_envs=3) as ours, inline(in_python(Corridor), num_envs=3) as theirs:
        for change in (
            lambda pool: pool.set_attr("length", [3, np.int8(5), 7.0]),
            lambda pool: pool.set_attr("length", 2.5),
            lambda pool: pool.call("jump", 2),
            lambda pool: pool.call_everywhere("jump", 1),
            lambda pool: pool.set_attr("max_episode_steps", 4),
            lambda pool: pool.reset(),
        ):
            assert_same_batches(ours.collect(33), theirs.collect(33))
            assert ours.get_attr("position") == theirs.get_attr("position")
            change(ours), change(theirs)
            assert ours.compiled
        with pytest.warns(nbr.WorkerWarning, match="field length holds 1180591620717411303424"):
            ours.set_attr("length", 2**70)
        theirs.set_attr("length", 2**70)
        assert not ours.compiled
        assert_same_batches(ours.collect(33), theirs.collect(33))
        ours.set_attr("length", 3), theirs.set_attr("length", 3)
        assert ours.compiled
        assert_same_batches(ours.collect(33), theirs.collect(33))
        (episode,) = ours.episodes(1, render=True)
        assert episode.frames[:, 0, 0, 0].tolist() == episode.observations.ravel().tolist()


class Drift(nbr.CompiledEnv):
    observation_space, max_episode_steps = spaces.Box(-np.inf, np.inf, (2,), np.float64), 9
    x: float = 0.0

    def __init__(self, action_space):
        self.action_space = action_space

    def start(self, rng):
        self.x = rng.uniform(-1, 1)

    def advance(self, action, rng):
        self.x += 0.1 * action[0] - action[1] ** 3
        return -(self.x**2), abs(self.x) > 3

    def observe(self, out):
        out[0] = self.x


@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([3, 2]), spaces.MultiBinary(2)])
def test_other_action_spaces(space):
    with inline(Drift(space)) as ours, inline(in_python(lambda: Drift(space))) as theirs:
        assert ours.compiled
        assert_same_batches(ours.collect(500), theirs.collect(500))


def test_a_recurrent_policy_and_a_learner():
    from keras import Input, Model, layers

    seen, state = Input((1,)), Input((3,))
    output, (new_state,) = layers.GRUCell(3)(seen, [state])
    policy = nbr.Categorical(Model([seen, state], [layers.Dense(2)(output), new_state]), state=np.zeros(3))
    with inline(Corridor(length=3), policy) as ours, inline(in_python(lambda: Corridor(length=3)), policy) as theirs:
        assert_same_batches(ours.collect(60), theirs.collect(60))
        nbr.learn.ppo(ours, total_steps=3000, batch_size=300, learning_rate=0.03, jit_compile=False, progress=False)
        assert ours.episodes(10, deterministic=True).lengths.max() <= 3


def test_the_compiled_loop_reports_nan_and_errors_as_the_ordinary_one_does():
    import keras

    class Faulty(Corridor):
        age: int = 0
        raises: bool = False

        def advance(self, action, rng):
            self.age += 1 + action
            if self.raises and self.age > 2000:
                raise ValueError("Too old.")
            return float(self.age > 50), False

        def observe(self, out):
            out[0] = np.nan if self.age > 100 and not self.raises else 1.0

    policy = nbr.Categorical(keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)]))
    for make, text in ((Faulty, "observation holds NaN"), (lambda: Faulty(raises=True), 'ValueError."Too old')):
        errors = []
        for env in (make, in_python(make)):
            with inline(env, policy) as pool, pytest.raises(nbr.WorkerError, match=text) as caught:
                for _ in range(30):
                    pool.collect(100)
            errors.append(str(caught.value).splitlines()[0])
        assert errors[0] == errors[1]


@pytest.mark.parametrize("call", ["collect", "evaluate"])
def test_timeout_and_stop_end_the_compiled_loops(call):
    import keras

    class Slow(Corridor):
        max_episode_steps = 10**8
        hangs_at: int = -1
        age: int = 0
        total: float = 0.0

        def advance(self, action, rng):
            self.age += 1
            for _ in range(20_000):
                self.total += rng.random()
            while self.age == self.hangs_at:
                self.total += rng.random()
            return 0.0, False

    policy = nbr.Categorical(keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)]))
    with nbr.RolloutPool(Slow, policy, num_envs=1, timeout=1) as pool:
        run = partial(pool.collect, 10**6) if call == "collect" else partial(pool.evaluate, [policy.get_flat()])
        pool.evaluate([policy.get_flat()], max_steps=2)
        pid, timer = pool.workers[0].pid, threading.Timer(1.5, _thread.interrupt_main)
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            run()
        assert pool.collect(5).steps == 5 and pool.workers[0].pid == pid
        pool.set_attr("age", 0), pool.set_attr("hangs_at", 30)
        with pytest.raises(nbr.WorkerError, match="the compiled methods of Slow"):
            run()


@pytest.mark.parametrize("backend", ["spawn", "thread"])
def test_workers_give_the_same_data_and_are_replaced(backend):
    with nbr.RolloutPool(Corridor, num_envs=5, num_workers=2, seed=0, backend=backend) as ours, inline(Corridor) as one:
        assert ours.compiled
        assert_same_batches(ours.collect(300), one.collect(300))
        if backend == "spawn":
            ours.set_attr("length", 4)
            psutil.Process(ours.workers[0].pid).send_signal(getattr(signal, "SIGKILL", signal.SIGTERM))
            with pytest.warns(nbr.WorkerWarning, match="worker 0"):
                assert ours.collect(300).next_observations[50:].max() == 4
            assert ours.compiled and os.getpid() not in [worker.pid for worker in ours.workers]


def test_a_pool_that_compiles_nothing_never_imports_numba():
    def policy(observations):
        return np.zeros(len(observations), int), {"has_numba": np.full(len(observations), "numba" in sys.modules)}

    with nbr.RolloutPool("CartPole-v1", policy, num_workers=1) as pool:
        assert not pool.collect(1).extras["has_numba"].any()
