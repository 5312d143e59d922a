"""Chooses the cards, curves and notes with which the player shows one agent's steps."""

import dataclasses
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout.core import validation
from nbrollout.core.spaces import map_nested
from nbrollout.data.inspection.actions import ActionRows
from nbrollout.data.inspection.replay import LoadedPolicy, NothingToShow, Replay
from nbrollout.data.inspection.steps import AgentSteps, ObservationRows, value_rows
from nbrollout.display.player.items import Item, Shower, bars, heading, number, percent, row
from nbrollout.display.player.page import Curves, StepCard, View
from nbrollout.policy.transfer.sender import as_policy

_MOST_LINES = 8
_SHOWN_ELSEWHERE = ("mask", "next_mask", "next_values")
"""These extras show among the actions, or at the next step."""
_TOLERANCE = 2e-3
"""Two engines, or two kinds of CPU, may give one network's numbers this far apart."""
_OTHER_SCALE = 4
"""Values that are so many times smaller or larger than the returns would be a flat line on their chart."""
_FLAT_SHARE = 0.1
"""A line that moves over less than this share of its chart's height looks flat."""


@dataclass(frozen=True)
class InspectOptions:
    """The arguments of `Episode.inspect`."""

    policy: Any
    action_names: Any
    observation_names: Any
    gamma: float


def views_of(agents: list[AgentSteps], options: InspectOptions) -> list[View]:
    validation.number("gamma", options.gamma, least=0, most=1)
    policies: dict[str, LoadedPolicy | NothingToShow] = {}
    for name, policy in _named(options.policy).items():
        try:
            policies[name] = LoadedPolicy(as_policy(policy), agents[0].spaces)
        except NothingToShow as reason:
            policies[name] = reason
    loaded = [each for each in policies.values() if isinstance(each, LoadedPolicy)]
    if loaded:  # An episode that was made by hand doesn't know its spaces.
        agents = [dataclasses.replace(steps, spaces=steps.spaces or loaded[0].spaces) for steps in agents]
    return [_AgentView(steps, policies, options).view() for steps in agents]


def _named(policy: Any) -> dict[str, Any]:
    if isinstance(policy, Mapping):
        return {str(name): each for name, each in policy.items()}
    if isinstance(policy, list | tuple):
        return {f"Policy {number}": each for number, each in enumerate(policy, 1)}
    return {} if policy is None else {"Policy": policy}


