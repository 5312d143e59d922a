"""What every learner needs besides its algorithm: checks, a seed, a budget, a curve, a clean stop."""

import contextlib
import dataclasses
import math
import os
import zlib
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

import numpy as np

import nbrollout as nbr
from nbrollout.core import validation
from nbrollout.core.spaces import all_finite, has_nan, leaves_of
from nbrollout.errors import warn
from nbrollout.learn.parts.critics import check_critics
from nbrollout.learn.parts.replay_buffer import ReplayBuffer
from nbrollout.learn.run import callbacks, earlier_runs, scores, shaping
from nbrollout.learn.run.checkpoints import CheckpointFolder, RunState
from nbrollout.learn.run.evaluation import Evaluator
from nbrollout.learn.run.head_restoring import holds_nan
from nbrollout.learn.run.history import Ending, History, make_plain
from nbrollout.learn.run.host import this_thread
from nbrollout.learn.run.reporting import Reporter
from nbrollout.learn.run.requirements import check_gradients, check_pool
from nbrollout.learn.run.resuming import Resumer
from nbrollout.learn.run.settings import check as check_setting
from nbrollout.learn.run.settings import read_schedule
from nbrollout.learn.run.spilling import spilled
from nbrollout.platform import interrupts, tracebacks
from nbrollout.policy.heads.base import Head
from nbrollout.policy.heads.settings import plain
from nbrollout.policy.keeping import snapshots
from nbrollout.policy.keeping.frozen import FrozenPolicy

_MAX_EMPTY_BATCHES = 1000


