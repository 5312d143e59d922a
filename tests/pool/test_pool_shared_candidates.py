"""`evaluate`'s candidates give the same returns whether they reach the workers in shared memory or in messages."""

import _thread
import threading

import gymnasium as gym
import numpy as np
import psutil
import pytest
from pool_envs import inline
from support.marks import linux_only

import nbrollout as nbr
from nbrollout.platform import system
from nbrollout.rollout import shared_candidates

pytestmark = [pytest.mark.slow, linux_only]

POLICY = nbr.Categorical(nbr.NumpyMLP([4, 64, 2], seed=0))
OPTIONS = {"episodes": 3, "seed": 0, "max_steps": 40}


def candidates(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, len(POLICY.get_flat())))


def expected(rows):
    with inline("CartPole-v1", POLICY) as pool:
        return pool.evaluate(rows, **OPTIONS)


def mappings(pid=None):
    return sum("memfd:nbrollout" in each.path for each in psutil.Process(pid).memory_maps(grouped=False))


def test_any_array_gives_the_returns_of_messages_and_closing_frees_the_memory(monkeypatch):
    rows, before = candidates(90), mappings()
    frozen = np.asfortranarray(rows[:70], np.float32)
    frozen.flags.writeable = False
    with nbr.RolloutPool("CartPole-v1", POLICY, num_workers=2) as pool:
        for each in (rows[:2], rows, frozen, rows[::-2], (3 * rows).astype(int), rows[:41].tolist()):
            np.testing.assert_array_equal(pool.evaluate(each, **OPTIONS), expected(each))
            assert [mappings(worker.pid) for worker in pool.workers] == [len(each) > 2] * 2
        monkeypatch.setattr(shared_candidates, "MAX_BYTES", rows.nbytes // 3)
        monkeypatch.delattr(shared_candidates.SharedCandidates, "put")
        np.testing.assert_array_equal(pool.evaluate(rows, **OPTIONS), expected(rows))
    assert mappings() <= before


@pytest.mark.filterwarnings("ignore:worker 1")
def test_a_call_after_an_interrupt_or_a_death_reads_its_own_candidates():
    first, later = candidates(2000), [candidates(60, seed) for seed in range(1, 7)]
    with nbr.RolloutPool("CartPole-v1", POLICY, num_workers=2) as pool:
        for number, rows in enumerate(later):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.1 + 0.02 * number, _thread.interrupt_main).start()
                pool.evaluate(first, episodes=500)
            if number == 3:
                psutil.Process(pool.workers[1].pid).kill()
            np.testing.assert_array_equal(pool.evaluate(rows, **OPTIONS), expected(rows))
        assert pool.workers[1].restarts and mappings(pool.workers[1].pid) == 1


@pytest.mark.parametrize("missing", ["the system's support", "a worker's access"])
def test_without_shared_memory_they_are_sent(monkeypatch, missing):
    def refuse(*_):
        raise PermissionError("Permission denied")

    def make():
        from nbrollout.platform import system

        system.reopen = refuse if missing == "a worker's access" else system.reopen
        return gym.make("CartPole-v1")

    if missing == "the system's support":
        monkeypatch.setattr(system, "nameless_file", refuse)
    with nbr.RolloutPool(make, POLICY, num_workers=1) as pool:
        np.testing.assert_array_equal(pool.evaluate(candidates(60), **OPTIONS), expected(candidates(60)))
        assert not mappings(pool.workers[0].pid)
