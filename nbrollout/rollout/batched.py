"""Steps a natively batched simulator in a worker, and collects from it."""

from typing import Any

import gymnasium as gym
import numpy as np

from nbrollout.data.fragment import BatchedInfos, EndedEpisodes, FinalObservations, Fragment
from nbrollout.envs import api_checks, infos, seeding
from nbrollout.envs.group import user_code
from nbrollout.envs.vector_infos import unbatch
from nbrollout.rollout.batched_masks import BatchedMaskReader, merged_infos
from nbrollout.rollout.buffer import RolloutBuffer, write_leaves
from nbrollout.rollout.collector import Collector
from nbrollout.rollout.worker_state import PoolWorkerState
from nbrollout.serialization import Payload
from nbrollout.spaces import map_nested
from nbrollout.task import UserCodeError


class BatchedEnvStepper:
    """Steps a simulator until every env has `wanted` real transitions.

    With `AutoresetMode.NEXT_STEP`, the step after an episode's end only resets that env, and is not a transition.
    `resetting` marks the envs whose next step is such a reset. `latest_info` is what the simulator last gave.
    """

    def __init__(
        self, worker: PoolWorkerState, buffer: RolloutBuffer, wanted: int, resetting: np.ndarray, info: Any
    ) -> None:
        simulator, stats, indices = worker.simulator, worker.stats, worker.setup.indices
        self.buffer, self.running, self.is_finished = buffer, simulator.count, False
        self.rewards = np.empty(buffer.flags.shape[1:])
        self.infos: dict[int, dict[str, Any]] = {}
        self._simulator, self._stats, self._indices, self._wanted = simulator, stats, indices, wanted
        self._flat_space, self._action_flat_space = worker.flat_spaces
        self._clip = worker.clip
        self._resets_take_a_step = simulator.mode is gym.vector.AutoresetMode.NEXT_STEP
        self._resetting_at_start, self.resetting = resetting, resetting
        self._reset_steps = np.zeros(simulator.count, np.intp)
        self.latest_info, spec = info, worker.policy.mask
        self.mask_reader = None if spec is None else BatchedMaskReader(spec, len(self.rewards), simulator)
        if self.mask_reader:
            with user_code(self._who, "before its first step"):
                self.mask_reader.masks[0] = self._read_masks(0, info, ~resetting)
            self._check_masks(0)

    @property
    def _who(self) -> str:
        return f"the simulator of envs {self._indices[0]} to {self._indices[-1]}"

    def step(self, actions: list[np.ndarray], t: int) -> Any:
        buffer, stats = self.buffer, self._stats
        stats.heartbeat += 1
        if stats.check_in_requested:
            stats.check_in()
        try:
            result = self._simulator.env.step(self._action_flat_space.nest(self._clip(actions)))
            observations, self.rewards[t], buffer.flags[0, t], buffer.flags[1, t], info = result
            self._write(observations, t + 1, slice(None))
            if info:
                self.infos[t] = infos.copied(info)
            ended = buffer.flags[0, t] | buffer.flags[1, t]
            self.latest_info = info
            if self._resets_take_a_step or not ended.any():
                if self.mask_reader:
                    self.mask_reader.masks[t + 1] = self.mask_reader.next_masks[t] = self._read_masks(
                        t + 1, info, ~ended
                    )
            else:
                self._handle_resets(ended, info, t)
        except (Exception, SystemExit) as error:
            raise UserCodeError(self._who, f"at step {t}") from api_checks.explained(error)
        restarted = self.resetting
        self.resetting = ended if self._resets_take_a_step else restarted
        if self.mask_reader:
            self._check_masks(t + 1)
        if not self._resets_take_a_step:
            self.is_finished = t + 1 == self._wanted
            return ended if ended.any() else None
        if t + 1 >= self._wanted:
            self._reset_steps = self.is_reset(t + 1).sum(0) if t + 1 == self._wanted else self._reset_steps + restarted
            self.is_finished = t + 1 - self._reset_steps.max() >= self._wanted
        return restarted

    def finals(self) -> FinalObservations:
        return self.buffer.finals()

    def idle(self) -> list[int]:
        return list(np.flatnonzero(self.resetting))

    def is_reset(self, steps: int) -> np.ndarray:
        """For each of the first `steps` steps and each env, whether it was a reset and not a transition."""
        ended = self.buffer.flags[0, : steps - 1] | self.buffer.flags[1, : steps - 1]
        return np.concatenate([self._resetting_at_start[None], ended]) & self._resets_take_a_step

    def _write(self, observations: Any, t: int, envs: Any) -> None:
        parts = self._flat_space.fit(observations, "The simulator's observations", (self.running,))
        for array, part in zip(self.buffer.observations, parts):
            array[t, envs] = part[envs]

    def _handle_resets(self, ended: np.ndarray, info: Any, t: int) -> None:
        """For `SAME_STEP` and `DISABLED`: keeps the final observations, and leaves the new episodes' in the buffer."""
        buffer, reader, envs = self.buffer, self.mask_reader, np.flatnonzero(ended).tolist()
        if self._simulator.mode is gym.vector.AutoresetMode.DISABLED:
            for env in envs:
                buffer.keep_final(t, env)
            if reader:
                reader.next_masks[t] = self._read_masks(t + 1, info, ~ended)
            observations, reset_info = self._simulator.env.reset(options={"reset_mask": ended.copy()})
            self._write(observations, t + 1, ended)
            self.latest_info = merged_infos(self.infos.get(t, {}), reset_info, ended)
            if reader:
                reader.masks[t + 1] = self._read_masks(t + 1, self.latest_info, np.ones_like(ended))
            return
        if reader:
            reader.masks[t + 1] = reader.next_masks[t] = self._read_masks(t + 1, info, np.ones_like(ended))
        following = buffer.row(t + 1)
        for env in envs:
            write_leaves(buffer.observations, (t + 1, env), self._flat_space.fit(info["final_obs"][env], "final_obs"))
            buffer.keep_final(t, env)
            if reader:
                reader.next_masks[t, env] = reader.read(
                    None, info["final_obs"][env], unbatch(info, env, len(ended)), has_ended=True
                )
        write_leaves(buffer.observations, t + 1, following)

    def _read_masks(self, row: int, info: Any, needed: np.ndarray) -> np.ndarray:
        assert self.mask_reader is not None
        observations = self._flat_space.nest([array[row] for array in self.buffer.observations])
        return self.mask_reader.read_all(observations, info or {}, needed)

    def _check_masks(self, t: int) -> None:
        assert self.mask_reader is not None
        self.mask_reader.check(t, lambda env: (f"env {self._indices[env]}", f"at step {t}"), self.idle())


