"""Parallel reinforcement-learning rollouts from a notebook. Start with `RolloutPool`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from nbrollout.data.advantages import gae
    from nbrollout.data.batch import Batch
    from nbrollout.data.episode import Episode
    from nbrollout.data.episodes import Episodes
    from nbrollout.engines.numpy_mlp import NumpyMLP
    from nbrollout.envs.compiled.base import CompiledEnv
    from nbrollout.envs.compiled.builtin import compiled
    from nbrollout.envs.factories import Batched
    from nbrollout.envs.multi_agent import MultiAgent
    from nbrollout.envs.turn_based import TurnBased
    from nbrollout.errors import TransferError, WorkerDied, WorkerError, WorkerTimeout, WorkerWarning
    from nbrollout.executor import Executor
    from nbrollout.judging.tournament import tournament
    from nbrollout.playing.game import play
    from nbrollout.policy.acting.functions import Unbatched
    from nbrollout.policy.acting.masks import Random
    from nbrollout.policy.heads.categorical import Categorical
    from nbrollout.policy.heads.deterministic import Deterministic
    from nbrollout.policy.heads.epsilon_greedy import EpsilonGreedy
    from nbrollout.policy.heads.gaussian import Gaussian
    from nbrollout.policy.heads.hybrid import Hybrid
    from nbrollout.policy.heads.squashed_gaussian import SquashedGaussian
    from nbrollout.policy.keeping.frozen import FrozenPolicy, load_policy
    from nbrollout.policy.normalization import RunningNorm
    from nbrollout.pool.pool import RolloutPool
    from nbrollout.runtime.backends import warm_up
    from nbrollout.vector.gymnasium_env import ParallelVectorEnv, make_vec

__all__ = [
    "Batch",
    "Batched",
    "Categorical",
    "CompiledEnv",
    "Deterministic",
    "Episode",
    "Episodes",
    "EpsilonGreedy",
    "Executor",
    "FrozenPolicy",
    "Gaussian",
    "Hybrid",
    "MultiAgent",
    "NumpyMLP",
    "ParallelVectorEnv",
    "Random",
    "RolloutPool",
    "RunningNorm",
    "SquashedGaussian",
    "TransferError",
    "TurnBased",
    "Unbatched",
    "WorkerDied",
    "WorkerError",
    "WorkerTimeout",
    "WorkerWarning",
    "compiled",
    "gae",
    "load_policy",
    "make_vec",
    "play",
    "tournament",
    "warm_up",
]

# Every worker imports this file on its way to the entry point, so a name is loaded only when it is asked for.
_MODULES = {
    "errors": ["TransferError", "WorkerDied", "WorkerError", "WorkerTimeout", "WorkerWarning"],
    "executor": ["Executor"],
    "judging.tournament": ["tournament"],
    "playing.game": ["play"],
    "policy.acting.functions": ["Unbatched"],
    "policy.keeping.frozen": ["FrozenPolicy", "load_policy"],
    "policy.heads.categorical": ["Categorical"],
    "policy.heads.deterministic": ["Deterministic"],
    "policy.heads.epsilon_greedy": ["EpsilonGreedy"],
    "policy.heads.gaussian": ["Gaussian"],
    "policy.heads.hybrid": ["Hybrid"],
    "policy.heads.squashed_gaussian": ["SquashedGaussian"],
    "engines.numpy_mlp": ["NumpyMLP"],
    "policy.normalization": ["RunningNorm"],
    "pool.pool": ["RolloutPool"],
    "data.advantages": ["gae"],
    "data.batch": ["Batch"],
    "data.episode": ["Episode"],
    "data.episodes": ["Episodes"],
    "envs.compiled.base": ["CompiledEnv"],
    "envs.compiled.builtin": ["compiled"],
    "envs.factories": ["Batched"],
    "envs.multi_agent": ["MultiAgent"],
    "envs.turn_based": ["TurnBased"],
    "policy.acting.masks": ["Random"],
    "runtime.backends": ["warm_up"],
    "vector.gymnasium_env": ["ParallelVectorEnv", "make_vec"],
}


def __getattr__(name: str) -> Any:
    if name in ("learn", "sb3"):
        return import_module(f"{__name__}.{name}")
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = value = getattr(import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "learn", "__version__"]
