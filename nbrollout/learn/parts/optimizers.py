"""The gradient learners' optimizer. It follows what callbacks freeze, also across a checkpoint."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from nbrollout.engines.registry import engine_for
from nbrollout.engines.tensorflow.networks import is_model
from nbrollout.engines.weights import flat_size
from nbrollout.learn.parts.captured import depends_on
from nbrollout.learn.parts.gradients import clipped
from nbrollout.learn.run.run import Run
from nbrollout.learn.run.settings import Default, is_keras_schedule, keras_optimizer

Rate = float | Callable[[Any], Any]


def make_optimizer(
    run: Run,
    variables: Sequence[Any],
    *,
    owners: Sequence[Any],
    name: str = "optimizer",
    like: Any = None,
    learning_rate: Rate = Default(1e-3),
    anneal: bool = False,
    epsilon: float = 1e-7,
    max_grad_norm: float | None = None,
    target: str | None = None,
) -> "Optimizer":
    """Builds an optimizer for weights that a callback may freeze, unfreeze or replace, and gives it to `run.keep`.

    While layers are frozen and unfrozen again, it keeps its state. A weight that it has never trained makes it start
    afresh, because Adam's first steps are several times too large unless its count of steps starts with them.

    Args:
        run: The run that it is part of.
        variables: The weights to train, such as `trainable_variables` lists.
        owners: The heads, networks and variables to which those weights belong, such as `[pool.policy]`.
        name: Its keyword for `run.keep`.
        like: A Keras optimizer whose configuration is copied, in place of Adam's. It isn't changed itself.
        learning_rate: A number, a Keras schedule, or a function of the share of the run that is left. If it is a
            `Default`, the rate of `like` comes first.
        anneal: Lower a rate that is a number in a straight line, to zero at the run's total.
        epsilon: Adam's, as in Keras.
        max_grad_norm: Gradients are scaled down to at most this global norm.
        target: Also hold a slow copy of each weight, for a target network, under this keyword for `run.keep`.

    Returns:
        An optimizer. Before each update, call its `follow(variables)` with the weights that are then trainable, and
        `set_rate()`. In a step, `apply(gradients)` takes a gradient for each of its `variables`. `targets` pairs each
        weight with its slow copy, and `move_targets(share)` moves those toward the weights.

    Raises:
        TypeError, ValueError: `like` is no Keras optimizer, or expects a scaled loss.
    """
    import keras

    if like is None:
        like = keras.optimizers.Adam(epsilon=epsilon)
    else:
        like = keras_optimizer("optimizer", like)
        if isinstance(learning_rate, Default):
            learning_rate = _rate_of(like)
    return Optimizer(
        run,
        name,
        like,
        variables,
        owners=owners,
        rate=learning_rate,
        anneal=anneal,
        max_grad_norm=max_grad_norm,
        target=target,
    )


class Optimizer:
    """A Keras optimizer, which is made anew for weights that it doesn't know. See `make_optimizer`."""

    def __init__(
        self,
        run: Run,
        name: str,
        like: Any,
        variables: Sequence[Any],
        *,
        owners: Sequence[Any],
        rate: Rate,
        anneal: bool,
        max_grad_norm: float | None,
        target: str | None,
    ) -> None:
        import tensorflow as tf

        self._run = run
        self._name = name
        self._like = like
        self._rate = rate
        self._latest_rate: float | None = None
        self._anneal = anneal
        self._owners = owners
        self._target = target
        self._changes = 0
        """How often `follow` has found a change. A compiled step that uses this optimizer is then traced again."""
        # Keras's own clipping would make the limit a constant of the graph, which is then compiled for each value.
        self._max_norm = None if max_grad_norm is None else tf.Variable(float(max_grad_norm), trainable=False)

        # The optimizer of the run to go on from may have been built while other layers were frozen than are now.
        positions = run.state.get(f"{name}_weights")
        weights = _weights_of(owners)
        if positions is not None and all(at < len(weights) for at in positions):
            self._start([weights[at] for at in positions])
        else:
            self._start(variables)
        self._structures: dict[int, Any] = {}
        self._notice_edits()
        self.variables = list({id(each): each for each in self._known}.values())

    def set_rate(self) -> None:
        """Sets the learning rate for the next update, from its schedule or by annealing."""
        steps = int(self._keras.iterations.numpy()) if is_keras_schedule(self._rate) else None
        rate = self._run.setting("learning_rate", self._rate, gradient_steps=steps)
        if self._anneal and not callable(self._rate):
            rate *= self._run.left
        if rate != self._latest_rate:  # Assigning it takes as long as a small network takes for a few steps.
            self._keras.learning_rate.value.assign(rate)
            self._latest_rate = rate

    def follow(self, variables: Sequence[Any]) -> bool:
        """Trains these weights from here on. True if they, or the layers of a network in `owners`, have changed."""
        distinct = {id(each): each for each in variables}
        if not distinct.keys() <= set(map(id, self._known)):
            self._start(variables)
        has_changed = list(distinct) != list(map(id, self.variables))
        self.variables = list(distinct.values())
        has_changed = self._notice_edits() or has_changed
        self._changes += has_changed
        return has_changed

    def apply(self, gradients: Sequence[Any]) -> None:
        """Takes one step, and applies the weights' constraints. A weight whose gradient is None stays as it is."""
        import tensorflow as tf

        self.note_use()
        # Keras's optimizers would square each of an embedding's repeated rows by itself, and not their sum.
        gradients = [None if each is None else tf.convert_to_tensor(each) for each in gradients]
        if self._is_flat:
            self._keras.apply_gradients(list(zip(gradients, self.variables, strict=True)), self._max_norm)
            return
        if self._max_norm is not None:
            gradients = clipped(gradients, self._max_norm)
        self._keras.apply(gradients, self.variables)

    def move_targets(self, share: Any) -> None:
        """In a step, moves each slow copy by this share of the way toward its weight."""
        import tensorflow as tf

        from nbrollout.learn.parts.kernels import joined

        def move() -> None:
            for variable, slow in self.targets:
                slow.assign_add(tf.cast(share, slow.dtype) * (variable - slow))

        self.note_use()
        joined(move, flat_size([slow for _, slow in self.targets]))

    def note_use(self) -> None:
        """Has the step that is being traced traced again, once `follow` has found a change."""
        depends_on(lambda: self._changes)

    def form(self) -> tuple[Hashable, list[Any]] | None:
        """If it is known without a trace: what the graph of `apply` depends on, and the variables in that graph."""
        if not self._is_flat:
            return None
        numbers, state = self._keras.form()
        limit = [] if self._max_norm is None else [self._max_norm]
        return (numbers, len(self._known), len(self.variables)), [*self._known, *self.variables, *state, *limit]

    def _notice_edits(self) -> bool:
        """Whether more than the weights' values has changed in a network. Heads are watched by `compile_steps`."""
        before = self._structures
        self._structures = {
            at: engine_for(owner).structure(owner, before.get(at))
            for at, owner in enumerate(self._owners)
            if is_model(owner)
        }
        return self._structures != before

    def _start(self, variables: Sequence[Any]) -> None:
        import tensorflow as tf

        from nbrollout.learn.parts import adam

        self._known = list(variables)
        self._keras = _copy_of(self._like, 0.0 if callable(self._rate) else float(self._rate))
        self._is_flat = adam.fits(self._keras, self._known)
        if self._is_flat:
            self._keras = adam.FlatAdam(self._keras, self._known)
        else:
            self._keras.build(self._known)
        self._latest_rate = None
        # One kind's state means nothing to another, even where the shapes fit: a momentum is no variance.
        kind = _kind_of(self._like, len(self._keras.variables))
        earlier_kind = self._run.state.get(f"{self._name}_kind", ["Adam", 2 + 2 * len(self._known)])
        self._run._keep({self._name: self._keras}, restores=kind == earlier_kind)
        self._run.state[f"{self._name}_kind"] = kind
        self.targets: list[tuple[Any, Any]] = []
        if self._target is not None:
            copies = [tf.Variable(each.numpy(), trainable=False) for each in self._known]
            self.targets = list(zip(self._known, copies))
            self._run.keep(**{self._target: copies})
        position_of = {id(weight): at for at, weight in enumerate(_weights_of(self._owners))}
        self._run.state[f"{self._name}_weights"] = [position_of[id(each)] for each in self._known]


