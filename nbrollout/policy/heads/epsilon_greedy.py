"""`EpsilonGreedy`, the head that takes the action with the highest value, and sometimes a random one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from nbrollout.core import validation
from nbrollout.engines.base import ExportOps, Tensor
from nbrollout.policy import turns
from nbrollout.policy.heads.base import StochasticHead
from nbrollout.policy.heads.categorical import ChoiceDistribution
from nbrollout.policy.heads.distributions import Distribution, LossContext
from nbrollout.policy.heads.readings import ActionOutputs
from nbrollout.policy.heads.samplers import (
    Choices,
    EntryRule,
    PartChoice,
    Sampler,
    first_highest,
    highest_entry,
    pick_allowed,
)
from nbrollout.policy.heads.settings import MASK, Setting, plain
from nbrollout.policy.normalization import RunningNorm


class Epsilon(Setting):
    """The probability of a random action."""

    name = "epsilon"

    def read(self, value: Any) -> float:
        return validation.number("epsilon", plain(value), least=0, most=1)


_EPSILON = Epsilon()


class EpsilonGreedy(StochasticHead):
    """A policy that takes the Discrete action with the highest value, but now and then a random one.

    Args:
        net: A Keras, TensorFlow or PyTorch model or an `nbr.NumpyMLP`, with one value per action; or a NumPy array
            of shape `[*observation sizes, actions]`, which you edit in place. Its ties are broken at random.
        epsilon: The probability, from 0 to 1, of a random action. One whose value is -inf is never drawn.
        critic: A network from an observation to one value. With it, a batch has `extras["values"]` and
            `extras["next_values"]`. It may be `net` itself, if that gives the value as its last output.
        state: For a recurrent network, one env's initial state, such as `np.zeros(32)`. The network then maps
            `[observations, state]` to `[output, new_state]`.
        normalize: An `nbr.RunningNorm` that scales observations before the network and the critic see them.
        mask: The name under which the env says which actions are legal, such as "action_mask": a key of a Dict
            observation, or else a key of `info`, or else a method of the env. No other action is then taken.

    Raises:
        TypeError: `net` or `critic` is no network, or another argument has the wrong type.
        ValueError: `epsilon` is not between 0 and 1.

    Example:
        >>> policy = nbr.EpsilonGreedy(nbr.NumpyMLP([4, 32, 2], seed=0), epsilon=1.0)
        >>> with nbr.RolloutPool("CartPole-v1", policy, num_envs=2, seed=0) as pool:
        ...     batch = pool.collect(5)
        >>> policy.epsilon = 0.1  # The pool's next call would explore less.
    """

    _SETTINGS = (_EPSILON, MASK)
    _LEARNERS = "dqn"

    def __init__(
        self,
        net: Any,
        epsilon: float,
        *,
        critic: Any = None,
        state: Any = None,
        normalize: RunningNorm | None = None,
        mask: str | None = None,
    ) -> None:
        super().__init__(net, critic=critic, state=state, normalize=normalize)
        self.epsilon = epsilon
        self.mask = MASK.read(mask)
        _EPSILON.read(epsilon)

    @turns.reads
    def action_values(self, observations: Any, state: Any = None, *, mask: Any = None, first: Any = None) -> Any:
        """Runs the network with gradients, on observations as the workers would give them to it.

        Args:
            observations: Raw observations with any leading axes, such as `batch.observations`, before `normalize=`.
            state: For a recurrent head, each row's state before its step, which is `batch.extras["state"]`.
            mask: Each row's legal actions, `batch.extras["mask"]`. A head with `mask=` needs it, unless it is a key of
                the observation.
            first: For a recurrent head, `batch.first`. The observations must then be `[steps, num_envs, ...]`. The
                state starts as the first step's and is carried along, so that gradients reach back in time.

        Returns:
            A differentiable tensor with the observations' leading axes and a value per action, or -inf if it is masked.

        Raises:
            TypeError: The network is a table or a `NumpyMLP`, which gives no gradients.
            ValueError: A shape doesn't fit, or the head has not been in a pool and so doesn't know its spaces.
        """
        from nbrollout.policy.heads import losses

        return losses.masked_output(self, observations, state, mask, first)

    @classmethod
    def _settle(cls, settings: Mapping[str, Any], outputs: ActionOutputs) -> dict[str, Any]:
        if Choices.of(outputs.space) is not None:
            outputs.refuse_dict()
        return {}

    @classmethod
    def _sampler(cls, settings: Mapping[str, Any], outputs: ActionOutputs) -> Sampler:
        choices = outputs.choices(may_be_several=False)
        return EpsilonSampler(choices, _EPSILON.read(settings["epsilon"]), outputs.each[0].has_ties)


@dataclass(frozen=True)
class EpsilonSampler(Sampler):
    """Explores if a step's first uniform number is below `epsilon`, and lets its second pick the action."""

    choices: Choices
    epsilon: float
    breaks_ties: bool
    """Whether the greedy action is drawn from all that have the highest value, and is not always the first of them."""
    has_log_probs = True
    ruled_out = -np.inf
    noise_width = 2

    def argmax_of(self, *, is_noisy: bool) -> Literal["logits"] | None:
        return None if is_noisy else "logits"

    def choose(self, output: np.ndarray, noise: np.ndarray | None) -> list[np.ndarray]:
        if noise is None:
            return [self.choices.best(output)]
        explores = noise[:, 0] < self.epsilon
        if self.breaks_ties:
            allowed = np.where(explores[:, None], output > -np.inf, output == output.max(1, keepdims=True))
            return [self.choices.actions(pick_allowed(allowed, noise[:, 1:]))]
        if output.item(output.argmin()) > -np.inf:
            drawn = (noise[:, 1] * output.shape[1]).astype(np.int64)
        else:
            drawn = pick_allowed(output > -np.inf, noise[:, 1:])
        return [self.choices.actions(np.where(explores, drawn, output.argmax(1)))]

    def entry_rule(self, *, is_noisy: bool) -> EntryRule:
        if not is_noisy:
            return EntryRule(highest_entry, self.choices.table)
        return EntryRule(_explored_entry, np.array([[*self.choices.table[0], self.epsilon, self.breaks_ties]]))

    def log_probs(self, output: np.ndarray, noise: np.ndarray, actions: list[np.ndarray]) -> np.ndarray:
        if self.breaks_ties:
            taken = actions[0] if self.choices.start is None else actions[0] - self.choices.start
            greedy_chance = self._greedy_chances(output)[np.arange(len(output)), taken]
        else:
            greedy_chance = actions[0] == self.choices.best(output)
        return np.log(self.epsilon / (output > -np.inf).sum(1) + greedy_chance * (1 - self.epsilon))

    def _greedy_chances(self, output: np.ndarray) -> np.ndarray:
        """The probability of each action in a step that doesn't explore."""
        if not self.breaks_ties:
            return first_highest(output)
        is_best = output == output.max(1, keepdims=True)
        return is_best / is_best.sum(1, keepdims=True)

    def describe(self, output: np.ndarray) -> list[PartChoice]:
        allowed = output > -np.inf
        with np.errstate(invalid="ignore"):
            random_chances = allowed / allowed.sum(1, keepdims=True)
            chances = self.epsilon * random_chances + (1 - self.epsilon) * self._greedy_chances(output)
        ((_, part),) = self.choices.parts()
        return [part._replace(probabilities=chances, scores=output, scores_are_values=True)]

    def likeliest(self, ops: ExportOps, output: Tensor) -> list[Tensor]:
        return [self.choices.exported_best(ops, output)]

    def distribution(self, context: LossContext, output: Tensor, settings: Mapping[str, Any]) -> Distribution:
        ops = context.ops
        epsilon = ops.reshape(ops.tensor(settings["epsilon"]), [-1])
        allowed = ops.tensor(output > -np.inf)
        chances = epsilon * allowed / ops.sum(allowed, 1, keepdims=True)
        chances += (1 - epsilon) * ops.one_hot(ops.argmax(output, 1), self.choices.width)
        return ChoiceDistribution(context, self.choices, chances, from_logits=False)

    def imitation_loss(self, context: LossContext, output: Tensor, settings: Mapping[str, Any], actions: Any) -> Tensor:
        """Its own likelihood has no slope. Fitting the values as logits makes the most common action the greedy one."""
        return -ChoiceDistribution(context, self.choices, output, from_logits=True).log_prob(actions)


def _explored_entry(output: np.ndarray, noise: np.ndarray, settings: np.ndarray) -> float:
    """`settings` are those of `highest_entry`, then `epsilon` and `breaks_ties`."""
    greedy = highest_entry(output, noise, settings)
    explores = noise[0] < settings[3]
    if not (explores or settings[4]):
        return greedy
    best = output[int(greedy - settings[2])]
    count = 0
    for value in output:
        if value > -math.inf if explores else value == best:
            count += 1
    so_far = 0
    for column in range(len(output)):
        if output[column] > -math.inf if explores else output[column] == best:
            so_far += 1
        if so_far > noise[1] * count:
            return column + settings[2]
    return math.nan
