"""`MultiAgent`, which marks a PettingZoo parallel env in the notebook, and its adapter in a worker."""

from collections.abc import Callable
from typing import Any

from nbrollout.envs import foreign


class MultiAgent:
    """Tells a pool that its env is a PettingZoo parallel env, whose agents all share the pool's policy.

    `num_envs` then counts games. A batch has a column for each agent of each game, which `batch.agents` names, and
    `batch.alive` is false in the rows of an agent that is out. All agents must have the same spaces.

    Args:
        make: A function that returns the parallel env, such as `simple_spread_v4.parallel_env`.

    Raises:
        TypeError: `make` is not callable, or is a turn-based game or an ordinary env.

    Example:
        >>> from mpe2 import simple_spread_v4
        >>> with nbr.RolloutPool(nbr.MultiAgent(simple_spread_v4.parallel_env), num_envs=2) as pool:
        ...     batch = pool.collect(10)
        >>> batch.rewards.shape, batch.agents[:3]
        ((10, 6), ('agent_0', 'agent_1', 'agent_2'))
    """

    def __init__(self, make: Callable[..., Any]) -> None:
        self.make = foreign.game_factory(make, "MultiAgent")

    def __repr__(self) -> str:
        return f"MultiAgent({foreign.game_name(self.make)})"


class ParallelGame:
    """A parallel env with the attributes by which a worker handles any env. Its spaces are those of one agent."""

    def __init__(self, env: Any) -> None:
        foreign.check_game(env, "MultiAgent")
        self.env, self.agents = env, tuple(env.possible_agents)
        self.observation_space, self.action_space = foreign.common_spaces(env, self.agents, "share the policy")
        self.metadata, self.render_mode = getattr(env, "metadata", {}), getattr(env, "render_mode", None)
        self.reset, self.step = env.reset, env.step

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()
