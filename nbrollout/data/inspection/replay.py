"""Runs a policy over the steps of an episode again, with the code and the engine that workers use."""

import copy
import dataclasses
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout.core.spaces import FlatSpace, map_nested
from nbrollout.data.inspection.steps import AgentSteps
from nbrollout.engines.base import Network
from nbrollout.files import saved_spaces
from nbrollout.policy import turns
from nbrollout.policy.acting.caller import PolicyCaller
from nbrollout.policy.acting.local_head import LocalHead
from nbrollout.policy.heads.base import Head
from nbrollout.policy.heads.config import HeadConfig
from nbrollout.policy.heads.samplers import PartChoice
from nbrollout.policy.keeping.frozen import FrozenPolicy

_ROWS_PER_CALL = 64


class NothingToShow(Exception):
    """A policy has no numbers for this episode. The text is the line that says why."""


@dataclass(frozen=True)
class Replay:
    """What a policy makes of each step. A step at which it gives NaN has NaN."""

    choices: list[PartChoice]
    values: np.ndarray | None


class LoadedPolicy:
    """A head's or a frozen policy's networks, as they are now."""

    def __init__(self, policy: Any, spaces: tuple[Any, Any] | None) -> None:
        self._policy = policy
        self._critic: Network | None = None
        self._caller: PolicyCaller
        self._config: HeadConfig
        self._network: Network
        if isinstance(policy, FrozenPolicy):
            self._load_frozen(policy)
        elif isinstance(policy, Head):
            if spaces and (policy.observation_space is None or policy.action_space is None):
                policy = copy.copy(policy)
                policy.observation_space, policy.action_space = spaces
            turns.steady(policy, lambda: self._load_head(policy))
        else:
            raise NothingToShow("It has no network to look into, so there are no probabilities or values to show.")
        self.spaces = (self._caller.observations.space, self._caller.actions.space)
        if spaces and _layout(self.spaces[1]) != _layout(spaces[1]):
            raise ValueError(
                f"The policy chooses from {self.spaces[1]}, and this episode's actions are from {spaces[1]}."
            )
        if spaces:
            # The policy's own actions are given, because their bounds may differ from the episode's.
            saved_spaces.check_fit(policy, spaces[0], self.spaces[1], "The policy", "this episode")

    def _load_frozen(self, policy: FrozenPolicy) -> None:
        self._caller, self._config, self._network = policy._loaded
        critic = policy._saved.critic
        if critic is not None and critic.graph is not None:
            self._critic = critic.graph.load(critic.weights)
            self._config = dataclasses.replace(self._config, critic_reads_state=critic.reads_state)

    def _load_head(self, head: Head) -> None:
        local = LocalHead.of(head)
        self._caller = local.caller
        try:
            self._config, self._network = local.actor(head)
            if head.critic is not None and head.critic is not head.net:
                self._critic = local.network(head, is_critic=True)
                reads_state = local.architecture(head, is_critic=True).reads_state
                self._config = dataclasses.replace(self._config, critic_reads_state=reads_state)
        except FloatingPointError as error:
            raise NothingToShow(str(error)) from None

    def replay(self, steps: AgentSteps) -> Replay:
        # A network that TensorFlow runs has no copy of its weights, which a background job may be changing.
        return turns.steady(self._policy, lambda: self._replay(steps))

    @np.errstate(all="ignore")  # NaN is shown at its step, and needs no warning.
    def _replay(self, steps: AgentSteps) -> Replay:
        count = len(steps.rewards)
        if not count:
            raise NothingToShow("This episode has no steps at which it could act.")
        masks = self._masks(steps)
        # A recurrent policy needs each step's state for the next one.
        size = _ROWS_PER_CALL if self._config.state is None else 1
        waiting = [slice(start, min(start + size, count)) for start in reversed(range(0, count, size))]
        outputs: list[tuple[slice, np.ndarray]] = []
        values = np.full(count, np.nan, np.float32)
        state = None
        while waiting:
            rows = waiting.pop()
            observations = map_nested(operator.itemgetter(rows), steps.observations)
            mask = None if masks is None else masks[rows]
            try:
                if self._critic is not None:
                    values[rows] = self._caller.values(self._config, self._critic, observations, state)
                reading = self._caller.read(self._config, self._network, observations, mask, state)
            except FloatingPointError:
                if self._config.state is not None:
                    break  # Without this step's state, no later step has an answer.
                if rows.stop - rows.start > 1:  # Find out which of these steps gave NaN.
                    waiting += [slice(t, t + 1) for t in range(rows.start, rows.stop)]
                continue
            state = reading.state
            outputs.append((rows, reading.output))
            if self._critic is None and reading.value is not None:
                values[rows] = reading.value
        if not outputs:
            raise NothingToShow("Its network gives NaN or infinity at every step.")
        joined = np.full((count, outputs[0][1].shape[1]), np.nan, outputs[0][1].dtype)
        for rows, output in outputs:
            joined[rows] = output
        has_values = self._critic is not None or self._config.value_at is not None
        return Replay(self._config.sampler.describe(joined), values if has_values else None)

    def _masks(self, steps: AgentSteps) -> np.ndarray | None:
        if self._config.mask is None:
            return None
        masks = steps.mask(self._config.mask.name)
        if masks is None:
            raise NothingToShow(f"It needs the mask {self._config.mask.name!r}, which this episode didn't keep.")
        # A game that was over before the learner's first turn has a step with no legal action.
        return masks | ~masks.any(1, keepdims=True)


def _layout(space: Any) -> dict[tuple[Any, ...], Any]:
    """All of an action space that a policy must share with the episode. The bounds of a Box may differ."""
    return {leaf.path: leaf.space if leaf.is_discrete else leaf.shape for leaf in FlatSpace(space).leaves}
