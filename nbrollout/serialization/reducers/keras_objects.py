"""Reducers that copy Keras objects attribute by attribute.

Keras pickles a model as a `.keras` archive, which needs `get_config`, loses attributes that changed after construction,
and unshares shared layers. Doing without it means relying on the private attributes that this file names.
"""

from collections import OrderedDict
from typing import Any

import numpy as np

from nbrollout.serialization.context import DumpContext, NotSerializable, Reduction, noop
from nbrollout.serialization.introspection import module_name
from nbrollout.serialization.modules import is_found_by_name
from nbrollout.serialization.reducers import tf_objects
from nbrollout.serialization.reducers.stdlib import reduce_instance
from nbrollout.serialization.reducers.tf_objects import CHECKPOINT_ATTRIBUTES, reduce_to_attributes, reduce_trackable

_SAVEABLE = "keras.src.saving.keras_saveable"
# A model keeps traced graphs under these names. They can't be sent, and Keras makes them again when it needs them.
_TRACED = ("train_function", "test_function", "predict_function")
_COMPILED_METRICS = ("_compile_metrics", "_loss_tracker")
_SET_BY_COMPILE = ("loss", "optimizer", "_compile_loss", "_compile_config", *_COMPILED_METRICS)
_NEVER_SENT = CHECKPOINT_ATTRIBUTES | {"_eval_epoch_iterator", "_compiled_trainable_state"}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These attributes don't count in a fingerprint. They are either fixed when the layer is made, or changed by merely
# calling, tracing, saving or reusing it.
_LAYER_BOOKKEEPING = _NEVER_SENT | _names(
    """
    _tracker _tracked _self_setattr_tracking _lock _auto_config build quantize built _called _path _parent_path
    _build_shapes_dict _input_spec _inbound_nodes _outbound_nodes _losses _loss_ids _losses_override _metrics
    _saved_model_inputs_spec _saved_model_arg_spec _call_signature call_signature_parameters _call_context_args
    _call_has_context_arg _call_has_training_arg _call_has_mask_arg kernel_initializer bias_initializer
    _inputs _outputs _inputs_struct _outputs_struct _nodes _nodes_by_depth _operations_by_depth is_gptq_calibrated
    """
)
_MODEL_BOOKKEEPING = _LAYER_BOOKKEEPING.union(
    _TRACED,
    _names(
        """
        compiled _run_eagerly _jit_compile steps_per_execution unrolled_steps_per_execution _initial_epoch
        _distribute_strategy stop_training stop_evaluating stop_predicting _functional output_names
        """
    ),
)
_COMPILED_BOOKKEEPING = _MODEL_BOOKKEEPING.union(_SET_BY_COMPILE)


def reduce_operation(context: DumpContext, operation: Any) -> Reduction:
    """Reduce a layer, a model, or a step of a functional model's graph."""
    if pickles_itself(type(operation)):
        return reduce_instance(context, operation)
    if context.hashing:
        return noop, (context.token(operation),), (type(operation), hashed_attributes(vars(operation)))

    attributes = vars(operation)
    # A graph lists its operations in running order. If that list is sent first, the inputs of each operation are
    # already in the pickle, and the recursion stays shallow.
    state = {"_operations": attributes["_operations"]} if "_operations" in attributes else {}
    state |= {name: value for name, value in attributes.items() if name not in _NEVER_SENT}
    # Outbound nodes lead to every other model that was built on this layer, and losses belong to the last call.
    state |= {name: [] for name in ("_outbound_nodes", "_losses", "_losses_override") if name in attributes}
    if "_loss_ids" in attributes:
        state["_loss_ids"] = set()
    if "predict_function" in attributes:
        _clear_training(context, state)
    if "_nodes_by_depth" not in attributes:
        return reduce_to_attributes(operation, state)
    old_ids = tuple(str(id(each)) for each in attributes["_operations"])
    return reduce_to_attributes(operation, state, _rekey_nodes, old_ids)


def pickles_itself(cls: type) -> bool:
    return tf_objects.has_own_pickling(cls) and module_name(cls.__reduce__) != _SAVEABLE


def reduce_legacy_model(context: DumpContext, model: Any) -> Reduction:
    """Let a `tf_keras` model pickle itself as an archive, unless it uses a class that can't be found by name."""
    for layer in model._flatten_layers():
        if not is_found_by_name(type(layer)):
            raise NotSerializable(
                f"a tf_keras model that uses a class from a cell ({type(layer).__name__})",
                "Build it with `keras` (version 3), or as a tf.Module.",
            )
    return reduce_instance(context, model)


