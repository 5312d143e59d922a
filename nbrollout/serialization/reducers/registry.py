"""Chooses the reducer for each class."""

from collections.abc import Callable
from typing import Any

from nbrollout.serialization.context import DumpContext, NotSerializable, Reduction
from nbrollout.serialization.identity import IdentityMap
from nbrollout.serialization.introspection import class_attribute, module_name, mro, short_name
from nbrollout.serialization.modules import package_of
from nbrollout.serialization.reducers import (
    arrays,
    cached_functions,
    classes,
    functions,
    gymnasium_objects,
    keras_objects,
    native_handles,
    rng,
    stdlib,
    tf_objects,
    torch_objects,
)

Reducer = Callable[[DumpContext, Any], Reduction]


def _refuse(what: str, advice: str) -> Reducer:
    """A reducer that raises `NotSerializable`. A `{}` in `what` is filled with the name of the object's class."""

    def reducer(context: DumpContext, obj: object) -> Reduction:
        raise NotSerializable(what.format(short_name(type(obj))), advice)

    return reducer


_refuse_notebook_object = _refuse(
    "a {}, which stays in the notebook",
    "Put the value that you need from it in a variable of its own, and have the code use that.",
)
_refuse_generator = _refuse(
    "a running {}, whose position can't be copied",
    "Create it inside the code that runs in the worker, or use a list, or a class with __next__.",
)
_refuse_process_resource = _refuse(
    "a {}, which belongs to this process", "Create it inside the code that runs in the worker."
)


# Reducers by package and class name, so that no library is imported just to recognise its objects. A key may list
# several names, separated by spaces. A subclass gets the reducer of its nearest listed base.
_REDUCERS: dict[str, dict[str, Reducer]] = {
    "builtins": {
        "type": classes.reduce_class,
        "function": functions.reduce_function,
        "method": functions.reduce_method,
        "code": functions.reduce_code,
        "module": functions.reduce_module,
        "BaseException": stdlib.reduce_exception,
        "generator coroutine async_generator": _refuse_generator,
        "dict": stdlib.reduce_dict,
        "property classmethod staticmethod getset_descriptor mappingproxy memoryview": stdlib.reduce_by_cloudpickle,
        "dict_keys dict_values dict_items": stdlib.reduce_by_cloudpickle,
    },
    "os": {"_Environ": stdlib.reduce_environment},
    "logging": {"Logger": stdlib.reduce_by_cloudpickle},
    "_weakrefset": {"WeakSet": stdlib.reduce_by_cloudpickle},
    "ctypes": {"CDLL": stdlib.reduce_library},
    "_struct": {"Struct": stdlib.reduce_struct},
    "_io": {"_IOBase": stdlib.reduce_file},
    "_thread": {"lock RLock": stdlib.reduce_lock, "_local": stdlib.reduce_thread_local},
    "threading": {"Thread": _refuse_process_resource},
    "socket": {"socket": _refuse_process_resource},
    "subprocess": {"Popen": _refuse_process_resource},
    "multiprocessing": {"Pool BaseProcess _ConnectionBase": _refuse_process_resource},
    "multiprocess": {"Pool BaseProcess _ConnectionBase": _refuse_process_resource},
    "concurrent": {"Executor": _refuse_notebook_object},
    "functools": {"_lru_cache_wrapper": cached_functions.reduce_cached_function},
    "weakref": {
        "ReferenceType": stdlib.reduce_weak_reference,
        "WeakKeyDictionary WeakValueDictionary": stdlib.reduce_weak_mapping,
    },
    "dataclasses": {"_MISSING_TYPE _KW_ONLY_TYPE _HAS_DEFAULT_FACTORY_CLASS _FIELD_BASE": stdlib.leave_to_dill},
    "typing": {
        "NewType": stdlib.reduce_new_type,
        "ForwardRef": stdlib.reduce_forward_reference,
        "ParamSpec TypeVarTuple": stdlib.reduce_type_parameter,
        "TypeAliasType": stdlib.reduce_type_alias,
        "TypeVar": stdlib.reduce_by_cloudpickle,
    },
    "random": {"Random": rng.reduce_python_random},
    "numpy": {
        "Generator": rng.reduce_generator,
        "BitGenerator": rng.reduce_bit_generator,
        "RandomState": rng.reduce_random_state,
        "ndarray": arrays.reduce_array_subclass,
        "NpzFile": arrays.reduce_npz,
    },
    "ipywidgets": {"Widget": _refuse("a widget ({})", "Copy its `.value` to a variable, and have the code use that.")},
    "tqdm": {"tqdm": _refuse("a progress bar", "Update it in the notebook, between calls.")},
    "pygame": {"Surface": gymnasium_objects.reduce_surface, "Clock": gymnasium_objects.reduce_clock},
    "IPython": {"InteractiveShell": _refuse_notebook_object},
    "gymnasium": {
        "Space": rng.reduce_space,
        "EnvSpec": gymnasium_objects.reduce_spec,
        "WrapperSpec": gymnasium_objects.reduce_wrapper_spec,
        "EzPickle": gymnasium_objects.reduce_ezpickle,
        "MujocoRenderer": gymnasium_objects.reduce_renderer,
    },
    "tensorflow": {
        "BaseResourceVariable": tf_objects.reduce_variable,
        "EagerTensor SymbolicTensor": tf_objects.reduce_tensor,
        "Function": tf_objects.reduce_tf_function,
        "ConcreteFunction FuncGraph": tf_objects.refuse_traced,
        "BaseSession Graph Operation RefVariable": tf_objects.refuse_graph_object,
        "Generator": rng.reduce_tensorflow_generator,
        "_DefaultDistributionStrategy": tf_objects.reduce_default_strategy,
        "_TupleWrapper _DictWrapper": tf_objects.reduce_wrapped_container,
        "AutoTrackable": tf_objects.reduce_trackable,
    },
    "torch": {"Generator": rng.reduce_torch_generator, "Tensor": torch_objects.reduce_tensor},
    "tf_keras": {"Model": keras_objects.reduce_legacy_model},
    "keras": {
        "Layer Operation": keras_objects.reduce_operation,
        "Variable": keras_objects.reduce_keras_variable,
        "Metric": keras_objects.reduce_metric,
        "Optimizer": keras_objects.reduce_optimizer,
        "KerasSaveable": tf_objects.reduce_trackable,
        "SeedGenerator": rng.reduce_seed_generator,
        "Tracker": keras_objects.reduce_tracker,
        "TrackedList TrackedDict TrackedOrderedDict TrackedSet": keras_objects.reduce_tracked,
    },
}

_chosen: IdentityMap[Reducer] = IdentityMap()


def reducer_for(cls: type) -> Reducer:
    return _chosen.get(cls) or _chosen.put(cls, _choose(cls))


def _choose(cls: type) -> Reducer:
    if class_attribute(cls, "_nbrollout_stays"):  # Pools, executors and futures mark themselves with this.
        return _refuse_notebook_object
    for base in mro(cls):
        for names, reducer in _REDUCERS.get(package_of(module_name(base)), {}).items():
            if short_name(base) in names.split():
                return reducer
    return native_handles.reduce_checking_handles if native_handles.may_hold_handle(cls) else stdlib.reduce_instance
