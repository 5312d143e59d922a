"""A head as plain data, and the policy file that holds it. It is used in the notebook and in workers alike.

docs/data.md describes the format.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout import saved_spaces
from nbrollout.archive import AnyPath, Decoder, FileFormat
from nbrollout.policy.engines.base import CompiledGraph, NetworkOutput
from nbrollout.policy.engines.registry import graph_from_record
from nbrollout.policy.head_config import HeadConfig, SamplerFactory, action_outputs, checked_mask, initial_state
from nbrollout.policy.normalization import RunningNorm, scalings
from nbrollout.spaces import FlatSpace, leaves_of
from nbrollout.validation import check_fits_in_memory

FORMAT = FileFormat("nbrollout.policy", 1, max_manifest_bytes=64 << 20)
NORM_FIELDS = ("clip", "epsilon", "mean", "var", "count")


@dataclass(frozen=True, eq=False)
class SavedNetwork:
    """A network's weights, which `policy.load` needs, and its graph, which a `FrozenPolicy` runs."""

    names: Sequence[str]
    weights: Sequence[np.ndarray]
    """All of them, in the network's own order, whether or not they are trainable."""
    graph: CompiledGraph | None = None
    outputs: Sequence[NetworkOutput] = ()
    reads_state: bool = False
    litert_fault: str | None = None
    """Why there is no graph."""
    default_critic: dict[str, Any] | None = None
    """If `make_critic` built it, the arguments that build it again."""

    def to_record(self) -> dict[str, Any]:
        outputs = [{"shape": output.shape, "name": output.name, "has_ties": output.has_ties} for output in self.outputs]
        return vars(self) | {"graph": self.graph and self.graph.to_record(), "outputs": outputs}

    @classmethod
    def from_record(cls, record: dict[str, Any] | None) -> "SavedNetwork | None":
        if record is None:
            return None
        weights = record["weights"]
        outputs = [
            NetworkOutput(tuple(map(int, each["shape"])), str(each["name"]), has_ties=bool(each["has_ties"]))
            for each in record["outputs"]
        ]
        if len(record["names"]) != len(weights) or any(weight.dtype.kind not in "biuf" for weight in weights):
            raise ValueError("its weights are not named arrays of numbers")
        graph = None if record["graph"] is None else graph_from_record(record["graph"])
        reads_state, fault = bool(record["reads_state"]), record["litert_fault"]
        return cls(record["names"], weights, graph, outputs, reads_state, fault, record["default_critic"])


@dataclass(frozen=True, eq=False)
class SavedPolicy:
    """All that a head is at one moment. It shares nothing with the head, and holds none of the user's classes."""

    kind: str
    """The name of the built-in head."""
    settings: dict[str, Any]
    observation_space: Any
    action_space: Any
    state: Any
    normalize: RunningNorm | None
    actor: SavedNetwork
    critic: SavedNetwork | None
    value_at: int | None
    """If the actor is its own critic, which of its outputs is the value."""

    def config(self) -> HeadConfig:
        """What a worker would be sent for this policy. It needs the actor's graph."""
        outputs = action_outputs(self.actor.outputs, self.value_at, self.state)
        observations, actions = FlatSpace(self.observation_space), FlatSpace(self.action_space)
        sampler = SamplerFactory(self.kind, outputs, actions).make(self.kind, self.settings)
        mask = checked_mask(self.settings.get("mask"), sampler, observations, actions)
        return HeadConfig(sampler, scalings(self.normalize, observations), self.state, mask, self.value_at)

    def to_record(self) -> dict[str, Any]:
        return vars(self) | {
            "observation_space": saved_spaces.to_record(self.observation_space),
            "action_space": saved_spaces.to_record(self.action_space),
            "normalize": self.normalize and {name: getattr(self.normalize, name) for name in NORM_FIELDS},
            "actor": self.actor.to_record(),
            "critic": self.critic and self.critic.to_record(),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "SavedPolicy":
        """The record may be a stranger's, so its parts are checked against each other, and its graphs are run once."""
        normalize = None
        if (statistics := record["normalize"]) is not None:
            normalize = RunningNorm(clip=statistics["clip"], epsilon=statistics["epsilon"])
            normalize.mean, normalize.var, normalize.count = statistics["mean"], statistics["var"], statistics["count"]
        actor, critic = SavedNetwork.from_record(record["actor"]), SavedNetwork.from_record(record["critic"])
        assert actor is not None, "it has no network"
        observations, actions = (
            saved_spaces.from_record(record[name]) for name in ("observation_space", "action_space")
        )
        check_fits_in_memory(8 * (FlatSpace(observations).nbytes + FlatSpace(actions).nbytes), "its spaces")
        state = initial_state(record["state"])
        saved = cls(
            record["kind"],
            dict(record["settings"]),
            observations,
            actions,
            state,
            normalize,
            actor,
            critic,
            record["value_at"],
        )
        scalings(normalize, FlatSpace(saved.observation_space))
        for network in (actor, critic):
            if network is not None and network.graph is not None:
                _check_graph(network, saved)
        if actor.graph is not None:
            saved.config()
        return saved

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker keeps a generator for every space that it is sent, and self-play sends new policies without end.
        names = ("observation_space", "action_space")
        return _unpickled, (vars(self) | {name: saved_spaces.to_record(getattr(self, name)) for name in names}, names)


def _unpickled(fields: dict[str, Any], spaces: Sequence[str]) -> SavedPolicy:
    return SavedPolicy(**fields | {name: saved_spaces.from_record(fields[name]) for name in spaces})


def write(path: AnyPath, saved: SavedPolicy) -> None:
    FORMAT.write(path, lambda encode: {"policy": encode(saved.to_record(), "The policy")})


def read(path: AnyPath) -> SavedPolicy:
    def parse(manifest: dict[str, Any], decode: Decoder) -> SavedPolicy:
        return SavedPolicy.from_record(decode(manifest["policy"]))

    return FORMAT.read(path, parse)


def _state_parts(saved: SavedPolicy) -> list[np.ndarray]:
    return [] if saved.state is None else leaves_of(saved.state)


def _check_graph(network: SavedNetwork, saved: SavedPolicy) -> None:
    """Runs the graph on one row, and checks that its outputs are those which the file declares."""
    assert network.graph is not None
    leaves = FlatSpace(saved.observation_space).leaves
    rows = [np.full((1, *leaf.shape), getattr(leaf.space, "start", 0)) for leaf in leaves]
    outputs = network.graph.load(network.weights)(rows + [part[None] for part in _state_parts(saved)])
    if [output.size for output in outputs] != [math.prod(output.shape) for output in network.outputs]:
        raise ValueError("its graph's outputs are not those that it describes")
