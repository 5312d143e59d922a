"""One whole episode. A worker makes it, and the notebook gets it from `pool.episodes`."""

import dataclasses
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nbrollout.display import summaries


@dataclass(frozen=True, eq=False)
class EpisodeOrigin:
    """What is known of the env that an episode was played in."""

    observation_space: Any
    action_space: Any
    spec: Any = None
    """The `EnvSpec` that makes the same env again, if there is one. It isn't saved, since it names code to run."""

    @property
    def spaces(self) -> tuple[Any, Any]:
        return self.observation_space, self.action_space


@dataclass(eq=False, repr=False)
class Episode:
    """One whole episode. If it was rendered, a notebook shows it as an animation.

    Attributes:
        observations: A row for the reset and one for each step, nested like the space.
        actions: A row for each step, nested like the space.
        rewards: A number for each step.
        terminated: Whether the last step ended the task.
        truncated: Whether it was cut off by a time limit or by `max_steps`.
        seed: `env.reset(seed=episode.seed)` starts the same episode again, given the same `options` too.
        frames: None, or with `render=True` a uint8 array `[steps + 1, height, width, 3]`.
        fps: The frames per second that the env asks to be shown at, if it was rendered.
        infos: The info dict of the reset, and then that of each step.
        extras: A row for each step of what `batch.extras` would have, such as `log_probs` and `values`.
        agents: For a `MultiAgent` game, each agent's own `Episode` by its name. The game's `observations` and
            `actions` are then dicts by name too, and its `rewards` are each step's sum divided by the number of agents.
    """

    # `_origin` is kept out of the instance's dict, so that `Episode(**vars(episode))` works.
    __slots__ = ("__dict__", "__weakref__", "_origin")

    observations: Any
    actions: Any
    rewards: np.ndarray
    terminated: bool
    truncated: bool
    seed: int
    frames: np.ndarray | None = None
    fps: float | None = None
    infos: list[dict[str, Any]] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)
    agents: "dict[Any, Episode]" = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._origin: EpisodeOrigin | None = None
        self.infos = self.infos or [{} for _ in range(np.size(self.rewards) + 1)]

    def __len__(self) -> int:
        return len(self.rewards)

    def save_gif(self, path: str | os.PathLike[str], *, fps: float | None = None) -> None:
        """Writes the frames as an animated GIF.

        Args:
            path: The file to write.
            fps: Frames per second. By default, the env's own rate.

        Raises:
            ValueError: The episode was not rendered.
        """
        from nbrollout.display.gif import to_gif

        if self.frames is None:
            raise ValueError("This episode has no frames. Play it with pool.episodes(n, render=True).")
        Path(path).expanduser().write_bytes(to_gif(self.frames, (self.fps or 30.0) if fps is None else fps))

    def _summary(self) -> str:
        ending = " and ".join(name for name in ("terminated", "truncated") if getattr(self, name))
        return f"{len(self):,} steps, return {self.rewards.sum():.4g}, {ending}, seed {self.seed}"

    def __repr__(self) -> str:
        return f"<Episode of {self._summary()}>"

    def _repr_html_(self) -> str:
        if self.frames is None:
            rows = [(name, summaries.shapes(getattr(self, name))) for name in ("observations", "actions", "rewards")]
            return summaries.table(f"Episode of {self._summary()}", rows)
        from nbrollout.display.gif import animation_html

        return animation_html(self.frames, self.fps or 30.0, self._summary())


def origin_of(episode: Episode) -> EpisodeOrigin | None:
    return getattr(episode, "_origin", None)


def game_episode(game: Episode, agents: dict[Any, Episode]) -> Episode:
    """A copy of a multi-agent game's episode that has these agents, and their observations and actions by name."""
    observations, actions = (
        {name: getattr(e, key) for name, e in agents.items()} for key in ("observations", "actions")
    )
    whole = dataclasses.replace(game, observations=observations, actions=actions, agents=agents)
    whole._origin = origin_of(game)
    return whole
