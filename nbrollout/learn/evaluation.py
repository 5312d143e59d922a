"""Evaluates the policy now and then during a run, and keeps the best one, in the notebook."""

import math
from typing import Any

from nbrollout import validation
from nbrollout.errors import WarnOnce
from nbrollout.learn.history import History
from nbrollout.policy import snapshots
from nbrollout.policy.frozen import FrozenPolicy

SEED = 2_000_000_011
"""All runs meet the same episodes, so that they can be compared. A user's own test is unlikely to meet them."""
_MIN_STEP_LIMIT = 10_000


class Evaluator:
    """A learner's `eval_every=` and `eval_episodes=`."""

    def __init__(self, pool: Any, every: int | None, episodes: int) -> None:
        self._pool = pool
        self._every = None if every is None else validation.count("eval_every", every)
        self._episodes = validation.count("eval_episodes", episodes)
        self._warn_once = WarnOnce()
        self.longest_episode = 0
        """Of those seen in training."""
        self.max_steps: int | None = None
        """The limit that the learner puts on its own episodes, if it has one."""

    def is_due(self, before: int, after: int) -> bool:
        return self._every is not None and after // self._every > before // self._every

    def evaluate(self, history: History) -> float:
        """The mean return of the likeliest actions. If no row has a higher one, the policy becomes `history.best`."""
        # Without sampling, a poor policy can walk into a wall forever in an env that has no time limit.
        limit = self.max_steps or max(_MIN_STEP_LIMIT, 2 * self.longest_episode)
        weights = self._pool.policy.get_flat()[None]
        score = float(
            self._pool.evaluate(weights, episodes=self._episodes, seed=SEED, max_steps=limit, deterministic=True)[0]
        )
        if math.isfinite(score) and not any(row.get("eval_return", -math.inf) > score for row in history):
            saved = snapshots.capture(self._pool.policy)
            history.best = None if saved.actor.graph is None else FrozenPolicy(saved)
            if history.best is None:
                self._warn_once(
                    f"history.best stays None, because LiteRT can't run the network: {saved.actor.litert_fault}. "
                    'To keep the best weights, call policy.save in a callback when "eval_return" is at its highest.'
                )
        return score
