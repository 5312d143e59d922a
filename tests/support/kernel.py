"""A real IPython kernel, driven as a notebook drives it.

from support.kernel import Kernel, trained_kernel  # noqa: F401

def test_something(trained_kernel):
    trained_kernel.run("pool = nbr.RolloutPool('CartPole-v1', nbr.Categorical(trained))")
    assert trained_kernel.value("pool.collect(4).rewards.shape") == [4, 8]
"""

import ast
import json
import os
import re
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty

import psutil
import pytest
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from support.waiting import is_running

IMPORTS = (
    "import gc, os, signal, sys, threading, time, warnings\nimport gymnasium as gym, numpy as np, nbrollout as nbr"
)
TRAINING = """
import keras, tensorflow as tf
keras.utils.set_random_seed(0)
trained = keras.Sequential([keras.Input((4,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(2)])
trained.compile("adam", "mse")
trained.fit(np.ones((32, 4)), np.ones((32, 2)), epochs=1, verbose=0)
"""
_AS_JSON = "__import__('json').dumps(({}), default=lambda x: x.tolist() if hasattr(x, 'tolist') else str(x))"


@dataclass
class Cell:
    """What a cell showed."""

    stdout: str = ""
    stderr: str = ""
    result: dict = field(default_factory=dict)
    """The last expression's value, by MIME type."""
    displays: list = field(default_factory=list)
    error: str | None = None
    """The exception's class name."""
    message: str = ""
    traceback: str = ""
    messages: list = field(default_factory=list)
    """Everything that the kernel published for it, widgets' updates included."""


class Kernel:
    """Runs this interpreter. `env` is added to the environment; `cwd` is the folder that the notebook is in."""

    def __init__(self, cwd=None, env=None):
        self._folder = tempfile.TemporaryDirectory(prefix="nbr", ignore_cleanup_errors=True)
        home = Path(self._folder.name)
        self.cwd = Path(cwd or home / "notebook")
        self.cwd.mkdir(exist_ok=True)
        self._manager = KernelManager(connection_file=str(home / "kernel.json"))
        if sys.platform != "win32":
            self._manager.transport, self._manager.ip = "ipc", str(home / "socket")
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self._manager._kernel_spec = KernelSpec(argv=[*command, "--HistoryManager.enabled=False"], language="python")
        # Under pytest, ipykernel would not capture what native code prints, as it does in a notebook.
        environ = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        self._manager.start_kernel(cwd=str(self.cwd), env={**environ, "IPYTHONDIR": str(home), **(env or {})})
        self._connect()

    def _connect(self):
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(90)
        self._cells = {}

    @property
    def pid(self):
        return self._manager.provisioner.pid

    def descendants(self):
        """Every running process below the kernel."""
        return list(filter(is_running, psutil.Process(self.pid).children(recursive=True)))

    def start(self, code):
        """Starts a cell and returns at once, with what `wait` and `wait_for_output` take."""
        request = self._client.execute(code, allow_stdin=False, stop_on_error=False)
        self._cells[request] = Cell()
        return request

    def wait(self, request, timeout=100):
        cell = self._cells[request]
        self._read_until(
            lambda: any(m["content"].get("execution_state") == "idle" for m in cell.messages[-3:]), timeout
        )
        while self._client.get_shell_msg(timeout=timeout)["parent_header"].get("msg_id") != request:
            pass
        return self._cells.pop(request)

    def wait_for_output(self, request, text, timeout=100):
        cell = self._cells[request]
        self._read_until(lambda: text in cell.stdout or cell.error, timeout)
        assert text in cell.stdout, cell.traceback

    def execute(self, code, timeout=100):
        """Runs a cell, whether or not it raises."""
        return self.wait(self.start(code), timeout)

    def run(self, code, timeout=100):
        """Runs a cell that must not raise."""
        cell = self.execute(code, timeout)
        assert cell.error is None, f"{cell.stdout}{cell.stderr}{cell.traceback}"
        return cell

    def value(self, expression, timeout=100):
        """An expression's value by way of JSON, so arrays and tuples come back as lists."""
        return json.loads(ast.literal_eval(self.run(_AS_JSON.format(expression), timeout).result["text/plain"]))

    def interrupt(self):
        """The Stop button."""
        self._manager.interrupt_kernel()

    def restart(self, *, now=False):
        self._client.stop_channels()
        self._manager.restart_kernel(now=now)
        self._connect()

    def kill(self):
        """Kills the kernel's own process and nothing else, as the system does when memory runs out."""
        psutil.Process(self.pid).kill()

    def close(self):
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _read_until(self, condition, timeout):
        deadline = time.monotonic() + timeout
        while not condition():
            try:
                message = self._client.get_iopub_msg(timeout=min(1, timeout))
            except Empty:
                assert self._manager.is_alive(), "The kernel died."
            else:
                if (cell := self._cells.get(message["parent_header"].get("msg_id"))) is not None:
                    _record(cell, message)
            if time.monotonic() > deadline and not condition():
                self.interrupt()  # So that the tests that share this kernel still have a chance.
                errors = "".join(each.stderr for each in self._cells.values())
                raise TimeoutError(f"The cell was still running after {timeout} s. {errors}")


def _record(cell, message):
    kind, content = message["msg_type"], message["content"]
    cell.messages.append(message)
    if kind == "stream":
        setattr(cell, content["name"], getattr(cell, content["name"]) + content["text"])
    elif kind == "execute_result":
        cell.result = content["data"]
    elif kind in ("display_data", "update_display_data"):
        cell.displays.append(content["data"])
    elif kind == "error":
        cell.error, cell.message = content["ename"], content["evalue"]
        cell.traceback = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))


def start_trained(cwd=None, env=None):
    """A kernel in which TensorFlow has run: it has `IMPORTS`, `keras`, `tf`, and a fitted 4-to-2 model `trained`."""
    kernel = Kernel(cwd, env)
    try:
        kernel.run(IMPORTS)
        kernel.run(TRAINING, timeout=300)
    except BaseException:
        kernel.close()
        raise
    return kernel


@pytest.fixture(scope="module")
def trained_kernel():
    """One for all the tests of a file, because importing TensorFlow is slow."""
    with start_trained() as kernel:
        yield kernel
