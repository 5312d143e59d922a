"""`RolloutPool`: the public interface to workers that run a policy on envs."""

from collections.abc import Generator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from nbrollout import serialization
from nbrollout.core import validation
from nbrollout.data.batch import Batch
from nbrollout.data.episodes import Episodes
from nbrollout.envs.factories import PackedEnvs
from nbrollout.lifetime.owner import WorkerOwner
from nbrollout.pool.collect import CollectScheduler
from nbrollout.pool.core import PoolCore
from nbrollout.pool.env_access import EnvAccess
from nbrollout.pool.evaluate import EpisodeScheduler
from nbrollout.pool.training import TrainingAccess
from nbrollout.pool.watching.watch import MOST_ENVS, Watch
from nbrollout.runtime import backends
from nbrollout.runtime.supervisor import DEFAULT_TIMEOUT

_MAX_ENVS = 65_536
_FIRST_GUEST_CALL = 1 << 31
"""Beside a job, unseeded calls are numbered from here, so that they get other episodes than the job's own calls."""


class _DefaultCount(int):
    """The type of a default value, so that it can be told from the same number passed on purpose."""


_EIGHT = _DefaultCount(8)


def _pack_options(options: Any) -> serialization.Payload | None:
    if not (options is None or isinstance(options, Mapping)):
        raise TypeError(f"options must be a dict for the env's reset, not {options!r:.80}.")
    return None if options is None else serialization.pack(options, "options")


