"""Acts in a worker for many candidates of a plain dense network at once, with the kernel in `dense_kernel`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.policy.actors import Actor, check_output
from nbrollout.policy.engines.loaded_graph import LoadedGraph
from nbrollout.policy.noise import Noise
from nbrollout.policy.samplers import CategoricalSampler
from nbrollout.rollout.compiled import CompiledEnvStepper
from nbrollout.rollout.worker_state import PoolWorkerState

_NO_MASKS, _NO_STEPS = np.zeros((0, 0, 0), np.int8), np.zeros(1, np.int64)


def dense_layers(worker: PoolWorkerState, *, deterministic: bool) -> np.ndarray | None:
    """The network's layers in the form that `dense_kernel` takes, or None if this module can't run the policy."""
    network, config = worker.policy.actor_network, worker.policy.config
    observations, actions = (each.space for each in worker.flat_spaces)
    if not (worker.programs and config and isinstance(network, LoadedGraph) and (found := network.dense_layers)):
        return None
    sampler, (layers, ends_in_softmax) = config.sampler, found
    takes_probabilities = isinstance(sampler, CategoricalSampler) and not sampler.from_logits
    is_sampled = sampler.noise_width and not deterministic
    if not (isinstance(observations, spaces.Box) and isinstance(actions, spaces.Discrete)):
        return None
    if ends_in_softmax != takes_probabilities or (is_sampled and not isinstance(sampler, CategoricalSampler)):
        return None
    # Among the legal actions, every probability may have rounded to zero, which only the engine can tell.
    return None if ends_in_softmax and worker.policy.mask else layers


class DenseCandidates:
    """One task's candidates, as flat vectors of weights. `layers` is from `dense_layers`."""

    def __init__(self, worker: PoolWorkerState, layers: np.ndarray, rows: np.ndarray, *, deterministic: bool) -> None:
        config, network = worker.policy.config, worker.policy.actor_network
        assert config is not None and isinstance(network, LoadedGraph)
        self.config, self.network, self.actions = config, network, worker.flat_spaces[1]
        self.weights = np.require(rows, np.float32, ["C", "ALIGNED", "WRITEABLE"])
        self.is_sampled = config.sampler.noise_width > 0 and not deterministic
        with worker.slow_section_if(not _kernel.cache_info().currsize):
            kernel = _kernel()
        scales = np.full((len(rows), len(layers), 2), np.nan)
        scratch = np.zeros((2, layers[:, 2:4].max() + 16), np.float32)
        self.choose = functools.partial(kernel, self.weights, layers, scales, scratch)


class DenseActor(Actor):
    """Acts for a block of steps of some jobs. `owners` has each job's candidate, and `noise_rows` its noise."""

    def __init__(
        self,
        candidates: DenseCandidates,
        envs: CompiledEnvStepper,
        noises: Sequence[Noise],
        owners: Any,
        noise_rows: Any,
    ) -> None:
        super().__init__(candidates.actions, noises, steps := envs.buffer.flags.shape[1])
        space, sampler = self._flat_space.space, candidates.config.sampler
        self._candidates, self._owners, self._noise_rows, self._start = candidates, owners, noise_rows, int(space.start)
        if candidates.is_sampled:
            while self._drawn < steps:
                self._draw(sampler.draw, sampler.noise_width, sampler.shaped)
            added = self._noise if getattr(sampler, "from_logits", True) else np.log(self._noise)
        else:
            added = np.zeros((steps, len(noises), space.n))
        masks = envs.mask_reader.masks if envs.mask_reader else _NO_MASKS
        self._choose = functools.partial(candidates.choose, owners, envs.is_idle, added, noise_rows, masks)
        self.inputs = np.empty(envs.arrays.rows.shape[1:], np.float32)
        self.chosen = np.empty((len(owners), space.n), np.float32)

    @property
    def needs_python(self) -> bool:
        """Whether `act` does more at each step than the function from `native_call`."""
        return bool(self._candidates.config.scalings or self._start)

    def native_call(self, start: int, taken: np.ndarray) -> Callable[[], None]:
        """A function that runs no Python. It fills in `chosen` from `inputs`, for the step `start + taken[0]`."""
        return functools.partial(self._choose, start, taken, self.inputs, self.chosen)

    def act(self, observations: list[np.ndarray], t: int) -> list[np.ndarray]:
        scalings = self._candidates.config.scalings
        rows = scalings[0](observations[0]) if scalings else observations[0]
        self.inputs[:], self.chosen[:] = rows.reshape(len(rows), -1), 0
        self._choose(t, _NO_STEPS, self.inputs, self.chosen)
        actions = self.chosen.argmax(1) + self._start
        for row in np.isnan(self.chosen).nonzero()[0].tolist():
            actions[row] = self._from_engine(row, rows[row : row + 1], t)
        return [actions]

    def _from_engine(self, row: int, observation: np.ndarray, t: int) -> int:
        candidates, sampler = self._candidates, self._candidates.config.sampler
        (output,) = candidates.network.with_flat(candidates.weights[self._owners[row]])([observation])
        output = output if self.masks is None else np.where(self.masks[t, row], output, -np.inf)
        check_output(sampler, output, [observation])
        noise = self._noise[t, self._noise_rows[row]][None] if candidates.is_sampled else None
        return int(sampler.choose(output, noise)[0][0])


@functools.cache
def _kernel() -> Any:
    from nbrollout.rollout.dense_kernel import choose

    return choose.overloads[choose.signatures[0]].entry_point
