"""Reducers for TensorFlow's variables, tensors, functions and modules.

TensorFlow is imported only when one of its objects is loaded.
"""

from types import MethodType
from typing import Any

import numpy as np

from nbrollout.serialization.context import DumpContext, NotSerializable, Reduction, call_by_name, noop
from nbrollout.serialization.introspection import module_name
from nbrollout.serialization.loading import load_context
from nbrollout.serialization.modules import package_of
from nbrollout.serialization.reducers.stdlib import reduce_instance

# TensorFlow's checkpoint bookkeeping isn't sent, because it keeps whatever was ever assigned, even traced functions.
CHECKPOINT_ATTRIBUTES = frozenset(
    {
        "_self_unconditional_checkpoint_dependencies",
        "_self_unconditional_dependency_names",
        "_self_unconditional_deferred_dependencies",
        "_self_update_uid",
        "_self_name_based_restores",
        "_self_saveable_object_factories",
    }
)

_FACTORY_ADVICE = """Build it in the worker instead, with a factory that runs once there:

    @functools.cache
    def build():
        {body}

    def policy(observations):
        {use}"""


def refuse_graph_object(context: DumpContext, obj: object) -> Reduction:
    body = (
        "with tf.Graph().as_default():",
        "    inputs, actions = ...  # define the graph",
        "    session = tf.compat.v1.Session()  # then initialise or restore its variables",
        "return session, inputs, actions",
    )
    use = ("session, inputs, actions = build()", "return session.run(actions, {inputs: observations})")
    name = type(obj).__name__
    raise NotSerializable(
        "a TensorFlow 1 Session" if "Session" in name else f"part of a TensorFlow 1 graph or Session ({name})",
        _FACTORY_ADVICE.format(body="\n        ".join(body), use="\n        ".join(use)),
    )


def refuse_traced(context: DumpContext, obj: object) -> Reduction:
    raise NotSerializable(
        f"a traced TensorFlow graph ({type(obj).__name__})",
        "Send the tf.function or the Keras model that it was traced from. Or, as for a SavedModel: "
        + _FACTORY_ADVICE.format(body="return tf.saved_model.load(path)", use="return build()(observations)"),
    )


def reduce_tensor(context: DumpContext, tensor: Any) -> Reduction:
    if type(tensor).__name__ == "EagerTensor":
        if tensor.dtype.name in ("resource", "variant"):
            raise NotSerializable(
                "a TensorFlow resource, such as a dataset, an iterator, a summary writer or a lookup table",
                _FACTORY_ADVICE.format(
                    body="return ...  # make the object that holds it", use="return build()(observations)"
                ),
            )
        return call_by_name, ("tensorflow:constant", (tensor.numpy(), tensor.dtype.name))
    # The tensor is left over from a trace and is of no use outside it, so it loads as None.
    if tensor.graph.building_function:
        return noop, ()
    return refuse_graph_object(context, tensor)


def read_variable(variable: Any) -> np.ndarray:
    """A copy of the value of a TensorFlow or Keras variable."""
    value = variable.numpy()
    return np.asarray(value, dtype=object if isinstance(value, bytes) else None)


def reduce_variable(context: DumpContext, variable: Any) -> Reduction:
    """Reduce a variable. An incremental dump writes only its index, because a `Sender` sends the value apart."""
    if context.hashing:
        context.has_mutable_state = True
        return noop, (context.token(variable),)
    if getattr(variable, "_in_graph_mode", True):
        return refuse_graph_object(context, variable)
    value: np.ndarray | int
    if context.incremental and id(variable) not in context.inline_variables:
        value = len(context.variables)
        context.variables.append(variable)
    else:
        value = read_variable(variable)
    options = {
        "name": variable.name.rpartition(":")[0],
        "dtype": variable.dtype,
        "shape": variable.shape,
        "trainable": variable.trainable,
        "aggregation": variable.aggregation,
        "synchronization": variable.synchronization,
    }
    return _new_variable, (value, options), {"_constraint": variable.constraint}


def _new_variable(value: np.ndarray | int, options: dict[str, object]) -> object:
    import tensorflow as tf

    return tf.Variable(load_context.get().values[value] if isinstance(value, int) else value, **options)


def reduce_tf_function(context: DumpContext, function: Any) -> Reduction:
    """Send the Python function and the options of a `tf.function`, without its traces."""
    if type(function).__name__ == "RestoredFunction":
        return refuse_traced(context, function)
    context.has_tf_function = True
    python_function = function.python_function
    target = getattr(getattr(python_function, "__original_wrapped__", None), "__self__", None)
    if type(target).__name__ == "TfMethodTarget":
        # TensorFlow holds a method's instance weakly, and in the worker nothing else may hold it.
        instance = target.target  # type: ignore[union-attr]
        if instance is None:
            raise NotSerializable(
                "a tf.function method whose object no longer exists", "Keep the object in a variable."
            )
        python_function = MethodType(python_function.__original_wrapped__.__func__, instance)
    options = {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
        "experimental_autograph_options": function._experimental_autograph_options,
        "experimental_attributes": function._attributes or None,
    }
    return call_by_name, ("tensorflow:function", (python_function,), options)


def reduce_wrapped_container(context: DumpContext, proxy: Any) -> Reduction:
    """Reduce a tuple or dict that a `tf.Module` wrapped. TensorFlow's way fails for named tuples and defaultdicts."""
    return type(proxy), (proxy.__wrapped__,)


def reduce_default_strategy(context: DumpContext, strategy: object) -> Reduction:
    return call_by_name, ("tensorflow:distribute.get_strategy",)


def has_own_pickling(cls: type) -> bool:
    """Whether someone other than TensorFlow and Keras has said how to pickle this class."""
    return any(
        name in vars(base)
        for base in cls.__mro__[:-1]
        if package_of(module_name(base)) not in ("tensorflow", "keras")
        for name in ("__reduce__", "__reduce_ex__", "__getstate__")
    )


def reduce_trackable(context: DumpContext, obj: object) -> Reduction:
    if has_own_pickling(type(obj)):
        return reduce_instance(context, obj)
    state = {name: value for name, value in vars(obj).items() if name not in CHECKPOINT_ATTRIBUTES}
    return reduce_to_attributes(obj, state)


def reduce_to_attributes(obj: object, attributes: dict[str, object], *repair: object) -> Reduction:
    """Copy `obj` without running its `__new__` or `__setattr__`, which would track everything a second time.

    `repair` is a function and its further arguments. It is called on the copy once the whole payload has loaded.
    """
    return _new_empty, (type(obj),), (attributes, *repair), None, None, _fill


def _new_empty(cls: type) -> object:
    return object.__new__(cls)


def _fill(obj: object, state: tuple[Any, ...]) -> None:
    attributes, *repair = state
    vars(obj).update(attributes)
    if hasattr(type(obj), "_track_trackable"):
        load_context.get().after_load.append(lambda: _track_again(obj, attributes))
    if repair:
        load_context.get().after_load.append(lambda: repair[0](obj, *repair[1:]))


def _track_again(obj: Any, attributes: dict[str, object]) -> None:
    """Rebuild the checkpoint bookkeeping that wasn't sent, so that the copy can be saved and traced."""
    import tensorflow as tf

    if isinstance(obj, tf.__internal__.tracking.AutoTrackable):
        vars(obj)["_self_setattr_tracking"] = False
        obj._maybe_initialize_trackable()
        for name, value in attributes.items():
            if isinstance(value, tf.__internal__.tracking.Trackable):
                obj._track_trackable(value, name, overwrite=True)
        vars(obj)["_self_setattr_tracking"] = attributes.get("_self_setattr_tracking", True)
