"""Describes envs, networks and settings in the notebook, in a form that a later kernel can compare with its own.

    describe(partial(Maze, size=5), "env")  ──▶  {"env":                       "a partial",
                                                  "env.func":                  "the class Maze(Env) with reset, step",
                                                  "env.func.step":             "code #5c1e…",
                                                  "env.keywords['size']":      "5",
                                                  "the variable GOAL_REWARD":  "10", ...}

A fingerprint can't do this, because it holds only within one process. A description leaves out what differs between
two runs of the same cell: line numbers, comments, Keras's automatic names, random generators' states, clock readings,
and what an env's own `reset` and `step` write.

The text of a thing names its parts wherever the user decides what they are. So only paths that both descriptions have
need to be compared, and an attribute that a new release of a library adds is no difference.
"""

from collections.abc import Mapping

from nbrollout.serialization.describing.code import digest
from nbrollout.serialization.describing.values import Describer, Description, array_text

__all__ = ["Description", "array_text", "describe", "digest", "is_alike"]


def describe(value: object, name: str, *, with_weights: bool = True) -> Description:
    """A text for each part of `value`, by a path that begins with `name`, and for each variable that its code reads.

    Without `with_weights`, a network is described by its layers alone.
    """
    describer = Describer(with_weights=with_weights)
    describer.visit(value, name)
    return describer.result()


def is_alike(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    return all(first[path] == second[path] for path in first.keys() & second.keys())
