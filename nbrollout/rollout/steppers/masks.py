"""Reads which actions are legal in each state, and checks that the answer can be right."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from nbrollout.core.task import CallerError, UserCodeError
from nbrollout.envs.batched import BatchedSimulator, SingleEnvAdapter
from nbrollout.envs.group import attribute_owner
from nbrollout.envs.multi_agent import NO_TURN
from nbrollout.policy.acting.masks import MaskSpec, as_flat_mask
from nbrollout.rollout.episodes.frames import FrameRecorder


class MaskReader:
    """Fills `masks`, for the state that each step starts from, and `next_masks`, for the state that it leads to.

    The two differ where an episode ends. Both are floats, so that a mask of anything but 0 and 1 can be noticed.
    """

    def __init__(self, spec: MaskSpec, max_steps: int, columns: int) -> None:
        self.spec = spec
        self.masks = np.empty((max_steps + 1, columns, spec.width), np.float32)
        self.next_masks = np.empty((max_steps, columns, spec.width), np.float32)
        self._name = spec.name
        self._shape = (spec.width,)
        self._owners: dict[int, Any] = {}

    def read(self, env: Any, observation: Any, info: Any, *, has_ended: Any = False, agent: Any = None) -> Any:
        """One state's mask. The last state of an episode need not have one."""
        if info and NO_TURN in info and not has_ended:  # The game is over, but the policy must choose something.
            return 1
        name = self._name
        mask = observation[name] if self.spec.is_observed else info.get(name) if info else None
        if mask is None:
            mask = self.ask(env, agent, info)
        if mask is None:
            if has_ended:
                return 0
            raise LookupError(self.missing(info))
        is_ready = type(mask) is np.ndarray and mask.shape == self._shape
        return mask if is_ready else as_flat_mask(mask, self._shape, f"The mask {name!r}")

    def ask(self, env: Any, agent: Any = None, info: Any = None) -> Any:
        """Calls the env's method or reads its attribute, through its wrappers. It gives None if there is neither."""
        env = env.recorded if isinstance(env, FrameRecorder) else env
        if isinstance(env, SingleEnvAdapter):
            masks = self.ask_simulator(env.simulator)
            return None if masks is None else masks[0]
        owner = self._owners.get(id(env))
        if owner is None:
            try:
                owner = self._owners[id(env)] = attribute_owner(env, self._name)
            except CallerError:
                return None
        found = getattr(owner, self._name)
        if not callable(found):
            return found
        if agent is None and info and "seat" in info and _needs_an_argument(found):  # It is a `TurnBased` game's.
            agent = info["seat"]
        return found() if agent is None else found(agent)

    def ask_simulator(self, simulator: BatchedSimulator) -> Any:
        """Like `ask`, with an entry for each of a simulator's envs."""
        inner = getattr(simulator.env, "unwrapped", None)
        name = self._name
        if isinstance(inner, gym.vector.SyncVectorEnv):
            found = None if self.ask(inner.envs[0]) is None else list(map(self.ask, inner.envs))
        elif isinstance(inner, gym.vector.AsyncVectorEnv):
            found = list(inner.call(name)) if all(inner.call("has_wrapper_attr", name)) else None
        else:
            found = self.ask(simulator.env)
        if found is not None and simulator.mode is gym.vector.AutoresetMode.SAME_STEP:
            raise ValueError(
                f"With autoreset_mode SAME_STEP, the method {name!r} can't tell the mask of an episode's last state. "
                "Put the mask in info or in the observation, or use NEXT_STEP."
            )
        return found

    def missing(self, info: Mapping[str, Any] | None) -> str:
        return (
            f"There is no mask {self._name!r}: it is not a key of the observation, nor a method of the env, and info "
            f"has only the keys {list(info or ())}. Return it in the info of reset() as well as of step()."
        )

    def check(self, t: int, locate: Callable[[int], tuple[str, str]], idle: Sequence[int] = ()) -> None:
        """Checks the masks that step `t` will act on. `locate` names a column's env and step, for an error."""
        rows = self.masks[t]
        if len(idle):  # Their actions won't be used, but the policy must be able to choose one.
            rows[idle] = 1
        is_binary = (rows * rows == rows).all()  # Only 0 and 1 are their own squares.
        has_action = self.spec.has_action(rows)
        if is_binary and has_action.all():
            return
        column = int(has_action.argmin() if is_binary else (rows * rows == rows).all(1).argmin())
        problem = (
            "allows no action, in a state that isn't terminal. End the episode there, or add an action such as passing"
            if is_binary
            else "must hold 1 for each legal action and 0 for the others"
        )
        raise UserCodeError(*locate(column)) from ValueError(
            f"The mask {self._name!r} is {rows[column].astype(np.float32)}, and {problem}."
        )

    def extras(self, steps: int) -> dict[str, np.ndarray]:
        return {"mask": self.masks[:steps] != 0, "next_mask": self.next_masks[:steps] != 0}


def _needs_an_argument(method: Callable[..., Any]) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return True
    return False
