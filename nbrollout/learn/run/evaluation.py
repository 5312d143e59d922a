"""Evaluates the policy during a run, on envs that don't change, and keeps the best one."""

import math
from collections.abc import Sequence
from typing import Any

from nbrollout.core import validation
from nbrollout.data.scores import Scores
from nbrollout.learn.run import env_changes, experiment, scores
from nbrollout.learn.run.checkpoints import RunState
from nbrollout.learn.run.env_changes import SavedChange
from nbrollout.learn.run.history import History
from nbrollout.policy.keeping import snapshots
from nbrollout.policy.keeping.frozen import FrozenPolicy
from nbrollout.pool import RolloutPool
from nbrollout.pool.evaluation_task import EvaluationTask
from nbrollout.serialization.describing import Description, is_alike

SEED = 2_000_000_011
"""All runs meet the same episodes, so that they can be compared. A user's own test is unlikely to meet them."""
_MIN_STEP_LIMIT = 10_000


class Evaluator:
    """A learner's `eval_every=`, `eval_episodes=` and `eval_env=`."""

    def __init__(self, pool: RolloutPool, every: int | None, episodes: int, env: Any) -> None:
        self._pool = pool
        self._every = None if every is None else validation.count("eval_every", every)
        self._episodes = validation.count("eval_episodes", episodes)
        if env is not None and every is None:
            raise ValueError("eval_env= is played after every eval_every= steps or generations, so give that too.")
        self._env = env
        self._task: EvaluationTask | None = None
        self._first_stage: Description = {}
        self.longest_episode = 0
        """Of those seen in training."""
        self.max_steps: int | None = None
        """The limit that the learner puts on its own episodes, if it has one."""
        self.best_score = -math.inf
        self.best_stage: Description | None = None
        """The envs on which `best_score` was reached."""

    def restore(self, earlier: RunState) -> None:
        self.longest_episode = earlier.longest_episode
        self.best_score = earlier.best_score
        self.best_stage = earlier.best_stage

    def open(self, starting_changes: Sequence[SavedChange]) -> None:
        if self._every is not None:
            changes = tuple(change.for_envs(self._pool.num_envs) for change in starting_changes)
            self._task = self._pool.training.evaluation_task(self._env, changes if self._env is None else ())
            self._first_stage = self._stage(starting_changes)

    def close(self) -> None:
        if self._task is not None:
            self._task.close()
            self._task = None

    def is_due(self, before: int, after: int) -> bool:
        return self._every is not None and after // self._every > before // self._every

    def evaluate(self, history: History) -> dict[str, float]:
        """The columns for the likeliest actions. Unless an earlier policy did better, this one becomes the best."""
        found = self._play(self._task)
        columns = {"eval_return": float(found.returns.mean())}
        is_known = "eval_success_rate" in history.columns or (self._env is None and "success_rate" in history[-1])
        if is_known or scores.has_successes(found.successes):
            columns["eval_success_rate"] = scores.success_rate(found.successes)

        # The best policy of a curriculum is the best at its present level, and not at the easy one that it began with.
        stage = self._stage(env_changes.changes_of(self._pool))
        score = columns["eval_return"] if is_alike(stage, self._first_stage) else float(self._play(None).returns.mean())
        is_same_stage = self.best_stage is None or is_alike(stage, self.best_stage)
        if math.isfinite(score) and (score >= self.best_score or not is_same_stage):
            history.best = FrozenPolicy(snapshots.capture(self._pool.policy))
            self.best_score = score
            self.best_stage = stage
        return columns

    def _play(self, task: EvaluationTask | None) -> Scores:
        """Without a task, it plays copies of the training envs as they are now."""
        # Without sampling, a poor policy can walk into a wall forever in an env that has no time limit.
        limit = self.max_steps or max(_MIN_STEP_LIMIT, 2 * self.longest_episode)
        weights = self._pool.policy.get_flat()[None]
        return self._pool.training.score(
            weights, episodes=self._episodes, seed=SEED, max_steps=limit, deterministic=True, task=task
        )

    def _stage(self, changes: Sequence[SavedChange]) -> Description:
        """What policies are ranked on: `eval_env`, or else the training envs with these changes."""
        envs = self._pool.training.envs if self._task is None else self._task.envs
        changes = changes if self._env is None else []
        counts = {"eval_episodes": str(self._episodes), "changes": " ".join(sorted({each.path for each in changes}))}
        return experiment.describe_envs(envs) | experiment.describe_changes(changes) | counts
