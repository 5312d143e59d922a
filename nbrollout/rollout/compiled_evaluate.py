"""`evaluate` in a worker, for compiled envs and a plain dense network that picks one of a few actions.

It gives the same returns as `EpisodeRunner`'s usual way, without an interpreter per candidate or a reset per job.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.envs.compiled.layout import NotCompilable
from nbrollout.envs.compiled.records import EnvRecords
from nbrollout.policy.actors import Actor, check_output
from nbrollout.policy.engines.base import Network
from nbrollout.policy.engines.loaded_graph import LoadedGraph
from nbrollout.policy.noise import Noise
from nbrollout.policy.samplers import CategoricalSampler
from nbrollout.rollout import anomalies, loop
from nbrollout.rollout.buffer import RolloutBuffer
from nbrollout.rollout.compiled import CompiledEnvStepper, gives_mask
from nbrollout.rollout.stepper import EnvEpisode
from nbrollout.rollout.worker_state import PoolWorkerState

_BLOCK_STEPS, _BLOCK_BYTES = 512, 1 << 24
_MAX_JOBS, _CACHE_BYTES = 128, 1 << 20
"""Jobs run side by side as far as their candidates' weights stay in the CPU's cache."""


def dense_layers(worker: PoolWorkerState, *, deterministic: bool) -> np.ndarray | None:
    """The network's layers in the form that `dense_kernel` takes, or None if this module can't run the policy."""
    network, config = worker.policy.actor_network, worker.policy.config
    observations, actions = (each.space for each in worker.flat_spaces)
    if not (worker.programs and config and isinstance(network, LoadedGraph) and (found := network.dense_layers())):
        return None
    sampler, (layers, ends_in_softmax) = config.sampler, found
    takes_probabilities = isinstance(sampler, CategoricalSampler) and not sampler.from_logits
    is_sampled = sampler.noise_width and not deterministic
    if not (isinstance(observations, spaces.Box) and isinstance(actions, spaces.Discrete)):
        return None
    if ends_in_softmax != takes_probabilities or (is_sampled and not isinstance(sampler, CategoricalSampler)):
        return None
    # Among the legal actions, every probability may have rounded to zero, which only the engine can tell.
    return None if ends_in_softmax and worker.policy.mask else np.array(layers)


class DenseActor(Actor):
    """Acts for a row of jobs. Each has a candidate among `weights`, and shares its episode's noise with the others."""

    def __init__(
        self, evaluation: "CompiledEvaluation", noises: Sequence[Noise], capacity: int, owners: Any, noise_rows: Any
    ) -> None:
        super().__init__(evaluation.worker.flat_spaces[1], noises, capacity)
        config = evaluation.worker.policy.config
        assert config is not None
        self._evaluation, self._sampler, self._scalings = evaluation, config.sampler, config.scalings
        self._owners, self._noise_rows, self._start = owners, noise_rows, int(self._flat_space.space.start)
        self._added = np.zeros((capacity, len(noises), self._flat_space.space.n))
        self._own_rows = np.arange(len(owners))

    def act(self, observations: list[np.ndarray], t: int) -> list[np.ndarray]:
        evaluation, sampler, rows = self._evaluation, self._sampler, observations[0]
        if t == self._drawn and evaluation.is_sampled:
            self._draw(sampler.draw, sampler.noise_width, sampler.shaped)
            noise = self._noise[t : self._drawn]
            self._added[t : self._drawn] = noise if getattr(sampler, "from_logits", True) else np.log(noise)
        rows = self._scalings[0](rows) if self._scalings else rows
        added, noise_rows, actions = self._added[t], self._noise_rows, np.zeros(len(rows), np.int64)
        if self.masks is not None:
            added, noise_rows = np.where(self.masks[t], added[noise_rows], -np.inf), self._own_rows
        if evaluation.choose(
            self._owners, np.ascontiguousarray(rows, np.float32).reshape(len(rows), -1), added, noise_rows, actions
        ):
            for row in np.flatnonzero(actions < 0).tolist():
                actions[row] = self._from_engine(row, rows[row : row + 1], t) - self._start
        return [actions + self._start if self._start else actions]

    def restart(self, envs: Any) -> None:
        self._owners[envs] = -1

    def _from_engine(self, row: int, observation: np.ndarray, t: int) -> int:
        evaluation, sampler = self._evaluation, self._sampler
        (output,) = evaluation.network_of(self._owners[row])([observation])
        output = output if self.masks is None else np.where(self.masks[t, row], output, -np.inf)
        check_output(sampler, output, [observation])
        noise = self._noise[t, self._noise_rows[row]][None] if evaluation.is_sampled else None
        return int(sampler.choose(output, noise)[0][0])


