import inspect
import itertools
import multiprocessing
import time

import numpy as np
import psutil
import pytest
from course_files import NOTEBOOKS, cells

import nbrollout as nbr

pytest.importorskip("IPython")

import labkit
from labkit import solutions
from labkit.contained import Ending, in_child
from labkit.exercises import CHECKS

EXERCISES = {
    cell["id"].removeprefix("exercise-").replace("-", "_"): cell["source"]
    for path in NOTEBOOKS
    for cell in cells(path)
    if "exercise" in cell["metadata"].get("tags", ())
}


def backwards(errors, cut, decay):
    rows = itertools.accumulate(
        zip(errors[::-1], cut[::-1]), lambda later, row: row[0] + decay * ~row[1] * later, initial=0
    )
    return np.array(list(rows)[:0:-1])


def timed(pool, steps, clock):
    began = clock()
    pool.collect(steps)
    return clock() - began


# Each answer is what a student writes in place of the dots. None marks one that is right.
SUMS = "np.array([sum({} for k in range(t, len(rewards))) for t in range(len(rewards))])"
TOP = "(e := candidates[np.argsort(-returns)[:count]])"
CLIP = "tf.clip_by_value(ratio, 1 - clip, 1 + clip)"
ANSWERS = {
    "sample_population": {
        "rng.normal(mean, std, (size, mean.size))": None,
        "np.array([rng.normal(mean, std) for _ in range(size)])": None,
        "rng.normal(mean, std, (size, 3)).T": "a row to each candidate",
        "np.random.normal(mean, std, (size, 3))": "not from np.random",
        "np.random.default_rng(0).normal(mean, std, (size, 3))": "the rng given",
        "np.tile(rng.normal(mean, std), (size, 1))": "all the candidates are the same",
        "mean + std * rng.random((size, 3))": "centred",
        "std * rng.normal(size=(size, 3))": "centred",
        "rng.multivariate_normal(mean, np.diag(std), size)": "not a variance",
        "mean + rng.normal(size=(size, 3))": "scale standard normal noise",
        "mean + std * rng.normal(size=(size, 1))": "move together",
    },
    "refit": {
        f"{TOP}.mean(0), e.std(0)": None,
        f"{TOP}.mean(0), e.std(0, ddof=1)": None,
        "(e := candidates[np.argsort(returns)[:count]]).mean(0), e.std(0)": "worst candidates",
        "candidates.mean(0), candidates.std(0)": "all the candidates",
        f"{TOP}.mean(), e.std()": "axis=0",
        f"{TOP}.mean(1), e.std(1)": "axis=0",
        f"{TOP}.mean(0), e.std()": "axis=0",
        f"{TOP}.mean(0), e.var(0)": "variance",
        f"{TOP}.mean(0), candidates.std(0)": "never narrow",
        f"{TOP}.mean(0)": "two arrays",
        "(e := candidates[np.argsort(-returns)[:3]]).mean(0), e.std(0)": "count=2",
        "returns.sort(), 0": "changes an array",
    },
    "standard_error": {
        "np.sqrt(returns.var() / (len(returns) - 1))": None,
        "returns.std()": "one episode",
        "returns.std(ddof=1) / len(returns)": "square root of n",
        "returns.std() / np.sqrt(len(returns))": "ddof=1",
        "returns.var(ddof=1) / len(returns)": "take its square root",
        "returns": "should be one number",
        "None": "return statement",
        "'three'": "should be a number",
        "np.nan": "should be 12.0",
        "retruns.std()": "NameError",
    },
    "rewards_to_go": {
        SUMS.format("gamma ** (k - t) * rewards[k]"): None,
        SUMS.format("gamma ** (k - t) * rewards[k]") + ".tolist()": None,
        SUMS.format("gamma ** (k - t) * rewards[k]") + "[::-1]": "reverse order",
        SUMS.format("gamma ** k * rewards[k]"): "episode's start",
        SUMS.format("gamma ** (k - t + 1) * rewards[k]"): "counts in full",
        "np.cumsum(rewards[::-1])[::-1]": "gamma isn't used",
        "list(itertools.accumulate(rewards, lambda g, r: r + gamma * g))": "sums the past",
        "sum(gamma**t * r for t, r in enumerate(rewards))": "whole episode",
    },
    "td_errors": {
        "rewards + gamma * (1 - terminated) * next_values - values": None,
        "rewards + gamma * ~(terminated | truncated) * next_values - values": "truncated step lost",
        "rewards + gamma * next_values - values": "terminated step still",
        "rewards + gamma * ~truncated * next_values - values": "swapped",
        "rewards + gamma * (truncated | ~terminated) * next_values - values": "both flags",
        "rewards + gamma * terminated * next_values - values": "inside out",
        "rewards + ~terminated * next_values - values": "isn't discounted",
        "rewards + gamma * ~terminated * next_values": "the target",
        "values - rewards - gamma * ~terminated * next_values": "sign",
    },
    "advantages_from": {
        "backwards(errors, terminated | truncated, gamma * lam)": None,
        "backwards(errors, terminated, gamma * lam)": "past a truncated step",
        "backwards(errors, truncated, gamma * lam)": "past a terminated step",
        "backwards(errors, errors != errors, gamma * lam)": "never stops",
        "backwards(errors, np.roll(terminated | truncated, -1, 0), gamma * lam)": "one step early",
        "backwards(errors, terminated | truncated, gamma)": "lam isn't used",
        "backwards(errors, terminated | truncated, lam)": "gamma isn't used",
    },
    "clipped_objective": {
        f"-tf.maximum(-ratio * advantages, -{CLIP} * advantages)": None,
        "ratio * advantages": "nothing is clipped",
        f"{CLIP} * advantages": "both directions",
        f"tf.maximum(ratio * advantages, {CLIP} * advantages)": "not the maximum",
        f"tf.minimum(ratio, {CLIP}) * advantages": "before the minimum",
        "tf.minimum(ratio * advantages, tf.clip_by_value(ratio, -clip, clip) * advantages)": "around 1",
        f"-tf.minimum(ratio * advantages, {CLIP} * advantages)": "minus sign",
        f"tf.reduce_mean(tf.minimum(ratio * advantages, {CLIP} * advantages))": "each transition",
        f"np.minimum(ratio * advantages, {CLIP} * advantages)": "no gradient",
    },
    "throughput": {
        "pool.collect(1) and steps * pool.num_envs / timed(pool, steps, clock)": None,
        "steps * pool.num_envs / min(timed(pool, steps, clock) for _ in range(3))": None,
        "steps * pool.num_envs / timed(pool, steps, clock)": "first call",
        "pool.collect(1) and steps / timed(pool, steps, clock)": "num_envs",
        "pool.collect(1) and timed(pool, steps, clock)": "time taken",
        "pool.collect(1) and timed(pool, steps, time.perf_counter)": "clock()",
    },
    "speedup": {
        "workers / (share + workers * (1 - share))": None,
        "1 - share + share / workers": "the new time",
        "1 / (share + (1 - share) / workers)": "the rest stays",
        "1 / (share / workers)": "learner's part",
        "1 - share + share * workers": "not speeds",
    },
    "leak_per_step": {
        "(memory[-1] - memory[len(steps) // 2]) / (steps[-1] - steps[len(steps) // 2])": None,
        "np.polyfit(steps, memory, 1)[0]": "warm-up",
        "(memory[-1] - memory[0]) / (steps[-1] - steps[0])": "warm-up",
        "np.diff(memory[6:]).mean()": "per reading",
        "memory[-1] / steps[-1]": "a slope",
        "np.polyfit(memory[6:], steps[6:], 1)[0]": "steps per byte",
    },
}
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name == "clipped_objective")) for name in CHECKS]


