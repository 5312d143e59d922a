"""Which rule takes which object apart."""

from collections.abc import Callable
from typing import Any

from nbrollout.serialization.context import DumpContext, NotSerializable, Reduction
from nbrollout.serialization.identity import IdentityMap
from nbrollout.serialization.introspection import class_attribute, module_name, mro, short_name
from nbrollout.serialization.modules import package_of
from nbrollout.serialization.reducers import (
    cached_functions,
    classes,
    functions,
    gymnasium_objects,
    keras_objects,
    native_handles,
    rng,
    stdlib,
    tf_objects,
)

Rule = Callable[[DumpContext, Any], Reduction]


def _refuse(what: str, advice: str) -> Rule:
    def rule(walk: DumpContext, obj: object) -> Reduction:
        raise NotSerializable(what.format(short_name(type(obj))), advice)

    return rule


_stays = _refuse(
    "a {}, which stays in the notebook",
    "Put the value that you need from it in a variable of its own, and have the code use that.",
)
_running = _refuse(
    "a running {}, whose position can't be copied",
    "Create it inside the code that runs in the worker, or use a list, or a class with __next__.",
)
_live = _refuse("a {}, which belongs to this process", "Create it inside the code that runs in the worker.")


def _by_cloudpickle(names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), stdlib.reduce_by_cloudpickle)


# By package and class name, so that no library is imported just to recognise its objects. Subclasses inherit a rule.
_RULES: dict[str, dict[str, Rule]] = {
    "builtins": {
        "type": classes.reduce_class,
        "function": functions.reduce_function,
        "method": functions.reduce_method,
        "code": functions.reduce_code,
        "module": functions.reduce_module,
        "BaseException": stdlib.reduce_exception,
        "generator": _running,
        "coroutine": _running,
        "async_generator": _running,
        "dict": stdlib.reduce_dict,
        **_by_cloudpickle("property classmethod staticmethod getset_descriptor mappingproxy memoryview"),
        **_by_cloudpickle("dict_keys dict_values dict_items"),
    },
    "os": {"_Environ": stdlib.reduce_environment},
    "logging": _by_cloudpickle("Logger"),
    "_weakrefset": _by_cloudpickle("WeakSet"),
    "ctypes": {"CDLL": stdlib.reduce_library},
    "_struct": {"Struct": stdlib.reduce_struct},
    "_io": {"_IOBase": stdlib.reduce_file},
    "_thread": {"lock": stdlib.reduce_lock, "RLock": stdlib.reduce_lock, "_local": stdlib.reduce_thread_local},
    "threading": {"Thread": _live},
    "socket": {"socket": _live},
    "subprocess": {"Popen": _live},
    "multiprocessing": {"Pool": _live, "BaseProcess": _live, "_ConnectionBase": _live},
    "multiprocess": {"Pool": _live, "BaseProcess": _live, "_ConnectionBase": _live},
    "concurrent": {"Executor": _stays},
    "functools": {"_lru_cache_wrapper": cached_functions.reduce_cached_function},
    "weakref": {
        "ReferenceType": stdlib.reduce_weak_reference,
        "WeakKeyDictionary": stdlib.reduce_weak_mapping,
        "WeakValueDictionary": stdlib.reduce_weak_mapping,
    },
    "dataclasses": dict.fromkeys(
        ("_MISSING_TYPE", "_KW_ONLY_TYPE", "_HAS_DEFAULT_FACTORY_CLASS", "_FIELD_BASE"), stdlib.reduce_dataclass_marker
    ),
    "typing": {
        "NewType": stdlib.reduce_new_type,
        "ForwardRef": stdlib.reduce_forward_reference,
        "ParamSpec": stdlib.reduce_type_parameter,
        "TypeVarTuple": stdlib.reduce_type_parameter,
        "TypeAliasType": stdlib.reduce_type_alias,
        **_by_cloudpickle("TypeVar"),
    },
    "random": {"Random": rng.reduce_python_random},
    "numpy": {
        "Generator": rng.reduce_generator,
        "BitGenerator": rng.reduce_bit_generator,
        "RandomState": rng.reduce_random_state,
        "ndarray": stdlib.reduce_array_subclass,
        "NpzFile": stdlib.reduce_npz,
    },
    "ipywidgets": {"Widget": _refuse("a widget ({})", "Copy its `.value` to a variable, and have the code use that.")},
    "tqdm": {"tqdm": _refuse("a progress bar", "Update it in the notebook, between calls.")},
    "pygame": {"Surface": gymnasium_objects.reduce_surface, "Clock": gymnasium_objects.reduce_clock},
    "IPython": {"InteractiveShell": _stays},
    "gymnasium": {
        "Space": rng.reduce_space,
        "EnvSpec": gymnasium_objects.reduce_spec,
        "WrapperSpec": gymnasium_objects.reduce_wrapper_spec,
        "EzPickle": gymnasium_objects.reduce_ezpickle,
        "MujocoRenderer": gymnasium_objects.reduce_renderer,
    },
    "tensorflow": {
        "BaseResourceVariable": tf_objects.reduce_variable,
        "RefVariable": tf_objects.refuse_graph_object,
        "EagerTensor": tf_objects.reduce_tensor,
        "SymbolicTensor": tf_objects.reduce_tensor,
        "Function": tf_objects.reduce_tf_function,
        "ConcreteFunction": tf_objects.refuse_traced,
        "FuncGraph": tf_objects.refuse_traced,
        "BaseSession": tf_objects.refuse_graph_object,
        "Graph": tf_objects.refuse_graph_object,
        "Operation": tf_objects.refuse_graph_object,
        "Generator": rng.reduce_tensorflow_generator,
        "_DefaultDistributionStrategy": tf_objects.reduce_default_strategy,
        "_TupleWrapper": tf_objects.reduce_proxy,
        "_DictWrapper": tf_objects.reduce_proxy,
        "AutoTrackable": tf_objects.reduce_trackable,
    },
    "torch": {"Generator": rng.reduce_torch_generator},
    "tf_keras": {"Model": keras_objects.reduce_legacy_model},
    "keras": {
        "Layer": keras_objects.reduce_operation,
        "Operation": keras_objects.reduce_operation,
        "Variable": keras_objects.reduce_keras_variable,
        "Metric": keras_objects.reduce_metric,
        "Optimizer": keras_objects.reduce_optimizer,
        "KerasSaveable": tf_objects.reduce_trackable,
        "SeedGenerator": rng.reduce_seed_generator,
        "Tracker": keras_objects.reduce_tracker,
        **dict.fromkeys(
            ("TrackedList", "TrackedDict", "TrackedOrderedDict", "TrackedSet"), keras_objects.reduce_tracked
        ),
    },
}

_chosen: IdentityMap[Rule] = IdentityMap()


def rule_for(cls: type) -> Rule:
    return _chosen.get(cls) or _chosen.put(cls, _choose(cls))


def _choose(cls: type) -> Rule:
    if class_attribute(cls, "_nbrollout_stays"):
        return _stays
    for base in mro(cls):
        if rule := _RULES.get(package_of(module_name(base)), {}).get(short_name(base)):
            return rule
    return native_handles.reduce_holder if native_handles.may_hold_handle(cls) else stdlib.reduce_instance
