"""`MultiAgent`, which marks a PettingZoo parallel env, and the adapter through which a worker steps one."""

from collections.abc import Callable
from typing import Any

from nbrollout.envs import foreign

NO_TURN = "no_turn"
"""The key in the infos of a `TurnBased` game that was over before the learner's first turn."""


class MultiAgent:
    """Tells a pool that its env is a PettingZoo parallel env, whose agents all share the pool's policy.

    `num_envs` then counts games. A batch has a column for each agent of each game, which `batch.agents` names, and
    `batch.alive` is false in the rows of an agent that is out. All agents must have the same spaces.

    Args:
        make: The game's id in PettingZoo, such as "mpe/simple_spread_v4", or a function that returns the parallel env.

    Raises:
        TypeError: `make` is neither an id nor a function, or is a turn-based game or an ordinary env.
        ValueError: No game has this id.

    Example:
        >>> with nbr.RolloutPool(nbr.MultiAgent("mpe/simple_spread_v4"), num_envs=2) as pool:
        ...     batch = pool.collect(10)
        >>> batch.rewards.shape, batch.agents[:3]
        ((10, 6), ('agent_0', 'agent_1', 'agent_2'))
    """

    def __init__(self, make: str | Callable[..., Any]) -> None:
        self.make = foreign.game_factory(make, "MultiAgent")

    def __repr__(self) -> str:
        return f"MultiAgent({foreign.game_name(self.make) or getattr(self.make, '__name__', '...')})"


class ParallelGame:
    """A parallel env with the attributes by which a worker handles any env. Its spaces are those of one agent."""

    def __init__(self, env: Any) -> None:
        foreign.ready_game(env, "MultiAgent")
        self.env = env
        self.agents = tuple(env.possible_agents)
        self.observation_space, self.action_space = foreign.common_spaces(env, self.agents, "share the policy")
        self.metadata = getattr(env, "metadata", {})
        self.render_mode = getattr(env, "render_mode", None)
        self.reset = env.reset
        self.step = env.step
        self.seems_to_pay_late: bool | None = None
        """Whether a trial game had rewards for agents that had left. It is None until the answer is needed."""

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()
