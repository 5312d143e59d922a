"""Shift-Tab explains everything public, its examples run, and `??` finds the source."""

import doctest
import inspect
import re

import pytest
from record import parameters, public_objects

import nbrollout as nbr

WITH_AN_EXAMPLE = {
    *("RolloutPool", "RolloutPool.collect", "RolloutPool.stream", "RolloutPool.episodes", "RolloutPool.evaluate"),
    *("RolloutPool.set_attr", "RolloutPool.call_everywhere", "Batch", "Batched", "Episodes", "Executor"),
    *("ParallelVectorEnv", "make_vec", "Categorical", "Gaussian", "SquashedGaussian", "EpsilonGreedy"),
    *("Deterministic", "NumpyMLP", "RunningNorm", "Unbatched", "gae", "learn.cem", "learn.cma_es", "learn.ppo"),
    *("Hybrid", "learn.clone", "learn.sac", "learn.Run", "learn.compile_steps"),
}
# Only pools and learners make these, so their docstrings list attributes and not arguments.
MADE_BY_US = {"Batch", "Episode", "FrozenPolicy", "learn.History"}


def section(text, title):
    """The indented lines under a heading such as "Args:"."""
    found = re.search(rf"^{title}:\n((?:    .*\n?|\n(?=    ))+)", text, re.MULTILINE)
    return found[1] if found else ""


def gaps(name, member):
    own = member.fget if isinstance(member, property) else getattr(member, "func", member)
    if not (text := inspect.cleandoc(own.__doc__ or "")):
        return ["a docstring"]
    explained = re.findall(r"\w+", " ".join(re.findall(r"^    ([\w*, ]+): \S", section(text, "Args"), re.MULTILINE)))
    arguments = [] if name in MADE_BY_US else [row[0] for row in parameters(member) if row[0] != "self"]
    missing = [f"the argument {each}" for each in arguments if each not in explained]
    missing += [f"no argument {each}" for each in explained if each not in arguments]
    is_function = inspect.isfunction(member) or inspect.ismethod(member)
    has_result = is_function and inspect.signature(member).return_annotation not in (None, "None")
    if has_result and not section(text, "(?:Returns|Yields)"):
        missing.append("Returns:")
    code = vars(member).get("__init__") if isinstance(member, type) else own
    source = inspect.getsource(code) if inspect.isroutine(code) and name not in MADE_BY_US else ""
    if re.search(r"\braise \w|\bvalidation\.\w+\(", source) and not section(text, "Raises"):
        missing.append("Raises:")
    return missing + ["an example"] * (name in WITH_AN_EXAMPLE and ">>>" not in text)


@pytest.mark.parametrize("with_sb3", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_argument_result_and_error_is_explained(with_sb3):
    if with_sb3:
        pytest.importorskip("stable_baselines3")
    objects = public_objects(with_sb3=with_sb3)
    assert objects.keys() >= WITH_AN_EXAMPLE
    assert {name: found for name, member in objects.items() if (found := gaps(name, member))} == {}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, each in public_objects().items() if ">>>" in (each.__doc__ or "")])
def test_the_example_runs_and_prints_what_it_says(name, tmp_path, monkeypatch):
    if package := {"learn.cma_es": "cma", "TurnBased": "pettingzoo", "MultiAgent": "mpe2"}.get(name):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(public_objects()[name].__doc__, {"nbr": nbr}, name, None, None)
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert outcome.attempted and not outcome.failed


def test_two_question_marks_show_the_source_and_tab_shows_learn():
    from IPython.core.oinspect import getsource

    for name in [*nbr.__all__, *(f"learn.{name}" for name in nbr.learn.__all__)]:
        source = getsource(public_objects()[name])
        assert re.search(rf"^(class|def) {name.removeprefix('learn.')}\b", source or "", re.MULTILINE), name
    assert "learn" in dir(nbr)
