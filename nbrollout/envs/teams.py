"""A PettingZoo parallel env as one team sees it, with fixed policies in the places of the other agents."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nbrollout.envs import api_checks
from nbrollout.files import saved_spaces
from nbrollout.policy.acting.opponents import MAX_MOVES_WITHOUT_LEARNER, Opponent, check_opponent
from nbrollout.policy.keeping.frozen import FrozenPolicy

_Step = tuple[dict[Any, Any], ...]
"""The observations, rewards, terminations, truncations and infos of a parallel env."""


def check_others(others: Any) -> None:
    if isinstance(others, Mapping):
        for name, policy in others.items():
            check_opponent(policy, f"others[{name!r}]")
    else:
        check_opponent(others, "others")


class Team:
    """Has a parallel env's `reset`, `step` and `agents`, for the agents in `own` alone.

    While none of those is in the game, the others play on within one step. What the team is paid meanwhile is added up.
    """

    def __init__(self, game: Any, own: Sequence[Any], others: Any) -> None:
        self._game = game
        self._own = own
        self._rng: np.random.Generator | None = None
        self._playing: dict[Any, Opponent] = {}
        self._seen: dict[Any, tuple[Any, Any]] = {}
        """The latest observation and info of each agent that is still in the game."""
        self._unpaid: dict[Any, float] = {}
        """What the team earned before any of it had joined."""
        self.others = others

    @property
    def others(self) -> Any:
        """What plays the other agents from the next game on."""
        return self._others

    @others.setter
    def others(self, others: Any) -> None:
        check_others(others)
        game = self._game
        names = [name for name in game.possible_agents if name not in self._own]
        policies = dict(others) if isinstance(others, Mapping) else dict.fromkeys(names, others)
        if policies.keys() != set(names):
            raise ValueError(f"others must have a policy, or None, for each of {names}; not for {list(policies)}.")
        for name, policy in policies.items():
            if isinstance(policy, FrozenPolicy):
                spaces = game.observation_space(name), game.action_space(name)
                saved_spaces.check_fit(policy, *spaces, "The policy in others", f"the agent {name!r}")
        self._others = others
        self._next_policies = policies

    @property
    def agents(self) -> list[Any]:
        return [name for name in self._game.agents if name in self._own]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[Any, Any], dict[Any, Any]]:
        if seed is not None or self._rng is None:
            # The game gets the same seed, so our own draws need another stream than that seed gives.
            self._rng = np.random.default_rng(seed).spawn(1)[0]
        self._playing = {name: Opponent(policy) for name, policy in self._next_policies.items()}
        observations, infos = api_checks.reset_with_seed(self._game, seed, options)
        self._seen = {name: (observations[name], infos.get(name) or {}) for name in self._game.agents}
        start = self._own_part((observations, {}, {}, {}, infos))
        observations, self._unpaid, _, _, infos = self._until_team_is_in(start)
        if self._seen.keys().isdisjoint(self._own):
            raise ValueError(f"The game ended before any of {list(self._own)} had joined it.")
        return observations, infos

    def step(self, actions: Mapping[Any, Any]) -> _Step:
        step = self._until_team_is_in(self._step_all(actions))
        _add(step[1], self._unpaid)
        self._unpaid = {}
        return step

    def _step_all(self, actions: Mapping[Any, Any]) -> _Step:
        assert self._rng is not None
        moves = {}
        for name, (observation, info) in self._seen.items():
            if name in self._playing:
                moves[name] = self._playing[name].move(self._game, name, observation, info, self._rng)
            elif name in actions:
                moves[name] = actions[name]
        step = self._game.step(moves)
        observations, _, terminations, truncations, infos = step
        going = [name for name in self._game.agents if not (terminations.get(name) or truncations.get(name))]
        self._seen = {name: (observations[name], infos.get(name) or {}) for name in going if name in observations}
        return self._own_part(step)

    def _own_part(self, step: _Step) -> _Step:
        return tuple({name: part[name] for name in self._own if name in part} for part in step)

    def _until_team_is_in(self, step: _Step) -> _Step:
        """If none of the team is in the game, plays on until one joins or the game is over, and adds that to `step`."""
        if not self._is_without_team():
            return step
        step = copy.deepcopy(step)  # The game may go on changing the arrays that it has shown.
        for _ in range(MAX_MOVES_WITHOUT_LEARNER):
            later = self._step_all({})
            _add(step[1], later[1])
            for name in self._seen.keys() & self._own:
                step[0][name], step[4][name] = self._seen[name]
                step[2][name] = step[3][name] = False
            if not self._is_without_team():
                break
        return step

    def _is_without_team(self) -> bool:
        return bool(self._seen) and self._seen.keys().isdisjoint(self._own)


def _add(rewards: dict[Any, Any], more: Mapping[Any, Any]) -> None:
    for name, reward in more.items():
        rewards[name] = rewards.get(name, 0.0) + reward