class Run:
    """One training run, for writing a learner of your own. It does its work inside its `with` block.

    Stop saves the run and then raises `KeyboardInterrupt`. The history is then `pool.partial`, as it is after an error.

    Args:
        name: The learner's name, for the curve and for errors.
        pool: A pool whose policy is a head.
        total: The budget, counted in `unit`.
        unit: "steps" if each row records a batch. Otherwise a name for what the rows count, such as "generations".
        seed: Seeds `rng`. By default it follows from `pool.seed` and the starting weights.
        max_seconds: Stop after the first row that is recorded past this time.
        callback: Called with the history after each row. It may return True to stop the run.
        progress: Whether to draw the learning curve while training.
        resume: The history or the checkpoint folder of an earlier run, to go on with under the present settings.
            `total` then counts from the start of that run.
        checkpoint: A folder in which the run saves itself, about every minute and when it ends. The same call goes on
            from there, also in a new kernel. One with other settings, envs or networks is refused.
        eval_every: Play deterministic episodes after every so many of `unit`, for the column `eval_return` and for
            `history.best`.
        eval_episodes: How many episodes each of those evaluations plays.
        eval_env: The env to evaluate on, in any form that a pool takes. By default it is the pool's envs as they were
            when the run began.
        tensorboard: A folder in which to log every column for TensorBoard.
        rewards: A function from a `Batch` to the rewards to learn from, which `collect` puts in the batch.

    Attributes:
        rng: A NumPy generator for all of the learner's own draws.
        done: How much of `total` has been recorded.
        history: The `History` so far.
        state: A dict for the learner's arrays, numbers, and lists and dicts of them. `resume=` and `checkpoint=` fill
            it with what the earlier run left in it. For networks and optimizers, see `keep`.

    Raises:
        TypeError: `pool` is not a pool, its policy is not a head, or `callback` can't be called.
        RuntimeError: Another learner is training the pool, or its network, in the background.
        ValueError: The network has no trainable weights, or a number is out of range; the run to go on with is
            another learner's, or has a policy of another shape; or another run is using the folder. A checkpoint of
            another experiment is refused by the first `keep` or by `with`, when the settings are known.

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
        resume: History | str | os.PathLike[str] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        eval_every: int | None = None,
        eval_episodes: int = 10,
        eval_env: Any = None,
        tensorboard: str | os.PathLike[str] | None = None,
        rewards: Callable[[nbr.Batch], Any] | None = None,
    ) -> None:
        check_pool(name, pool)
        pool.training.refuse_second_learner(name)
        if not (callback is None or callable(callback)):
            raise TypeError(f"callback must be a function of the history, not {callback!r:.80}.")
        if not (rewards is None or callable(rewards)):
            raise TypeError(f"rewards must be a function of a batch, such as lambda b: b.rewards; not {rewards!r:.80}.")
        weights = pool.policy.get_flat()
        if not len(weights):
            raise ValueError(f"The policy's network has no trainable weights, so {name} has nothing to train.")
        self._seed = None if seed is None else validation.count("seed", seed, least=0)
        # The default seed includes the weights, so that a run which carries on from another doesn't repeat its draws.
        self.rng = np.random.default_rng([pool.seed, zlib.crc32(weights.tobytes())] if seed is None else self._seed)
        self._host = this_thread.host
        self.done = 0
        self.state: dict[str, Any] = {}
        self._total = validation.count("total_steps" if unit == "steps" else unit, total)
        self.history = self._host.new_history(name, unit)
        self._pool = pool
        self._callback = callback
        self._rewards = rewards
        self._max_seconds = validation.seconds("max_seconds", max_seconds) or math.inf
        self._recent = scores.RecentScores(pool.training.columns)
        self._candidates_columns: dict[str, float] = {}
        """What the latest `evaluate` adds to the next row."""
        self._scheduled_columns: dict[str, float] = {}
        """What `setting` has read for the next row."""
        self._head: Head = pool.policy
        self._is_trained_by_gradients = False
        self._evaluator = Evaluator(pool, eval_every, eval_episodes, eval_env)
        self._reporter = Reporter(self.history, self._total, self._host, progress=progress, tensorboard=tensorboard)
        self._folder = None if checkpoint is None else CheckpointFolder(checkpoint)
        self._earlier = earlier_runs.find(self.history, self._seed, resume, self._folder)
        self._resumer = Resumer(pool, self._seed, self._total, self._earlier)
        self._resumer.note_settings({"rewards": rewards})
        self._seconds_before = 0.0
        if self._earlier is not None:
            self._go_on_from(self._earlier.state)
        self._began = self._host.seconds()
        self._done_before = self.done
        self._cleanups = contextlib.ExitStack()

    def _go_on_from(self, earlier: RunState) -> None:
        last = earlier.rows[-1] if earlier.rows else {}
        self.history._rows = [dict(row) for row in earlier.rows]
        self.history.best = None if earlier.best is None else FrozenPolicy(earlier.best)
        self.state = earlier.state
        self.done = earlier.done
        self._seconds_before = last.get("seconds", 0.0)
        self._recent.restore(earlier.recent_returns, earlier.recent_successes, last)
        self._evaluator.restore(earlier)

    def keep(self, **things: Any) -> None:
        """Has `resume=` and `checkpoint=` cover these. If the run goes on from another, they get its values now.

        The policy is kept without being named. Naming a keyword again replaces what is kept, and restores nothing.

        Args:
            **things: Networks, optimizers, PyTorch's schedulers, TensorFlow's and Keras's generators, variables,
                tensors and NumPy arrays, or lists and dicts of them, which must be changed in place; or a
                `ReplayBuffer`. A Keras optimizer must be built, and keeps its present learning rate. A PyTorch one
                brings along all that it trains.

        Raises:
            TypeError: One of them is something else.
            ValueError: One isn't built yet, or has another shape than in the earlier run; a replay buffer can't fit
                in memory; or the checkpoint is from another experiment.
        """
        self._keep(things, restores=True)

    def _keep(self, things: dict[str, Any], *, restores: bool) -> None:
        with self._resumer.undoing_after_errors():
            for thing in things.values():
                if isinstance(thing, ReplayBuffer):
                    thing._check_room(self._pool.training.transition_bytes)
                    shaping.check_buffer(self._rewards, thing)
            self._resumer.keep(things, restores=restores)

    def check(self, **settings: Any) -> None:
        """Checks settings as the built-in learners check theirs, and makes them part of the experiment.

        A checkpoint then refuses a call in which one of them has another value.

        Args:
            **settings: Values by name, such as `gamma=0.99`. Under a name that no built-in learner has, any value
                passes.

        Raises:
            TypeError, ValueError: A value has the wrong type, or is out of range.
        """
        with self._resumer.undoing_after_errors():
            for name, value in settings.items():
                check_setting(name, value)
            if settings.get("critics"):
                check_critics(self._pool, settings["critics"])
        self._resumer.note_settings(settings)

    def setting(self, name: str, value: float | Callable[[Any], Any], *, gradient_steps: int | None = None) -> float:
        """Gives the value, for this update, of a setting that may be a schedule. A schedule's becomes a column.

        Args:
            name: The setting's name, for the column and for errors.
            value: A number; or a function of the share of the run that is left, from 1 to 0; or a Keras schedule.
            gradient_steps: How many steps the optimizer has taken, which is what a Keras schedule gets.

        Returns:
            The number.

        Raises:
            TypeError, ValueError: The schedule gave no number, or NaN, infinity or a negative learning rate.
        """
        if not callable(value):
            return value
        number = read_schedule(name, value, self.left, gradient_steps)
        self._scheduled_columns[name] = number
        return number

    def require_gradients(self, *heads: type, recurrent: bool = False, tensorflow: bool = False) -> None:
        """Checks that the policy can be trained by gradients.

        Args:
            *heads: The classes of head that the learner can train.
            recurrent: Whether it can train a head that has `state=`.
            tensorflow: Whether it is written in TensorFlow, so that a PyTorch network is refused too.

        Raises:
            TypeError: The policy has another head, or a network that gives no gradients.
            ValueError: The policy is recurrent, or Keras runs on another backend than TensorFlow.
        """
        with self._resumer.undoing_after_errors():
            check_gradients(self.history.name, self._pool, heads, recurrent=recurrent, tensorflow=tensorflow)
        self._head = self._pool.policy
        self._is_trained_by_gradients = True

    @property
    def left(self) -> float:
        """The share of `total` that is still to be done, from 1 to 0."""
        return max(0.0, 1 - self.done / self._total)

    @property
    def going(self) -> bool:
        """False once `total` is reached, time is up, or the callback has asked to stop."""
        if self.history.ending is Ending.RUNNING:
            if self.done >= self._total:
                self.history.ending = Ending.FINISHED
            elif self.done > self._done_before and self._host.seconds() - self._began >= self._max_seconds:
                self.history.ending = Ending.OUT_OF_TIME
        return self.history.ending is Ending.RUNNING

    def collect(self, batch_size: int) -> nbr.Batch:
        """Collects the next batch from the pool.

        Args:
            batch_size: Transitions from all envs together. It is rounded up to a multiple of `num_envs`.

        Returns:
            The `Batch`. The last one is smaller if little of `total` is left. With `rewards=`, it has that function's
            rewards, and the env's in `extras["env_rewards"]`.

        Raises:
            FloatingPointError: A reward is NaN or infinite.
            ValueError: `rewards=` gave something other than a number for each step and env.
            RuntimeError: The games keep ending before the learner has a turn.
        """
        columns = self._pool.training.columns
        steps = math.ceil(min(batch_size, self._total - self.done) / columns)
        self._recent.share_of_batch = steps / math.ceil(batch_size / columns)
        for _ in range(_MAX_EMPTY_BATCHES):
            with self._host.whole():
                batch = self._pool.collect(steps)
            if not all_finite(batch.rewards):
                raise FloatingPointError("There is NaN or infinity in rewards, so nothing was trained on this batch.")
            if batch.alive.any():
                if self._rewards is not None:
                    with self._host.calling_back():
                        shaping.replace_rewards(self._rewards, batch)
                return batch
            # These games all ended before the learner's turn. There is nothing to learn from, but their scores count.
            self._recent.add(batch._scores.returns, batch._scores.successes)
        raise RuntimeError(
            f"In {_MAX_EMPTY_BATCHES:,} batches in a row, every game ended before the learner had a turn. Give it "
            "another seat= or opponent."
        )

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
        pool = self._pool
        seed = int(self.rng.integers(2**31))
        self._evaluator.max_steps = options.get("max_steps")
        if pool.policy.normalize is not None:
            episode = pool.episodes(1, seed=seed, max_steps=options.get("max_steps"))[0]
            for each in episode.agents.values() or [episode]:
                pool.policy.normalize.update(each.observations)
        with self._host.whole():
            found = pool.training.score(candidates, seed=seed, **options)
        returns = found.returns.mean(1)
        if self._candidates_columns or scores.has_successes(found.successes):
            self._candidates_columns = {"success_rate": scores.success_rate(found.successes)}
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
        before = self.done
        self.done += 1 if batch is None else int(batch.alive.sum())
        row = {self.history.unit: self.done, "seconds": self._seconds_before + self._host.seconds() - self._began}
        if batch is not None:
            games = batch._scores
            row |= self._recent.add(games.returns, games.successes)
            self._evaluator.longest_episode = int(games.lengths.max(initial=self._evaluator.longest_episode))
        else:
            row |= self._candidates_columns
        row |= self._scheduled_columns
        self._scheduled_columns = {}
        row |= {name: float(plain(value)) for name, value in figures.items()}
        self.history._rows.append(row)
        try:
            if self._evaluator.is_due(before, self.done):
                row |= self._evaluator.evaluate(self.history)
            if self._callback is not None:
                self._call_back(self._callback, batch)
        finally:
            self._reporter.report(self.done)
        if batch is None:  # A search's own weights reach no worker, whereas the next batch publishes any others.
            self._pool.training.publish_policy()
        if self._folder is not None and self._folder.is_due and self.going:
            state = self._capture()
            if state is not None:
                self._folder.write(state)
        if self.going:
            self._host.rest(self._reporter.pausing(self.done))

    def _call_back(self, callback: Callable[[History], Any], batch: nbr.Batch | None) -> None:
        variables = self._head._trainable_variables()
        with self._host.calling_back():
            if callbacks.asks_to_stop(callback, self.history, batch):
                self.history.ending = Ending.CALLBACK
        policy = self._pool.policy
        if not self._is_trained_by_gradients:
            # A search reads the pool's policy anew for each generation, so it can go on with another head.
            if isinstance(policy, Head):
                self._head = policy
        elif self.going:
            callbacks.refuse_another_policy(self.history.name, self._head, policy)
            callbacks.keep_settings_in(variables, self._head)

    def _capture(self, *, has_met_nan: bool = False) -> RunState | None:
        """None if NaN has spoilt the run, which must then not replace an earlier checkpoint."""
        history = self.history
        kept = self._resumer.kept
        # The learner's own arrays and numbers may hold NaN on purpose, so that counts only if NaN ended the run.
        own = [each for each in leaves_of([kept.things, self.state]) if isinstance(each, float | np.ndarray)]
        if holds_nan(self._head) or kept.has_nan_in_variables():
            return None
        if has_met_nan and any(has_nan(np.asarray(each)) for each in own):
            return None
        for row in history:
            make_plain(row)
        return RunState(
            name=history.name,
            unit=history.unit,
            seed=self._seed,
            rows=[dict(row) for row in history],
            rng=dict(self.rng.bit_generator.state),
            recent_returns=list(self._recent.returns),
            recent_successes=list(self._recent.successes),
            longest_episode=self._evaluator.longest_episode,
            policy=snapshots.capture(self._head, with_graphs=False),
            best=None if history.best is None else history.best._saved,
            best_score=self._evaluator.best_score,
            best_stage=self._evaluator.best_stage,
            variables=self._resumer.unclaimed_variables | kept.values(),
            buffers=self._resumer.unclaimed_buffers | kept.buffer_records(),
            state=self.state,
            surroundings=self._resumer.surroundings(self._head),
        )

    def __enter__(self) -> Self:
        with self._resumer.undoing_after_errors(), contextlib.ExitStack() as cleanups:
            cleanups.enter_context(self._pool.training.claim(self.history.name))
            cleanups.enter_context(self._host.running())
            if self._folder is not None:
                self._folder.claim()
                cleanups.callback(self._folder.release)
            self._resumer.begin()
            self._evaluator.open(self._resumer.starting_changes)
            cleanups.callback(self._evaluator.close)
            if self._earlier is not None:
                self._begin_after(self._earlier)
                self._earlier = None
            self._reporter.open(self.done)
            self._cleanups = cleanups.pop_all()
        return self

    def _begin_after(self, earlier: earlier_runs.EarlierRun) -> None:
        # The generator is restored only now, so that it doesn't matter what the learner drew while setting up.
        self.rng.bit_generator.state = earlier.state.rng
        if earlier.is_deliberate and self.done >= self._total:
            warn(
                f"The resumed run has had {self.done:,} {self.history.unit} already, and the total counts from its "
                "start, so there is nothing to do. Raise the total."
            )

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, SystemError) and isinstance(error.__cause__, KeyboardInterrupt):
            # TensorFlow's native code overlooks a Stop that comes while it converts an array.
            self.__exit__(kind, error.__cause__, traceback)
            raise error.__cause__ from None
        history = self.history
        has_ended_in_nan = error is None and holds_nan(self._head)
        if has_ended_in_nan:
            error = FloatingPointError("The last update left NaN in the weights. Lower the learning rate.")
        if error is not None:
            history.ending = Ending.INTERRUPTED if isinstance(error, KeyboardInterrupt) else Ending.FAILED
            vars(error)["history"] = history
            self._pool.training.leave_unfinished(history)
        elif self.going:
            history.ending = Ending.FINISHED
        try:
            with self._cleanups, interrupts.put_off():
                is_saved = self._save(has_met_nan=isinstance(error, FloatingPointError))
                self._pool.training.publish_policy()
        finally:
            self._reporter.close(self.done)
        if isinstance(error, KeyboardInterrupt):
            place = f"It is saved in {self._folder.name!r}, and its" if self._folder and is_saved else "Its"
            tracebacks.show_as_one_line(error, f"{history._summary()}. {place} history is pool.partial.")
        if has_ended_in_nan and error is not None:
            raise error

    def _save(self, *, has_met_nan: bool) -> bool:
        """Keeps what `resume=` needs in the history, and writes the checkpoint. True if that is up to date."""
        state = self._capture(has_met_nan=has_met_nan)
        is_saved = False
        try:
            if self._folder is not None and state is not None and state.rows:
                is_saved = self._folder.write(state) if self._has_news_for(self._folder) else True
        finally:
            if state is not None:
                large = spilled({"variables": state.variables, "buffers": state.buffers})
                self.history._state = dataclasses.replace(state, **large)
            if self.history:
                self._resumer.leave_note(self._head, self.history, state, is_expendable=is_saved or state is None)
        return is_saved

    def _has_news_for(self, folder: CheckpointFolder) -> bool:
        return self.done > self._done_before or not folder.path.exists()
