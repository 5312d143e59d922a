"""`EvaluationTask`: envs on which a run scores its policy, whatever is done to the training envs."""

from collections.abc import Sequence
from typing import Any

from gymnasium import spaces

from nbrollout.core.spaces import FlatSpace
from nbrollout.envs import api_checks
from nbrollout.envs.changes import EnvChange
from nbrollout.envs.factories import PackedEnvs
from nbrollout.envs.group import EnvDescription
from nbrollout.envs.running_statistics import OBSERVATIONS
from nbrollout.errors import WorkerError
from nbrollout.pool.core import PoolCore
from nbrollout.rollout import tasks
from nbrollout.rollout.worker_state import EnvRecipe


class EvaluationTask:
    """The envs `env`; or, if that is None, the pool's own with exactly these `changes`. Workers make copies of them."""

    def __init__(self, core: PoolCore, env: Any, changes: Sequence[EnvChange]) -> None:
        self._core = core
        if env is None:
            self.envs = core.envs
        elif isinstance(env, list | tuple) and not env:
            raise ValueError("eval_env is an empty list. Give at least one env.")
        else:
            count = len(env) if isinstance(env, list | tuple) else core.envs.count
            self.envs = PackedEnvs(env, count, name="eval_env", for_pool=True)
        self._changes = tuple(changes) if env is None else ()
        factories = dict(enumerate(self.envs.factories))
        recipe = EnvRecipe(factories, self.envs.factory_ids, self.envs.is_batched, self._changes)
        self._setup = tasks.SetEvaluationEnvs(recipe, are_the_pools=env is None)
        if env is not None:
            try:
                core.call("evaluate", self._check)
            except BaseException:
                self.close()
                raise

    def activate(self) -> bool:
        """Has the workers get these envs with their next task. It returns False if the pool's own are the same."""
        if self.envs is self._core.envs and self._changes == self._core.sync.log.changes:
            return False
        self._core.sync.evaluation_envs = self._setup
        return True

    def close(self) -> None:
        """Each worker closes its copies before its next task, so this needs no worker that is free or even alive."""
        if self._core.sync.evaluation_envs is self._setup:
            self._core.sync.evaluation_envs = None

    def _check(self) -> None:
        self.activate()
        try:
            (descriptions,) = self._core.supervisor.run({0: tasks.DescribeEvaluationEnvs()})
        except WorkerError as error:
            error.add_note("This happened in eval_env.")
            raise
        for description in descriptions:
            self._check_one(description)

    def _check_one(self, env: EnvDescription) -> None:
        core = self._core
        observations, actions = core.flat_spaces
        wrapper = core.statistics.observation_wrapper
        is_normalised = any(kind == OBSERVATIONS for _, kind in env.statistics_wrappers)
        if wrapper and not is_normalised:
            raise ValueError(f"The pool's envs are wrapped in {wrapper}, and eval_env isn't. Wrap it in the same way.")
        if is_normalised and not wrapper:
            raise ValueError("eval_env normalises its observations, and the pool's envs don't. Wrap both alike.")
        if not _reads_alike(observations, FlatSpace(env.observation_space)):
            raise ValueError(
                f"eval_env has the observation space {env.observation_space}, and the pool's envs have "
                f"{observations.space}. Give it the same wrappers, so that the policy can read it."
            )
        if api_checks.first_different([actions.space, env.action_space]) is not None:
            raise ValueError(
                f"eval_env has the action space {env.action_space}, and the pool's envs have {actions.space}. "
                "They must be the same."
            )
        if env.agents != core.agents:
            raise ValueError(
                f"eval_env has the agents {list(env.agents)}, and the pool's envs have {list(core.agents)}. "
                "They must be the same."
            )


def _reads_alike(ours: FlatSpace, theirs: FlatSpace) -> bool:
    """A Box's bounds may differ, as they do for a larger level of the same task."""
    if [leaf.path for leaf in ours.leaves] != [leaf.path for leaf in theirs.leaves]:
        return False
    for one, other in zip(ours.leaves, theirs.leaves):
        if isinstance(one.space, spaces.Box) and isinstance(other.space, spaces.Box):
            if one.shape != other.shape or one.dtype.kind != other.dtype.kind:
                return False
        elif not (one.is_ragged and other.is_ragged) and one.space != other.space:
            return False
    return True
