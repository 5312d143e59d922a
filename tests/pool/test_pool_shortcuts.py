"""Every shortcut gives the very bits of the general way, which gives those of a plain loop."""

import _thread
import platform
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from pool_envs import contents, inline, same, stories
from shortcut_cases import Case, Uncompiled, Walk, check_against_a_plain_loop

import nbrollout as nbr
from nbrollout.core import shortcuts
from nbrollout.core.shortcuts import SwitchOff
from nbrollout.core.spaces import leaves_of
from nbrollout.data.fragment import Fragments
from nbrollout.engines.base import InPlaceCall
from nbrollout.engines.litert.graph import LiteGraph

SHORT_NAMES = {
    "place": shortcuts.IN_PLACE.name,
    "stepper": shortcuts.COMPILED_STEPPER.name,
    "loop": shortcuts.COMPILED_LOOP.name,
    "network": shortcuts.COMPILED_NETWORK.name,
    "ahead": shortcuts.NOISE_AHEAD.name,
    "evaluate": shortcuts.COMPILED_EVALUATE.name,
    "groups": shortcuts.ENV_GROUPS.name,
    "reused": shortcuts.REUSED_INTERPRETER.name,
}
EVERY_NAME = tuple(shortcut.name for shortcut in shortcuts.ALL)
BOX = spaces.Box(-1, 2, (2,))
FROM_MINUS_ONE = spaces.Discrete(4, start=-1)
TWO_PARTS = spaces.MultiDiscrete([3, 2], start=[1, 0])
WIDE = ((64, "tanh"), (83, "relu"))
NARROW = ((1, None), (19, "relu"))

CASES = {
    "NumPy, many envs": Case("groups", is_keras=False, num_envs=45, critic="separate", mask=True),
    "NumPy, Gaussian": Case("", "Gaussian", BOX, is_keras=False, normalize=True, dtype=np.float64),
    "logits": Case("place reused groups", hidden=WIDE, num_envs=41, critic="separate", dtype=np.float64),
    "softmax": Case("place reused", last="softmax", actions=FROM_MINUS_ONE, mask=True, dtype=np.uint8, num_envs=1),
    "two parts": Case("place reused", actions=TWO_PARTS, normalize=True, hidden=NARROW),
    "Gaussian": Case("place reused", "Gaussian", BOX, last="tanh", critic="separate"),
    "squashed": Case("place reused", "SquashedGaussian", BOX, width=4, normalize=True),
    "deterministic Box": Case("place reused", "Deterministic", BOX, is_dict=True),
    "switches": Case("place reused", "Hybrid", spaces.MultiBinary(2), width=2),
    "game": Case("place reused", mask=True, stepper="game"),
    "batched": Case("place reused", "EpsilonGreedy", stepper="batched"),
    "own critic, state": Case("stepper loop", critic="own", state=True, normalize=True, is_compiled=True),
    "compiled logits": Case("stepper place loop evaluate reused", hidden=WIDE, critic="separate", is_compiled=True),
    "compiled softmax": Case("stepper loop place evaluate reused", last="softmax", normalize=True, is_compiled=True),
    "compiled elu": Case("stepper loop", hidden=((7, "elu"),), is_compiled=True),
    "compiled start": Case(
        "stepper loop place evaluate reused", actions=FROM_MINUS_ONE, dtype=np.uint8, is_compiled=True
    ),
    "compiled epsilon": Case("stepper loop place evaluate reused", "EpsilonGreedy", mask=True, is_compiled=True),
    "compiled mask": Case("stepper loop evaluate", mask=True, is_keras=False, is_compiled=True),
    "compiled greedy": Case("stepper loop evaluate", "Deterministic", is_keras=False, is_compiled=True),
    "compiled two parts": Case("stepper loop", actions=TWO_PARTS, is_keras=False, is_compiled=True),
    "compiled Box": Case("stepper loop", "Gaussian", BOX, is_keras=False, dtype=np.float64, is_compiled=True),
    "compiled squashed": Case("stepper loop place reused", "SquashedGaussian", BOX, width=4, is_compiled=True),
    "compiled persistent": Case("stepper loop place reused", "Gaussian", BOX, persistence=0.8, is_compiled=True),
    "compiled bare Box": Case("stepper loop", "Deterministic", BOX, is_keras=False, is_compiled=True),
    "compiled switches": Case(
        "stepper loop", "Hybrid", spaces.MultiBinary(2), width=2, is_keras=False, is_compiled=True
    ),
}