class _AgentView:
    """Numbers that the workers recorded are in the card "As played". A policy's card has numbers computed now."""

    def __init__(
        self, steps: AgentSteps, policies: dict[str, LoadedPolicy | NothingToShow], options: InspectOptions
    ) -> None:
        self._steps = steps
        self._count = len(steps.rewards)
        self._gamma = float(options.gamma)
        self._observations = ObservationRows(steps, options.observation_names)
        self._actions = ActionRows(steps, options.action_names)
        self._following = _discounted(steps.rewards, self._gamma)
        self._extras = dict(steps.extras)
        self._recorded_values = self._take_numbers("values")
        self._recorded_log_probs = self._take_numbers("log_probs")
        self._notes: list[str] = []
        self._replays: dict[str, Replay] = {}
        for name, policy in policies.items():
            try:
                if isinstance(policy, NothingToShow):
                    raise policy
                self._replays[name] = policy.replay(steps)
            except NothingToShow as reason:
                self._notes.append(f"{name}: {reason}")
        if not policies:
            self._notes.append("To see what a policy makes of each step, pass it: episode.inspect(policy).")

    def _take_numbers(self, name: str) -> np.ndarray | None:
        """A function may give anything under a head's names. What isn't a number per step stays a plain extra."""
        found = self._extras.get(name)
        if isinstance(found, np.ndarray) and found.dtype.kind == "f" and found.size == self._count:
            return self._extras.pop(name).reshape(-1)
        return None

    def view(self) -> View:
        choices = [self._policy_card(name, replay) for name, replay in self._replays.items()]
        choices = choices or [StepCard("Action", "", self._until_the_end(self._actions.shower([])))]
        columns = len(choices)
        details = [StepCard("Observation", "", self._observations)]
        record = StepCard("As played", "", self._record_shower())
        if columns == 1:
            choices.append(record)
        else:
            details.insert(0, record)
        if any(self._steps.infos):
            details.append(StepCard("Info", "given with this observation", lambda t: value_rows(self._steps.infos[t])))
        curves = [*self._value_curves(), *self._action_curves(), Curves("reward", {"reward": self._steps.rewards})]
        if 0 < len(self._observations.curves) <= _MOST_LINES:
            curves += _by_scale("observation", self._observations.curves)
        steps = self._steps
        return View(steps.name, steps.first_step, self._count, choices, columns, details, curves, self._notes)

    def _until_the_end(self, shower: Shower) -> Shower:
        """The last observation has no action."""
        ending = "terminated" if self._steps.terminated else "truncated"
        return lambda t: shower(t) if t < self._count else [heading(f"The episode is over: {ending}.")]

    def _policy_card(self, name: str, replay: Replay) -> StepCard:
        actions = self._actions.shower(replay.choices)
        values = _values(replay)
        value_label = "value" if replay.values is not None else "best action value"
        bar = bars(np.append(self._following, () if values is None else values))

        def show(t: int) -> list[Item]:
            if values is None:
                return actions(t)
            return [
                *actions(t),
                heading(""),
                row(value_label, number(values[t]), bar(values[t])),
                row("return that followed", number(self._following[t]), bar(self._following[t])),
            ]

        shown = _what_is_shown(replay)
        return StepCard(f"{name}: {shown}", self._against_the_record(name, replay), self._until_the_end(show))

    def _against_the_record(self, name: str, replay: Replay) -> str:
        chances_agree = _agree(self._actions.log_probs(replay.choices), self._recorded_log_probs)
        values_agree = _agree(replay.values, self._recorded_values)
        if chances_agree is False or values_agree is False:
            self._notes.append(f"{name}: other weights or settings played this episode. See the card As played.")
            return "Computed now; differs from when played."
        if chances_agree:
            return "Computed now; the same as when played."
        if values_agree:
            return "Computed now; the values are as when played."
        return "Computed now; no chances were recorded."

    def _record_shower(self) -> Shower:
        rewards = self._steps.rewards
        so_far = np.concatenate([[0.0], np.cumsum(rewards, dtype=np.float64)])
        others = {name: each for name, each in self._extras.items() if name not in _SHOWN_ELSEWHERE}

        def show(t: int) -> list[Item]:
            earlier = row("rewards before this step", number(so_far[t]))
            if t == self._count:
                return [earlier]
            items = [row("reward for this action", number(rewards[t])), earlier]
            items.append(row(f"return that followed, γ={self._gamma:g}", number(self._following[t])))
            if self._recorded_values is not None:
                items.append(row("value", number(self._recorded_values[t])))
            if self._recorded_log_probs is not None and self._actions.is_discrete:
                items.append(row("chance of this action", percent(np.exp(float(self._recorded_log_probs[t])))))
            elif self._recorded_log_probs is not None:
                items.append(row("log-density of this action", number(self._recorded_log_probs[t])))
            return items + value_rows(map_nested(operator.itemgetter(t), others))

        return show

    def _value_curves(self) -> list[Curves]:
        found = {f"{name}: value": _values(replay) for name, replay in self._replays.items()}
        found = found or {"value as played": self._recorded_values}
        values = {name: each for name, each in found.items() if each is not None}
        returns = {"return that followed": self._following}
        title = f"return, discounted by {self._gamma:g} a step"
        if values and not self._steps.terminated:
            self._notes.append("The episode was cut off, so its returns lack the later rewards that a value expects.")
        sizes = [float(np.abs(np.nan_to_num(each)).max(initial=0)) for each in (self._following, *values.values())]
        if not sizes[0] or all(sizes[0] / _OTHER_SCALE <= size <= sizes[0] * _OTHER_SCALE for size in sizes):
            return [Curves(title, returns | values)]
        self._notes.append(
            "The values are on another scale than the returns. An untrained critic's are, and so are those of ppo and "
            "trpo unless scale_rewards=False."
        )
        return [Curves(title, returns), Curves("value" if len(values) > 1 else next(iter(values)), values)]

    def _action_curves(self) -> list[Curves]:
        if self._actions.is_discrete:
            found = {name: self._actions.log_probs(replay.choices) for name, replay in self._replays.items()}
            found = found or {"as played": self._recorded_log_probs}
            chances = {name: 100 * np.exp(each) for name, each in found.items() if each is not None}
            if chances:
                return [Curves("chance of the action taken (%)", chances)]
        parts = self._actions.parts
        return _by_scale("action", {part.label: part.taken for part in parts}) if len(parts) <= _MOST_LINES else []


def _by_scale(title: str, lines: Mapping[str, np.ndarray]) -> list[Curves]:
    """Lines share a chart unless one would look flat there, as MountainCar's speed does beside its position."""
    groups: list[dict[str, np.ndarray]] = []
    for name, line in lines.items():
        for group in groups:
            if _can_share_a_chart([*group.values(), line]):
                group[name] = line
                break
        else:
            groups.append({name: line})
    if len(groups) == 1:
        return [Curves(title, lines)]
    # A chart of one line has no legend.
    return [Curves(title if len(group) > 1 else f"{title}: {next(iter(group))}", group) for group in groups]


def _can_share_a_chart(lines: list[np.ndarray]) -> bool:
    height = _span(np.concatenate(lines))
    return not any(0 < _span(line) < _FLAT_SHARE * height for line in lines)


def _span(line: np.ndarray) -> float:
    finite = line[np.isfinite(line)]
    return float(finite.max()) - float(finite.min()) if finite.size else 0.0


def _discounted(rewards: np.ndarray, gamma: float) -> np.ndarray:
    following = np.array(rewards, np.float64)
    if gamma:  # Zero times an infinite reward would be NaN.
        with np.errstate(all="ignore"):
            for t in reversed(range(len(rewards) - 1)):
                following[t] += gamma * following[t + 1]
    return following


def _values(replay: Replay) -> np.ndarray | None:
    """The critic's values, or else the highest action value of each step."""
    first = replay.choices[0]
    if replay.values is None and first.scores_are_values and first.scores is not None:
        return first.scores.max(1)
    return replay.values


def _what_is_shown(replay: Replay) -> str:
    kinds = []
    for choice in replay.choices:
        if choice.mean is not None:
            kinds.append("its action" if choice.std is None else "Gaussian")
        elif choice.scores is not None:
            kinds.append("action values and chances" if choice.scores_are_values else "scores")
        else:
            kinds.append("probabilities")
    return " and ".join(dict.fromkeys(kinds))


def _agree(now: np.ndarray | None, then: np.ndarray | None) -> bool | None:
    """It is None if no step can be compared."""
    if now is None or then is None:
        return None
    is_known = ~np.isnan(now)
    return bool(np.allclose(now[is_known], then[is_known], _TOLERANCE, _TOLERANCE)) if is_known.any() else None
