"""Actors, which the step loop in a worker asks for actions."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.policy.engines.base import Network
from nbrollout.policy.head_config import HeadConfig
from nbrollout.policy.noise import Draw, Noise, NoiseAhead, draw_block
from nbrollout.policy.samplers import Choices, Sampler, pick_allowed
from nbrollout.spaces import FlatSpace, all_finite, leaves_of, map_nested

_NOISE_BLOCK = 512
_NOTHING = np.empty((0, 0, 0))
CRITIC_ROWS, _CRITIC_BYTES = 128, 1 << 19
"""The most that the critic is given in one call."""
_NAN_VALUE = "The critic gave NaN. Look for NaN in its weights, or in the observations."


class Actor:
    """Chooses the actions of some envs for one run of the step loop, and records them with their extras.

    `state` is a recurrent policy's state before the next step, with a row per env.
    """

    def __init__(self, flat_space: FlatSpace, noises: Sequence[Noise], capacity: int) -> None:
        self.actions = flat_space.empty(capacity, len(noises))
        self.state: list[np.ndarray] = []
        self.idle_envs: Callable[[], Sequence[int]] = list
        """Gives the envs whose episode is over and whose next action won't be used."""
        self.masks: np.ndarray | None = None
        """If the policy has a mask, `masks[t]` holds the legal actions of each env by the time of step `t`."""
        self.noise_ahead: NoiseAhead | None = None
        """Where a head gets its noise, if the run is sure to take all of its steps and someone has drawn for it."""
        self._flat_space, self._noises, self._capacity = flat_space, noises, capacity
        self._noise = self._last_drawn = _NOTHING
        self._drawn = 0

    def act(self, observations: list[np.ndarray], t: int) -> list[np.ndarray]:
        """Records step `t`'s actions, and returns their leaves as arrays that the env is free to keep or change."""
        raise NotImplementedError

    def restart(self, envs: Any) -> None:
        """Resets the recurrent state of these envs, which have begun new episodes."""

    def extras(self, steps: int) -> dict[str, Any]:
        """Ends the record after `steps` steps, gives back the unused noise, and returns the batch's `extras`."""
        if self._drawn > steps:
            for env, noise in enumerate(self._noises):
                noise.give_back(self._last_drawn[steps - self._drawn :, env])
        return {}

    def values(self, observations: list[np.ndarray], finals: Any, steps: int) -> dict[str, np.ndarray]:
        """The critic's `values` and `next_values`, if there is a critic.

        `observations` has `steps + 1` rows. Where an episode ended, the next row holds the new episode's first
        observation, and the true successor is in `finals`.
        """
        return {}

    def _draw(self, draw: Draw, width: int, shaped: Callable[[np.ndarray], np.ndarray] = np.asarray) -> None:
        start, stop = self._drawn, min(self._drawn + _NOISE_BLOCK, self._capacity)
        self._last_drawn, self._drawn = draw_block(self._noises, draw, stop - start, width), stop
        if stop - start == self._capacity:
            self._noise = shaped(self._last_drawn)
            return
        if not start:
            self._noise = np.empty((self._capacity, len(self._noises), width))
        self._noise[start:stop] = shaped(self._last_drawn)


class RandomActor(Actor):
    """Samples the action space, or its legal actions, uniformly. `Random` and a pool without a policy run it."""

    def act(self, observations: list[np.ndarray], t: int) -> list[np.ndarray]:
        space = self._flat_space.space
        if self.masks is not None:
            return [self._legal_actions(self.masks[t], t)]
        if type(space) is spaces.Discrete or (type(space) is spaces.Box and _has_finite_width(space)):
            if t == self._drawn:
                self._fill_block(space)
            return [self.actions[0][t].copy()]
        for env, noise in enumerate(self._noises):
            if noise.space is None:
                noise.space = copy.deepcopy(space)
                noise.space.seed(int(noise.rng.integers(2**31)))
            for record, part in zip(self.actions, self._flat_space.fit(noise.space.sample(), "a sampled action")):
                record[t, env] = part
        return [copy.deepcopy(record[t]) for record in self.actions]

    def _legal_actions(self, masks: np.ndarray, t: int) -> np.ndarray:
        choices, spans = self._choices
        if t == self._drawn:
            self._draw(np.random.Generator.random, len(spans))
        picks = [pick_allowed(masks[:, span], self._noise[t, :, at : at + 1]) for at, span in enumerate(spans)]
        self.actions[0][t] = choices.actions(np.stack(picks, 1) if choices.shape else picks[0])
        return self.actions[0][t].copy()

    @cached_property
    def _choices(self) -> tuple[Choices, list[slice]]:
        choices = Choices.of(self._flat_space.space)
        assert choices is not None
        return choices, choices.spans

    def _fill_block(self, space: Any) -> None:
        start, width = self._drawn, int(np.prod(space.shape))
        self._draw(np.random.Generator.random, width)
        uniform = self._noise[start : self._drawn].reshape(-1, len(self._noises), *space.shape)
        if type(space) is spaces.Discrete:
            self.actions[0][start : self._drawn] = np.floor(uniform * space.n) + space.start
        else:
            self.actions[0][start : self._drawn] = uniform * (space.high.astype(np.float64) - space.low) + space.low