def as_parameter(name):
    case = CASES[name]
    return pytest.param(name, marks=pytest.mark.slow if case.is_keras or case.is_compiled else ())


@pytest.fixture(autouse=True)
def all_shortcuts_on():
    SwitchOff().run()
    yield
    SwitchOff().run()


def everything_from(pool, seed, is_long):
    """The results of a seeded schedule of calls, with new weights before each."""
    rng = np.random.default_rng(seed)
    policy = pool.policy
    size = len(policy.get_flat())
    steps_before = pool.workers[0].steps
    # More noise is drawn after 512 steps. So long a call would make this test slow if every case had it.
    longest = 530 if is_long else 20
    results = []
    pool.reset(seed=seed)
    # A call of the same length as the last one writes over that one's arrays.
    for steps in (1, 1, *[rng.integers(4, 18)] * 2, longest, 3):
        policy.set_flat(rng.normal(0, 0.2, size))
        batch = pool.collect(steps)
        assert all(part.flags.writeable for part in leaves_of(contents(batch)))
        results += [contents(batch), batch.infos[-1]]
    candidates = rng.normal(0, 0.3, (7, size))
    # With weights this small, the outputs are equal, or differ only by rounding.
    candidates[:3] *= np.array([[0], [1e-9], [1e-4]])
    # Huge weights would rightly get an error for an infinite spread, or for no legal action with any chance.
    if not isinstance(policy.action_space, spaces.Box) and not policy.mask:
        candidates[3] *= 1e3
    for deterministic in (False, True):
        episodes = pool.episodes(4, seed=seed, deterministic=deterministic)
        results += [stories(episodes), [episode.extras for episode in episodes]]
        results.append(pool.evaluate(candidates, episodes=3, seed=seed, deterministic=deterministic, max_steps=10))
    return [*results, pool.workers[0].steps - steps_before]


@pytest.mark.filterwarnings("error:This CompiledEnv")
@pytest.mark.parametrize("name", [as_parameter(name) for name in CASES])
def test_no_shortcut_changes_the_data(name):
    case = CASES[name]
    seed = list(CASES).index(name)
    is_long = name in ("softmax", "Gaussian", "compiled logits")
    policy = case.policy()
    with inline(case.factory(), policy, num_envs=case.num_envs) as pool:
        quick = everything_from(pool, seed, is_long)
        assert pool.compiled == case.is_compiled
        taken = SwitchOff(EVERY_NAME).run()
        general = everything_from(pool, seed, is_long)
        assert SwitchOff().run() == set()
        assert same(quick, general)

        expected = {SHORT_NAMES[word] for word in case.takes.split()} | {shortcuts.COMPACT_MESSAGES.name}
        if case.is_keras:
            expected.add(shortcuts.WATCHED_MODEL.name)
        if case.is_compiled and shortcuts.IN_PLACE.name in expected:
            expected.add(shortcuts.COMPILED_NETWORK.name)
        if case.head != "Deterministic" and case.stepper is None:
            expected.add(shortcuts.NOISE_AHEAD.name)
        if platform.machine() not in ("x86_64", "AMD64"):  # LiteRT may round otherwise than these two.
            expected -= {shortcuts.REUSED_INTERPRETER.name, shortcuts.COMPILED_NETWORK.name} - taken
        assert taken == expected

        # Each shortcut falls back on the next, so those must be right by themselves too.
        for without in taken & set(SHORT_NAMES.values()):
            SwitchOff((without,)).run()
            assert same(everything_from(pool, seed, is_long), general), without
            assert without not in SwitchOff().run()

        if case.stepper is None and not case.persistence:  # test_pool_persistence.py has a plain loop for that.
            pool.reset(seed=seed)
            check_against_a_plain_loop(case, policy, pool.collect(20), seed)


