"""Walks an object, and writes a short text for each of its parts. The package's docstring says why."""

import collections
import contextlib
import enum
import functools
import inspect
import numbers
import os
import sys
import time
from collections.abc import Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from nbrollout.serialization.bytecode import references
from nbrollout.serialization.describing import code, layers
from nbrollout.serialization.describing.code import digest, is_users, is_written_by_user, summary_of
from nbrollout.serialization.describing.passing_state import STILL, Running, is_method, methods_of, passing_state
from nbrollout.serialization.hasher import bytes_of
from nbrollout.serialization.introspection import (
    class_attribute,
    class_variables,
    instance_variables,
    module_name,
    mro,
    namespace_of,
    short_name,
)
from nbrollout.serialization.modules import package_of
from nbrollout.serialization.reducers.functions import closure_of

Description = dict[str, str]

# Parts that are nested more deeply are described by their type alone, which avoids a `RecursionError`.
_MAX_DEPTH = 60
_MAX_LISTED = 64
"""A longer container gets one digest, and not a path for each item."""
_MAX_TEXT = 80
"""A longer text is cut short and ends in a digest of the whole, so that it still shows any change."""
# These only change how an env is shown, so editing them doesn't make it another env.
_FOR_SHOW = frozenset({"render", "metadata", "__repr__", "__str__", "_repr_html_"})
_NAMED_ONLY = frozenset({"logging", "threading", "_thread", "_io", "random", "weakref", "pygame"})
"""An object from one of these packages is described by its class alone, since its contents differ in every run."""
_OF_A_RUN = frozenset({"History", "RolloutPool", "Run", "TrainingJob"})
# A float this close to the present time is taken for a clock reading, which would differ between two runs.
_SECONDS_PER_MONTH = 31 * 24 * 3600


def array_text(array: np.ndarray) -> str:
    return f"an array of shape {array.shape} {digest(bytes_of(array).data)}"