def _rate_of(optimizer: Any) -> Rate:
    rate = optimizer._learning_rate  # The public attribute gives only a schedule's present value.
    if is_keras_schedule(rate):
        return rate
    if callable(rate):
        return lambda left: rate()
    # The shortest text of a float32 is the number that the user wrote, such as 0.01 and not 0.0099999998.
    return float(str(np.float32(rate)))


def _copy_of(optimizer: Any, rate: float) -> Any:
    new = type(optimizer).from_config(optimizer.get_config() | {"learning_rate": rate})
    # Keras leaves out of the configuration what `exclude_from_weight_decay` was given.
    for name in ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern"):
        if hasattr(optimizer, name):
            vars(new)[name] = getattr(optimizer, name)
    return new


def _kind_of(optimizer: Any, variables: int) -> list[Any]:
    """Plain data that is equal for two optimizers whose variables, of which there are so many, mean the same."""
    switches = sorted(name for name, value in optimizer.get_config().items() if value is True)
    return [type(optimizer).__name__, variables, *switches]


def _weights_of(owners: Sequence[Any]) -> list[Any]:
    """All of their weights, in an order that freezing doesn't change."""
    weights = []
    for owner in owners:
        if hasattr(owner, "get_flat") and hasattr(owner, "net"):
            parts = [owner.net, *owner._trainable_variables().values(), owner.critic]
            weights += _weights_of([part for part in parts if part is not None])
        elif hasattr(owner, "assign"):
            weights.append(owner)
        else:
            weights += [weight for _, weight in engine_for(owner).named_weights(owner)]
    return weights
