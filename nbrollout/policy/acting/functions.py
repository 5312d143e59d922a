"""Runs a policy that is the user's own function, of a batch of observations or of a single one."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.core.spaces import FlatSpace, map_nested
from nbrollout.core.task import WorkerStats
from nbrollout.engines.registry import as_array_function
from nbrollout.policy.acting import masks
from nbrollout.policy.acting.actors import Actor
from nbrollout.policy.acting.noise import NoiseSource
from nbrollout.policy.heads.samplers import Choices

ADVICE = (
    "The policy is called with a batch: the observations of several envs, one row each. "
    "If it is written for one observation, pass nbr.Unbatched(policy)."
)


class Unbatched:
    """Makes a policy from a function of one observation. A plain function would be given a batch of them.

    Args:
        fn: Takes one observation. It returns an action, or `(action, extras)` with a dict for `batch.extras`.
            If it has a second parameter `mask`, that is given the env's "action_mask".

    Raises:
        TypeError: `fn` can't be called.

    Example:
        >>> push_toward_the_lean = nbr.Unbatched(lambda observation: int(observation[2] > 0))
        >>> with nbr.RolloutPool("CartPole-v1", push_toward_the_lean, num_envs=2, seed=0) as pool:
        ...     batch = pool.collect(5)
        >>> bool((batch.actions == (batch.observations[..., 2] > 0)).all())
        True
    """

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        if not callable(fn):
            raise TypeError(f"Unbatched takes a function of one observation, not {fn!r:.80}.")
        self.fn = fn

    def __repr__(self) -> str:
        return f"Unbatched({getattr(self.fn, '__name__', self.fn)})"


def _mask_parameter(policy: Any) -> str | None:
    """The parameter for which a function needs the mask, if it has one."""
    parameters = masks.later_parameters(policy.fn if isinstance(policy, Unbatched) else policy)
    needed = [each.name for each in parameters if each.default is each.empty]
    return next((name for name in needed if name in masks.PARAMETER_NAMES), None)


def mask_name(policy: Any) -> str | None:
    """What `mask=` is to a head: the name under which the env gives the mask that this function needs."""
    if (parameter := _mask_parameter(policy)) is None:
        return None
    return parameter if parameter.startswith(masks.USUAL_NAME) else masks.USUAL_NAME


class FunctionPolicy:
    """Wraps a user's function, so that it takes the observations' leaves and gives checked actions and extras."""

    def __init__(self, policy: Any, observations: FlatSpace, actions: FlatSpace, stats: WorkerStats) -> None:
        self._is_batched = not isinstance(policy, Unbatched)
        self._call = policy if self._is_batched else policy.fn
        self._observations = observations
        self._actions = actions
        self._stats = stats
        self._is_new = True
        self._mask_parameter = _mask_parameter(policy)
        has_fixed_inputs = self._mask_parameter is None and not any(leaf.is_ragged for leaf in observations.leaves)
        if has_fixed_inputs:
            self._call = as_array_function(self._call, observations, stats, batched=self._is_batched)

    def __call__(
        self, leaves: list[np.ndarray], mask: np.ndarray | None = None
    ) -> tuple[list[np.ndarray], dict[str, Any]]:
        leaves = [copy.deepcopy(leaf) if leaf.dtype.hasobject else leaf.copy() for leaf in leaves]
        keywords = self._keywords(mask, len(leaves[0]))
        try:
            result = self._all_at_once(leaves, keywords) if self._is_batched else self._one_by_one(leaves, keywords)
        except Exception as error:
            advice = self._advice_on(error) if self._is_new else None
            if advice:
                error.add_note(advice)
            raise
        self._is_new = False
        return result

    def _keywords(self, mask: np.ndarray | None, count: int) -> dict[str, np.ndarray]:
        """The mask, as Gymnasium's `sample` takes it, for a function that needs one."""
        if self._mask_parameter is None:
            return {}
        if mask is None:  # This is a trial on sampled observations.
            choices = Choices.of(self._actions.space)
            mask = np.ones((count, sum(choices.sizes) if choices else 0))
        return {self._mask_parameter: mask.astype(np.int8)}

    def _advice_on(self, error: Exception) -> str | None:
        if "Tensor, not numpy.ndarray" in str(error):
            return (
                "The policy is given NumPy arrays, and passed one on to PyTorch. Put the module in a head, as in "
                "nbr.Categorical(net); or convert the array with torch.as_tensor(observations, dtype=torch.float32)."
            )
        is_about_shapes = isinstance(error, TypeError | ValueError | IndexError | KeyError)
        return ADVICE if self._is_batched and is_about_shapes else None

    def _all_at_once(
        self, leaves: list[np.ndarray], keywords: dict[str, np.ndarray]
    ) -> tuple[list[np.ndarray], dict[str, Any]]:
        count = len(leaves[0])
        actions, extras = self._split(self._call(self._observations.nest(leaves), **keywords))
        parts = self._actions.fit_actions(actions, "The policy's result", count)
        return parts, {name: _per_env(name, value, count) for name, value in extras.items()}

    def _one_by_one(
        self, leaves: list[np.ndarray], keywords: dict[str, np.ndarray]
    ) -> tuple[list[np.ndarray], dict[str, Any]]:
        count = len(leaves[0])
        actions = self._actions.empty(count)
        extras = []
        for env in range(count):
            self._stats.heartbeat += 1
            observation = self._observations.nest([leaf[env] for leaf in leaves])
            if keywords:
                result = self._call(observation, **{name: rows[env] for name, rows in keywords.items()})
            else:
                result = self._call(observation)
            action, own = self._split(result)
            for record, part in zip(actions, self._actions.fit(action, "The policy's action")):
                record[env] = part
            extras.append({name: _copied(value) for name, value in own.items()})
        checked = [
            leaf.fit_action(part, "The policy's action", count) for leaf, part in zip(self._actions.leaves, actions)
        ]
        return checked, stacked(extras)

    def _split(self, result: Any) -> tuple[Any, Mapping[str, Any]]:
        """Tells `(actions, extras)` from actions alone, which for a Tuple space can look the same."""
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)):
            return result, {}
        space = self._actions.space
        second = space[1] if isinstance(space, spaces.Tuple) and len(space) == 2 else None
        if isinstance(second, spaces.Dict) and set(second.keys()) == set(result[1]):
            return result, {}
        return result[0], result[1]

    def refuse_if_for_one(self, count: int) -> None:
        """Raises if the function is written for one observation, by trying it on a batch of another size.

        With 4 envs and observations of 4 numbers, `observation[2]` has the right shape for a batch by chance, so normal
        use would show no error. This calls the function, so use a copy of it that is then thrown away.
        """
        samples = self._observations.samples(count + 1)
        with contextlib.suppress(Exception):
            self(samples)
            return
        self._is_batched = False
        try:
            self([sample[:1] for sample in samples])
        except Exception:
            return
        raise TypeError(
            f"The policy gives an action for one observation, but not {count + 1} for {count + 1}. {ADVICE}"
        )


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copied(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_copied, value))
    array = np.array(value.numpy() if hasattr(value, "numpy") else value)
    return copy.deepcopy(array) if array.dtype.hasobject else array


