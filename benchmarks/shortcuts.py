"""What each shortcut gains: the same call on the same pool, with that shortcut and without. All others stay on."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import nbrollout as nbr
from benchmarks import setups
from benchmarks.harness import Row, race, seconds
from nbrollout.core import shortcuts
from nbrollout.core.shortcuts import Shortcut, SwitchOff
from nbrollout.runtime import resources

WORTH_KEEPING = 1.1
"""A shortcut that gains less than this, on the work that suits it best, should be deleted."""
SECONDS_PER_TURN = 0.2
POPULATION = 100


def switch_off(pool: nbr.RolloutPool, names: tuple[str, ...]) -> set[str]:
    """Switches the notebook and every worker, and returns the shortcuts that they have taken since the last time."""
    supervisor = pool._core.supervisor
    tasks = dict.fromkeys(range(supervisor.size), SwitchOff(names))
    in_workers = supervisor.call("switch", lambda: list(supervisor.run(tasks)))
    return SwitchOff(names).run().union(*in_workers)


def compare(
    pool: nbr.RolloutPool,
    work: str,
    call: Callable[[], Any],
    measured: Sequence[Shortcut],
    *,
    quick: bool,
    before: Callable[[], Any] = lambda: None,
    before_turn: Callable[[], Any] = lambda: None,
) -> Iterator[Row]:
    """A row for each of the `measured` shortcuts. `before` runs ahead of each call, and isn't timed."""

    def milliseconds(shortcut: Shortcut, *, is_on: bool) -> float:
        switch_off(pool, () if is_on else (shortcut.name,))
        before_turn()
        times: list[float] = []
        end = time.perf_counter() + SECONDS_PER_TURN
        while time.perf_counter() < end or len(times) < 2:
            before()
            times.append(seconds(call))
        was_taken = shortcut.name in switch_off(pool, ())
        if was_taken != is_on:
            raise RuntimeError(f"For {work}, the switch doesn't decide whether the {shortcut.name} is taken.")
        # The first call may have had to load or compile what the other way doesn't use.
        return 1000 * statistics.median(times[1:])

    for _ in range(3):
        before()
        call()
    for shortcut in measured:
        contenders = {
            "with": partial(milliseconds, shortcut, is_on=True),
            "without": partial(milliseconds, shortcut, is_on=False),
        }
        ours, theirs = race(contenders, 1 if quick else 15).values()
        yield Row(f"{shortcut.name}: {work}", "ms", ours, "without it", theirs, theirs / ours, WORTH_KEEPING)


def collecting(
    *measured: Shortcut, envs: int, steps: int, is_compiled: bool, quick: bool, pause: float = 0
) -> Iterator[Row]:
    """Each turn comes after a `pause`, in seconds."""
    net = setups.mlp(4, 64, 2)
    env = nbr.compiled("CartPole-v1") if is_compiled else "CartPole-v1"
    work = f"`collect({steps})` of {envs} {'compiled ' if is_compiled else ''}CartPoles, with new weights"
    with nbr.RolloutPool(env, nbr.Categorical(net), num_envs=envs, seed=0) as pool:
        call = partial(pool.collect, steps)
        nudge = partial(setups.nudge, net)
        yield from compare(
            pool, work, call, measured, quick=quick, before=nudge, before_turn=partial(time.sleep, pause)
        )


def evaluating(quick: bool) -> Iterator[Row]:
    import keras

    keras.utils.set_random_seed(0)
    policy = nbr.Categorical(setups.mlp(4, 64, 2))
    noise = np.random.default_rng(0).normal(size=(POPULATION, len(policy.get_flat()))).astype(np.float32)
    with nbr.RolloutPool(nbr.compiled("CartPole-v1"), policy, seed=0) as pool:
        work = f"`evaluate` of {POPULATION} untrained candidates on compiled CartPole"
        measured = shortcuts.COMPILED_EVALUATE, shortcuts.SHARED_CANDIDATES, shortcuts.COMPACT_MESSAGES
        yield from compare(pool, work, partial(pool.evaluate, policy.get_flat() + noise, seed=0), measured, quick=quick)

        nbr.learn.cem(pool, generations=2 if quick else 15, progress=False)
        work = f"`evaluate` of {POPULATION} trained candidates on compiled CartPole"
        call = partial(pool.evaluate, policy.get_flat() + 0.1 * noise, seed=0)
        yield from compare(pool, work, call, [shortcuts.COMPILED_EVALUATE], quick=quick)


def training(quick: bool) -> Iterator[Row]:
    from nbrollout.learn.parts import loops

    with nbr.RolloutPool(nbr.compiled("CartPole-v1"), num_envs=16, seed=0) as pool:

        def renew() -> None:
            pool.policy = nbr.Categorical(setups.mlp(4, 64, 2))

        call = partial(nbr.learn.ppo, pool, total_steps=40_960, progress=False)
        work = "`ppo` for 40,960 steps of compiled CartPole, on a second network"
        yield from compare(pool, work, call, [shortcuts.REUSED_TRACES], quick=quick, before=renew)

    with nbr.RolloutPool(nbr.compiled("Pendulum-v1"), nbr.SquashedGaussian(setups.mlp(3, 64, 2)), seed=0) as pool:
        critics = [nbr.learn.make_critic(pool, with_actions=True, hidden=(64, 64), activation="relu") for _ in range(2)]
        steps = 512 if quick else 4096
        call = partial(nbr.learn.sac, pool, total_steps=steps, critics=critics, learning_starts=128, progress=False)
        work = f"`sac` for {steps:,} steps of compiled Pendulum, once compiled"
        # A step is rewritten only as it is compiled, which the first call of each turn then does.
        yield from compare(pool, work, call, [shortcuts.REWRITTEN_STEP], quick=quick, before_turn=loops._kept.clear)


def rows(quick: bool) -> Iterator[Row]:
    per_call = shortcuts.COMPACT_MESSAGES, shortcuts.REUSED_INTERPRETER, shortcuts.WATCHED_MODEL
    yield from collecting(*per_call, envs=8, steps=1, is_compiled=False, quick=quick)
    if sys.platform == "linux" and 1 < len(os.sched_getaffinity(0)) == min(resources.cpus(), 8):
        # After calls that have long kept all CPUs busy, Linux spreads the workers by itself.
        yield from collecting(shortcuts.OWN_CPU, envs=8, steps=1, is_compiled=False, quick=quick, pause=0.2)
    yield from collecting(shortcuts.ENV_GROUPS, envs=640, steps=16 if quick else 128, is_compiled=False, quick=quick)
    compiled = shortcuts.COMPILED_STEPPER, shortcuts.COMPILED_LOOP, shortcuts.IN_PLACE, shortcuts.COMPILED_NETWORK
    yield from collecting(*compiled, envs=8, steps=128, is_compiled=True, quick=quick)
    yield from collecting(shortcuts.NOISE_AHEAD, envs=1024, steps=8, is_compiled=True, quick=quick)
    yield from evaluating(quick)
    yield from training(quick)