@pytest.mark.parametrize("seed", range(3))
def test_noise_that_was_drawn_ahead_is_not_missed_after_another_policy_or_another_way_of_stepping(seed):
    net = nbr.NumpyMLP([4, 2], seed=0)
    policies = [nbr.Categorical(net), nbr.Categorical(net), nbr.EpsilonGreedy(net, 0.5), None, nbr.Deterministic(net)]

    def batches(*off):
        SwitchOff(off).run()
        rng = np.random.default_rng(seed)
        found = []
        # From 16 steps on, so many envs go in groups, which draw no noise ahead.
        with inline("CartPole-v1", policies[0], num_envs=3 if seed else 42) as pool:
            for _ in range(16):
                if rng.random() < 0.5:
                    pool.policy = policies[rng.integers(len(policies))]
                found.append(contents(pool.collect(rng.choice([1, 1, 5, 17, 340 if seed else 2]))))
        return found, shortcuts.NOISE_AHEAD.uses

    quick, uses = batches()
    general, general_uses = batches(shortcuts.NOISE_AHEAD.name)
    assert uses > 0 and general_uses == 0
    assert same(quick, general)


@pytest.mark.slow
def test_calls_of_one_length_on_compiled_envs_give_the_data_of_one_long_call_on_any_thread():
    case = CASES["compiled mask"]
    policy = case.policy()
    with inline(case.factory(), policy) as pool:
        pool.reset(seed=0)
        whole = pool.collect(60)
        pool.reset(seed=0)
        parts = []
        for _ in range(4):
            with ThreadPoolExecutor(1) as thread:
                parts.append(thread.submit(pool.collect, 15).result())
        assert pool.compiled
    for name in ("observations", "next_observations", "actions", "rewards", "terminated", "truncated", "first"):
        assert same(np.concatenate([getattr(each, name) for each in parts]), getattr(whole, name)), name
    for name, expected in whole.extras.items():
        assert same(np.concatenate([each.extras[name] for each in parts]), expected), name
    assert len(whole.episode_returns) > 0
    assert same(np.concatenate([each.episode_returns for each in parts]), whole.episode_returns)


class Spoilt(Walk):
    """From its twentieth step on, it shows `odd`."""

    age: int = 0
    odd: float = 1.0

    def push(self, action):
        self.age += 1
        return action

    def observe(self, out):
        out[:] = self.odd if self.age >= 20 else self.place


def spoilt_pool(policy, odd, *, is_compiled):
    def make():
        env = Spoilt(spaces.Discrete(5), np.float32)
        env.odd = odd
        return env if is_compiled else Uncompiled(env)

    return inline(make, policy)


@pytest.mark.slow
@pytest.mark.parametrize("is_compiled", [False, True])
def test_nan_or_a_ruled_out_action_in_the_middle_of_a_call_is_treated_as_in_the_general_way(is_compiled):
    policy = Case("", hidden=()).policy()
    policy.net.set_weights([np.tile(np.float32([-100, 0, 0, 0, 0]), (3, 1)), np.zeros(5)])
    quick_way = shortcuts.COMPILED_LOOP if is_compiled else shortcuts.IN_PLACE
    errors = []
    batches = []
    for names in (EVERY_NAME, ()):
        SwitchOff(names).run()
        with spoilt_pool(policy, np.nan, is_compiled=is_compiled) as pool:
            with pytest.raises(nbr.WorkerError, match=r"(?s)at step 20.*observation holds NaN") as caught:
                pool.collect(40)
            errors.append(str(caught.value))
            assert bool(quick_way.uses) == quick_way.is_on
            pool.set_attr("odd", 1e37)  # The first logit now overflows to minus infinity.
            pool.set_attr("age", 0)
            batches.append(pool.collect(40))
    assert errors[0] == errors[1]
    assert same(*map(contents, batches))
    assert set(batches[1].actions[20:].flat) == {1, 2, 3, 4}


