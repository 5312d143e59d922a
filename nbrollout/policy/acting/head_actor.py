"""`HeadActor`, which runs a head: for the step loop in a worker, and for `policy(observation)`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbrollout.core.spaces import FlatSpace, all_finite, leaves_of, map_nested
from nbrollout.engines.base import InPlaceCall, Network
from nbrollout.policy.acting.actors import Actor, EnvPositions, Finals
from nbrollout.policy.acting.noise import NoiseSource, persisted
from nbrollout.policy.heads.config import HeadConfig
from nbrollout.policy.heads.samplers import Sampler

_NOTHING: np.ndarray = np.empty(0)
CRITIC_ROWS = 128
_CRITIC_BYTES = 1 << 19
"""The most that the critic is given in one call."""
_NAN_VALUE = "The critic gave NaN. Look for NaN in its weights, or in the observations."


class HeadActor(Actor):
    """Runs a head: it scales the observations, calls the network, and lets the `Sampler` choose.

    With `in_place`, it writes the network's own input and reads its own output. That makes a `collect` of 8 compiled
    CartPoles about 2 times as fast (`python -m benchmarks shortcuts`).
    """

    def __init__(
        self,
        flat_space: FlatSpace,
        noises: NoiseSource,
        capacity: int,
        *,
        config: HeadConfig,
        network: Network,
        state: list[np.ndarray],
        deterministic: bool,
        critic: Network | None = None,
        in_place: InPlaceCall | None = None,
    ) -> None:
        super().__init__(flat_space, noises, capacity)
        self.state = state
        self.own_values: list[np.ndarray] = []
        """For each step so far, the value that the network gave, if it is its own critic."""
        self.config = config
        self._scalings = config.scalings
        self._sampler = config.sampler
        self._network = network
        self._critic = critic
        self.in_place = in_place
        self.is_noisy = not deterministic and config.sampler.noise_width > 0
        self.latest_noise: np.ndarray | None = None
        """If the noise persists from step to step, that of each env's latest step."""
        if self.is_noisy and config.sampler.persistence:
            self.latest_noise = noises.latest(config.sampler.noise_width)
        ruled_out = config.sampler.ruled_out
        self._floor = -math.inf if ruled_out is None else ruled_out
        self._only_record = self.actions[0] if len(self.actions) == 1 else None
        self.outputs = _NOTHING
        """For the log-probabilities, what the sampler was given at each step."""
        self._latest_step = -1
        self.latest_output = _NOTHING
        self._wide = self._flat = _NOTHING
        """A float64 copy of the output in place, and the same memory as a vector."""
        if in_place is not None:
            self._wide = np.empty(in_place.outputs.shape)
            self._flat = self._wide.ravel()
            self.outputs = np.empty((capacity, *self._wide.shape)) if self.is_noisy else _NOTHING
        self._restarted = np.zeros((capacity, len(noises)), bool) if state and config.value_at is not None else _NOTHING
        self._states_before: list[list[np.ndarray]] = []
        self._states_after: list[list[np.ndarray]] = []

    def act(self, observations: list[np.ndarray], t: int) -> list[np.ndarray]:
        output = self.read(observations, t)
        if self.is_noisy:
            if t == self._drawn:
                self._draw_noise()
                if self.outputs is _NOTHING:
                    self.outputs = np.empty((self._capacity, *output.shape))
            self.outputs[t] = output
            if self.latest_noise is not None:
                self.latest_noise = persisted(self.latest_noise, self.noise[t], self._sampler.persistence)
                self.noise[t] = self.latest_noise
            actions = self._sampler.choose(output, self.noise[t])
        else:
            actions = self._sampler.choose(output, None)
        if self._only_record is not None:
            self._only_record[t] = actions[0]
        else:
            for record, part in zip(self.actions, actions):
                record[t] = part
        return actions

    def read(self, observations: list[np.ndarray], t: int) -> np.ndarray:
        """Runs the network for step `t`, and gives its output as the sampler gets it: masked and checked.

        The next step may overwrite it. If it is to be sampled from, it is in float64, like the noise: NumPy takes three
        times as long to add small arrays of different types, and the sum is the same.
        """
        if self.in_place is None:
            output = self.run_network(observations, t)
            if self.is_noisy:
                output = output.astype(np.float64)
            # `argmax` finds the first NaN, several times faster than `isnan` would.
            is_usual = output.item(output.argmax()) < math.inf and output.item(output.argmin()) > self._floor
        else:
            invoke, inputs, output, _ = self.in_place
            inputs[...] = self._scalings[0](observations[0]) if self._scalings else observations[0]
            invoke()
            self._wide[...] = output
            if self.is_noisy:
                output = self._wide
            # The sum of squares is the quickest look at every number. In float64, that of float32s can't overflow.
            flat = self._flat
            is_usual = flat.dot(flat) < math.inf and (
                self._floor == -math.inf or flat.item(flat.argmin()) > self._floor
            )
        if self.masks is not None:
            output = np.where(self.masks[t], output, self._floor)
        return output if is_usual else self._checked(output, observations)

    def run_network(self, observations: list[np.ndarray], t: int) -> np.ndarray:
        """Keeps the value and the new state, and gives the other outputs side by side. It runs once for each step."""
        if t == self._latest_step:
            return self.latest_output
        if self._scalings:
            observations = self._scaled(observations)
        outputs = self._network(observations + self.state if self.state else observations)
        if self.config.value_at is not None:
            self.own_values.append(outputs.pop(self.config.value_at))
        output = outputs[0]
        if self.state:
            self._states_before.append(self.state)
            output, self.state = _split_outputs(outputs, self.state)
            self._states_after.append(self.state)
        elif output.ndim != 2 or len(outputs) > 1:
            output, _ = _split_outputs(outputs, [])
        self._latest_step = t
        self.latest_output = output
        return output

    def noise_until(self, t: int) -> int:
        """For a loop that samples by itself: makes sure that step `t` has `noise`, and says where that ends."""
        if t == self._drawn:
            self._draw_noise()
        return self._drawn

    def _draw_noise(self) -> None:
        self._draw(self._sampler.draw, self._sampler.noise_width, self._sampler.shaped)

    def _checked(self, output: np.ndarray, observations: list[np.ndarray]) -> np.ndarray:
        """Raises if the output holds NaN or infinity, or rules out every action of an env that is still running."""
        idle = self.idle_envs()
        if len(idle):
            output = output.copy()
            output[idle] = 1
        check_output(self._sampler, output, observations)
        return output

    def restart(self, envs: EnvPositions) -> None:
        if self.latest_noise is not None:
            self.latest_noise[envs] = np.nan
        if len(self._restarted):
            self._restarted[len(self.own_values) - 1, envs] = True
        if self.state:
            self.state = [part.copy() for part in self.state]
            for part, initial in zip(self.state, leaves_of(self.config.state)):
                part[envs] = initial

    def extras(self, steps: int) -> dict[str, Any]:
        extras = super().extras(steps)
        if self.latest_noise is not None:
            self._noises.keep_latest(self.latest_noise)
        envs = len(self._noises)
        if self._sampler.has_log_probs and self.is_noisy:
            noise = self.noise[:steps]
            actions = [_as_rows(part[:steps]) for part in self.actions]
            with np.errstate(all="ignore"):
                log_probs = self._sampler.log_probs(_as_rows(self.outputs[:steps]), _as_rows(noise), actions)
            if not all_finite(log_probs) or not all(all_finite(part) for part in actions if part.dtype.kind == "f"):
                raise FloatingPointError(
                    "The network's output is no distribution, so sampling from it gave NaN or infinity. "
                    "Look for a huge log-std."
                )
            extras["log_probs"] = log_probs.astype(np.float32).reshape(steps, envs)
        if self.state:
            parts = iter([np.stack(each) for each in zip(*self._states_before)])
            extras["state"] = map_nested(lambda _: next(parts), self.config.state)
        return extras

    def values(self, observations: list[np.ndarray], finals: Finals, steps: int) -> dict[str, np.ndarray]:
        """Runs the critic over all steps at once, which is much faster than running it at each step."""
        if self.own_values and self._critic is None:
            return self._own_values(observations, finals, steps)
        if self._critic is None:
            return {}
        envs = len(self._noises)
        if self.config.critic_reads_state:
            successors = [finals.patched(part[1:], number) for number, part in enumerate(observations)]
            values = self._critic_values([_as_rows(part[:-1]) for part in observations], self._states_before)
            following = self._critic_values([_as_rows(part) for part in successors], self._states_after)
            return {"values": values.reshape(steps, envs), "next_values": following.reshape(steps, envs)}
        values = self._critic_values([_as_rows(part) for part in observations]).reshape(steps + 1, envs)
        following = values[1:].copy()
        if len(finals.steps):
            following[finals.steps, finals.envs] = self._critic_values(finals.observations)
        return {"values": values[:-1], "next_values": following}

    def _own_values(self, observations: list[np.ndarray], finals: Finals, steps: int) -> dict[str, np.ndarray]:
        """For a network that is its own critic. It is run again only on the successors that no step started from."""
        at = self.config.value_at
        assert at is not None
        values = np.array(self.own_values, np.float32).reshape(steps, -1)
        following = np.roll(values, -1, 0)
        is_unseen = np.zeros(values.shape, bool)
        is_unseen[-1] = True
        is_unseen[finals.steps, finals.envs] = True
        if len(self._restarted):
            is_unseen |= self._restarted[:steps]
        # This is where each final observation comes among the unseen successors.
        order = np.cumsum(is_unseen).reshape(values.shape)[finals.steps, finals.envs] - 1
        rows = [part[1:][is_unseen] for part in observations]
        for part, final in zip(rows, finals.observations):
            part[order] = final
        states = [np.stack(each)[is_unseen] for each in zip(*self._states_after)]
        following[is_unseen] = self._run_critic(self._network, at, rows, states, values.shape[1])
        if np.isnan(values).any():
            raise FloatingPointError(_NAN_VALUE)
        return {"values": values, "next_values": following}

    def _critic_values(self, rows: list[np.ndarray], states: Sequence[list[np.ndarray]] = ()) -> np.ndarray:
        assert self._critic is not None
        size = max(1, min(CRITIC_ROWS, _CRITIC_BYTES // sum(4 * part[:1].size for part in rows)))
        return self._run_critic(self._critic, 0, rows, [np.concatenate(each) for each in zip(*states)], size)

    def _run_critic(
        self, critic: Network, at: int, rows: list[np.ndarray], state: list[np.ndarray], size: int
    ) -> np.ndarray:
        """Gives the output `at`. It runs batches of one fixed size, because it is slow for an engine to change that."""
        count = len(rows[0])
        values = np.empty(count, np.float32)
        for start in range(0, count, size):
            stop = start + size
            # The last batch is filled up with the first rows again.
            chosen = slice(start, stop) if stop <= count else np.arange(start, stop) % count
            batch = self._scaled([part[chosen] for part in rows]) + [part[chosen] for part in state]
            values[start:stop] = critic(batch)[at].reshape(-1)[: count - start]
        if np.isnan(values).any():
            raise FloatingPointError(_NAN_VALUE)
        return values

    def _scaled(self, observations: list[np.ndarray]) -> list[np.ndarray]:
        scalings = self.config.scalings
        return [scaling(part) for scaling, part in zip(scalings, observations)] if scalings else observations


def _split_outputs(outputs: list[np.ndarray], state: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Gives a network's outputs side by side, and its new recurrent state in the shapes of the old one."""
    count = len(outputs) - len(state)
    rows = [each.reshape(len(each), -1) for each in outputs[:count]]
    after = [new.reshape(old.shape) for new, old in zip(outputs[count:], state)]
    return rows[0] if count == 1 else np.concatenate(rows, 1), after


def check_output(sampler: Sampler, output: np.ndarray, observations: list[np.ndarray]) -> None:
    """Raises if the output holds NaN or infinity, or rules out every action."""
    highest = output.item(output.argmax())
    lowest = output.item(output.argmin())
    if math.isfinite(highest) and lowest > (-math.inf if sampler.ruled_out is None else sampler.ruled_out):
        return
    if not np.isfinite(output[~sampler.is_ruled_out(output)]).all():
        raise _not_finite(output, observations)
    if sampler.has_no_action(output).any():
        ruled_out = output[sampler.is_ruled_out(output)][0]
        raise FloatingPointError(
            f"The network rules out every action: its output is {ruled_out:g} for all of them, so "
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