def run_cell(name, source):
    names = {"labkit": labkit, "np": np, "time": time, "itertools": itertools, "backwards": backwards, "timed": timed}
    if name == "clipped_objective":
        names["tf"] = pytest.importorskip("tensorflow")
    exec(source, names)
    return names[name]


def test_every_exercise_has_a_check_and_answers_to_try():
    assert list(EXERCISES) == list(CHECKS) == list(ANSWERS)


@pytest.mark.parametrize("name", NAMES)
def test_the_solution_stands_in_for_an_unanswered_exercise(name, capsys):
    assert run_cell(name, EXERCISES[name]) is getattr(solutions, name)
    assert labkit.marks()[name] == "unanswered" and f'labkit.solution("{name}")' in capsys.readouterr().out


@pytest.mark.parametrize("name", NAMES)
def test_the_solution_is_accepted_when_pasted_over_the_exercise(name):
    source = labkit.solution(name).data
    assert source.splitlines()[0] == EXERCISES[name].splitlines()[0]
    assert run_cell(name, f"{source}\n{EXERCISES[name].splitlines()[-1]}") is not getattr(solutions, name)
    assert labkit.marks()[name] == "correct"


@pytest.mark.parametrize("name", NAMES)
def test_other_right_answers_pass_and_each_usual_mistake_gets_its_hint(name, capsys):
    for answer, hint in ANSWERS[name].items():
        in_use, said = run_cell(name, EXERCISES[name].replace("...", answer)), capsys.readouterr().out
        assert labkit.marks()[name] == ("not yet" if hint else "correct"), (answer, said)
        assert (hint or "correct").lower() in said.lower(), (answer, said)
        assert (in_use is getattr(solutions, name)) == bool(hint)


