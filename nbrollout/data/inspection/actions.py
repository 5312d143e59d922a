"""Lays out the action of each step, among the probabilities, the action values or the Gaussian of a policy."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.data.inspection.steps import AgentSteps, checked_names, label_of, spaces_by_path, value_rows, with_paths
from nbrollout.display.player.items import Item, Shower, bars, bell, finite_range, heading, number, percent, row
from nbrollout.policy.acting.masks import USUAL_NAME
from nbrollout.policy.heads.samplers import PartChoice

_MOST_CHOICES = 18
"""This many are all listed, which is enough for Atari. Of more, only the likeliest are."""
_LIKELIEST = 8
_MOST_PARTS = 64
_NEAR_BOUND = 0.99
"""Closer to a bound than this, a squashed action in float32 no longer tells which sample it came from."""


@dataclass
class _ActionPart:
    """One number of the action, which is either a choice among `size` or a quantity."""

    path: tuple[Any, ...]
    entry: tuple[int, ...]
    column: int
    """Its place among the numbers of its leaf of the action space."""
    label: str
    taken: np.ndarray
    size: int = 0
    start: int = 0
    names: list[str] = field(default_factory=list)
    legal: np.ndarray | None = None
    bounds: tuple[float, float] = (-math.inf, math.inf)

    def choice_in(self, choices: Sequence[PartChoice]) -> PartChoice | None:
        for choice in choices:
            if choice.path == self.path and (choice.mean is not None or choice.entry == self.entry):
                return choice
        return None

    def text_at(self, t: int) -> str:
        taken = self.taken[t]
        low, high = self.bounds
        if taken < low or taken > high:
            return f"{number(taken)}, clipped to {number(low if taken < low else high)}"
        return number(taken)

    def name_of(self, index: int) -> str:
        return self.names[index] if self.names else str(index + self.start)


class ActionRows:
    """An episode's actions as parts, which can be shown alone or with what a policy makes of them."""

    def __init__(self, steps: AgentSteps, names: Any) -> None:
        known = spaces_by_path(steps.spaces and steps.spaces[1])
        leaves = [(path, np.asarray(values)) for path, values in with_paths(steps.actions)]
        self._others = {label_of(path, (), "action"): each for path, each in leaves if each.dtype.kind not in "biuf"}
        numeric = [(path, values) for path, values in leaves if values.dtype.kind in "biuf"]
        self.parts = [part for path, values in numeric for part in _parts(path, values, known.get(path))]
        self._is_one_choice = len(self.parts) == 1 and self.parts[0].size > 0 and not self.parts[0].path
        masks = steps.mask(USUAL_NAME)
        if names is not None:
            self._name(list(names) if isinstance(names, Iterator) else names, is_space_known=bool(known))
        elif masks is not None and self._is_one_choice and not known:
            self.parts[0].size = max(self.parts[0].size, masks.shape[1])
        ends = np.cumsum([part.size for part in self.parts])
        if masks is not None and len(ends) and masks.shape[1] == ends[-1]:
            for part, legal in zip(self.parts, np.split(masks, ends[:-1], 1)):
                part.legal = legal

    def _name(self, names: Any, *, is_space_known: bool) -> None:
        if self._is_one_choice:
            (part,) = self.parts
            if not is_space_known:  # There may be more actions than were taken.
                part.size = max(part.size, np.size(names))
            part.names = checked_names("actions", names, part.size, "action")
            return
        for part, name in zip(self.parts, checked_names("actions", names, len(self.parts), "number of the action")):
            part.label = name

    def shower(self, choices: Sequence[PartChoice]) -> Shower:
        showers = [self._part_shower(part, part.choice_in(choices)) for part in self.parts[:_MOST_PARTS]]
        left_out = len(self.parts) - len(showers)

        def show(t: int) -> list[Item]:
            items = [item for shower in showers for item in shower(t)]
            items += value_rows({label: values[t] for label, values in self._others.items()})
            return [*items, heading(f"and {left_out:,} more numbers")] if left_out else items

        return show

    def _part_shower(self, part: _ActionPart, choice: PartChoice | None) -> Shower:
        if choice is not None and choice.mean is not None:
            return _quantity_shower(part, choice)
        if not part.size:
            bar = bars(np.append(part.taken, part.bounds))
            return lambda t: [row(part.label, part.text_at(t), bar(part.taken[t]))]
        shower = _choice_shower(part, choice)
        return shower if self._is_one_choice else lambda t: [heading(part.label), *shower(t)]

    def log_probs(self, choices: Sequence[PartChoice]) -> np.ndarray | None:
        """What `extras["log_probs"]` would be under a policy, with NaN where the action doesn't tell."""
        terms = [_log_prob(part, part.choice_in(choices)) for part in self.parts]
        found = [each for each in terms if each is not None]
        return np.sum(found, 0) if found and len(found) == len(terms) else None

    @property
    def is_discrete(self) -> bool:
        return bool(self.parts) and all(part.size for part in self.parts)