@pytest.mark.slow
def test_a_single_output_that_is_the_action_itself_is_not_taken_for_a_score():
    case = Case("", "Deterministic", hidden=(), width=1, is_keras=False, is_compiled=True)
    with inline(case.factory(), case.policy()) as pool:
        always = [[0, 0, 0, action] for action in range(5)]
        returns = pool.evaluate(always, seed=0)
        assert (np.diff(returns) > 0).all()


def broken(*arguments):
    raise RuntimeError("A new release has changed this.")


def in_the_wrong_place(graph, network, rows):
    return InPlaceCall(lambda: None, np.zeros((rows, 3), np.float32), np.zeros((rows, 5), np.float32))


@pytest.mark.slow
def test_the_workers_report_their_plan_and_a_shortcut_that_fails_costs_only_speed(monkeypatch):
    case = CASES["compiled logits"]
    policy = case.policy()
    with inline(case.factory(), policy) as pool:

        def plan_for(steps):
            pool.reset(seed=0)
            batch = pool.collect(steps)
            (plan,) = pool._core.compilation.plans
            assert pool.compiled == (plan.stepper == "compiled")
            return plan, contents(batch)

        assert str(plan_for(1)[0]).endswith("The loop isn't compiled, because the run is too short.")
        plan, expected = plan_for(30)
        assert str(plan) == "The compiled stepper and the in-place head actor run in the compiled loop."

        for fault in (broken, in_the_wrong_place):
            with monkeypatch.context() as patch:
                patch.setattr(LiteGraph, "in_place", fault)
                plan, found = plan_for(30)
            assert plan[:3] == ("compiled", "head", "compiled")
            assert same(found, expected)

        for fault in (broken, lambda self, frames: object()):
            with monkeypatch.context() as patch:
                patch.setattr(Fragments, "to_plain", fault)
                assert same(plan_for(30)[1], expected)

        SwitchOff((shortcuts.COMPILED_STEPPER.name,)).run()
        assert plan_for(30)[0][:3] == ("serial", "in-place head", "Python")
        SwitchOff().run()
        assert plan_for(30)[0].stepper == "compiled"

    monkeypatch.setattr("nbrollout.envs.compiled.translator.acting.compiled", broken)
    with inline(case.factory(), policy) as pool:
        plan, found = plan_for(30)
        assert plan[:3] == ("compiled", "in-place head", "Python") and "A new release" in str(plan)
        assert same(found, expected)


def switch_off(pool, names=()):
    """Switches the notebook and every worker process, and returns the shortcuts that any of them has taken."""
    supervisor = pool._core.supervisor
    tasks = dict.fromkeys(range(supervisor.size), SwitchOff(names))
    return SwitchOff(names).run().union(*supervisor.call("switch", lambda: supervisor.run(tasks)))


@pytest.mark.slow
def test_worker_processes_give_the_same_data_and_survive_stop_and_a_kill():
    case = Case("", hidden=WIDE)
    policy = case.policy()
    candidates = np.random.default_rng(0).normal(0, 0.3, (9, len(policy.get_flat())))

    def results():
        pool.reset(seed=0)
        batches = [contents(batch) for _, batch in zip(range(3), pool.stream(50))]
        return batches, pool.evaluate(candidates, seed=0)

    with inline(case.factory(), policy, backend="spawn", num_workers=2) as pool:
        switch_off(pool, EVERY_NAME)
        general = results()
        assert switch_off(pool) == set()
        assert same(results(), general)
        taken = switch_off(pool)
        assert taken >= {shortcuts.IN_PLACE.name, shortcuts.COMPACT_MESSAGES.name}
        assert (shortcuts.SHARED_CANDIDATES.name in taken) == (sys.platform == "linux")

        pids = [worker.pid for worker in pool.workers]
        threading.Timer(0.5, _thread.interrupt_main).start()
        with pytest.raises(KeyboardInterrupt):
            pool.collect(200_000)
        assert pool.collect(20).first[0].all()
        assert [worker.pid for worker in pool.workers] == pids
        psutil.Process(pids[0]).kill()
        with pytest.warns(nbr.WorkerWarning):
            assert same(results(), general)
