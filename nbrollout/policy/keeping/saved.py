"""A head as plain data, and the policy file that holds it. docs/data.md describes the format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.core.spaces import FlatSpace, leaves_of
from nbrollout.core.validation import UnboundedGraph, check_fits_in_memory
from nbrollout.engines.base import CompiledGraph, NetworkOutput
from nbrollout.engines.registry import graph_from_record
from nbrollout.files import saved_spaces
from nbrollout.files.archive import AnyPath, Decoder, FileFormat
from nbrollout.policy.heads.config import HeadConfig, checked_mask, initial_state
from nbrollout.policy.heads.definition import head_class
from nbrollout.policy.heads.readings import ActionOutputs
from nbrollout.policy.heads.samplers import Sampler
from nbrollout.policy.normalization import RunningNorm, refuse_env_normalizer, scalings

FORMAT = FileFormat("nbrollout.policy", 2, max_manifest_bytes=4 << 20)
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
    graph_fault: str | None = None
    """Why there is no graph."""
    default_critic: dict[str, Any] | None = None
    """If `make_critic` built it, the arguments that build it again."""
    example: dict[str, list[np.ndarray]] | None = None
    """If there is no graph, some `inputs` and the `outputs` for them, by which `policy.load` knows the network."""

    def to_record(self) -> dict[str, Any]:
        outputs = [{"shape": output.shape, "name": output.name, "has_ties": output.has_ties} for output in self.outputs]
        record = vars(self) | {"graph": self.graph and self.graph.to_record(), "outputs": outputs}
        record["litert_fault"] = record.pop("graph_fault")  # The file format has this name for any engine's fault.
        return record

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
        reads_state = bool(record["reads_state"])
        fault = record["litert_fault"]
        try:
            graph = None if record["graph"] is None else graph_from_record(record["graph"])
        except UnboundedGraph as error:
            graph = None
            fault = str(error)
        if (example := record.get("example")) is not None:
            example = {name: [np.asarray(part, part.dtype) for part in example[name]] for name in ("inputs", "outputs")}
        return cls(record["names"], weights, graph, outputs, reads_state, fault, record["default_critic"], example)


@dataclass(frozen=True, eq=False)
class SavedPolicy:
    """All that a head is at one moment. It shares nothing with the head, and holds none of the user's classes."""

    kind: str
    """The name of the built-in head."""
    settings: dict[str, Any]
    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    state: Any
    normalize: RunningNorm | None
    actor: SavedNetwork
    critic: SavedNetwork | None
    value_at: int | None
    """If one of the actor's outputs is a value, which one."""
    env_normalizer: str | None = None
    """The env wrapper whose statistics the policy needs and lacks. Only a checkpoint holds such a policy."""

    def sampler(self) -> Sampler:
        """It needs the actor's graph, without which the network's outputs weren't recorded."""
        outputs = ActionOutputs(self.kind, self.actor.outputs, self.value_at, self.state, FlatSpace(self.action_space))
        return head_class(self.kind)._sampler(self.settings, outputs)

    def config(self) -> HeadConfig:
        """What a worker would be sent for this policy. It needs the actor's graph."""
        observations = FlatSpace(self.observation_space)
        actions = FlatSpace(self.action_space)
        sampler = self.sampler()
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
        """The record may be a stranger's, so its parts are checked against each other."""
        normalize = None
        if (statistics := record["normalize"]) is not None:
            normalize = RunningNorm(clip=statistics["clip"], epsilon=statistics["epsilon"])
            normalize.mean = statistics["mean"]
            normalize.var = statistics["var"]
            normalize.count = statistics["count"]
        actor = SavedNetwork.from_record(record["actor"])
        critic = SavedNetwork.from_record(record["critic"])
        assert actor is not None, "it has no network"
        observations = saved_spaces.from_record(record["observation_space"])
        actions = saved_spaces.from_record(record["action_space"])
        check_fits_in_memory(8 * (FlatSpace(observations).nbytes + FlatSpace(actions).nbytes), "its spaces")
        saved = cls(
            kind=record["kind"],
            settings=dict(record["settings"]),
            observation_space=observations,
            action_space=actions,
            state=initial_state(record["state"]),
            normalize=normalize,
            actor=actor,
            critic=critic,
            value_at=record["value_at"],
            env_normalizer=record.get("env_normalizer"),
        )
        scalings(normalize, FlatSpace(observations))  # This raises if the statistics are for another space.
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


def _unpickled(fields: dict[str, Any], space_names: Sequence[str]) -> SavedPolicy:
    return SavedPolicy(**fields | {name: saved_spaces.from_record(fields[name]) for name in space_names})


def write(path: AnyPath, saved: SavedPolicy) -> None:
    refuse_env_normalizer(saved.env_normalizer)
    FORMAT.write(path, lambda encode: {"policy": encode(saved.to_record(), "The policy")})


def read(path: AnyPath) -> SavedPolicy:
    def parse(manifest: dict[str, Any], decode: Decoder) -> SavedPolicy:
        return SavedPolicy.from_record(decode(manifest["policy"]))

    return FORMAT.read(path, parse)


def _state_parts(saved: SavedPolicy) -> list[np.ndarray]:
    return [] if saved.state is None else leaves_of(saved.state)


def _check_graph(network: SavedNetwork, saved: SavedPolicy) -> None:
    """Checks that the graph takes the file's observations and state, and gives the outputs that the file declares."""
    graph = network.graph
    assert graph is not None
    leaves = FlatSpace(saved.observation_space).leaves
    rows = [np.broadcast_to(getattr(leaf.space, "start", 0), (1, *leaf.shape)) for leaf in leaves]
    rows += [part[None] for part in _state_parts(saved)]
    declared = [math.prod(output.shape) for output in network.outputs]
    graph.check_fit(network.weights, rows, declared)
