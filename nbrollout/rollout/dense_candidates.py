"""One task's candidates for a plain dense network, in the form in which a worker's `episode_kernel` runs them."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from nbrollout.policy.actors import check_output
from nbrollout.policy.engines.loaded_graph import LoadedGraph
from nbrollout.policy.noise import Noise, draw_block
from nbrollout.policy.normalization import Scaling
from nbrollout.policy.samplers import CategoricalSampler
from nbrollout.rollout.worker_state import PoolWorkerState

_CACHE_LINE = 64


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
    """Candidates as flat vectors of weights. `layers` is from `dense_layers`."""

    def __init__(self, worker: PoolWorkerState, layers: np.ndarray, rows: np.ndarray, *, deterministic: bool) -> None:
        config, network = worker.policy.config, worker.policy.actor_network
        assert config is not None and isinstance(network, LoadedGraph)
        self._network, self._sampler, self._space = network, config.sampler, worker.flat_spaces[1].space
        self._scaling = config.scalings[0] if config.scalings else Scaling(None, None, None)
        self._is_sampled, self._is_masked = config.sampler.noise_width > 0 and not deterministic, bool(config.mask)
        self._weights = np.require(rows, np.float32, ["C", "ALIGNED", "WRITEABLE"])
        sizes = layers[:, 2:4].tolist()
        width = (max(map(max, sizes)) // 16 + 2) * 16
        memory = _aligned_zeros(2 * width + rows.shape[1])
        scratch, own, scales = memory[: 2 * width].reshape(2, width), memory[2 * width :], np.empty((len(layers), 2))
        scaling, first_action = _as_table(self._scaling, sizes[0][0]), int(self._space.start)
        self.arguments = self._weights, own, layers, scales, scratch, scaling, first_action, self._is_masked
        """The last arguments of the kernel's `play`."""

    def draw_noise(self, noises: Sequence[Noise], steps: int) -> tuple[np.ndarray, np.ndarray]:
        """The next noise, as `[steps, len(noises), actions]`: the sampler's own, and what the kernel adds to logits."""
        if not self._is_sampled:
            return (zeros := np.zeros((steps, len(noises), self._space.n))), zeros
        sampler = self._sampler
        noise = sampler.shaped(draw_block(noises, sampler.draw, steps, sampler.noise_width))
        return noise, noise if getattr(sampler, "from_logits", True) else np.log(noise)

    def ask_engine(self, candidate: int, observation: np.ndarray, mask: np.ndarray, noise: np.ndarray) -> int:
        """The position of the action that the policy's own engine picks. It raises if the output or the mask is bad."""
        rows = [self._scaling(observation[None])]
        (output,) = self._network.with_flat(self._weights[candidate])(rows)
        if self._is_masked:
            if not mask.any() or (mask * mask != mask).any():
                raise ValueError(f"The mask is {mask}.")
            output = np.where(mask, output, -np.inf)
        check_output(self._sampler, output, rows)
        return int(self._sampler.choose(output, noise[None] if self._is_sampled else None)[0][0] - self._space.start)


def _aligned_zeros(count: int) -> np.ndarray:
    """Floats that begin at a cache line. A vector that lies across two lines takes twice as long to load."""
    memory = np.zeros(count + _CACHE_LINE // 4, np.float32)
    return memory[-memory.__array_interface__["data"][0] % _CACHE_LINE // 4 :][:count]


def _as_table(scaling: Scaling, entries: int) -> np.ndarray:
    """The offset, mean, factor and limit of each entry of an observation, as four rows."""
    table = np.zeros((4, entries))
    table[2], table[3] = 1, np.inf
    for row, values in zip(table, (scaling.offset, scaling.mean, scaling.factor, scaling.clip)):
        if values is not None:
            row[:] = np.ravel(values)
    return table