class CompiledEvaluation:
    """One task's candidates. `options` is its `EpisodeOptions`."""

    def __init__(self, worker: PoolWorkerState, options: Any, layers: np.ndarray, candidates: np.ndarray) -> None:
        self.worker, self._options, self._layers = worker, options, layers
        self._weights = np.ascontiguousarray(candidates, np.float32)
        self._scales = _error_scales(self._weights, layers)
        self._scratch = np.zeros((2, layers[:, 2:4].max()), np.float32)
        self.is_sampled = not options.deterministic and worker.policy.config.sampler.noise_width > 0  # type: ignore[union-attr]
        self.anomalies: dict[str, str] = {}

    def choose(self, owners: Any, inputs: Any, noise: Any, noise_rows: Any, actions: Any) -> int:
        return _kernel()(
            self._weights, owners, self._layers, self._scales, inputs, noise, noise_rows, self._scratch, actions
        )

    def network_of(self, candidate: int) -> Network:
        return self.worker.policy.actor_network.with_flat(self._weights[candidate])  # type: ignore[union-attr]

    def run(self, jobs: range, start: Callable[[int], "EpisodeStart"], refuse_endless: Any) -> list[float] | None:
        """Each job's return, or None if the envs don't compile. `start` resets an env for the episode of a number."""
        episodes, returns = self._options.episodes, list[float]()
        side_by_side = min(_MAX_JOBS, max(16, episodes * _CACHE_BYTES // self._weights[0].nbytes))
        start = functools.lru_cache(2 * _MAX_JOBS)(start)
        for group in np.array_split(jobs, -(-len(jobs) // side_by_side)):
            numbers, which = np.unique(group % episodes, return_inverse=True)
            starts = list(map(start, numbers.tolist()))
            try:
                program = self.worker.programs.find([each.episode.env for each in starts])  # type: ignore[union-attr]
            except NotCompilable:
                return None
            generators = [starts[at].generator(position) for position, at in enumerate(which)]
            records = EnvRecords(program, [starts[at].episode.env for at in which], generators)
            if not gives_mask(records, self.worker):
                return None
            with self.worker.slow_section_if(not _kernel.cache_info().currsize):
                _kernel()
            returns += self._play(records, starts, which, group // episodes - jobs[0] // episodes, refuse_endless)
        return returns

    def _play(
        self, records: EnvRecords, starts: list["EpisodeStart"], which: Any, owners: Any, refuse_endless: Any
    ) -> list[float]:
        """Runs blocks of steps, each with the jobs that are still running. `which` is each job's entry of `starts`."""
        worker, flat_space, max_steps = self.worker, self.worker.flat_spaces[0], self._options.max_steps
        noises, rewards = [Noise(each.noise_seed) for each in starts], [list[np.ndarray]() for _ in which]
        running, taken = np.arange(len(which)), 0
        current = np.array([each.observation for each in starts])[which]
        masks = np.array([each.episode.infos[0].get("action_mask", ()) for each in starts])[which]
        while len(running) and taken != max_steps:
            episodes = [starts[at].episode for at in which[running]]
            refuse_endless(episodes[0], taken)
            most = min(_BLOCK_STEPS, 64 + taken, max(1, _BLOCK_BYTES // current.nbytes), (max_steps or 2**62) - taken)
            buffer = RolloutBuffer(flat_space, most, [current])
            envs = CompiledEnvStepper(worker, episodes, buffer, None, autoreset=False, records=records, masks=masks)
            actor = DenseActor(self, noises, most, owners[running], which[running])
            steps = loop.run(envs, actor, most, worker.stats, counts_progress=False)
            actor.extras(steps)
            found = envs.arrays.rewards[:steps]
            self.anomalies = anomalies.in_rewards(found, [each.index for each in episodes]) | self.anomalies
            for position, job in enumerate(running.tolist()):
                rewards[job].append(found[: envs.finished.get(position, steps), position])
            goes_on, taken = np.flatnonzero(~records.records["_is_idle"]), taken + steps
            current, masks = buffer.observations[0][steps, goes_on], envs.arrays.masks[steps, goes_on]
            records, running = records.only(goes_on), running[goes_on]
        worker.stats.done += len(rewards)
        return [float(np.concatenate(each).sum()) for each in rewards]


class EpisodeStart:
    """An env as it is just after an episode's reset, from which every candidate's job for that episode begins."""

    def __init__(self, episode: EnvEpisode, observation: Any, noise_seed: Any, spare: list[Any]) -> None:
        """`spare` holds generators to reuse, since a new one takes ten times as long as setting one's state."""
        self.episode, self.observation, self.noise_seed = episode, observation, noise_seed
        episode.env = env = copy.copy(episode.env)
        arrays = {
            name: each for name, each in vars(env).items() if isinstance(each, np.ndarray) and each.flags.writeable
        }
        vars(env).update({name: each.copy() for name, each in arrays.items()})
        self._state, self._spare = env.np_random.bit_generator.state, spare

    def generator(self, position: int) -> np.random.Generator:
        if position == len(self._spare):
            self._spare.append(np.random.default_rng(0))
        self._spare[position].bit_generator.state = self._state
        return self._spare[position]


@functools.cache
def _kernel() -> Any:
    from nbrollout.rollout.dense_kernel import choose

    return choose.overloads[choose.signatures[0]].entry_point


def _error_scales(weights: np.ndarray, layers: np.ndarray) -> np.ndarray:
    """For each candidate and layer, the largest length of a column of its kernel, and its largest bias."""
    scales = np.empty((len(weights), len(layers), 2))
    for layer, (kernel, bias, height, width, _) in enumerate(layers.tolist()):
        kernels = weights[:, kernel : kernel + height * width].reshape(-1, height, width)
        scales[:, layer, 0] = np.sqrt(np.einsum("chw,chw->cw", kernels, kernels).max(1))
        scales[:, layer, 1] = np.abs(weights[:, bias : bias + width]).max(1)
    return scales
