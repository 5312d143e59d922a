"""`MultiAgent`, which marks a PettingZoo parallel env, and the adapter through which a worker steps one."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from nbrollout.envs import foreign

NO_TURN = "no_turn"
"""The key in the infos of a `TurnBased` game that was over before the learner's first turn."""


class MultiAgent:
    """Tells a pool that its env is a PettingZoo parallel env, in which the pool's policy plays all agents or a team.

    `num_envs` then counts games. A batch has a column for each of the policy's agents in each game, which
    `batch.agents` names, and `batch.alive` is false in the rows of an agent that is out. Those agents must have the
    same spaces. To train two teams, give each a pool, and pass the other's policy to `pool.set_attr("others", ...)`.

    Args:
        make: The game's id in PettingZoo, such as "mpe/simple_spread_v4", or a function that returns the parallel env.
        agents: The names of the agents that the pool's policy plays. By default, all that `others` doesn't name.
        others: What plays the rest: a `FrozenPolicy`, a function from one observation to an action, or None for random
            legal moves; or a dict with one of those for each agent.

    Raises:
        TypeError: `make` is neither an id nor a function, or is a turn-based game or an ordinary env; or one of
            `others` can't be called.
        ValueError: No game has this id, `agents` is empty or repeats a name, or `others` has nobody to play.

    Example:
        >>> with nbr.RolloutPool(nbr.MultiAgent("mpe/simple_spread_v4"), num_envs=2) as pool:
        ...     batch = pool.collect(10)
        >>> batch.rewards.shape, batch.agents[:3]
        ((10, 6), ('agent_0', 'agent_1', 'agent_2'))
    """

    def __init__(self, make: str | Callable[..., Any], agents: Iterable[Any] | None = None, others: Any = None) -> None:
        from nbrollout.envs.teams import check_others  # Only workers with games need opponents and saved policies.

        self.make = foreign.game_factory(make, "MultiAgent")
        self.agents = None if agents is None else _names(agents)
        check_others(others)
        if agents is None and not (others is None or isinstance(others, Mapping)):
            raise ValueError("others= has nobody to play. Name the agents of the pool's own policy in agents=.")
        self.others = others

    def _with_options(self, options: Mapping[str, Any]) -> "MultiAgent":
        """Called by a pool for its `env_kwargs`, which go to the game."""
        other = copy.copy(self)
        other.make = partial(self.make, **options)
        return other

    def __repr__(self) -> str:
        name = foreign.game_name(self.make) or getattr(self.make, "__name__", "...")
        return f"MultiAgent({name})" if self.agents is None else f"MultiAgent({name}, agents={list(self.agents)})"


def _names(agents: Any) -> tuple[Any, ...]:
    names = tuple(agents) if isinstance(agents, Iterable) and not isinstance(agents, str) else (agents,)
    if not names or len(set(names)) < len(names):
        raise ValueError(f"agents must name at least one agent, and none twice; not {list(names)!r:.200}.")
    return names


class ParallelGame:
    """A parallel env with the attributes by which a worker handles any env. Its spaces are those of one agent.

    It shows only the agents of the pool's policy. If there are others, a `Team` plays them.
    """

    def __init__(self, env: Any, source: MultiAgent) -> None:
        foreign.ready_game(env, "MultiAgent")
        self.env = env
        self.agents = _own_agents(env.possible_agents, source)
        self.observation_space, self.action_space = foreign.common_spaces(env, self.agents, "share the policy")
        self.metadata = getattr(env, "metadata", {})
        self.render_mode = getattr(env, "render_mode", None)
        from nbrollout.envs.teams import Team

        has_others = len(self.agents) < len(env.possible_agents)
        if not has_others and source.others:
            raise ValueError("others= has nobody to play, since agents= names every agent of the game.")
        self.team = Team(env, self.agents, source.others) if has_others else None
        self._stepped = self.team or env
        self.reset = self._stepped.reset
        self.step = self._stepped.step
        self.seems_to_pay_late: bool | None = None
        """Whether a trial game had rewards for agents that had left. It is None until the answer is needed."""

    @property
    def present(self) -> Sequence[Any]:
        """Those of `agents` that are in the game now."""
        return self._stepped.agents

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def _own_agents(possible: Sequence[Any], source: MultiAgent) -> tuple[Any, ...]:
    if source.agents is None:
        own = tuple(name for name in possible if name not in (source.others or ()))
        if not own:
            raise ValueError("others= names every agent, so the pool's policy has nobody to play.")
        return own
    for name in source.agents:
        if name not in possible:
            raise ValueError(f"The game has no agent {name!r:.80}. Its agents are {list(possible)!r:.400}.")
    return tuple(possible[possible.index(name)] for name in source.agents)
