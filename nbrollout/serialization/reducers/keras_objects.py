"""Keras objects, copied attribute by attribute.

A `.keras` archive needs `get_config`, loses attributes that changed after construction, and unshares shared layers.
The price of doing without it is private names: all that belong to Keras are in this file.
"""

from collections import OrderedDict
from typing import Any

from nbrollout.serialization.context import Call, DumpContext, NotSerializable, Reduction, load_context, nothing, staged
from nbrollout.serialization.identity import token
from nbrollout.serialization.introspection import module_name
from nbrollout.serialization.modules import goes_by_name
from nbrollout.serialization.reducers.stdlib import reduce_instance
from nbrollout.serialization.reducers.tf_objects import (
    TRACKING,
    blank,
    by_attributes,
    fill,
    has_own_pickling,
    reduce_trackable,
)

_SAVEABLE = "keras.src.saving.keras_saveable"
_TRACED = ("train_function", "test_function", "predict_function")
_COMPILED_METRICS = ("_compile_metrics", "_loss_tracker")
_SET_BY_COMPILE = ("loss", "optimizer", "_compile_loss", "_compile_config", *_COMPILED_METRICS)
_NEVER_SENT = TRACKING | {"_eval_epoch_iterator", "_compiled_trainable_state"}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# What calling, tracing, saving or reusing a layer changes, and what is fixed when it is made.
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


def reduce_operation(walk: DumpContext, operation: Any) -> Reduction:
    """A layer, a model, or a step of a functional model's graph."""
    if has_own_pickling(type(operation)) and module_name(type(operation).__reduce__) != _SAVEABLE:
        return reduce_instance(walk, operation)
    if walk.hashing:
        return nothing, (token(operation),), (type(operation), _what_matters(vars(operation)))

    own = vars(operation)
    # A graph's operations come in running order. Sent first, each finds its inputs done, and recursion stays shallow.
    state = {"_operations": own["_operations"]} if "_operations" in own else {}
    state |= {name: value for name, value in own.items() if name not in _NEVER_SENT}
    # Outbound nodes lead to every other model that was built on this layer.
    state |= {name: [] for name in ("_outbound_nodes", "_losses", "_losses_override") if name in own}
    if "_loss_ids" in own:
        state["_loss_ids"] = set()
    if "predict_function" in own:
        _clear_training(walk, state)
    if "_nodes_by_depth" not in own:
        return by_attributes(operation, state)
    addresses = tuple(str(id(each)) for each in own["_operations"])
    return staged(blank, (type(operation),), Call(fill, operation, state), Call(_rekey_nodes, operation, addresses))


def reduce_legacy_model(walk: DumpContext, model: Any) -> Reduction:
    """A `tf_keras` model pickles as an archive, which finds its classes by name."""
    for layer in model._flatten_layers():
        if not goes_by_name(type(layer)):
            raise NotSerializable(
                f"a tf_keras model that uses a class from a cell ({type(layer).__name__})",
                "Build it with `keras` (version 3), or as a tf.Module.",
            )
    return reduce_instance(walk, model)


def _what_matters(own: dict[str, Any]) -> dict[str, Any]:
    if "predict_function" not in own:
        skipped = _LAYER_BOOKKEEPING
    else:
        skipped = _COMPILED_BOOKKEEPING if own.get("compiled") else _MODEL_BOOKKEEPING
    state = {name: value for name, value in own.items() if value is not None and name not in skipped}
    if _is_history(state.get("history")):
        del state["history"]
    return state


def _is_history(value: object) -> bool:
    return module_name(type(value)) == "keras.src.callbacks.history"


def _clear_training(walk: DumpContext, state: dict[str, Any]) -> None:
    state |= dict.fromkeys(_TRACED)
    if not walk.watching:
        return
    if _is_history(state.get("history")):
        del state["history"]
    if state.get("compiled"):
        walk.left_out.update(id(state[name]) for name in _COMPILED_METRICS if state.get(name) is not None)
        state |= dict.fromkeys(_SET_BY_COMPILE) | {"compiled": False}
        del state["optimizer"], state["_compile_config"]