def _has_finite_width(space: spaces.Box) -> bool:
    return space.dtype.kind == "f" and space.dtype.itemsize < 8 and space.is_bounded()


class HeadActor(Actor):
    """Runs a head: it scales the observations, calls the network, and lets the `Sampler` choose."""

    def __init__(
        self,
        flat_space: FlatSpace,
        noises: Sequence[Noise],
        capacity: int,
        *,
        config: HeadConfig,
        network: Network,
        critic: Network | None,
        state: list[np.ndarray],
        deterministic: bool,
    ) -> None:
        super().__init__(flat_space, noises, capacity)
        self.state = state
        self._config, self._sampler, self.network, self._critic = config, config.sampler, network, critic
        self._is_noisy = not deterministic and config.sampler.noise_width > 0
        self._floor = -np.inf if config.sampler.ruled_out is None else config.sampler.ruled_out
        self._outputs: list[np.ndarray] = []
        self._values: list[np.ndarray] = []
        self._restarted = np.zeros((capacity, len(noises)), bool) if state and config.value_at is not None else _NOTHING
        self._states_before: list[list[np.ndarray]] = []
        self._states_after: list[list[np.ndarray]] = []

    def act(self, observations: list[np.ndarray], t: int) -> list[np.ndarray]:
        if self._config.scalings:
            observations = self._scaled(observations)
        outputs = self.network(observations + self.state if self.state else observations)
        if self._config.value_at is not None:
            self._values.append(outputs.pop(self._config.value_at))
        if self.state:
            self._states_before.append(self.state)
            output, self.state = split_outputs(outputs, self.state)
            self._states_after.append(self.state)
        elif (output := outputs[0]).ndim != 2 or len(outputs) > 1:
            output = split_outputs(outputs, [])[0]
        # `argmax` finds the first NaN, several times faster than `isnan` would. `x - x` is 0 only for a finite x.
        highest = output.item(output.argmax())
        is_unusual = highest - highest != 0 or output.item(output.argmin()) <= self._floor
        if self.masks is not None:
            output = np.where(self.masks[t], output, self._floor)
        if is_unusual:
            output = self._checked(output, observations)
        self._outputs.append(output)
        if self._is_noisy:
            if t == self._drawn:
                self._draw_noise()
            actions = self._sampler.choose(output, self._noise[t])
        else:
            actions = self._sampler.choose(output, None)
        for record, part in zip(self.actions, actions):
            record[t] = part
        return actions

    def noise_from(self, t: int) -> tuple[np.ndarray, int]:
        """For a loop that samples by itself: the noise by step, and the step past `t` up to which that is drawn."""
        if t == self._drawn:
            self._draw_noise()
        return self._noise, self._drawn

    def _draw_noise(self) -> None:
        if self.noise_ahead is not None:
            self._noise, self._drawn = self.noise_ahead.take(self._capacity), self._capacity
        else:
            self._draw(self._sampler.draw, self._sampler.noise_width, self._sampler.shaped)

    def add_outputs(self, outputs: np.ndarray) -> None:
        """Records the network's `[steps, envs, width]` outputs for the steps that such a loop took."""
        self._outputs.append(_as_rows(outputs))

    def _checked(self, output: np.ndarray, observations: list[np.ndarray]) -> np.ndarray:
        """Raises if the output holds NaN or infinity, or rules out every action of an env that is still running."""
        if len(idle := self.idle_envs()):
            output = output.copy()
            output[idle] = 1
        check_output(self._sampler, output, observations)
        return output

    def restart(self, envs: Any) -> None:
        if len(self._restarted):
            self._restarted[len(self._outputs) - 1, envs] = True
        if self.state:
            self.state = [part.copy() for part in self.state]
            for part, initial in zip(self.state, leaves_of(self._config.state)):
                part[envs] = initial

    def extras(self, steps: int) -> dict[str, Any]:
        extras, envs = super().extras(steps), len(self._noises)
        if self._sampler.has_log_probs and self._is_noisy:
            noise, actions = self._noise[:steps], self.actions[0][:steps]
            with np.errstate(all="ignore"):
                log_probs = self._sampler.log_probs(np.concatenate(self._outputs), _as_rows(noise), _as_rows(actions))
            if not all_finite(log_probs) or (actions.dtype.kind == "f" and not all_finite(actions)):
                raise FloatingPointError(
                    "The network's output is no distribution, so sampling from it gave NaN or infinity. "
                    "Look for a huge log-std."
                )
            extras["log_probs"] = log_probs.astype(np.float32).reshape(steps, envs)
        if self.state:
            parts = iter([np.stack(each) for each in zip(*self._states_before)])
            extras["state"] = map_nested(lambda _: next(parts), self._config.state)
        return extras

    def values(self, observations: list[np.ndarray], finals: Any, steps: int) -> dict[str, np.ndarray]:
        """Runs the critic over all steps at once, which is much faster than running it at each step."""
        if self._values:
            return self._own_values(observations, finals, steps)
        if self._critic is None:
            return {}
        envs = len(self._noises)
        if self._config.critic_reads_state:
            successors = [finals.patched(part[1:], number) for number, part in enumerate(observations)]
            values = self._critic_values([_as_rows(part[:-1]) for part in observations], self._states_before)
            following = self._critic_values([_as_rows(part) for part in successors], self._states_after)
            return {"values": values.reshape(steps, envs), "next_values": following.reshape(steps, envs)}
        values = self._critic_values([_as_rows(part) for part in observations]).reshape(steps + 1, envs)
        following = values[1:].copy()
        if len(finals.steps):
            following[finals.steps, finals.envs] = self._critic_values(finals.observations)
        return {"values": values[:-1], "next_values": following}

    def _own_values(self, observations: list[np.ndarray], finals: Any, steps: int) -> dict[str, np.ndarray]:
        """For a network that is its own critic. It is run again only on the successors that no step started from."""
        values = np.array(self._values, np.float32).reshape(steps, -1)
        following, is_unseen = np.roll(values, -1, 0), np.zeros(values.shape, bool)
        is_unseen[-1] = is_unseen[finals.steps, finals.envs] = True
        if len(self._restarted):
            is_unseen |= self._restarted[:steps]
        order = np.cumsum(is_unseen).reshape(values.shape)[finals.steps, finals.envs] - 1
        rows = [part[1:][is_unseen] for part in observations]
        for part, final in zip(rows, finals.observations):
            part[order] = final
        states = [np.stack(each)[is_unseen] for each in zip(*self._states_after)]
        following[is_unseen] = self._run_critic(self.network, self._config.value_at, rows, states, values.shape[1])
        if np.isnan(values).any():
            raise FloatingPointError(_NAN_VALUE)
        return {"values": values, "next_values": following}

    def _critic_values(self, rows: list[np.ndarray], states: Sequence[list[np.ndarray]] = ()) -> np.ndarray:
        size = max(1, min(CRITIC_ROWS, _CRITIC_BYTES // sum(4 * part[:1].size for part in rows)))
        return self._run_critic(self._critic, 0, rows, [np.concatenate(each) for each in zip(*states)], size)

    def _run_critic(
        self, critic: Any, at: Any, rows: list[np.ndarray], state: list[np.ndarray], size: int
    ) -> np.ndarray:
        """Gives the output `at`. It runs batches of one fixed size, because it is slow for an engine to change that."""
        count = len(rows[0])
        values = np.empty(count, np.float32)
        for start in range(0, count, size):
            chosen: Any = (
                slice(start, start + size) if start + size <= count else np.arange(start, start + size) % count
            )
            batch = self._scaled([part[chosen] for part in rows]) + [part[chosen] for part in state]
            values[start : start + size] = critic(batch)[at].reshape(-1)[: count - start]
        if np.isnan(values).any():
            raise FloatingPointError(_NAN_VALUE)
        return values

    def _scaled(self, observations: list[np.ndarray]) -> list[np.ndarray]:
        scalings = self._config.scalings
        return [scaling(part) for scaling, part in zip(scalings, observations)] if scalings else observations


def split_outputs(outputs: list[np.ndarray], state: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Gives a network's outputs side by side, and its new recurrent state in the shapes of the old one."""
    count = len(outputs) - len(state)
    rows = [each.reshape(len(each), -1) for each in outputs[:count]]
    after = [new.reshape(old.shape) for new, old in zip(outputs[count:], state)]
    return rows[0] if count == 1 else np.concatenate(rows, 1), after


def check_output(sampler: Sampler, output: np.ndarray, observations: list[np.ndarray]) -> None:
    """Raises if the output holds NaN or infinity, or rules out every action."""
    highest, lowest = output.item(output.argmax()), output.item(output.argmin())
    if math.isfinite(highest) and lowest > (-math.inf if sampler.ruled_out is None else sampler.ruled_out):
        return
    if not np.isfinite(output[output != sampler.ruled_out]).all():
        raise _not_finite(output, observations)
    if sampler.ruled_out is not None and sampler.has_no_action(output).any():
        raise FloatingPointError(
            f"The network rules out every action: its output is {sampler.ruled_out:g} for all of them, so "
            "their chances are NaN. Look at its mask, which must allow an action in each state that isn't terminal."
        )


def _as_rows(array: np.ndarray) -> np.ndarray:
    """Merges the axes of steps and envs into one."""
    return array.reshape(-1, *array.shape[2:])


def _not_finite(output: np.ndarray, observations: list[np.ndarray]) -> FloatingPointError:
    what = "NaN" if np.isnan(output).any() else "infinity"
    if any(part.dtype.kind == "f" and not np.isfinite(part).all() for part in observations):
        return FloatingPointError(f"The network gave {what}, because the env's observation holds NaN or infinity.")
    return FloatingPointError(
        f"The network gave {what} for a finite observation. Look at its weights: a learning rate that is too high "
        "often leaves NaN in them. If it applies a mask, check that some action is allowed, and that the mask picks "
        "with `where`: zero times infinity is NaN."
    )
