"""Which rule takes which object apart."""

from collections.abc import Callable
from typing import Any

from nbrollout.transfer import caches, classes, envs, functions, handles, layers, objects, streams, tensors
from nbrollout.transfer.context import Reduction, Refusal, Walk
from nbrollout.transfer.identity import IdentityMap
from nbrollout.transfer.introspection import class_attribute, module_name, mro, short_name
from nbrollout.transfer.modules import package_of

Rule = Callable[[Walk, Any], Reduction]


def _refuse(what: str, advice: str) -> Rule:
    def rule(walk: Walk, obj: object) -> Reduction:
        raise Refusal(what.format(short_name(type(obj))), advice)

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
    return dict.fromkeys(names.split(), objects.reduce_by_cloudpickle)


# By package and class name, so that no library is imported just to recognise its objects. Subclasses inherit a rule.
_RULES: dict[str, dict[str, Rule]] = {
    "builtins": {
        "type": classes.reduce_class,
        "function": functions.reduce_function,
        "method": functions.reduce_method,
        "code": functions.reduce_code,
        "module": functions.reduce_module,
        "BaseException": objects.reduce_exception,
        "generator": _running,
        "coroutine": _running,
        "async_generator": _running,
        "dict": objects.reduce_dict,
        **_by_cloudpickle("property classmethod staticmethod getset_descriptor mappingproxy memoryview"),
        **_by_cloudpickle("dict_keys dict_values dict_items"),
    },
    "os": {"_Environ": objects.reduce_environment},
    "logging": _by_cloudpickle("Logger"),
    "_weakrefset": _by_cloudpickle("WeakSet"),
    "ctypes": {"CDLL": objects.reduce_library},
    "_struct": {"Struct": objects.reduce_struct},
    "_io": {"_IOBase": objects.reduce_file},
    "_thread": {"lock": objects.reduce_lock, "RLock": objects.reduce_lock, "_local": objects.reduce_thread_local},
    "threading": {"Thread": _live},
    "socket": {"socket": _live},
    "subprocess": {"Popen": _live},
    "multiprocessing": {"Pool": _live, "BaseProcess": _live, "_ConnectionBase": _live},
    "multiprocess": {"Pool": _live, "BaseProcess": _live, "_ConnectionBase": _live},
    "concurrent": {"Executor": _stays},
    "functools": {"_lru_cache_wrapper": caches.reduce_cached_function},
    "weakref": {
        "ReferenceType": objects.reduce_weak_reference,
        "WeakKeyDictionary": objects.reduce_weak_mapping,
        "WeakValueDictionary": objects.reduce_weak_mapping,
    },
    "dataclasses": dict.fromkeys(
        ("_MISSING_TYPE", "_KW_ONLY_TYPE", "_HAS_DEFAULT_FACTORY_CLASS", "_FIELD_BASE"), objects.reduce_dataclass_marker
    ),
    "typing": {
        "NewType": objects.reduce_new_type,
        "ForwardRef": objects.reduce_forward_reference,
        "ParamSpec": objects.reduce_type_parameter,
        "TypeVarTuple": objects.reduce_type_parameter,
        "TypeAliasType": objects.reduce_type_alias,
        **_by_cloudpickle("TypeVar"),
    },
    "random": {"Random": streams.reduce_python_random},
    "numpy": {
        "Generator": streams.reduce_generator,
        "BitGenerator": streams.reduce_bit_generator,
        "RandomState": streams.reduce_random_state,
        "ndarray": objects.reduce_array_subclass,
        "NpzFile": objects.reduce_npz,
    },
    "ipywidgets": {"Widget": _refuse("a widget ({})", "Copy its `.value` to a variable, and have the code use that.")},
    "tqdm": {"tqdm": _refuse("a progress bar", "Update it in the notebook, between calls.")},
    "pygame": {"Surface": envs.reduce_surface, "Clock": envs.reduce_clock},
    "IPython": {"InteractiveShell": _stays},
    "gymnasium": {
        "Space": streams.reduce_space,
        "EnvSpec": envs.reduce_spec,
        "WrapperSpec": envs.reduce_wrapper_spec,
        "EzPickle": envs.reduce_ezpickle,
        "MujocoRenderer": envs.reduce_renderer,
    },
    "tensorflow": {
        "BaseResourceVariable": tensors.reduce_variable,
        "RefVariable": tensors.refuse_graph_object,
        "EagerTensor": tensors.reduce_tensor,
        "SymbolicTensor": tensors.reduce_tensor,
        "Function": tensors.reduce_tf_function,
        "ConcreteFunction": tensors.refuse_traced,
        "FuncGraph": tensors.refuse_traced,
        "BaseSession": tensors.refuse_graph_object,
        "Graph": tensors.refuse_graph_object,
        "Operation": tensors.refuse_graph_object,
        "Generator": streams.reduce_tensorflow_generator,
        "_DefaultDistributionStrategy": tensors.reduce_default_strategy,
        "_TupleWrapper": tensors.reduce_proxy,
        "_DictWrapper": tensors.reduce_proxy,
        "AutoTrackable": tensors.reduce_trackable,
    },
    "torch": {"Generator": streams.reduce_torch_generator},
    "tf_keras": {"Model": layers.reduce_legacy_model},
    "keras": {
        "Layer": layers.reduce_operation,
        "Operation": layers.reduce_operation,
        "Variable": layers.reduce_keras_variable,
        "Metric": layers.reduce_metric,
        "Optimizer": layers.reduce_optimizer,
        "KerasSaveable": tensors.reduce_trackable,
        "SeedGenerator": streams.reduce_seed_generator,
        "Tracker": layers.reduce_tracker,
        **dict.fromkeys(("TrackedList", "TrackedDict", "TrackedOrderedDict", "TrackedSet"), layers.reduce_tracked),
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
    return handles.reduce_holder if handles.may_hold_handle(cls) else objects.reduce_instance
