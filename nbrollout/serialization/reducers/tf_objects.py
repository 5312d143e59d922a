"""TensorFlow's variables, tensors, functions and modules. Nothing here imports TensorFlow until it loads one."""

from types import MethodType
from typing import Any

import numpy as np

from nbrollout.serialization.context import DumpContext, NotSerializable, Reduction, load_context, nothing
from nbrollout.serialization.identity import token
from nbrollout.serialization.introspection import module_name
from nbrollout.serialization.modules import package_of
from nbrollout.serialization.reducers.stdlib import reduce_instance

# Checkpoint bookkeeping. It holds on to whatever was ever assigned, traced functions included.
TRACKING = frozenset(
    {
        "_self_unconditional_checkpoint_dependencies",
        "_self_unconditional_dependency_names",
        "_self_unconditional_deferred_dependencies",
        "_self_update_uid",
        "_self_name_based_restores",
        "_self_saveable_object_factories",
    }
)

FACTORY = """Build it in the worker instead, with a factory that runs once there:

    @functools.cache
    def build():
        {body}

    def policy(observations):
        {use}"""


def refuse_graph_object(walk: DumpContext, obj: object) -> Reduction:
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
        FACTORY.format(body="\n        ".join(body), use="\n        ".join(use)),
    )


def refuse_traced(walk: DumpContext, obj: object) -> Reduction:
    raise NotSerializable(
        f"a traced TensorFlow graph ({type(obj).__name__})",
        "Send the tf.function or the Keras model that it was traced from. Or, as for a SavedModel: "
        + FACTORY.format(body="return tf.saved_model.load(path)", use="return build()(observations)"),
    )


def reduce_tensor(walk: DumpContext, tensor: Any) -> Reduction:
    if type(tensor).__name__ == "EagerTensor":
        if tensor.dtype.name in ("resource", "variant"):
            raise NotSerializable(
                "a TensorFlow resource, such as a dataset, an iterator, a summary writer or a lookup table",
                FACTORY.format(body="return ...  # make the object that holds it", use="return build()(observations)"),
            )
        return _new_tensor, (tensor.numpy(), tensor.dtype.name)
    if tensor.graph.building_function:  # Left over from a trace, and of no use outside it.
        return nothing, ()
    return refuse_graph_object(walk, tensor)


def _new_tensor(value: Any, dtype: str) -> Any:
    import tensorflow as tf

    return tf.constant(value, dtype)


def read(variable: Any) -> np.ndarray:
    """A copy of the value of a TensorFlow or Keras variable."""
    value = variable.numpy()
    return np.asarray(value, dtype=object if isinstance(value, bytes) else None)


def reduce_variable(walk: DumpContext, variable: Any) -> Reduction:
    if walk.hashing:
        walk.has_moving_parts = True
        return nothing, (token(variable),)
    if getattr(variable, "_in_graph_mode", True):
        return refuse_graph_object(walk, variable)
    value: np.ndarray | int
    if walk.watching and id(variable) not in walk.unwatched:
        value = len(walk.variables)
        walk.variables.append(variable)
    else:
        value = read(variable)
    options = {
        "name": variable.name.rpartition(":")[0],
        "dtype": variable.dtype,
        "shape": variable.shape,
        "trainable": variable.trainable,
        "aggregation": variable.aggregation,
        "synchronization": variable.synchronization,
    }
    return _new_variable, (value, options), {"_constraint": variable.constraint}


def _new_variable(value: np.ndarray | int, options: dict[str, Any]) -> Any:
    import tensorflow as tf

    return tf.Variable(load_context.get().values[value] if isinstance(value, int) else value, **options)


def reduce_tf_function(walk: DumpContext, function: Any) -> Reduction:
    if type(function).__name__ == "RestoredFunction":
        return refuse_traced(walk, function)
    walk.has_tf_function = True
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
    return _new_tf_function, (python_function, options)


def _new_tf_function(python_function: Any, options: dict[str, Any]) -> Any:
    import tensorflow as tf

    return tf.function(python_function, **options)


def reduce_proxy(walk: DumpContext, proxy: Any) -> Reduction:
    """A module's tuple or dict. TensorFlow's own reduction fails for named tuples and default dicts."""
    return type(proxy), (proxy.__wrapped__,)


def reduce_default_strategy(walk: DumpContext, strategy: object) -> Reduction:
    return _default_strategy, ()


def _default_strategy() -> Any:
    import tensorflow as tf

    return tf.distribute.get_strategy()


def has_own_pickling(cls: type) -> bool:
    """Whether someone other than TensorFlow and Keras has said how to pickle this class."""
    return any(
        name in vars(base)
        for base in cls.__mro__[:-1]
        if package_of(module_name(base)) not in ("tensorflow", "keras")
        for name in ("__reduce__", "__reduce_ex__", "__getstate__")
    )


def reduce_trackable(walk: DumpContext, obj: Any) -> Reduction:
    if has_own_pickling(type(obj)):
        return reduce_instance(walk, obj)
    return by_attributes(obj, {name: value for name, value in vars(obj).items() if name not in TRACKING})


def by_attributes(obj: object, attributes: dict[str, Any]) -> Reduction:
    """Copy `obj` without running its `__new__` or `__setattr__`, which would track everything a second time."""
    return blank, (type(obj),), attributes, None, None, fill


def blank(cls: type) -> Any:
    return object.__new__(cls)


def fill(obj: Any, attributes: dict[str, Any]) -> None:
    vars(obj).update(attributes)
    if hasattr(type(obj), "_track_trackable"):
        load_context.get().last_steps.append(lambda: _track_again(obj, attributes))


def _track_again(obj: Any, attributes: dict[str, Any]) -> None:
    import tensorflow as tf

    if isinstance(obj, tf.__internal__.tracking.AutoTrackable):
        vars(obj)["_self_setattr_tracking"] = False
        obj._maybe_initialize_trackable()
        for name, value in attributes.items():
            if isinstance(value, tf.__internal__.tracking.Trackable):
                obj._track_trackable(value, name, overwrite=True)
        vars(obj)["_self_setattr_tracking"] = attributes.get("_self_setattr_tracking", True)