def _parts(path: tuple[Any, ...], values: np.ndarray, space: Any) -> Iterator[_ActionPart]:
    for column, entry in enumerate(np.ndindex(values.shape[1:])):
        label = label_of(path, entry if math.prod(values.shape[1:]) > 1 else (), "action")
        part = _ActionPart(path, entry, column, label, values[:, *entry])
        if isinstance(space, spaces.Box):
            part.bounds = (float(space.low[entry]), float(space.high[entry]))
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            part.size = int(space.n if isinstance(space, spaces.Discrete) else space.nvec[entry])
            part.start = int(np.asarray(space.start)[entry])
        elif isinstance(space, spaces.MultiBinary):
            part.size = 2
        elif values.ndim == 1 and values.dtype.kind in "iu":  # An episode that was made by hand has no spaces.
            part.start = int(values.min(initial=0))
            part.size = int(values.max(initial=0)) - part.start + 1
        yield part


def _choice_shower(part: _ActionPart, choice: PartChoice | None) -> Shower:
    chances = None if choice is None else choice.probabilities
    scores = None if choice is None else choice.scores
    score_bar = bars(scores) if scores is not None else None

    def show_one(t: int, index: int, taken: int) -> Item:
        is_illegal = part.legal is not None and not part.legal[t, index]
        text = ""
        bar = None
        if scores is not None and score_bar is not None:
            text = number(scores[t, index])
            bar = score_bar(scores[t, index])
            if choice is not None and choice.scores_are_values and chances is not None:
                text += f" · {percent(chances[t, index])}"
        elif chances is not None:
            text = percent(chances[t, index])
            bar = (0, round(100 * float(np.nan_to_num(chances[t, index])), 1))
        if is_illegal:
            # A policy without `mask=` may give an illegal action a chance, and may take it.
            has_chance = chances is not None and chances[t, index] > 0
            text = f"illegal · {text}" if has_chance else "illegal"
        mark = "illegal" if is_illegal else "open"
        return row(part.name_of(index), text, bar, "taken" if index == taken else mark)

    def show(t: int) -> list[Item]:
        taken = int(part.taken[t]) - part.start
        if part.size <= _MOST_CHOICES:
            return [show_one(t, index, taken) for index in range(part.size)]
        ranks = chances if scores is None else scores
        best = [] if ranks is None else np.argsort(-ranks[t], kind="stable")[:_LIKELIEST].tolist()
        indices = best if taken in best else [*best[: _LIKELIEST - 1], taken]
        items = [show_one(t, index, taken) for index in indices]
        items.append(heading(f"the best of {part.size:,} actions" if best else f"one of {part.size:,} actions"))
        if part.legal is not None:
            legal = np.flatnonzero(part.legal[t])
            items += value_rows({f"{len(legal):,} legal": ", ".join(map(part.name_of, legal[:100]))})
        return items

    return show


def _quantity_shower(part: _ActionPart, choice: PartChoice) -> Shower:
    assert choice.mean is not None
    means = choice.mean[:, part.column]
    if choice.std is None:
        bar = bars(np.concatenate([means, part.bounds]))
        return lambda t: [row(part.label, f"{number(means[t])} (taken: {number(part.taken[t])})", bar(means[t]))]
    stds = choice.std[:, part.column]
    is_squashed = choice.bounds is not None
    if choice.bounds is not None:
        middle, half_width = (float(each[part.column]) for each in choice.bounds)
        axis = (middle - half_width, middle + half_width)
    else:
        # Some envs write "unbounded" as the largest float, and the curve would vanish on such an axis.
        bounds = [each for each in part.bounds if abs(each) < 1e6]
        axis = finite_range(np.concatenate([part.taken, means - 2 * stds, means + 2 * stds, bounds]))
    before = " before tanh" if is_squashed else ""

    def show(t: int) -> list[Item]:
        text = f"mean {number(means[t])}, std {number(stds[t])}{before}"
        return [
            row(part.label, part.text_at(t), None, "taken"),
            bell(text, means[t], stds[t], part.taken[t], axis, is_squashed=is_squashed),
        ]

    return show


def _log_prob(part: _ActionPart, choice: PartChoice | None) -> np.ndarray | None:
    if choice is None:
        return None
    with np.errstate(all="ignore"):
        if choice.probabilities is not None:
            return np.log(choice.probabilities[np.arange(len(part.taken)), part.taken.astype(int) - part.start])
        if choice.mean is None or choice.std is None:
            return None
        sample = part.taken.astype(np.float64)
        log_slope: Any = 0.0
        if choice.bounds is not None:
            middle, half_width = (each[part.column] for each in choice.bounds)
            squashed = (sample - middle) / half_width
            sample = np.where(abs(squashed) < _NEAR_BOUND, np.arctanh(squashed), np.nan)
            log_slope = np.log(half_width * (1 - squashed**2))
        std = choice.std[:, part.column]
        deviation = (sample - choice.mean[:, part.column]) / std
        return -0.5 * deviation**2 - np.log(std * math.sqrt(2 * math.pi)) - log_slope
