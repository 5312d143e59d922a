"""The methods of `RolloutPool` that read and change its envs' attributes."""

from typing import Any

from nbrollout import serialization
from nbrollout.envs.tasks import one_per_env
from nbrollout.pool.core import PoolCore


def _check_name(name: Any) -> None:
    if not isinstance(name, str):
        raise TypeError(f"An attribute's name must be a string, not {name!r:.80}.")


def _check_method_name(name: Any) -> None:
    _check_name(name)
    if name in ("reset", "step", "close"):
        raise ValueError(f"Calling {name} behind the pool's back would spoil its data. Use the pool's own methods.")


class EnvAccess:
    """A base class of `RolloutPool`, with `call`, `call_everywhere`, `get_attr` and `set_attr`."""

    _core: PoolCore

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of each of `collect`'s envs.

        If that changes their attributes, the envs of `episodes`, of `evaluate` and of replacement workers get the call
        too, unless it writes to a file or the like. For a method that changes only a native simulator, which can't
        be seen, use `call_everywhere`.

        Args:
            name: The method, which is looked for through the env's wrappers. Any other attribute is just read.
            *args, **kwargs: Its arguments. Each env gets a copy of its own.

        Returns:
            A tuple with each env's result.

        Raises:
            AttributeError: An env has no such attribute.
            ValueError: The method is `reset`, `step` or `close`.
            TransferError: An argument or a result can't be sent.
            WorkerError: The method raised. Other envs keep whatever the call did to them.
        """
        _check_method_name(name)
        return self._core.call("call", lambda: self._core.call_method(name, args, kwargs))

    def call_everywhere(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of every env, those of `episodes`, of `evaluate` and of replacement workers included.

        >>> import gymnasium as gym
        >>> class Windy(gym.Wrapper):
        ...     def set_level(self, level):
        ...         self.unwrapped.force_mag = 10.0 - level
        >>> with nbr.RolloutPool(lambda: Windy(gym.make("CartPole-v1")), num_envs=2) as pool:
        ...     pool.call_everywhere("set_level", 5)
        ...     pool.get_attr("force_mag")
        (None, None)
        (5.0, 5.0)

        `collect`'s envs run the call at once. Any other copy runs it before its first reset, in the order in which
        calls and `set_attr` were given.

        Args:
            name: The method, which is looked for through the env's wrappers.
            *args, **kwargs: Its arguments, as they are now. Each env gets a copy of its own.

        Returns:
            A tuple with the result from each of `collect`'s envs.

        Raises:
            AttributeError, TypeError: An env has no such attribute, or it is not a method.
            ValueError: The method is `reset`, `step` or `close`.
            TransferError: An argument or a result can't be sent.
            WorkerError: The method raised. Then, as after an interrupt, no env keeps the call: those that ran it are
                made again, with the earlier calls and values, and begin new episodes.
        """
        _check_method_name(name)

        def call() -> tuple[Any, ...]:
            arguments = serialization.pack((args, kwargs), "arguments")
            return self._core.change(name, [arguments] * self._core.envs.count, is_call=True)

        results = self._core.call("call_everywhere", call)
        self._core.warnings.local_calls.discard(name)
        return results

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Reads an attribute of each of `collect`'s envs.

        Args:
            name: The attribute, which is looked for through the env's wrappers.

        Returns:
            A tuple with a copy of each env's value.

        Raises:
            AttributeError: An env has no such attribute.
            TransferError: A value can't be sent.
        """
        _check_name(name)
        return self._core.call("get_attr", lambda: self._core.get_attribute(name))

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute of every env, those of `episodes`, of `evaluate` and of replacement workers included.

        >>> with nbr.RolloutPool("CartPole-v1", num_envs=2) as pool:
        ...     pool.set_attr("force_mag", [5.0, 20.0])
        ...     pool.get_attr("force_mag")
        (5.0, 20.0)

        Args:
            name: An attribute that the env or one of its wrappers already has.
            values: As in Gymnasium, a list or tuple holds one value per env, and anything else goes to all.

        Raises:
            AttributeError: An env has no such attribute.
            ValueError: A list or tuple doesn't have `num_envs` values.
            TransferError: A value can't be sent.
            WorkerError: An env's setter raised. Every env then has its old value.
        """
        _check_name(name)
        values = one_per_env(values, self._core.envs.count)

        def set_all() -> None:
            distinct = {id(value): value for value in values}
            payloads = {address: serialization.pack(value, name) for address, value in distinct.items()}
            self._core.change(name, [payloads[id(value)] for value in values], is_call=False)

        self._core.call("set_attr", set_all)
