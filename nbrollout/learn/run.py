"""What every learner needs in the notebook besides its algorithm: checks, a seed, a budget, a curve, a clean stop."""

import math
import os
import sys
import time
import zlib
from collections import deque
from collections.abc import Callable
from typing import Any, Self

import numpy as np

import nbrollout as nbr
from nbrollout import validation
from nbrollout.archive import Encoder
from nbrollout.display.learning_curve import LiveCurve
from nbrollout.errors import warn
from nbrollout.learn.checkpoints import CheckpointFolder, RunState
from nbrollout.learn.evaluation import Evaluator
from nbrollout.learn.history import Ending, History
from nbrollout.learn.replay_buffer import ReplayBuffer
from nbrollout.learn.resuming import Resumer
from nbrollout.learn.settings import CHECKS
from nbrollout.learn.tensorboard import TensorBoardLog
from nbrollout.policy import snapshots
from nbrollout.policy.engines.loaded_graph import refuse_nan
from nbrollout.policy.engines.registry import engine_for
from nbrollout.policy.engines.tensorflow.networks import require_tensorflow_backend
from nbrollout.policy.frozen import FrozenPolicy
from nbrollout.policy.head_config import read_log_std

_MIN_RECENT_EPISODES = 20
_LEARNERS_OF = dict.fromkeys(["Categorical", "Gaussian"], "ppo or trpo; or ") | {
    "SquashedGaussian": "sac, ppo or trpo; or ",
    "EpsilonGreedy": "dqn; or ",
}
_SECONDS_PER_FRAME = 0.25