class RolloutPool(WorkerOwner, EnvAccess):
    """Runs a policy on envs in worker processes. Each call uses the policy as it is in the notebook at that moment.

    >>> policy = nbr.Categorical(nbr.NumpyMLP([4, 16, 2], seed=0))
    >>> with nbr.RolloutPool("CartPole-v1", policy, num_envs=4, seed=0) as pool:
    ...     batch = pool.collect(32)
    >>> batch.observations.shape
    (32, 4, 4)

    Args:
        env: An id such as "CartPole-v1", an `EnvSpec`, an env class, a function that returns an env, or an instance,
            which is copied. It may also be a list of these with one per env, `Batched` or `MultiAgent`.
        policy: None for random actions, a head such as `Categorical(net)`, a bare network or table, a
            `FrozenPolicy`, `Random`, a function of a batch of observations, or `Unbatched`.
        num_envs: How many envs `collect` steps, at most 65,536. With a list of envs, the default is its length.
        num_workers: How many workers share the envs. The default is the number of CPUs that you were granted, up
            to 8. There are never more workers than envs.
        seed: A whole number from 0, from which the envs and the sampled actions are seeded. With None, one is drawn,
            and `pool.seed` tells which.
        backend: Where workers run: "auto", "spawn", "forkserver", "thread", "inline" or "ray". "auto" starts local
            processes, and "inline" runs in the notebook's own thread, where `%debug` works.
        engine: What runs a network: "litert" or "tensorflow" for Keras, and "onnx" or "torch" for PyTorch. "auto"
            takes the first of the two wherever it can.
        timeout: Seconds that one call of an env or the policy may take before it counts as hung. None means no limit.
        memory_limit: Bytes per worker, or text such as "500MB". A worker that grows past it is replaced.
        gpu: Whether workers may see the GPU, which is otherwise hidden from them.
        progress: Whether a long call shows a progress bar when no dashboard is on show.
        env_kwargs: Keyword arguments for making each env, as `gym.make(id, **env_kwargs)` would take them. A class, a
            function, `Batched` and `MultiAgent` get them too.

    Raises:
        TypeError, ValueError: An argument is wrong, the envs' spaces differ, or the policy doesn't fit them.
        TransferError: The env or the policy can't be sent to a worker.
        WorkerError: Your code raised in a worker, for example as an env was made.
    """

    def __init__(
        self,
        env: Any,
        policy: Any = None,
        *,
        num_envs: int = _EIGHT,
        num_workers: int | None = None,
        seed: int | None = None,
        backend: str = "auto",
        engine: str = "auto",
        timeout: float | None = DEFAULT_TIMEOUT,
        memory_limit: float | str | None = None,
        gpu: bool = False,
        progress: bool = True,
        env_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        num_envs = len(env) if num_envs is _EIGHT and isinstance(env, list | tuple) else num_envs
        num_envs = validation.count("num_envs", num_envs, most=_MAX_ENVS)
        seed = None if seed is None else validation.count("seed", seed, least=0)
        tensorflow_backend = backends.resolve(backend, needs_tensorflow=True)
        core = PoolCore(PackedEnvs(env, num_envs, env_kwargs, for_pool=True), policy, engine, seed)
        self._core = core
        self._watch: Watch | None = None
        settings = {"num_workers": num_workers, "backend": backend, "timeout": timeout, "memory_limit": memory_limit}
        # Whether LiteRT can run the network is known only once the spaces are. If it can't, the workers start again.
        for needs_tensorflow in (core.sender.will_need_tensorflow(core.policy), True):
            with self._starting(core.make_supervisor(needs_tensorflow=needs_tensorflow, gpu=gpu, **settings)):
                self._supervisor.call("start", core.open)
            if not core.version.needs_tensorflow or self.backend == tensorflow_backend:
                break
            self._supervisor.close()
        self._observer.progress = progress
        self._collect_scheduler = CollectScheduler(core)
        self._episode_scheduler = EpisodeScheduler(core)
        self._guest_scheduler = EpisodeScheduler(core)
        self._guest_scheduler.unseeded_calls = _FIRST_GUEST_CALL
        self._training = TrainingAccess(core, self._collect_scheduler, self._episode_scheduler, self._observer)

    def collect(self, steps: int) -> Batch:
        """Takes `steps` steps in every env. The envs carry on from where the last `collect` left them.

        An env whose episode ends is reset at once, so every row is a real transition. After an error or an interrupt,
        the next call starts new episodes.

        >>> with nbr.RolloutPool("CartPole-v1", num_envs=2, seed=0) as pool:
        ...     pool.collect(10).rewards.shape
        (10, 2)

        Args:
            steps: How many transitions to take from each env.

        Returns:
            A `Batch`, whose arrays have the shape `[steps, num_envs, ...]`.

        Raises:
            TypeError, ValueError: `steps` is not a positive whole number, or the batch would not fit in memory.
            WorkerError: An env or the policy raised, hung or kept killing its worker.
            RuntimeError: The pool is closed, a stream is open on it, or a job is training on it.
        """
        self._core.refuse_if_trained("pool.collect")  # This comes first, as any later error makes the envs reset.
        scheduler = self._collect_scheduler
        steps = scheduler.checked_steps(steps)
        try:
            return self._core.call("collect", lambda: scheduler.collect(steps), steps * self.num_envs)
        except BaseException:
            # An interrupt may have come after the batch was complete, so the envs may be ahead of the caller.
            if self._core.open_stream is None:
                scheduler.has_lost_batch = True
            raise

    def stream(self, steps: int) -> Generator[Batch, None, None]:
        """Collects batches without end. The next is collected while you train on this one, so it is a version behind.

        From the first batch until you leave the loop or close the iterator, the pool's other calls raise.

        >>> with nbr.RolloutPool("CartPole-v1", num_envs=2, seed=0) as pool:
        ...     for update, batch in zip(range(2), pool.stream(10)):
        ...         print(update, batch.steps)
        0 10
        1 10

        Args:
            steps: How many transitions each batch has from each env.

        Returns:
            An endless iterator of `Batch`.

        Raises:
            TypeError, ValueError: `steps` is not a positive whole number, or a batch would not fit in memory.
            WorkerError: While iterating, an env or the policy raised, hung or kept killing its worker.
            RuntimeError: The pool is closed, or another stream is open on it.
        """
        self._core.call("stream", lambda: None)  # A closed or busy pool must raise now, and not at the first batch.
        return self._collect_scheduler.stream(self._collect_scheduler.checked_steps(steps), self)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        """Starts new episodes in `collect`'s envs.

        With a seed, the envs and the sampled actions start over as they would in a new pool with that seed. An env
        that remembers earlier episodes, such as the lives that are left, is made again, and keeps only what `set_attr`
        and calls have changed and its normalising statistics. What constructors draw, such as a random maze, stays as
        it was drawn under the pool's first seed. The functions of `tf.random` are not restarted.

        Args:
            seed: The pool's new seed. With None, all random generators carry on.
            options: Given to each env's `reset`. As in Gymnasium, later episodes start without them.

        Raises:
            TypeError, ValueError: `seed` is not a whole number from 0.
            WorkerError: An env's `reset` raised.
        """
        seed = None if seed is None else validation.count("seed", seed, least=0)
        packed = _pack_options(options)

        def reset() -> None:
            if seed is not None:
                self._core.seed = seed
                self._core.given_seed = seed
                self._episode_scheduler.unseeded_calls = 0
            self._collect_scheduler.reset(seed, packed)

        self._core.call("reset", reset)

    def episodes(
        self,
        n: int,
        *,
        seed: int | None = None,
        max_steps: int | None = None,
        deterministic: bool = False,
        render: bool = False,
        options: dict[str, Any] | None = None,
    ) -> Episodes:
        """Runs exactly `n` whole episodes. They run on copies of the envs, so `collect` is not disturbed.

        Episode `i` depends only on the seed and on `i`. If the env records its score, as `RecordEpisodeStatistics` and
        `Monitor` do, an episode is a whole game, lost lives and all, and its return is that score.

        >>> with nbr.RolloutPool("CartPole-v1", num_envs=2) as pool:
        ...     pool.episodes(3, seed=0, max_steps=5).lengths
        array([5, 5, 5])

        Args:
            n: How many episodes to run.
            seed: Decides the episodes. With None, each call gets new ones, which derive from the pool's seed.
            max_steps: Truncates an episode after this many steps. An env that has no time limit needs it.
            deterministic: Takes the likeliest action and doesn't sample. The policy must be a head or a frozen one.
            render: Keeps a frame for each observation, so that an episode shows itself as an animation.
            options: Given to `reset` at the start of every episode.

        Returns:
            `Episodes`, in order from episode 0, whichever finished first.

        Raises:
            TypeError, ValueError: An argument is wrong, an episode doesn't end, or the episodes don't fit in memory.
                Those that were finished are in `pool.partial`, as they are after an interrupt.
            WorkerError: An env or the policy raised, hung or kept killing its worker.
        """
        scheduler = self._scheduler_of_this_thread()
        return scheduler.episodes(
            n,
            seed=seed,
            max_steps=max_steps,
            deterministic=deterministic,
            render=render,
            options=_pack_options(options),
        )

    def evaluate(
        self,
        candidates: Any,
        *,
        episodes: int = 1,
        seed: int | None = None,
        max_steps: int | None = None,
        deterministic: bool = False,
    ) -> np.ndarray:
        """Scores other weights for the policy's network. All candidates meet the same episodes.

        The policy itself is left as it is. After an interrupt, `pool.partial` has the scores so far.

        >>> policy = nbr.Categorical(nbr.NumpyMLP([4, 2], seed=0))
        >>> with nbr.RolloutPool("CartPole-v1", policy, num_envs=2) as pool:
        ...     pool.evaluate([policy.get_flat(), -policy.get_flat()], episodes=3, seed=0).shape
        (2,)

        Args:
            candidates: An array with a row of weights for each candidate, laid out like `policy.get_flat()`.
            episodes: How many episodes each candidate runs.
            seed: Decides the episodes, as in `episodes`. With None, each call gets new ones.
            max_steps: Truncates an episode after this many steps.
            deterministic: Takes the likeliest action and doesn't sample.

        Returns:
            An array with each candidate's mean return, which is that of `episodes` with those weights.

        Raises:
            TypeError: The policy is not a head, and so has no weights to replace.
            ValueError: The candidates have the wrong shape or are not finite, or an episode doesn't end.
            WorkerError: An env or the policy raised, hung or kept killing its worker.
        """
        scheduler = self._scheduler_of_this_thread()
        return scheduler.evaluate(candidates, episodes, seed=seed, max_steps=max_steps, deterministic=deterministic)

    def watch(self, n: int = 1) -> Watch:
        """Shows a live picture of envs that play the pool's newest policy in real time, while any cell trains it.

        The envs are its own, in one more process, so the pool's data stays as it is. They have what `set_attr` and
        calls have changed, and the pool's normalising statistics. The picture rests when the pool has been idle for a
        minute, and wakes when the pool works. A saved notebook keeps its last frame. Errors appear in the picture.

        >>> with nbr.RolloutPool("CartPole-v1", num_envs=2) as pool:
        ...     watch = pool.watch()
        pool.watch() shows nothing outside a notebook. pool.episodes(1, render=True) gives frames to save.

        Args:
            n: How many envs to show, at most 16. They are made like the pool's first `n`.

        Returns:
            An object whose `close()` ends the picture. So do the pool's next `watch`, its end, and running the cell
            again.

        Raises:
            TypeError, ValueError: `n` is not a whole number from 1 to 16.
            RuntimeError: The pool is closed.
        """
        n = validation.count("n", n, most=MOST_ENVS)
        if self._supervisor.closed:
            raise RuntimeError("This pool is closed, so there is nothing to watch. Make a new pool to go on.")
        self._close_watch()
        self._watch = Watch(self._core, n)
        self._watch._show()
        return self._watch

    def _close_watch(self) -> None:
        if self._watch is not None:
            self._watch.close()
            self._watch = None

    @property
    def training(self) -> TrainingAccess:
        """What `learn.Run` needs of the pool: scores, evaluation envs, the envs' changes and statistics, and a claim.

        Give a learner of your own a `Run`, which uses this for it. The members of this object may change in a release.
        """
        return self._training

    @property
    def partial(self) -> Any:
        """What the last `episodes` or `evaluate` had finished when it failed or was interrupted, and otherwise None.

        For `episodes` it is an `Episodes`. For `evaluate` it is the mean returns, with NaN for unfinished candidates.
        After a learner was stopped or has failed, it is that run's `History`.
        """
        partial = self._scheduler_of_this_thread().partial()
        return self._training.unfinished if partial is None else partial

    @property
    def policy(self) -> Any:
        """The policy in use. You can assign another at any time; if it doesn't fit, that raises and the old one stays.

        A bare network reads back as its `Deterministic` head.
        """
        return self._core.policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        self._core.assign_policy(policy)

    @property
    def engine(self) -> str:
        """What runs the policy: "litert", "tensorflow", "onnx", "torch" or "python"."""
        return self._core.version.engine

    @property
    def compiled(self) -> bool:
        """Whether the envs run as machine code. If a `CompiledEnv` doesn't, a warning has said why."""
        return self._core.compilation.is_compiled

    @property
    def observation_space(self) -> gym.Space:
        """The observation space of one env."""
        return self._core.flat_spaces[0].space

    @property
    def action_space(self) -> gym.Space:
        """The action space of one env."""
        return self._core.flat_spaces[1].space

    @property
    def num_envs(self) -> int:
        """How many envs `collect` steps."""
        return self._core.envs.count

    @property
    def num_workers(self) -> int:
        """How many workers the envs are spread over."""
        return self._supervisor.size

    @property
    def seed(self) -> int:
        """The seed in use. If you gave none, this is the one that was drawn, with which you can repeat the run."""
        return self._core.seed

    def _scheduler_of_this_thread(self) -> EpisodeScheduler:
        """Calls beside a background job have their own, so that they change neither its seeds nor its `partial`."""
        return self._guest_scheduler if self._core.is_guest else self._episode_scheduler

    def close(self) -> None:
        """Closes the envs and ends the workers. So do the end of `with`, garbage collection and exit.

        A job that is training on the pool is stopped first, and saves its checkpoint.
        """
        job = self._core.turns
        try:
            if job is not None:
                job.stop()
        finally:
            self._close_workers()

    def _close_workers(self) -> None:
        self._supervisor.close()
        self._episode_scheduler.close()
        self._guest_scheduler.close()
        self._close_watch()

    def __repr__(self) -> str:
        state = "closed" if self._supervisor.closed else f"{self.backend}, {self.engine}"
        return f"<RolloutPool of {self.num_envs} envs on {self.num_workers} workers: {state}>"
