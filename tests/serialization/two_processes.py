"""A real kernel, and a fresh interpreter that has seen none of its cells. Run as a script, this is the latter."""

import ast
import os
import pickle
import re
import subprocess
import sys
import textwrap
import traceback

PRELUDE = """
import functools, pickle, sys
import gymnasium as gym, numpy as np
from nbrollout.serialization import *
"""
_REPLY = "__import__('pathlib').Path({!r}).write_bytes(__import__('pickle').dumps(({})))"


class Raised(Exception):
    """The other process raised. The text is its traceback."""


def _split(code):
    """The statements, and the closing expression if there is one."""
    code = textwrap.dedent(code).strip("\n")
    final = ast.parse(re.sub(r"(?m)^%", "#", code)).body[-1:]
    if not (final and isinstance(final[0], ast.Expr)):
        return code, "None"
    lines = code.splitlines(keepends=True)
    start = sum(map(len, lines[: final[0].lineno - 1])) + final[0].col_offset
    return code[:start], code[start:]


class Worker:
    def __init__(self, folder):
        environ = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), *_inherited_path()])}
        self.process = subprocess.Popen(
            [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=folder, env=environ
        )

    def start(self, code, **values):
        pickle.dump((*_split(code), values), self.process.stdin)
        self.process.stdin.flush()

    def finish(self):
        worked, value = pickle.load(self.process.stdout)
        if not worked:
            raise Raised(value)
        return value

    def __call__(self, code, **values):
        self.start(code, **values)
        return self.finish()

    def close(self):
        self.process.kill()
        self.process.communicate()


def _inherited_path():
    return filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))


class Pair:
    def __init__(self, folder, prelude):
        from support.kernel import Kernel  # Not at the top, because the other process runs this file too.

        self.folder, self.prelude = folder, prelude
        self.worker = Worker(folder)
        self.worker.start(prelude)
        self.kernel = Kernel(folder)
        self.cell(prelude)
        self.worker.finish()

    def cell(self, code):
        """Run a cell, and give the value of its closing expression."""
        statements, final = _split(code)
        reply = self.folder / "reply"
        code = f"{statements}\n{_REPLY.format(str(reply), final)};"
        if (ran := self.kernel.execute(code)).error:
            raise Raised(f"{ran.traceback}\n{ran.error}: {ran.message}")
        return pickle.loads(reply.read_bytes())

    def send(self, name, arguments=""):
        """Give the worker a copy of the notebook's variable, under the same name."""
        payload = self.cell(f"pack({name}, {name!r})")
        self.worker(f"{name} = payload.open({arguments})", payload=payload)
        return payload

    def refusal(self, name):
        """The text of the TransferError that packing the variable raises."""
        self.cell(f"""
            try:
                pack({name}, {name!r})
                text = "It was packed."
            except __import__("nbrollout").TransferError as error:
                text = str(error)
        """)
        return self.cell("text")

    def watch(self, seed=0):
        self.cell("sender, sent = Sender('policy'), None")
        self.worker(f"streams = RngRegistry(np.random.SeedSequence({seed})); receiver = Receiver(streams)")

    def sync(self):
        """Bring the worker's `policy` up to date, and give the update that did it."""
        update = self.cell("older, sent = sent, sender.snapshot(policy)\nsent.since(older)")
        if update is not None:
            self.worker("rebuilt = receiver.apply(update); policy = receiver.value", update=update)
        return update

    def clear(self):
        names = "globals().keys() - get_ipython().user_ns_hidden.keys()"
        self.cell(f"list(map(globals().pop, {names}))\n{self.prelude}")
        self.worker(f"globals().clear()\n{self.prelude}")

    def close(self):
        self.worker.close()
        self.kernel.close()


def _serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    namespace = {}
    while sys.stdin.buffer.peek(1):
        try:
            statements, final, values = pickle.load(sys.stdin.buffer)
            namespace.update(values)
            exec(statements, namespace)
            reply = pickle.dumps((True, eval(final, namespace)))
        except Exception:
            reply = pickle.dumps((False, traceback.format_exc()))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    _serve()
