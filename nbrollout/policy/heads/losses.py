"""Runs a head's networks with gradients, for a loss. The engine gives the tensors, and the sampler the formulas."""

import contextlib
import pickle
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import numpy as np

from nbrollout.core.spaces import FlatSpace, leaves_of
from nbrollout.engines.base import Architecture, Differentiator, NetworkCall, NetworkRun, Tensor
from nbrollout.engines.registry import engine_for
from nbrollout.engines.weights import is_trainable, is_variable
from nbrollout.policy.acting import masks
from nbrollout.policy.architectures import FOR_LOSSES, ArchitectureCache
from nbrollout.policy.heads import config as head_config
from nbrollout.policy.heads.definition import HeadDefinition
from nbrollout.policy.heads.distributions import Distribution, LossContext
from nbrollout.policy.heads.samplers import Sampler

Role = Literal["network", "critic"]
_Use = tuple[HeadDefinition, Role | Literal["settings"]]

_NO_CRITIC = "This head has no critic. Give it one: critic=, or policy.critic = ..."

# Traced networks are kept here and not on the heads, so that a head can still be copied or sent to a worker.
_networks: weakref.WeakKeyDictionary[HeadDefinition, dict[Role, ArchitectureCache]] = weakref.WeakKeyDictionary()
_in_use: ContextVar[set[_Use] | None] = ContextVar("in_use", default=None)


def distribution(head: HeadDefinition, observations: Any, state: Any, mask: Any, first: Any) -> Distribution:
    def work() -> Distribution:
        sampler, context, output = _forward(head, observations, state, mask, first)
        _note_use(head, "settings")
        return sampler.distribution(context, output, head._live_settings())

    return _differentiator(head, "network").call(work)


def imitation_loss(head: HeadDefinition, observations: Any, actions: Any, state: Any, mask: Any, first: Any) -> Tensor:
    """A loss for each observation, which falls as the head comes to choose these actions."""

    def work() -> Tensor:
        sampler, context, output = _forward(head, observations, state, mask, first)
        _note_use(head, "settings")
        return sampler.imitation_loss(context, output, head._live_settings(), actions)

    return _differentiator(head, "network").call(work)


def masked_output(head: HeadDefinition, observations: Any, state: Any, mask: Any, first: Any) -> Tensor:
    """What the head's sampler would be given, with the observations' leading axes."""

    def work() -> Tensor:
        _, context, output = _forward(head, observations, state, mask, first)
        return context.shaped(output, output.shape[1])

    return _differentiator(head, "network").call(work)


def value(head: HeadDefinition, observations: Any, state: Any, first: Any) -> Tensor:
    if head.critic is None and not gives_value(head):
        raise ValueError(_NO_CRITIC)
    # With `first`, the head's own network must run too, because it gives the state that the critic may read.
    role: Role = "critic" if _has_separate_critic(head) and first is None else "network"
    differentiator = _differentiator(head, role)

    def work() -> Tensor:
        run = _run(head, role, observations, state, first)
        if role == "critic":
            return differentiator.ops.reshape(run.action_outputs[0][0], run.lead)
        return _value_beside(head, observations, run)

    return differentiator.call(work)


def gives_value(head: HeadDefinition) -> bool:
    """Whether one of the outputs of the head's own network is a value, so that it can be its own critic."""
    return head_config.value_position(head, architecture_of(head, "network"), _actions(head)) is not None


def sampler_of(head: HeadDefinition) -> Sampler:
    return head_config.sampler_of(head, architecture_of(head, "network"), _actions(head))


def architecture_of(head: HeadDefinition, role: Role) -> Architecture:
    """The network or the critic, as it is compiled for losses."""
    _differentiator(head, role)
    caches = _networks.setdefault(head, {})
    if role not in caches:
        caches[role] = ArchitectureCache(is_critic=role == "critic", choice=FOR_LOSSES)
    state = head_config.initial_state(head.state)
    return caches[role].get(_net_of(head, role), _observations(head), state, head.mask, head.normalize)


def network_call(
    head: HeadDefinition, role: Role, observations: Any, state: Any, first: Any = None
) -> tuple[Architecture, NetworkCall]:
    """What an engine needs in order to run the network or the critic as a worker would."""
    with _differentiator(head, role).untraced():
        architecture = architecture_of(head, role)
        value_at = None
        if role == "critic":
            head_config.check_critic(architecture)
        else:
            value_at = head_config.value_position(head, architecture, _actions(head))
        initial = [] if head.state is None else leaves_of(head_config.initial_state(head.state))
    return architecture, NetworkCall(
        space=_observations(head),
        observations=observations,
        normalize=head.normalize,
        initial_state=initial,
        state=state,
        first=first,
        value_at=value_at,
        is_critic=role == "critic",
    )


def _observations(head: HeadDefinition) -> FlatSpace:
    return FlatSpace(head_config.spaces_of(head)[0])


def _actions(head: HeadDefinition) -> FlatSpace:
    return FlatSpace(head_config.spaces_of(head)[1])


def _net_of(head: HeadDefinition, role: Role) -> Any:
    return head.critic if role == "critic" else head.net


def _has_separate_critic(head: HeadDefinition) -> bool:
    return head.critic is not None and head.critic is not head.net


