"""How one of a head's own attributes, such as `epsilon`, is checked, saved, loaded and described."""

from typing import Any

from nbrollout.engines.weights import value_of
from nbrollout.policy.acting.masks import checked_name


class Setting:
    """One of a head's own attributes. A subclass writes `read`, and whatever else differs from the usual."""

    name: str
    is_trainable = False
    """Whether a sampler may list it among its `trainable_settings`."""
    is_users_choice = False
    """Whether `policy.load` refuses a file that has another value, unless the head has `default`."""
    default: Any = None
    is_in_losses = True
    """Whether the head's distribution depends on it, so that a traced loss must follow its changes."""

    def read(self, value: Any) -> Any:
        """Checks the attribute, and gives it as plain data for a sampler or a file."""
        raise NotImplementedError

    def loaded(self, saved: Any, own: Any, *, is_trained: bool | None) -> Any:
        """What the attribute becomes when a file that holds `saved` is put into a head that has `own`.

        `is_trained` says whether it is among the saved policy's `trainable_settings`, and is None if that isn't known.
        """
        return self.read(saved)

    def described(self, value: Any) -> dict[str, Any]:
        """Plain values by name, which are part of a run's experiment."""
        return {self.name: plain(value)}


class MaskSetting(Setting):
    """The name under which the env says which actions are legal."""

    name = "mask"

    def read(self, value: Any) -> str | None:
        return checked_name(value)

    def loaded(self, saved: Any, own: Any, *, is_trained: bool | None) -> Any:
        """A head that names a mask keeps it, so that loading never lets it make illegal moves."""
        return own or self.read(saved)


MASK = MaskSetting()


def plain(value: Any) -> Any:
    """The numbers in a variable or a tensor. Anything else stays as it is."""
    return value_of(value)[()] if hasattr(value, "__array__") else value