class Describer:
    """Collects the texts of one description."""

    def __init__(self, *, with_weights: bool) -> None:
        self._with_weights = with_weights
        self._texts: Description = {}
        self._seen: dict[int, tuple[object, str]] = {}
        """The path at which each object was first met. The object is held so that no other gets its id."""
        self._tallies: set[str] = set()
        """The paths of variables in which the code keeps a count or a log. Trying an env out in a cell moves them."""
        self._aliases: dict[str, str] = {}
        """The path of each class attribute, by the name under which a method counts in it, as in `Env.made += 1`."""
        self._files: set[str] = set()
        self._depth = 0

    def result(self) -> Description:
        tallies = self._tallies | {self._aliases.get(path, path) for path in self._tallies}
        starts = tuple(path + separator for path in tallies for separator in ".[")
        # A container's own text lists its keys, to which counting may add.
        holders = {path.rpartition("[")[0] for path in tallies if path.endswith("]")}
        texts = self._texts.items()
        return {path: text for path, text in texts if path not in holders and not (path + ".").startswith(starts)}

    def visit(self, value: object, path: str, running: Running = STILL) -> None:
        """Describe `value` and its parts. `running` is what the objects that hold it call and write as they run."""
        self._texts[path] = f"a {short_name(type(value))}"
        if self._depth < _MAX_DEPTH:
            self._depth += 1
            with contextlib.suppress(Exception):  # Reading any attribute of the user's objects may raise.
                self._texts[path] = _plain_text(value) or self._text(value, path, running)
                if type(value) is str and value in gym.registry:
                    self._visit_once(gym.registry[value], f"the id {value}")
            self._depth -= 1

    def _visit_once(self, value: object, path: str) -> None:
        if path not in self._texts:
            self.visit(value, path)

    def _text(self, value: object, path: str, running: Running) -> str:
        if isinstance(value, Mapping | list | tuple | collections.deque | set | frozenset):
            return self._container(value, path, running)
        if layers.is_variable(value):
            return self._variable(value, path)
        if isinstance(value, np.memmap) and value.filename is not None:
            return _shortened(f"the file {value.filename}, of shape {value.shape}")
        if isinstance(value, np.ndarray) or _is_array_in_memory(value):
            return self._array(value, path)
        if isinstance(value, ModuleType):
            return f"the module {value.__name__}"
        if isinstance(value, type | FunctionType) and not is_written_by_user(value) and not _is_closure(value):
            return f"{package_of(module_name(value))}'s {short_name(value)}"
        if id(value) in self._seen:
            return f"the same as {self._seen[id(value)][1]}"
        self._seen[id(value)] = value, path
        if isinstance(value, type):
            return self._class(value, path)
        if isinstance(value, FunctionType):
            return self._function(value, path)
        return self._instance(value, path, running)

    def _container(self, value: Any, path: str, running: Running) -> str:
        if isinstance(value, set | frozenset):
            value = sorted(value, key=_whole_text)
        if isinstance(value, Mapping):
            items = [(_whole_text(key), each) for key, each in value.items()]
        else:
            texts = list(map(_plain_text, value))
            if all(texts) and not any(map(_is_env_id, value)):
                return _shortened(f"[{', '.join(map(str, texts))}]")
            items = [(str(at), each) for at, each in enumerate(value)]
        if id(value) in self._seen and path.startswith(self._seen[id(value)][1]):
            return "a container that holds itself"
        self._seen[id(value)] = value, path
        if isinstance(value, collections.defaultdict):
            self.visit(value.default_factory, f"{path}.default_factory")
        kind = "a dict" if isinstance(value, Mapping) else "a list"
        outer = self._texts
        if len(items) > _MAX_LISTED:
            self._texts = {}
        for key, each in items:
            self.visit(each, f"{path}[{key}]", running)
        if len(items) > _MAX_LISTED:
            contents = digest(repr(self.result()))
            self._texts = outer
            return f"{kind} of {len(items):,} {contents}"
        if isinstance(value, Mapping):
            return _shortened(f"a dict of {', '.join(sorted(key for key, _ in items)) or 'nothing'}")
        return f"a list of {len(items)}"

    def _variable(self, variable: Any, path: str) -> str:
        for name in ("regularizer", "constraint"):
            self.visit(getattr(variable, name, None), f"{path}.{name}")
        is_trainable = getattr(variable, layers.trainable_flag(variable))
        kind = "a trainable" if is_trainable else "a fixed"
        text = f"{kind} variable of shape {tuple(variable.shape)}"
        # A single number that nothing trains is a setting, such as a temperature.
        if self._with_weights or (np.prod(variable.shape) == 1 and not is_trainable):
            value = np.asarray(variable.detach().cpu().double() if hasattr(variable, "detach") else variable.numpy())
            self._texts[f"{path}.value"] = array_text(value) if self._with_weights else _whole_text(value.ravel()[0])
        return text

    def _array(self, value: Any, path: str) -> str:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        if hasattr(value, "columns"):
            self.visit(list(value.columns), f"{path}.columns")
        if hasattr(value, "set_axis"):
            self.visit(np.asarray(value.index), f"{path}.index")
        # A small array is spelt out so that a message can show it. The bytes of an array of objects are addresses.
        if array.dtype.hasobject or array.size <= 8:
            return f"{self._container(array.ravel().tolist(), path, STILL)} of shape {array.shape}"
        return array_text(array)

    def _class(self, cls: type, path: str) -> str:
        names = []
        for name, value in class_variables(cls).items():
            is_special = name.startswith(("__", "_abc_")) and not is_method(value)
            if not (is_special or name in _FOR_SHOW or inspect.isdatadescriptor(value)) or isinstance(value, property):
                names.append(name)
                self.visit(value, f"{path}.{name}")
                self._aliases[f"{_variable_prefix(module_name(cls))}{short_name(cls)}.{name}"] = f"{path}.{name}"
        for base in filter(is_written_by_user, cls.__bases__):
            self.visit(base, f"{path}.{short_name(base)}")
        bases = ", ".join(map(short_name, cls.__bases__))
        return _shortened(f"the class {short_name(cls)}({bases}) with {', '.join(sorted(names))}")

    def _function(self, function: FunctionType, path: str) -> str:
        summary = summary_of(function.__code__)
        for name, value in closure_of(function).items():
            self.visit(value, f"{path}.{name}")
            self._tallies |= {f"{path}.{each}" for each in summary.tallies if each.partition("[")[0] == name}
        if not is_written_by_user(function):
            return f"{package_of(module_name(function))}'s {short_name(function)}"
        self.visit([*(function.__defaults__ or ()), function.__kwdefaults__], f"{path}.defaults")
        found = references(function.__code__)
        prefix = _variable_prefix(function.__globals__.get("__name__", "__main__"))
        for name in summary.tallies:
            # A call such as `np.add(...)` looks like adding to a set, but a module is no log.
            if not isinstance(function.__globals__.get(name.partition(".")[0]), ModuleType):
                self._tallies.add(prefix + name)
        for name in found.globals:
            if name in function.__globals__:
                self._global(function.__globals__[name], prefix + name, found.names)
        for text in sorted(filter(_is_env_id, found.strings)):
            self._visit_once(gym.registry[text], f"the id {text}")
        if not {"environ", "getenv"}.isdisjoint(found.names):
            # Only a digest of the value is written, since an environment variable may hold a secret.
            for name in filter(str.isidentifier, sorted(found.strings)):
                text = f"set {digest(os.environ[name])}" if name in os.environ else "not set"
                self._texts[f"the environment variable {name}"] = text
        for name in sorted(found.modules):
            self._imported(name, found.names)
        return f"{code.PYTHON} code {summary.digest}"

    def _global(self, value: object, path: str, names: set[str]) -> None:
        """Describe a global variable. If it is one of the user's own modules, describe those of `names` that it has."""
        self._visit_once(value, path)
        if isinstance(value, ModuleType) and is_users(value.__name__):
            for name in sorted(names & namespace_of(value).keys()):
                inner = f"the variable {value.__name__}.{name}"
                if inner not in self._texts:
                    self._global(namespace_of(value)[name], inner, names)

    def _imported(self, module: str, names: set[str]) -> None:
        """Describe a module that code imports as it runs, and that may not be loaded. `names` are that code's names."""
        for name, file in code.own_files(module, self._files):
            self._texts[f"the file of {name}"] = f"{code.PYTHON} code {summary_of(file).digest}"
            if name in sys.modules:  # A cell may have changed its variables.
                self._global(sys.modules[name], f"the module {name}", names)
            else:
                names = names | references(file).names

    def _instance(self, value: Any, path: str, running: Running) -> str:
        cls: type = type(value)
        name = short_name(cls)
        package = package_of(module_name(cls))
        if package in _NAMED_ONLY or (package == "numpy" and "random" in module_name(cls)):
            return f"a {name}"
        # A schedule may read a slider, or the run itself. What they hold at the moment is no part of the experiment.
        if layers.is_instance(value, "ipywidgets", "Widget") or (package == "nbrollout" and name in _OF_A_RUN):
            return f"a {name}"
        if package == "nbrollout" and name == "FrozenPolicy":
            self.visit(value._saved.settings, f"{path}.settings")
            weights = value._saved.actor.weights
            self._texts |= {f"{path}.weights[{at}]": array_text(each) for at, each in enumerate(weights)}
            return f"a frozen {value._saved.kind} with {len(weights)} arrays of weights"
        parts = _known_parts(value)
        written: frozenset[str] = frozenset()
        if parts is None:
            state = passing_state(cls, running)
            running = state.running
            written = state.written
            parts = self._attributes(value, path, state.left_out(value))
        # Public attributes come first, so that a message names an object by those.
        for key, part in sorted(parts.items(), key=lambda pair: pair[0].startswith("_")):
            self.visit(part, f"{path}.{key}", running)
        if isinstance(value, EnvSpec):
            self._entry_point(value.entry_point)
            return value.id
        if is_written_by_user(cls):
            self.visit(cls, f"{path}.class")
            if not layers.is_library_object(value):  # Its attributes change with the library's release.
                return _shortened(f"a {name} with {', '.join(sorted(parts.keys() - written))}")
        if not parts:
            text = repr(value)
            # An address in the text would differ from one kernel to the next.
            if " at 0x" not in text and package in (*sys.stdlib_module_names, "numpy"):
                return _shortened(text)
        return f"a {name}"

    def _attributes(self, value: object, path: str, state: frozenset[str]) -> dict[str, Any]:
        cls = type(value)
        is_network = layers.is_library_object(value) or layers.is_instance(value, "tensorflow", "Module")
        found = layers.attributes_of(value) if layers.is_library_object(value) else dict(instance_variables(value))
        if not self._with_weights:
            if layers.is_torch_module(value):  # Training changes buffers too, such as a batch norm's.
                found["buffers"] = {name: tuple(each.shape) for name, each in found["buffers"].items()}
            for at, weight in enumerate(layers.frozen_weights(value)):
                self._texts[f"{path}.frozen weight[{at}]"] = "as it was drawn" if weight is None else array_text(weight)
        for name in (name for base in mro(cls) for name in class_variables(base).get("__slots__", ())):
            found[name] = getattr(value, name, None)
        if is_network:  # These libraries keep names and counters in private attributes.
            named = {name for method in methods_of(cls, users_only=True) for name in references(method.__code__).names}
            found = {name: each for name, each in found.items() if not name.startswith("_") or name in named}
        if module_name(cls).startswith("gymnasium.wrappers.") and "_saved_kwargs" in found:
            # A Gymnasium wrapper keeps all its arguments in `_saved_kwargs`. Its other arrays are only buffers.
            found = {name: each for name, each in found.items() if not isinstance(each, np.ndarray)}
        if short_name(cls) == "NumpyMLP" and not self._with_weights:
            del found["weights"]
        return {
            name: each
            for name, each in found.items()
            if name not in state
            and name not in ("_np_random", "_np_random_seed", "_cached_spec", "_metadata", "metadata")
            and not isinstance(class_attribute(cls, name), functools.cached_property)
        }

    def _entry_point(self, entry_point: object) -> None:
        if isinstance(entry_point, str):
            module, _, name = entry_point.partition(":")
            if module == "__main__":
                self._visit_once(getattr(sys.modules[module], name), f"the variable {name}")
            else:
                self._imported(module, {name})