def _differentiator(head: HeadDefinition, role: Role) -> Differentiator:
    net = _net_of(head, role)
    differentiator = engine_for(net, "critic" if role == "critic" else "net").differentiator(net)
    if differentiator is None:
        raise TypeError(
            f"The {role} is a {type(net).__name__}, which gives no gradients. Use a Keras model or a torch.nn.Module."
        )
    return differentiator


def _run(head: HeadDefinition, role: Role, observations: Any, state: Any, first: Any = None) -> NetworkRun:
    architecture, call = network_call(head, role, observations, state, first)
    _note_use(head, role)
    return _differentiator(head, role).run(architecture, call)


def _value_beside(head: HeadDefinition, observations: Any, run: NetworkRun) -> Tensor:
    """The values that go with a run of the head's network. A critic that takes the state gets that run's."""
    if run.value is not None and not _has_separate_critic(head):
        return _differentiator(head, "network").ops.reshape(run.value, run.lead)
    if head.critic is None:
        raise ValueError(_NO_CRITIC)
    rows = _run(head, "critic", observations, run.states).action_outputs[0][0]
    return _differentiator(head, "critic").ops.reshape(rows, run.lead)


class _Forward(NamedTuple):
    """A run of the head's network, as its sampler's formulas take it."""

    sampler: Sampler
    context: LossContext
    output: Tensor
    """The outputs side by side, and masked."""


def _forward(head: HeadDefinition, observations: Any, state: Any, mask: Any, first: Any) -> _Forward:
    differentiator = _differentiator(head, "network")
    ops = differentiator.ops
    with differentiator.untraced():
        sampler = sampler_of(head)
    run = _run(head, "network", observations, state, first)

    def values() -> Tensor:
        return differentiator.call(_value_beside, head, observations, run)

    context = LossContext(ops, _actions(head), run.lead, values)
    output = ops.concat([ops.reshape(each, [-1, int(np.prod(shape))]) for each, shape in run.action_outputs], 1)
    if mask is not None or head.mask is not None:
        if sampler.ruled_out is None:
            raise ValueError("mask= is for a head that picks among Discrete or MultiDiscrete actions.")
        mask = _observed_mask(head, observations) if mask is None else mask
        output = ops.where(_is_legal(context, mask, output.shape[1]), output, sampler.ruled_out)
    return _Forward(sampler, context, output)


def _observed_mask(head: HeadDefinition, observations: Any) -> Any:
    assert head.mask is not None
    if not masks.observed_leaves(head.mask, _observations(head)):
        raise masks.missing_mask(head.mask)
    return observations[head.mask]


def _is_legal(context: LossContext, mask: Any, width: int) -> Tensor:
    ops = context.ops
    if isinstance(mask, tuple) and all(len(np.shape(part)) > len(context.lead) for part in mask):
        mask = ops.concat([ops.tensor(part) for part in mask], -1)
    is_forbidden = ops.equal(context.rows(mask, (width,), "mask", "float32"), 0.0)
    # An episode's last state may allow nothing. It is left unmasked, so that a loss which ignores it stays finite.
    return ~is_forbidden | ops.all(is_forbidden, 1, keepdims=True)


@contextlib.contextmanager
def watching() -> Iterator[Callable[[], bool]]:
    """Notes which heads are used while a function is traced in this block.

    It yields a function that says whether one of them has since changed in a way that the trace doesn't follow.
    """
    uses: set[_Use] = set()
    constants: dict[_Use, list[Any]] = {}
    previous = _in_use.set(uses)
    try:
        yield lambda: any(_constants(use) != then for use, then in constants.items())
        constants.update({use: _constants(use) for use in uses})
    finally:
        _in_use.reset(previous)


def note_every_use(head: HeadDefinition) -> None:
    """Tells `watching` of a loss that reads the head's distribution and its values."""
    _note_use(head, "network")
    _note_use(head, "settings")
    if _has_separate_critic(head):
        _note_use(head, "critic")


def _note_use(head: HeadDefinition, part: Role | Literal["settings"]) -> None:
    if (uses := _in_use.get()) is not None:
        uses.add((head, part))


def _constants(use: _Use) -> list[Any]:
    """What a traced graph has fixed about one part of a head. The values of variables aren't among that."""
    head, part = use
    if part == "settings":  # They are apart, so that a loss on action values isn't traced again for each new epsilon.
        return list(map(_TracedSetting, head._live_settings().values()))
    if _net_of(head, part) is None:
        return []
    if head.normalize is not None:  # This catches up with statistics that were edited in place.
        _differentiator(head, part).follow(head.normalize, _observations(head))
    if part == "critic":
        return [head.normalize, architecture_of(head, part)]
    return [head.normalize, architecture_of(head, part), head.critic is head.net, head.mask]


class _TracedSetting:
    """A head's setting as it was at one moment. A variable is compared by identity, and anything else by value."""

    def __init__(self, setting: Any) -> None:
        self._variable = setting if is_variable(setting) else None
        self._value = is_trainable(setting) if is_variable(setting) else pickle.dumps(np.asarray(setting))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _TracedSetting) and self._variable is other._variable and self._value == other._value