def _rekey_nodes(function: Any, addresses: tuple[str, ...]) -> None:
    def rekey() -> None:
        new = dict(zip(addresses, map(id, function._operations)))
        keys = (key.partition("_") for key in function._nodes)
        vars(function)["_nodes"] = {f"{new.get(address, address)}_{rest}" for address, _, rest in keys}

    load_context.get().last_steps.append(rekey)


def reduce_keras_variable(walk: DumpContext, variable: Any) -> Reduction:
    value = variable._value
    if walk.hashing:
        walk.has_moving_parts = True
        return nothing, (token(variable if value is None else value), variable._trainable)
    walk.owners[id(value)] = variable
    return reduce_trackable(walk, variable)


def reduce_metric(walk: DumpContext, metric: Any) -> Reduction:
    walk.has_moving_parts = True
    return (nothing, (token(metric),)) if walk.hashing else reduce_trackable(walk, metric)


def reduce_optimizer(walk: DumpContext, optimizer: Any) -> Reduction:
    own = vars(optimizer)
    if walk.hashing:
        return nothing, (token(optimizer),), (own.get("_iterations"), own.get("_learning_rate"))
    # Moments are as large as the model and change at each step. A schedule may read the step count, though.
    counters = {id(own.get("_iterations")), id(own.get("_learning_rate"))}
    walk.unwatched.update(id(variable._value) for variable in optimizer._variables if id(variable) not in counters)
    keys = tuple(map(optimizer._var_key, optimizer._trainable_variables))
    state = {name: value for name, value in own.items() if name not in TRACKING}
    return staged(blank, (type(optimizer),), Call(fill, optimizer, state), Call(_rekey_variables, optimizer, keys))


def _rekey_variables(optimizer: Any, keys: tuple[Any, ...]) -> None:
    def rekey() -> None:
        new = dict(zip(keys, map(optimizer._var_key, optimizer._trainable_variables)))
        for name, table in list(vars(optimizer).items()):
            if isinstance(table, dict | set) and any(key in new for key in table):
                if isinstance(table, set):
                    vars(optimizer)[name] = {new.get(key, key) for key in table}
                else:
                    vars(optimizer)[name] = {new.get(key, key): value for key, value in table.items()}

    load_context.get().last_steps.append(rekey)


def reduce_tracker(walk: DumpContext, tracker: Any) -> Reduction:
    return blank, (type(tracker),), vars(tracker) | {"stored_ids": {}}, None, None, _fill_tracker


def _fill_tracker(tracker: Any, state: dict[str, Any]) -> None:
    def index() -> None:
        for name, (_, store) in tracker.config.items():
            if name == "metrics" and any(each is None for each in store):  # Compiled ones that were left out.
                store[:] = [each for each in store if each is not None]
            tracker.stored_ids[name] = set(map(id, store))

    vars(tracker).update(state)
    load_context.get().last_steps.append(index)


def reduce_tracked(walk: DumpContext, container: Any) -> Reduction:
    """Pickle would fill these through `append` and the like, which call a tracker that isn't there yet."""
    base: Any = next(base for base in (OrderedDict, dict, list, set) if isinstance(container, base))
    items = dict(container) if isinstance(container, dict) else base(container)
    if walk.hashing:
        return nothing, (), (items,)
    return _new_tracked, (type(container), base), (base, items, container.tracker), None, None, _fill_tracked


def _new_tracked(cls: type, base: Any) -> Any:
    return base.__new__(cls)


def _fill_tracked(container: Any, state: tuple[Any, Any, Any]) -> None:
    base, items, container.tracker = state
    if issubclass(base, dict):
        for key, value in items.items():
            base.__setitem__(container, key, value)
    else:
        base.__init__(container, items)