def _plain_text(value: object) -> str | None:
    """The text of a number, a string or the like. Equal numbers of different types get the same one."""
    if value is None or isinstance(value, bool | np.bool_ | np.dtype):
        return str(value)
    if isinstance(value, enum.Enum):
        return f"{value.name} = {value.value!r:.60}"
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, float | np.floating):
        if abs(float(value) - time.time()) < _SECONDS_PER_MONTH and not float(value).is_integer():
            return "a reading of the clock"
        return str(int(value)) if float(value).is_integer() else repr(float(str(value)))
    if isinstance(value, str | bytes | os.PathLike):
        text = os.fspath(value)
        return _shortened(repr(str(text) if isinstance(text, str) else text))
    return None


def _whole_text(value: object) -> str:
    """One text for a dict's key or a set's member."""
    if text := _plain_text(value):
        return text
    describer = Describer(with_weights=True)
    describer.visit(value, "")
    texts = describer.result()
    return texts[""] if len(texts) == 1 else digest(repr(texts))


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 20]}… {digest(text)}"


def _variable_prefix(module: str) -> str:
    return "the variable " if module in ("__main__", "__mp_main__") else f"the variable {module}."


def _is_array_in_memory(value: object) -> bool:
    """Whether it is a tensor or a table that is safe to convert. An HDF5 dataset, say, may not fit in memory."""
    package = package_of(module_name(type(value)))
    return package in ("pandas", "tensorflow", "torch", "jaxlib") and hasattr(type(value), "__array__")