def test_checking_the_stand_in_earns_no_mark(capsys):
    labkit.check(run_cell("speedup", EXERCISES["speedup"]))
    assert labkit.marks()["speedup"] == "unanswered" and "standing in" in capsys.readouterr().out


def test_an_answer_that_raises_is_shown_its_line(capsys):
    def speedup(share, workers):
        return share / (workers - workers)

    labkit.check(speedup)
    assert inspect.getsource(speedup).splitlines()[1].strip() in capsys.readouterr().out


def test_a_renamed_exercise_is_told_the_names():
    with pytest.raises(ValueError, match="no exercise '<lambda>'.*refit"):
        labkit.check(lambda: 0)


def test_the_solutions_agree_with_the_library_on_gae():
    rng = np.random.default_rng(0)
    arrays, flags = rng.normal(size=(3, 40, 5)), rng.random((2, 40, 5)) < 0.2
    advantages = solutions.advantages_from(solutions.td_errors(*arrays, *flags, 0.9), *flags, 0.9, 0.7)
    np.testing.assert_allclose(advantages, nbr.gae(*arrays, *flags, 0.9, 0.7))


def test_a_system_without_fork_gets_an_explanation(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: ["spawn"])
    outcome = in_child("fork", print, seconds=1)
    assert outcome.ending is Ending.UNAVAILABLE and "no fork" in repr(outcome)


def test_a_forked_child_that_raises_is_reported():
    outcome = in_child("fork", int, "x", seconds=30)
    assert outcome.ending is Ending.FAILED and "ValueError" in repr(outcome)


def test_an_interrupted_wait_leaves_no_child(monkeypatch):
    join, before = multiprocessing.process.BaseProcess.join, set(psutil.Process().children())

    def interrupted(child, timeout=None):
        if timeout:
            raise KeyboardInterrupt
        join(child)

    monkeypatch.setattr(multiprocessing.process.BaseProcess, "join", interrupted)
    with pytest.raises(KeyboardInterrupt):
        in_child("fork", time.sleep, 60, seconds=60)
    assert set(psutil.Process().children()) <= before
