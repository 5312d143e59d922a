"""Gymnasium spaces as plain data for saved files, and the comparison of a file's spaces with the notebook's."""

from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.spaces import FlatSpace, Leaf


def to_record(space: Any) -> dict[str, Any]:
    """A subclass is stored as Gymnasium's own class, and a custom space as a bare `Space`."""
    match space:
        case spaces.Box():
            return {
                "kind": "Box",
                "low": space.low.copy(),
                "high": space.high.copy(),
                "dtype": np.dtype(space.dtype).name,
            }
        case spaces.Discrete():
            return {
                "kind": "Discrete",
                "n": int(space.n),
                "start": int(space.start),
                "dtype": np.dtype(space.dtype).name,
            }
        case spaces.MultiDiscrete():
            return {"kind": "MultiDiscrete", "nvec": space.nvec.copy(), "start": space.start.copy()}
        case spaces.MultiBinary():
            return {"kind": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.Dict():
            return {"kind": "Dict", "spaces": [(key, to_record(part)) for key, part in space.spaces.items()]}
        case spaces.Tuple() | spaces.OneOf():
            kind = "Tuple" if isinstance(space, spaces.Tuple) else "OneOf"
            return {"kind": kind, "spaces": list(map(to_record, space.spaces))}
        case spaces.Text():
            return {"kind": "Text", "lengths": [space.min_length, space.max_length], "characters": space.characters}
        case spaces.Sequence():
            return {"kind": "Sequence", "space": to_record(space.feature_space), "stack": space.stack}
        case spaces.Graph():
            edges = None if space.edge_space is None else to_record(space.edge_space)
            return {"kind": "Graph", "nodes": to_record(space.node_space), "edges": edges}
    return {"kind": "Space"}


def from_record(record: dict[str, Any]) -> Any:
    match record["kind"]:
        case "Box":
            return spaces.Box(record["low"], record["high"], record["low"].shape, record["dtype"])
        case "Discrete":
            # Older releases of Gymnasium have no `dtype` argument.
            options = {} if record["dtype"] == "int64" else {"dtype": record["dtype"]}
            return spaces.Discrete(record["n"], start=record["start"], **options)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(record["nvec"], record["nvec"].dtype, start=record["start"])
        case "MultiBinary":
            return spaces.MultiBinary(record["n"])
        case "Dict":
            return spaces.Dict([(key, from_record(part)) for key, part in record["spaces"]])
        case "Tuple":
            return spaces.Tuple(list(map(from_record, record["spaces"])))
        case "OneOf":
            return spaces.OneOf(list(map(from_record, record["spaces"])))
        case "Text":
            return spaces.Text(record["lengths"][1], min_length=record["lengths"][0], charset=record["characters"])
        case "Sequence":
            return spaces.Sequence(from_record(record["space"]), stack=record["stack"])
        case "Graph":
            return spaces.Graph(from_record(record["nodes"]), record["edges"] and from_record(record["edges"]))
        case "Space":
            return spaces.Space()
    raise ValueError(f"it holds a space of the unknown kind {record['kind']!r:.40}")


def check_fit(saved: Any, observation_space: Any, action_space: Any, saved_name: str, other_name: str) -> None:
    """Raises unless a policy that was saved with its spaces means the same in these.

    An observation's Box may have other bounds, as they aren't used. An action's may not, as it is clipped to them.
    """
    pairs = {"observation": (saved.observation_space, observation_space), "action": (saved.action_space, action_space)}
    for what, pair in pairs.items():
        own, other = ([_meaning(leaf, what == "action") for leaf in FlatSpace(space).leaves] for space in pair)
        if own != other:
            raise ValueError(f"{saved_name} is for the {what} space {pair[0]}, but {other_name} has {pair[1]}.")


def _meaning(leaf: Leaf, with_bounds: bool) -> Any:
    if leaf.is_ragged:
        return leaf.path
    names = ("n", "nvec", "start") if leaf.is_discrete else ("low", "high") if with_bounds else ()
    numbers = [np.ravel(getattr(leaf.space, name, ())).tolist() for name in names]
    return leaf.path, leaf.shape, leaf.is_discrete, leaf.dtype.kind == "f", numbers