class BatchedCollector(Collector):
    """Collects from a simulator. Envs that spend steps on resets fall behind, so the others' surplus is discarded."""

    _has_been_reset = False

    def _seed(self, seed: int, salt: int) -> list[int]:
        """Makes a simulator again if it takes its seed as it is made, unless it is unused and has the right one."""
        worker, first_env = self._worker, self._worker.setup.indices[0]
        first_seed = seeding.env_seed(seed, first_env, salt)
        is_fresh = not self._has_been_reset and first_seed == seeding.env_seed(worker.setup.seed, first_env, 0)
        if worker.simulator.takes_seed and not is_fresh:
            worker.make_simulator(first_seed)
        self._has_been_reset = True
        return super()._seed(seed, salt)

    def _reset_envs(self, seeds: list[Any], options: Payload | None) -> None:
        with user_code(self._worker.setup.indices[0], "in reset"):
            observations, self._info = self._worker.simulator.reset(
                seed=seeds[0], options=self._worker.unpack_options(options)
            )
            parts = self._flat_space.fit(observations, "The simulator's observations", (self._count,))
        self._observations = [part.copy() for part in parts]
        self._resetting = np.zeros(self._count, bool)
        self._totals, self._lengths = np.zeros(self._count), np.zeros(self._count)

    def collect(self, steps: int) -> list[Fragment]:
        max_steps = 2 * steps + 1  # At worst, every real step ends an episode and is followed by a reset.
        buffer = RolloutBuffer(self._flat_space, max_steps, self._observations)
        envs = BatchedEnvStepper(self._worker, buffer, steps, self._resetting, self._info)
        taken, actor, finals, extras = self._run(envs, max_steps, slice(None))
        self._stats.completed -= (taken - steps) * self._count
        self._resetting, self._info = envs.resetting, envs.latest_info
        is_real, columns = ~envs.is_reset(taken), np.arange(self._count)
        # For each env, these are the numbers of its first `steps` real transitions.
        source_steps = np.argsort(~is_real, axis=0, kind="stable")[:steps]
        if len(source_steps) < steps or not is_real[source_steps[-1], columns].all():
            raise RuntimeError("The simulator ends an episode in the step that resets it. Check its autoreset_mode.")

        def delivered(array: np.ndarray) -> np.ndarray:
            return array[source_steps, columns]

        flags = np.stack([delivered(each) for each in buffer.flags])
        self._mark_first(flags, slice(None))
        # Where surplus steps were discarded, the next batch doesn't continue this one.
        self._first = self._first | (source_steps[-1] < taken - 1)
        ends = end_steps, end_envs = np.divmod(np.flatnonzero(flags[0] | flags[1]), self._count)
        if not len(finals.steps):  # With NEXT_STEP, an episode's last observation is still in the buffer.
            finals = FinalObservations(
                end_steps, end_envs, [array[source_steps[ends] + 1, end_envs] for array in buffer.observations]
            )
        with_successor = np.concatenate([source_steps, source_steps[-1:] + 1])
        ended = (buffer.flags[0, :taken] | buffer.flags[1, :taken]) & is_real
        returns, self._totals = _sums_at_ends(np.where(is_real, envs.rewards[:taken], 0), ended, self._totals)
        lengths, self._lengths = _sums_at_ends(is_real, ended, self._lengths)
        fragment = Fragment(
            [array[with_successor, columns] for array in buffer.observations],
            finals,
            list(map(delivered, actor.actions)),
            delivered(envs.rewards),
            flags,
            map_nested(delivered, extras),
            BatchedInfos(envs.infos, source_steps),
            EndedEpisodes(end_steps, end_envs, delivered(returns)[ends], delivered(lengths)[ends].astype(np.int64)),
        )
        return [fragment]


def _sums_at_ends(values: np.ndarray, ended: np.ndarray, carried: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each episode's sum in the row where it ends, and each env's sum so far for its unfinished episode."""
    by_env = np.concatenate([carried[None], values, np.zeros((1, len(carried)))]).T
    is_last = np.concatenate([np.zeros((1, len(carried)), bool), ended, np.ones((1, len(carried)), bool)]).T
    lasts = np.flatnonzero(is_last)
    sums = np.zeros(by_env.shape)
    sums.flat[lasts] = np.add.reduceat(by_env.ravel(), np.concatenate([[0], lasts[:-1] + 1]))
    return sums.T[1:-1], sums[:, -1]
