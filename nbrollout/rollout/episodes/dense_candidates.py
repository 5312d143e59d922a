"""One task's candidates for a plain dense network, in the form in which a worker's `episode_kernel` runs them."""

import numpy as np

from nbrollout.envs.compiled.episode_arrays import KernelNetwork, KernelPolicy
from nbrollout.platform.aligned import aligned_zeros
from nbrollout.policy.acting.head_actor import check_output
from nbrollout.policy.acting.noise import EnvNoises
from nbrollout.policy.normalization import Scaling
from nbrollout.rollout.worker_state import PoolWorkerState


class DenseCandidates:
    """Candidates as flat vectors of weights, for a policy that `plan.why_not_compiled_evaluate` has let through."""

    def __init__(self, worker: PoolWorkerState, rows: np.ndarray, *, deterministic: bool) -> None:
        config = worker.policy.config
        network = worker.policy.actor_network
        assert config is not None and network is not None and network.dense_layers is not None
        layers, self._ends_in_softmax = network.dense_layers
        self._engine = network
        self._sampler = config.sampler
        self._space = worker.flat_spaces[1].space
        self._scaling = config.scalings[0] if config.scalings else Scaling(None, None, None)
        self._is_sampled = config.sampler.noise_width > 0 and not deterministic
        kernel_shapes = layers[:, 2:4].tolist()
        width = (max(map(max, kernel_shapes)) // 16 + 2) * 16
        memory = aligned_zeros(2 * width + rows.shape[1])
        self.network = KernelNetwork(
            weights=memory[2 * width :],
            layers=layers,
            scales=np.empty((len(layers), 2)),
            scratch=memory[: 2 * width].reshape(2, width),
        )
        self.policy = KernelPolicy(
            candidates=np.require(rows, np.float32, ["C", "ALIGNED", "WRITEABLE"]),
            scaling=self._scaling.as_table(kernel_shapes[0][0]),
            first_action=int(self._space.start),
            is_masked=config.mask is not None,
        )

    def draw_noise(self, noises: EnvNoises, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """The next noise, as `[steps, len(noises), actions]`: the sampler's own, and what the kernel adds to logits."""
        if not self._is_sampled:
            zeros = np.zeros((steps, len(noises), self._space.n))
            return zeros, zeros
        sampler = self._sampler
        noise = noises.block(sampler.draw, steps, sampler.noise_width, sampler.shaped)
        # The kernel leaves a last softmax out, so it adds the logarithm of what the sampler multiplies by.
        return noise, np.log(noise) if self._ends_in_softmax else noise

    def ask_engine(self, candidate: int, observation: np.ndarray, mask: np.ndarray, noise: np.ndarray) -> int:
        """The position of the action that the policy's own engine picks. It raises if the output or the mask is bad."""
        rows = [self._scaling(observation[None])]
        (output,) = self._engine.with_flat(self.policy.candidates[candidate])(rows)
        if self.policy.is_masked:
            if not mask.any() or (mask * mask != mask).any():
                raise ValueError(f"The mask is {mask}.")
            output = np.where(mask, output, -np.inf)
        check_output(self._sampler, output, rows)
        return int(self._sampler.choose(output, noise[None] if self._is_sampled else None)[0][0] - self._space.start)