def _is_env_id(value: object) -> bool:
    return type(value) is str and value in gym.registry


def _is_closure(value: object) -> bool:
    return isinstance(value, FunctionType) and value.__closure__ is not None


def _known_parts(value: object) -> dict[str, object] | None:
    """The parts of an object whose attributes would show too little or too much. None for any other object."""
    if class_attribute(type(value), "_nbrollout_parts") is not None:
        return value._nbrollout_parts()  # type: ignore[attr-defined]
    if layers.is_instance(value, "keras", "Optimizer"):  # Its name is numbered, and the rest is its state.
        return {name: each for name, each in value.get_config().items() if name != "name"}  # type: ignore[attr-defined]
    if layers.is_instance(value, "torch.optim", "Optimizer"):
        return dict(value.defaults)  # type: ignore[attr-defined]
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, MethodType):
        return {"func": value.__func__, "self": value.__self__}
    if isinstance(value, property):
        return {"get": value.fget, "set": value.fset}
    if isinstance(value, functools.cached_property):
        return {"func": value.func}
    if type(value) is gym.spaces.Box:
        return {"low": value.low, "high": value.high, "dtype": value.dtype}
    if isinstance(value, EnvSpec):
        names = ("entry_point", "kwargs", "max_episode_steps", "additional_wrappers")
        return {name: getattr(value, name) for name in names}
    if not is_written_by_user(type(value)) and hasattr(value, "__wrapped__"):  # A tf.function, a cache and so on.
        return {"func": value.__wrapped__}
    return None
