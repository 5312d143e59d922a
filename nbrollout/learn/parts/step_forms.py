"""Tells, without tracing it, that `ppo`'s step would give the graph that it gave before, over other variables.

This is a shortcut for a second run, in which tracing takes as long as several updates. A step's form covers all that it
reads by name. If it reads anything that isn't known here, or a network that may do more in a loss than its own trace
shows, it has no form and is traced. So is any step of the user's, which may read whatever it likes.
"""

from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from nbrollout.core import shortcuts
from nbrollout.core.spaces import FlatSpace, leaves_of
from nbrollout.engines.tensorflow.digests import digest
from nbrollout.engines.tensorflow.losses import NormVariables
from nbrollout.engines.tensorflow.networks import keras_layers
from nbrollout.engines.tensorflow.tracing import operation_kinds, traced_of
from nbrollout.engines.weights import is_trainable, is_variable
from nbrollout.learn.parts.optimizers import Optimizer
from nbrollout.learn.parts.reach import Reach
from nbrollout.policy.heads import config, losses
from nbrollout.policy.heads.base import Head
from nbrollout.policy.heads.definition import built_in_class
from nbrollout.serialization import fingerprint

_MODULE = "nbrollout.learn.ppo"
_HIDING = ("IdentityN", "PyFunc", "Call")
"""The kinds of operation behind which a graph doesn't show its gradient."""


class StepForm(NamedTuple):
    """Two steps with equal keys have one graph, in which their `variables` play the same parts."""

    key: Hashable
    variables: list[Any]
    watched: list[Head | Optimizer]

    def watch(self) -> None:
        """Notes what the step's graph depends on, as tracing it would have."""
        for each in self.watched:
            if isinstance(each, Head):
                losses.note_every_use(each)
            else:
                each.note_use()


class _NoForm(Exception):
    """Only a trace can tell what the step does."""


def form_of(step: Callable[..., Any]) -> StepForm | None:
    if not (shortcuts.REUSED_TRACES.is_on and isinstance(step, FunctionType) and step.__module__ == _MODULE):
        return None
    values = [read() for read in Reach(step).readers]
    found: list[Any] = []
    try:
        parts = tuple(_described(each, found) for each in values)
    except _NoForm:
        return None
    variables = [each.value if isinstance(each, keras.Variable) else each for each in found]
    if not all(isinstance(each, tf.Variable) and not hasattr(each, "values") for each in variables):
        return None
    # A variable that comes twice, as in a layer that two networks share, has one number.
    numbers = {id(each): number for number, each in enumerate(variables)}
    kinds = tuple((numbers[id(e)], tuple(e.shape), e.dtype, e.trainable, e.handle.device) for e in variables)
    watched = [each for each in values if isinstance(each, Head | Optimizer)]
    return StepForm((step.__code__, parts, kinds), variables, watched)


def _described(value: Any, variables: list[Any]) -> Hashable:
    """What a graph takes from `value`, besides its variables, which are added to the list."""
    if isinstance(value, bool) or value is tf or value is Any:
        return value
    if isinstance(value, FunctionType) and value.__module__.startswith("nbrollout."):
        return value.__code__
    if isinstance(value, tf.Variable):
        variables.append(value)
        return tf.Variable
    if isinstance(value, Optimizer) and (form := value.form()):
        variables += form[1]
        return form[0]
    if isinstance(value, Head):
        return _head(value, variables)
    raise _NoForm


def _head(head: Any, variables: list[Any]) -> Any:
    kind = type(head)
    if built_in_class(head) != kind or head.critic is None:
        raise _NoForm
    spaces = config.spaces_of(head)
    observations, actions = map(FlatSpace, spaces)
    networks = [_network(head, "network", variables)]
    if head.critic is not head.net:
        networks.append(_network(head, "critic", variables))
    if head.normalize is not None:
        variables += leaves_of(list(NormVariables.of(head.normalize, observations).variables.values()))
    settings = head._live_settings()
    variables += filter(is_variable, settings.values())
    fixed = {name: is_trainable(each) if is_variable(each) else [each] for name, each in settings.items()}
    value_at = config.value_position(head, losses.architecture_of(head, "network"), actions)
    state = config.initial_state(head.state)
    # The text of a space may shorten its bounds, but the sampler has those that matter.
    facts = repr(spaces), losses.sampler_of(head), fixed, value_at, state, head.mask, head.normalize is None, networks
    return kind, kind.distribution, fingerprint(facts)


def _network(head: Head, role: losses.Role, variables: list[Any]) -> Any:
    net = head.critic if role == "critic" else head.net
    if not isinstance(net, keras.Model) or not all(map(_only_computes, keras_layers(net))):
        raise _NoForm
    if net.losses or any(each.regularizer is not None or each.constraint is not None for each in net.weights):
        raise _NoForm
    traced = traced_of(losses.architecture_of(head, role))
    if any(word in kind for kind in operation_kinds(traced.function) for word in _HIDING):
        raise _NoForm
    variables += traced.variables
    return digest(traced.function), repr(traced.signature)


def _only_computes(layer: Any) -> bool:
    """Whether it is one of Keras's own layers that adds no loss."""
    is_keras_own = type(layer).__module__.startswith("keras.") and not isinstance(layer, keras.layers.Lambda)
    return is_keras_own and layer.activity_regularizer is None