class Run:
    """One training run, for writing a learner of your own. An interrupt inside its `with` block ends the run cleanly.

    Args:
        name: The learner's name, for the curve and for errors.
        pool: A pool whose policy is a head.
        total: The budget, counted in `unit`.
        unit: "steps" if each row records a batch. Otherwise a name for what the rows count, such as "generations".
        seed: Seeds `rng`. By default it follows from `pool.seed` and the starting weights.
        max_seconds: Stop after the first row that is recorded past this time.
        callback: Called with the history after each row. It may return True to stop the run.
        progress: Whether to draw the learning curve while training.
        resume: The history of an earlier run to go on with. `total` then counts from the start of that run.
        checkpoint: A folder in which the run saves itself, about every minute and when it ends. The same call goes on
            from there, also in a new kernel.
        eval_every: Play deterministic episodes after every so many of `unit`, for the column `eval_return` and for
            `history.best`.
        eval_episodes: How many episodes each of those evaluations plays.
        tensorboard: A folder in which to log every column for TensorBoard.

    Attributes:
        rng: A NumPy generator for all of the learner's own draws.
        done: How much of `total` has been recorded.
        history: The `History` so far.
        state: A dict for the learner's arrays, numbers, and lists and dicts of them. `resume=` and `checkpoint=` fill
            it with what the earlier run left in it. For networks and optimizers, see `keep`.

    Raises:
        TypeError: `pool` is not a pool, its policy is not a head, or `callback` can't be called.
        ValueError: The network has no trainable weights, or a number is out of range; or the run to go on with is
            another learner's, or has a policy of another shape.

    Example:
        >>> with nbr.RolloutPool("CartPole-v1", nbr.Categorical(nbr.NumpyMLP([4, 2]))) as pool:
        ...     with nbr.learn.Run("mine", pool, total=400, progress=False) as run:
        ...         while run.going:
        ...             batch = run.collect(200)
        ...             run.record(batch, mean_reward=batch.rewards.mean())  # A learner would train here.
        >>> run.history["steps"].tolist(), run.history["mean_reward"].tolist()
        ([200, 400], [1.0, 1.0])
    """

    def __init__(
        self,
        name: str,
        pool: nbr.RolloutPool,
        *,
        total: int,
        unit: str = "steps",
        seed: int | None = None,
        max_seconds: float | None = None,
        callback: Callable[[History], Any] | None = None,
        progress: bool = True,
        resume: History | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        eval_every: int | None = None,
        eval_episodes: int = 10,
        tensorboard: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(pool, nbr.RolloutPool):
            raise TypeError(f"{name} takes a RolloutPool, such as nbr.RolloutPool(env, policy); not {pool!r:.80}.")
        if not (callback is None or callable(callback)):
            raise TypeError(f"callback must be a function of the history, not {callback!r:.80}.")
        if not hasattr(pool.policy, "get_flat"):
            raise TypeError(
                f"{name} trains the network in a head, and the policy is {pool.policy!r:.80}. "
                "Set pool.policy to one, such as nbr.Categorical(net) or nbr.SquashedGaussian(net)."
            )
        if not len(weights := pool.policy.get_flat()):
            raise ValueError(f"The policy's network has no trainable weights, so {name} has nothing to train.")
        self._seed = None if seed is None else validation.count("seed", seed, least=0)
        # The default seed includes the weights, so that a run which carries on from another doesn't repeat its draws.
        self.rng = np.random.default_rng([pool.seed, zlib.crc32(weights.tobytes())] if seed is None else self._seed)
        self.history, self.done = History(name, unit), 0
        self.state: dict[str, Any] = {}
        self._total = validation.count("total_steps" if unit == "steps" else unit, total)
        self._pool, self._callback = pool, callback
        self._max_seconds = validation.seconds("max_seconds", max_seconds) or math.inf
        self._recent: deque[float] = deque(maxlen=max(_MIN_RECENT_EPISODES, pool._core.columns))
        self._episodes, self._next_frame_at = 0, 0.0
        self._trained_head: Any = None
        self._evaluator = Evaluator(pool, eval_every, eval_episodes)
        self._log = None if tensorboard is None else TensorBoardLog(tensorboard)
        self._folder = None if checkpoint is None else CheckpointFolder(checkpoint)
        self._resumer = Resumer(self.history, self._seed, pool.policy, resume, self._folder)
        self._seconds_before = 0.0
        if self._resumer.earlier is not None:
            self._go_on_from(self._resumer.earlier)
        self._began, self._done_before = time.monotonic(), self.done
        self._curve = LiveCurve(name, x_label=unit, y_label="return per episode") if progress else None

    def _go_on_from(self, earlier: RunState) -> None:
        self.history._rows, self.state = [dict(row) for row in earlier.rows], earlier.state
        self.history.best = None if earlier.best is None else FrozenPolicy(earlier.best)
        last = earlier.rows[-1] if earlier.rows else {}
        self.done, self._episodes = earlier.done, int(last.get("episodes", 0))
        self._seconds_before = last.get("seconds", 0.0)
        self._recent.extend(earlier.recent_returns)
        self._evaluator.longest_episode = earlier.longest_episode

    def keep(self, **things: Any) -> None:
        """Has `resume=` and `checkpoint=` cover these. If the run goes on from another, they get its values now.

        The policy is kept without being named. Naming a keyword again replaces what is kept, and restores nothing.

        Args:
            **things: Networks, built Keras optimizers, variables and NumPy arrays, or lists and dicts of them, which
                must be changed in place; or a `ReplayBuffer`. An optimizer keeps its present learning rate.

        Raises:
            TypeError: One of them is something else.
            ValueError: One isn't built yet, or has another shape than in the earlier run; or a replay buffer can't fit
                in memory.
        """
        for thing in things.values():
            if isinstance(thing, ReplayBuffer):
                thing._check_room(sum(space.nbytes for space in self._pool._core.flat_spaces))
        self._resumer.keep(things)

    def check(self, **settings: Any) -> None:
        """Checks settings as the built-in learners check theirs.

        Args:
            **settings: Values by name, such as `gamma=0.99`. A name that no built-in learner has is ignored.

        Raises:
            TypeError, ValueError: A value has the wrong type, or is out of range.
        """
        for name, value in settings.items():
            if name in CHECKS:
                CHECKS[name](name, value)

    def require_gradients(self, *heads: type, recurrent: bool = False) -> None:
        """Checks that the policy can be trained by gradients.

        Args:
            *heads: The classes of head that the learner can train.
            recurrent: Whether it can train a head that has `state=`.

        Raises:
            TypeError: The policy has another head, or a network that gives no gradients.
            ValueError: The policy is recurrent, or Keras runs on another backend than TensorFlow.
        """
        name, policy = self.history.name, self._pool.policy
        if not isinstance(policy, heads):
            expected = " or ".join(f"nbr.{head.__name__}" for head in heads)
            raise TypeError(
                f"{name} needs the head {expected}, and the policy's is {type(policy).__name__}, over "
                f"{self._pool.action_space}. Change pool.policy; or use {_LEARNERS_OF.get(policy._KIND, '')}cem or "
                "cma_es, which train any head."
            )
        head: Any = policy
        if not engine_for(head.net).is_differentiable:
            kind = "table" if isinstance(head.net, np.ndarray) else type(head.net).__name__
            raise TypeError(
                f"{name} needs gradients, which a {kind} doesn't give. Put a Keras model in the "
                f"nbr.{type(head).__name__}; or use cem or cma_es."
            )
        if head.state is not None and not recurrent:
            raise ValueError(
                f"{name} trains on shuffled steps, so it can't train a recurrent policy. Use an "
                f"nbr.{type(head).__name__} without state=, on stacked frames; or use ppo, cem or cma_es."
            )
        require_tensorflow_backend()
        self._trained_head = head

    @property
    def going(self) -> bool:
        """False once `total` is reached, time is up, or the callback has asked to stop."""
        if self.history.ending is Ending.RUNNING:
            if self.done >= self._total:
                self.history.ending = Ending.FINISHED
            elif self.done > self._done_before and time.monotonic() - self._began >= self._max_seconds:
                self.history.ending = Ending.OUT_OF_TIME
        return self.history.ending is Ending.RUNNING

    def collect(self, batch_size: int) -> nbr.Batch:
        """Collects the next batch from the pool.

        Args:
            batch_size: Transitions from all envs together. It is rounded up to a multiple of `num_envs`.

        Returns:
            The `Batch`. The last one is smaller if little of `total` is left.
        """
        return self._pool.collect(math.ceil(min(batch_size, self._total - self.done) / self._pool._core.columns))

    def evaluate(self, candidates: Any, **options: Any) -> np.ndarray:
        """Scores candidates on episodes that are drawn from `rng`.

        If the head has `normalize=`, that is first updated with one episode of the policy's own.

        Args:
            candidates: A row of flat weights for each candidate.
            **options: `episodes`, `max_steps` and `deterministic`, as in `pool.evaluate`.

        Returns:
            Each candidate's mean return.

        Raises:
            FloatingPointError: A return is NaN or infinite.
        """
        pool, seed = self._pool, int(self.rng.integers(2**31))
        self._evaluator.max_steps = options.get("max_steps")
        if pool.policy.normalize is not None:
            episode = pool.episodes(1, seed=seed, max_steps=options.get("max_steps"))[0]
            for each in episode.agents.values() or [episode]:
                pool.policy.normalize.update(each.observations)
        returns = pool.evaluate(candidates, seed=seed, **options)
        if not np.isfinite(returns).all():
            raise FloatingPointError("An episode's return is NaN or infinite, so it can't be ranked. Look at the env.")
        return returns

    def record(self, batch: nbr.Batch | None = None, /, **figures: Any) -> None:
        """Adds a row to the history and calls the callback. When they are due, it also evaluates, draws and saves.

        Args:
            batch: The batch that was trained on. Its steps count toward `total`, and its episodes give `mean_return`.
                Without a batch, the row counts for 1.
            **figures: Numbers for further columns, such as `loss=0.3`.

        Raises:
            RuntimeError: The callback left another head in the pool than the one that is being trained by gradients.
        """
        before, self.done = self.done, self.done + (1 if batch is None else int(batch.alive.sum()))
        row = {self.history.unit: self.done, "seconds": self._seconds_before + time.monotonic() - self._began}
        if batch is not None:
            self._recent.extend(batch.episode_returns.tolist())
            self._episodes += len(batch.episode_returns)
            self._evaluator.longest_episode = int(batch.episode_lengths.max(initial=self._evaluator.longest_episode))
            recent = batch.episode_returns if len(batch.episode_returns) > len(self._recent) else self._recent
            row |= {"episodes": self._episodes, "mean_return": float(np.mean(recent)) if len(recent) else math.nan}
        row |= {name: float(value) for name, value in figures.items()}
        self.history._rows.append(row)
        if self._evaluator.is_due(before, self.done):
            row["eval_return"] = self._evaluator.evaluate(self.history)
        if self._log is not None:
            self._log.write(row, self.done)
        if time.monotonic() >= self._next_frame_at:
            self._draw()
        if self._callback is not None:
            self._call_back(self._callback)
        if self._folder is not None and len(self.history) == 1:
            Encoder()(self.state, "run.state")  # This raises now if a save would later.
        if self._folder is not None and self._folder.is_due and self.going and (state := self._capture()):
            self._folder.write(state)

    def _call_back(self, callback: Callable[[History], Any]) -> None:
        head = self._trained_head
        log_std = getattr(head, "log_std", None)
        answer = callback(self.history)
        if isinstance(answer, bool | np.bool_) and answer:
            self.history.ending = Ending.CALLBACK
        if head is None or not self.going:
            return
        if self._pool.policy is not head:
            raise RuntimeError(
                f"The callback left another policy in the pool, so {self.history.name} would train one policy on the "
                "other's batches. Put the first one back before the callback returns; or change its attributes, such "
                "as policy.net; or return True and start a second run."
            )
        # If the callback set `log_std` to a number, that goes into the variable which the compiled step trains.
        if log_std is not None and hasattr(log_std, "assign") and not hasattr(head.log_std, "assign"):
            value = read_log_std(head.log_std)
            if value.size in (1, math.prod(log_std.shape)):
                log_std.assign(np.resize(value, log_std.shape).astype(log_std.numpy().dtype))
                head.log_std = log_std

    def _capture(self) -> RunState | None:
        """None if there is nothing worth going on from, which must not replace an earlier checkpoint."""
        head, history = self._trained_head or self._pool.policy, self.history
        try:
            policy = snapshots.capture(head, with_graphs=False)
            variables = self._resumer.values()
            refuse_nan(value for values in variables.values() for value in values)
        except (FloatingPointError, ValueError, TypeError, AttributeError):  # NaN, or a callback took the head away.
            return None
        return RunState(
            name=history.name,
            unit=history.unit,
            seed=self._seed,
            rows=[dict(row) for row in history],
            rng=dict(self.rng.bit_generator.state),
            recent_returns=list(self._recent),
            longest_episode=self._evaluator.longest_episode,
            policy=policy,
            best=None if history.best is None else history.best._saved,
            variables=variables,
            buffers=self._resumer.buffer_records(),
            state=self.state,
        )

    def __enter__(self) -> Self:
        if (earlier := self._resumer.earlier) is not None:
            # The generator is restored only now, so that it doesn't matter what the learner drew while setting up.
            self.rng.bit_generator.state, self._resumer.earlier = earlier.rng, None
            if self._resumer.is_from_checkpoint and self.done < self._total:
                # A new pool with the old seed would play the run's first episodes again.
                self._pool.reset(seed=int(np.random.SeedSequence([self._pool.seed, self.done]).generate_state(1)[0]))
            elif not self._resumer.is_from_checkpoint and self.done >= self._total:
                warn(
                    f"The resumed run has had {self.done:,} {earlier.unit} already, and the total counts from its "
                    "start, so there is nothing to do. Raise the total."
                )
        if self._log is not None:
            self._log.open()
        # The pool's own progress bar would flicker above the curve, or show up in spite of progress=False.
        self._pool_had_bar, self._pool._observer.progress = self._pool._observer.progress, False
        self._draw()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        self._pool._observer.progress = self._pool_had_bar
        is_interrupt = isinstance(error, KeyboardInterrupt)
        if error is not None:
            self.history.ending = Ending.INTERRUPTED if is_interrupt else Ending.FAILED
            vars(error)["history"] = self.history
        elif self.going:
            self.history.ending = Ending.FINISHED
        self.history._state = state = self._capture()
        try:
            if self._folder is not None and state is not None and self.done > self._done_before:
                self._folder.write(state)
        finally:
            if self._log is not None:
                self._log.close()
            if self._curve is not None:
                self._draw()
                self._curve.close()
        if is_interrupt:
            print(f"{self.history._summary()}. The policy keeps what it has learnt.", file=sys.stderr)
        return is_interrupt

    def _draw(self) -> None:
        history, self._next_frame_at = self.history, time.monotonic() + _SECONDS_PER_FRAME
        if self._curve is not None:
            mean = history[-1].get("mean_return", math.nan) if history else math.nan
            notes = [f"mean return {mean:.4g}"] * math.isfinite(mean)
            notes += [history.ending] * (history.ending not in (Ending.RUNNING, Ending.FINISHED))
            self._curve.update(
                history[history.unit],
                history._returns(),
                done=min(self.done, self._total),
                total=self._total,
                note=", ".join(notes),
            )
            history._drawn_in = self._curve.run_id
