"""Turns a sweep's lists of settings and its seeds into the runs that it makes."""

import inspect
import itertools
import math
import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout.core import validation
from nbrollout.serialization.describing import describe, digest

_MAX_RUNS = 10_000
_LONGEST_VALUE = 40


@dataclass(frozen=True, eq=False)
class Trial:
    """One run of a sweep, which is one call of `train`."""

    label: str
    settings: dict[str, Any]
    seed: int
    key: str
    """It stands for the settings and the seed, and is the same in any kernel."""

    def __str__(self) -> str:
        return f"{self.label}, seed {self.seed}"


def trials_of(train: Callable[..., Any], seeds: Any, settings: Mapping[str, Any]) -> list[Trial]:
    """Every label has its first seed before any has its second, so that a comparison is there early."""
    _check_train(train, settings)
    seeds = _seeds(seeds)
    lists = {name: _values(name, value) for name, value in settings.items() if _is_list(value)}
    fixed = {name: value for name, value in settings.items() if name not in lists}
    count = len(seeds) * math.prod(map(len, lists.values()))
    if count > _MAX_RUNS:
        raise ValueError(f"This sweep has {count:,} runs, which is over the limit of {_MAX_RUNS:,}. Shorten its lists.")
    choices = []
    for labels in itertools.product(*lists.values()):
        choice = {name: lists[name][label] for name, label in zip(lists, labels)} | fixed
        label = ", ".join(labels) or getattr(train, "__name__", "train")
        choices.append((label, choice, _key(dict(sorted(choice.items())))))
    return [Trial(label, choice, seed, f"{key}-{seed}") for seed in seeds for label, choice, key in choices]


def _check_train(train: Callable[..., Any], settings: Mapping[str, Any]) -> None:
    if not callable(train):
        raise TypeError(f"sweep takes a function, such as train(seed, learning_rate), itself; not {train!r:.80}.")
    if "seed" in settings:
        raise TypeError("sweep gives train its seed. Pass seeds=, with a count or a list.")
    try:
        inspect.signature(train).bind(seed=0, **settings)
    except TypeError as error:
        call = ", ".join(f"{name}=..." for name in ("seed", *settings))
        raise TypeError(f"sweep would call train({call}), which that doesn't take: {error}.") from None


def _seeds(seeds: Any) -> Sequence[int]:
    if not _is_list(seeds):
        return range(validation.count("seeds", seeds))
    listed = [validation.count("each of seeds", seed, least=0) for seed in seeds]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"seeds must be a count, or a list of different seeds; not {listed!r:.80}.")
    return listed


def _is_list(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, list | tuple | range | set | Iterator | MappingView)


def _values(name: str, given: Any) -> dict[str, Any]:
    """A setting's values by their labels."""
    listed = sorted(given, key=repr) if isinstance(given, set) else itertools.islice(given, _MAX_RUNS + 1)
    values = [each.item() if isinstance(each, np.generic) else each for each in listed]
    if not values:
        raise ValueError(f"The list for {name} is empty, so there would be no run.")
    keys = list(map(_key, values))
    if len(set(keys)) < len(keys):
        repeated = next(value for value, key in zip(values, keys) if keys.count(key) > 1)
        raise ValueError(
            f"The list for {name} has {repeated!r:.40} twice. Leave one out; or, if the whole is meant as one value, "
            "put it in a list of its own."
        )
    texts = list(map(_text, values))
    for text in set(texts):
        alike = [at for at, each in enumerate(texts) if each == text]
        if len(alike) > 1:
            for at, mark in zip(alike, _marks([values[at] for at in alike]), strict=True):
                texts[at] += mark or f" #{at + 1}"
    return {f"{name}={text}": value for text, value in zip(texts, values)}


def _marks(values: list[Any]) -> list[str]:
    """What tells apart values with the same name, such as "(learning_rate=0.1)". Empty if nothing short does."""
    descriptions = [describe(value, "", with_weights=False) for value in values]
    marks = []
    for own in descriptions:
        parts = []
        for path, text in own.items():
            if path and "#" not in text and any(other.get(path, text) != text for other in descriptions):
                number = re.fullmatch(r"-?\d*\.\d+(e[-+]?\d+)?", text)
                name = "".join(re.findall(r"[^\W\d]\w*", path)[-1:])
                parts.append(f"{name}={_text(float(text)) if number else text}")
        marks.append(f"({', '.join(parts)})" if parts else "")
    return marks if len(set(marks)) == len(marks) and max(map(len, marks)) <= 2 * _LONGEST_VALUE else [""] * len(marks)


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if value is None or isinstance(value, str | os.PathLike | numbers.Number | list | tuple | dict | np.ndarray):
        text = " ".join(str(value).split())
        return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 1]}…"
    return getattr(getattr(value, "func", value), "__name__", type(value).__name__)


def _key(value: object) -> str:
    return digest(repr(sorted(describe(value, "value", with_weights=False).items()))).removeprefix("#")