def hashed_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    if "predict_function" not in attributes:
        skipped = _LAYER_BOOKKEEPING
    else:
        skipped = _COMPILED_BOOKKEEPING if attributes.get("compiled") else _MODEL_BOOKKEEPING
    state = {name: value for name, value in attributes.items() if value is not None and name not in skipped}
    if _is_history(state.get("history")):
        del state["history"]
    if "_nodes_by_depth" in attributes:
        # The steps of a functional model hold the very arrays that they were given, as in `Dense(2)(x) + prior`.
        nodes = [node for nodes in attributes["_nodes_by_depth"].values() for node in nodes]
        arguments = [each for node in nodes for each in node.arguments._flat_arguments]
        state["_nodes"] = [each for each in arguments if isinstance(each, np.ndarray)]
    return state


def _is_history(value: object) -> bool:
    return module_name(type(value)) == "keras.src.callbacks.history"


def _clear_training(context: DumpContext, state: dict[str, Any]) -> None:
    """Drop a model's traced functions from `state`. For a `Sender`, drop what `compile` and `fit` added too."""
    state |= dict.fromkeys(_TRACED)
    if not context.incremental:
        return
    if _is_history(state.get("history")):
        del state["history"]
    if state.get("compiled"):
        context.omitted.update(id(state[name]) for name in _COMPILED_METRICS if state.get(name) is not None)
        state |= dict.fromkeys(_SET_BY_COMPILE) | {"compiled": False}
        del state["optimizer"], state["_compile_config"]


def _rekey_nodes(function: Any, old_ids: tuple[str, ...]) -> None:
    """Keras names the nodes of a graph after the `id()` of their operations, so rename them for the copies."""
    new = dict(zip(old_ids, map(id, function._operations)))
    keys = (key.partition("_") for key in function._nodes)
    vars(function)["_nodes"] = {f"{new.get(old_id, old_id)}_{rest}" for old_id, _, rest in keys}


def reduce_keras_variable(context: DumpContext, variable: Any) -> Reduction:
    value = variable._value
    if context.hashing:
        context.has_mutable_state = True
        return noop, (context.token(variable if value is None else value), variable._trainable)
    context.keras_variables[id(value)] = variable
    return reduce_trackable(context, variable)


def reduce_metric(context: DumpContext, metric: Any) -> Reduction:
    context.has_mutable_state = True
    return (noop, (context.token(metric),)) if context.hashing else reduce_trackable(context, metric)


def reduce_optimizer(context: DumpContext, optimizer: Any) -> Reduction:
    attributes = vars(optimizer)
    if context.hashing:
        return noop, (context.token(optimizer),), (attributes.get("_iterations"), attributes.get("_learning_rate"))
    # The moments are as large as the model and change at each step, so updates don't follow them. The two counters are
    # followed, because a schedule may read them.
    counters = {id(attributes.get("_iterations")), id(attributes.get("_learning_rate"))}
    context.inline_variables.update(
        id(variable._value) for variable in optimizer._variables if id(variable) not in counters
    )
    keys = tuple(map(optimizer._var_key, optimizer._trainable_variables))
    state = {name: value for name, value in attributes.items() if name not in CHECKPOINT_ATTRIBUTES}
    return reduce_to_attributes(optimizer, state, _rekey_variables, keys)


def _rekey_variables(optimizer: Any, keys: tuple[Any, ...]) -> None:
    """An optimizer keys its tables by the identity of each variable, so key them again for the copies."""
    new = dict(zip(keys, map(optimizer._var_key, optimizer._trainable_variables)))
    for name, table in list(vars(optimizer).items()):
        if isinstance(table, set) and not table.isdisjoint(new):
            vars(optimizer)[name] = {new.get(key, key) for key in table}
        elif isinstance(table, dict) and not table.keys().isdisjoint(new):
            vars(optimizer)[name] = {new.get(key, key): value for key, value in table.items()}


def reduce_tracker(context: DumpContext, tracker: Any) -> Reduction:
    return reduce_to_attributes(tracker, vars(tracker) | {"stored_ids": {}}, _rekey_tracker)


def _rekey_tracker(tracker: Any) -> None:
    """A layer's tracker keeps the ids of what it tracks, so take those of the copies."""
    for name, (_, store) in tracker.config.items():
        # The metrics that `compile` added were omitted from the pickle, and have loaded as None.
        if name == "metrics" and any(each is None for each in store):
            store[:] = [each for each in store if each is not None]
        tracker.stored_ids[name] = set(map(id, store))


def reduce_tracked(context: DumpContext, container: Any) -> Reduction:
    """Reduce a tracked container. Pickle would fill it with `append` or the like, before its tracker is set."""
    base: Any = next(base for base in (OrderedDict, dict, list, set) if isinstance(container, base))
    items = dict(container) if isinstance(container, dict) else base(container)
    if context.hashing:
        return noop, (), (items,)
    return base.__new__, (type(container),), (base, items, container.tracker), None, None, _fill_tracked


def _fill_tracked(container: Any, state: tuple[Any, Any, Any]) -> None:
    base, items, container.tracker = state
    if issubclass(base, dict):
        for key, value in items.items():
            base.__setitem__(container, key, value)
    else:
        base.__init__(container, items)
