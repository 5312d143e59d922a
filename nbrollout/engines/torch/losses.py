"""Runs a head's module for a loss in PyTorch, on exactly the inputs that a worker would give it."""

from collections.abc import Sequence
from typing import Any

import torch

from nbrollout.engines.base import Architecture, Differentiator, NetworkCall, NetworkInput, NetworkRun
from nbrollout.engines.torch import modules
from nbrollout.engines.torch.compiler import ModuleArchitecture
from nbrollout.engines.torch.ops import TorchOps


class TorchDifferentiator(Differentiator):
    """Its results are on the module's device, and have gradients unless they are made under `torch.no_grad`."""

    def __init__(self, net: Any) -> None:
        self.ops: Any = TorchOps(modules.device_of(net))

    def run(self, architecture: Architecture, call: NetworkCall) -> NetworkRun:
        assert isinstance(architecture, ModuleArchitecture)
        ops = self.ops
        feeds = architecture.call.signature.feeds
        initial = call.initial_state
        inputs, lead = self._observation_rows(call, feeds)

        def forward(rows: dict[int, Any], memory: list[Any]) -> list[Any]:
            sources = rows | dict(enumerate(memory, len(call.space.leaves)))
            # They are copies, because `forward` may work in place, as in `x /= 255`.
            tensors = [ops.tensor(sources[feed.source], feed.dtype).reshape(-1, *feed.shape).clone() for feed in feeds]
            return [output.float() for output in architecture.call.outputs(architecture.net, tensors)]

        action_at, state_at = call.positions(len(architecture.outputs))
        parts = call.state_parts(architecture)
        given = [ops.rows_of(part, each.shape, "state", "float32") for part, each in zip(parts, initial)]
        with modules.at_inference(architecture.net):
            if call.first is not None and parts:
                outputs, parts = self._unrolled(forward, call, inputs=inputs, lead=lead, given=given, state_at=state_at)
            else:
                for _, state_lead in given:
                    ops.check_same_rows("state", state_lead, lead)
                outputs = forward(inputs, [rows for rows, _ in given])
        own = [(outputs[at], architecture.outputs[at].shape) for at in action_at]
        return NetworkRun(own, None if call.value_at is None else outputs[call.value_at], parts, lead)

    def _observation_rows(self, call: NetworkCall, feeds: Sequence[NetworkInput]) -> tuple[dict[int, Any], list[int]]:
        """The normalised leaves that the module takes, by index, with one leading axis; and the sizes they had."""
        ops = self.ops
        scalings = None if call.normalize is None else call.normalize._scalings(call.space)
        found = {}
        leads = []
        for feed in (feed for feed in feeds if feed.source < len(call.space.leaves)):
            leaf = call.space.leaves[feed.source]
            part = call.space.part(call.observations, leaf, "observations")
            name = leaf.name("observations")
            scaling = scalings[feed.source] if scalings else None
            offset = None if scaling is None else scaling.offset
            rows, lead = ops.rows_of(part, leaf.shape, name, feed.dtype if offset is None else "float64")
            leads.append(lead)
            ops.check_same_rows(name, lead, leads[0])
            if scaling is not None and scaling.mean is not None:
                if offset is not None:
                    rows = rows - ops.tensor(offset, "float64")
                rows = (rows.float() - ops.tensor(scaling.mean)) * ops.tensor(scaling.factor)
                if scaling.clip is not None:
                    rows = rows.clamp(-scaling.clip, scaling.clip)
            found[feed.source] = rows
        return found, leads[0]

    def _unrolled(
        self,
        forward: Any,
        call: NetworkCall,
        *,
        inputs: dict[int, Any],
        lead: list[int],
        given: list[tuple[Any, list[int]]],
        state_at: list[int],
    ) -> tuple[list[Any], list[Any]]:
        """Runs the steps in order. It returns the outputs of all rows, and the state that each started from."""
        flags, memory = call.sequence_start(self.ops, lead, given)
        initial = [self.ops.tensor(each) for each in call.initial_state]
        by_step = {at: rows.reshape(*lead, *rows.shape[1:]) for at, rows in inputs.items()}
        results = []
        states = []
        for t, is_first in enumerate(flags):
            if t > 0:  # The state that was given already allows for an episode that begins in the first step.
                memory = [
                    torch.where(is_first.reshape(-1, *[1] * new.ndim), new, old) for new, old in zip(initial, memory)
                ]
            outputs = forward({at: rows[t] for at, rows in by_step.items()}, memory)
            results.append(outputs)
            states.append(memory)
            memory = [outputs[at].reshape(old.shape) for at, old in zip(state_at, memory)]
        return [torch.cat(each) for each in zip(*results)], [torch.stack(each) for each in zip(*states)]
