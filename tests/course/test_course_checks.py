import inspect
import multiprocessing
import sys
import time

import numpy as np
import psutil
import pytest
from course_answers import ANSWERS, right_answers, with_answer
from course_files import NOTEBOOKS, cells

import nbrollout as nbr

pytest.importorskip("IPython")

import labkit
from labkit import solutions
from labkit.comparing import Wrong, compare
from labkit.contained import Ending, in_child
from labkit.exercises import CHECKS

EXERCISES = {
    cell["id"].removeprefix("exercise-").replace("-", "_"): cell["source"]
    for path in NOTEBOOKS
    for cell in cells(path)
    if "exercise" in cell["metadata"].get("tags", ())
}


SLOW = ("clipped_objective", "winning_move", "double_q_targets", "masked_chances")
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in CHECKS]


def run_cell(name, source):
    names = {"labkit": labkit, "np": np, "time": time}
    if name == "clipped_objective" or "tf." in source:
        names["tf"] = pytest.importorskip("tensorflow")
    exec(source, names)
    return names[name]


def test_every_exercise_has_a_check_and_answers_to_try():
    assert list(EXERCISES) == list(CHECKS) == list(ANSWERS)
    for name, answers in ANSWERS.items():
        assert 3 <= len(right_answers(name)) <= len(answers) - 12, name


def test_marks_has_the_exercises_whose_cells_have_not_run(monkeypatch):
    monkeypatch.setattr(labkit.marking, "_marks", {})
    assert labkit.marks() == dict.fromkeys(CHECKS, "unanswered")
    run_cell("speedup", with_answer(EXERCISES["speedup"], "workers"))
    assert labkit.marks() == {"throughput": "unanswered", "speedup": "not yet", "leak_per_step": "unanswered"}
    assert list(labkit.marks(lab=4)) == ["sample_population", "refit", "standard_error"]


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
@pytest.mark.slow
def test_other_right_answers_pass_and_each_usual_mistake_gets_its_hint(name, capsys):
    misjudged = {}
    for answer, hint in ANSWERS[name].items():
        in_use, said = run_cell(name, with_answer(EXERCISES[name], answer)), capsys.readouterr().out
        if labkit.marks()[name] != ("not yet" if hint else "correct") or (hint or "").lower() not in said.lower():
            misjudged[answer] = said
        assert (in_use is getattr(solutions, name)) == (labkit.marks()[name] == "not yet")
    assert not misjudged, "\n".join(f"{answer}\n{said}" for answer, said in misjudged.items())


def test_checking_the_stand_in_earns_no_mark(capsys):
    labkit.check(run_cell("speedup", EXERCISES["speedup"]))
    assert labkit.marks()["speedup"] == "unanswered" and "standing in" in capsys.readouterr().out


def test_an_answer_that_raises_is_shown_its_line(capsys):
    def speedup(share, workers):
        return share / (workers - workers)

    labkit.check(speedup)
    assert inspect.getsource(speedup).splitlines()[1].strip() in capsys.readouterr().out


def test_an_answer_that_is_stopped_loses_its_earlier_mark():
    def speedup(share, workers):
        raise KeyboardInterrupt

    run_cell("speedup", with_answer(EXERCISES["speedup"], right_answers("speedup")[0]))
    assert labkit.marks()["speedup"] == "correct"
    with pytest.raises(KeyboardInterrupt):
        labkit.check(speedup)
    assert labkit.marks()["speedup"] == "not yet"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_solution_passes_when_it_computes_in_either_precision(name, dtype):
    answer = labkit.marking._with_floats_as(dtype, getattr(solutions, name))
    assert labkit.check(answer) is answer


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_answer_in_tensorflow_then_takes_the_lab_s_arrays_of_any_dtype(dtype):
    answer = next(each for each in right_answers("double_q_targets") if "tf.float32" in each)
    targets = run_cell("double_q_targets", with_answer(EXERCISES["double_q_targets"], answer))
    values = np.array([[1, 2], [4, 3]], dtype)
    assert np.array_equal(targets(np.ones(2, dtype), values, -values, np.array([False, True]), 0.5), [0, 1])


def test_a_hint_shows_enough_digits_to_tell_the_two_apart():
    with pytest.raises(Wrong, match=r"is 0\.06153\n  and should be 0\.0615$"):
        compare(0.06153, 0.0615, {}, "a case")


def test_under_nbgrader_only_a_right_answer_of_one_s_own_passes(monkeypatch, capsys):
    def speedup(share, workers):
        print("debugging", file=sys.stderr)
        return solutions.speedup(share, workers)

    monkeypatch.setenv("NBGRADER_EXECUTION", "autograde")
    labkit.grade(speedup)
    assert capsys.readouterr().err == ""
    with pytest.raises(AssertionError, match="worked solution"):
        labkit.grade(solutions.speedup)
    with pytest.raises(AssertionError, match="unanswered"):
        run_cell("speedup", EXERCISES["speedup"])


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
