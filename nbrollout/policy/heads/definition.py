"""What a head holds, and what each kind of head must say about itself. `base.Head` adds the public methods."""

from collections.abc import Mapping
from typing import Any, ClassVar

from gymnasium import spaces

import nbrollout
from nbrollout.engines.weights import is_variable
from nbrollout.policy.heads.readings import ActionOutputs
from nbrollout.policy.heads.samplers import Sampler
from nbrollout.policy.heads.settings import Setting
from nbrollout.policy.normalization import RunningNorm


class HeadDefinition:
    """A head, as the code that sends, calls and saves it sees it. None of that code knows any particular head."""

    _SETTINGS: ClassVar[tuple[Setting, ...]]
    """The attributes that not every head has."""
    _LEARNERS: ClassVar[str] = ""
    """The gradient learners that train it, in the words of an error's advice."""

    net: Any
    critic: Any
    state: Any
    normalize: RunningNorm | None
    mask: str | None = None
    observation_space: spaces.Space[Any] | None = None
    action_space: spaces.Space[Any] | None = None
    """Both spaces are set by the pool that last used this head."""
    _env_normalizer: str | None = None
    """The class of an env wrapper that scales this head's observations by running statistics. The pool sets it."""

    @classmethod
    def _settle(cls, settings: Mapping[str, Any], outputs: ActionOutputs) -> dict[str, Any]:
        """Decides from a live network how its outputs are read, or raises if that is in doubt.

        The result is plain data, which joins the settings. A file keeps it, because it lacks the names and operations
        that told it. Outputs whose sizes don't fit the space may be left for `_sampler` to refuse.
        """
        return {}

    @classmethod
    def _sampler(cls, settings: Mapping[str, Any], outputs: ActionOutputs) -> Sampler:
        """Makes the sampler from settled settings, which may come from a file, or raises and says what doesn't fit."""
        raise NotImplementedError

    @property
    def _kind(self) -> str:
        """The public name of the built-in head, also in a subclass of it. A policy file holds this."""
        return built_in_class(self).__name__

    def _read_settings(self) -> dict[str, Any]:
        """The settings, checked and as plain data."""
        return {each.name: each.read(getattr(self, each.name)) for each in self._SETTINGS}

    def _live_settings(self) -> dict[str, Any]:
        """The settings that a loss reads, which may be variables."""
        return {each.name: getattr(self, each.name) for each in self._SETTINGS if each.is_in_losses}

    def _trainable_variables(self) -> dict[str, Any]:
        """Those of the settings that a learner may train, and that are variables already."""
        found = {each.name: getattr(self, each.name) for each in self._SETTINGS if each.is_trainable}
        return {name: value for name, value in found.items() if is_variable(value)}


def built_in_class(policy: object) -> type:
    """The class of ours that a policy is, or is a subclass of."""
    return next(each for each in type(policy).__mro__ if each.__module__.startswith("nbrollout."))


def head_class(kind: str) -> type[HeadDefinition]:
    """The head that a policy file names. The package's public names serve as the list of heads."""
    found = getattr(nbrollout, kind) if kind in nbrollout.__all__ else None
    if not (isinstance(found, type) and issubclass(found, HeadDefinition)):
        raise ValueError(f"There is no head called {kind!r:.40}.")
    return found