def _per_env(name: str, value: Any, count: int) -> Any:
    def checked(array: np.ndarray) -> np.ndarray:
        if not array.ndim:
            return np.broadcast_to(array, count)
        if len(array) != count:
            raise ValueError(
                f"The policy's extra {name!r} has shape {array.shape}. It needs a row for each of {count}."
            )
        return array

    return map_nested(checked, _copied(value))


def stacked(extras: Sequence[dict[str, Any]], join: Callable[[Any], Any] = np.stack) -> dict[str, Any]:
    """Joins several dicts of extras into one, name by name."""
    for other in extras:
        if other.keys() != extras[0].keys():
            raise ValueError(
                f"The policy gave the extras {sorted(extras[0])} once and {sorted(other)} another time. "
                "Return the same names at every step."
            )
    joined = {}
    for name in extras[0]:
        parts = [each[name] for each in extras]
        joined[name] = join(parts) if type(parts[0]) is np.ndarray else map_nested(lambda *e: join(e), *parts)
    return joined


class FunctionActor(Actor):
    """The actor for a `FunctionPolicy`."""

    def __init__(self, flat_space: FlatSpace, noises: NoiseSource, capacity: int, *, function: FunctionPolicy) -> None:
        super().__init__(flat_space, noises, capacity)
        self._function = function
        self._extras: list[dict[str, Any]] = []

    def act(self, observations: list[np.ndarray], t: int) -> list[np.ndarray]:
        mask = None if self.masks is None else self.masks[t]
        idle = self.idle_envs()
        if 0 < len(idle) < len(observations[0]):
            # A function may fail on an episode's last state, which has no legal move. It gets a running env's instead.
            rows = np.arange(len(observations[0]))
            rows[list(idle)] = np.delete(rows, idle)[0]
            observations = [part[rows] for part in observations]
            mask = None if mask is None else mask[rows]
        actions, extras = self._function(observations, mask)
        self._extras.append(extras)
        for record, part in zip(self.actions, actions):
            record[t] = part
        return [copy.deepcopy(part) if part.dtype.hasobject else part.copy() for part in actions]

    def extras(self, steps: int) -> dict[str, Any]:
        return stacked(self._extras)
