"""One whole episode, as `pool.episodes` gives it."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from nbrollout.core.frames import is_text, is_video
from nbrollout.display import summaries
from nbrollout.display.text import precise

if TYPE_CHECKING:  # Workers import this module, and have no use for the player.
    from nbrollout.data.inspection.steps import AgentSteps
    from nbrollout.display.player.page import EpisodePlayer

_MOST_AGENTS = 12
_FRAMES_WITHOUT_SCRIPTS = 125
"""The animation behind a player is seldom seen, so it isn't worth many bytes or seconds."""
_STEPS_PER_SECOND = 5.0
"""The player's pace for an episode without frames, at which its numbers can still be followed."""
RECORDED_RETURN = "recorded_return"
"""The key in an episode's last info that has the game's score, if that is not the sum of the rewards."""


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
        frames: None, or with `render=True` uint8 `[steps + 1, height, width, 3]`. They are held compressed and read
            like an array, and `np.asarray` unpacks them all. An env that renders only text gives a list of strings.
        fps: The frames per second that the env asks to be shown at, if it was rendered.
        infos: The info dict of the reset, and then that of each step. If the score that the env recorded is not the
            sum of the rewards, the last one has it as "recorded_return".
        extras: A row for each step of what `batch.extras` would have, such as `log_probs` and `values`.
        agents: For a `MultiAgent` game, each agent's own `Episode` by its name. The game's `observations` and
            `actions` are then dicts by name too, and its `rewards` are each step's sum divided by the number of agents.
    """

    # The private attributes are kept out of the instance's dict, so that `Episode(**vars(episode))` works.
    __slots__ = ("__dict__", "__weakref__", "_first_step", "_origin")

    observations: Any
    actions: Any
    rewards: np.ndarray
    terminated: bool
    truncated: bool
    seed: int
    frames: Any = None
    fps: float | None = None
    infos: list[dict[str, Any]] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)
    agents: "dict[Any, Episode]" = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._origin: EpisodeOrigin | None = None
        self._first_step = 0
        """For an agent's episode, the step of the game at which it joined."""
        self.infos = self.infos or [{} for _ in range(np.size(self.rewards) + 1)]

    def __len__(self) -> int:
        return len(self.rewards)

    def inspect(
        self,
        policy: Any = None,
        *,
        actions: Sequence[str] | None = None,
        observations: Sequence[str] | None = None,
        gamma: float = 0.99,
    ) -> "EpisodePlayer":
        """Makes a player that steps through the episode. Once made, it needs no kernel and no network.

        At each step it shows the frame, the observation, the action, the mask, the reward, the info and the extras.

        Args:
            policy: A head or a frozen policy, to see its probabilities, action values or Gaussian, and its critic's
                value. They are computed now, and the player says whether they are what the workers recorded. Several
                policies, in a list or in a dict by name, are shown side by side.
            actions: A name for each Discrete action, or else for each number of the action.
            observations: A name for each number of the observation, apart from those of images and boards. For a
                Discrete observation, a name for each state.
            gamma: The discount of the return that is shown beside the value. Give the one that the critic learnt with.

        Returns:
            An object that a notebook shows, and whose `save(path)` writes it as a web page.

        Raises:
            TypeError: `policy` is no policy, or the names are not a list.
            ValueError: The policy is for other spaces, or there are too many or too few names.

        Example:
            >>> policy = nbr.Categorical(nbr.NumpyMLP([4, 2], seed=0))
            >>> with nbr.RolloutPool("CartPole-v1", policy) as pool:
            ...     episode = pool.episodes(1)[0]
            >>> episode.inspect(policy, actions=["left", "right"]).save("episode.html")
        """
        from nbrollout.data.inspection.views import InspectOptions, views_of
        from nbrollout.display.gif import animation_html
        from nbrollout.display.player.page import EpisodePlayer, Recording

        agents = list(self.agents.items())[:_MOST_AGENTS] or [("", self)]
        options = InspectOptions(policy, actions, observations, gamma)
        views = views_of([_agent_steps(name, each, self) for name, each in agents], options)
        notes = []
        if len(self.agents) > _MOST_AGENTS:
            notes.append(f"These are the first {_MOST_AGENTS} agents. For another, use episode.agents[name].inspect().")
        if not (is_video(self.frames) or is_text(self.frames)):
            notes.append("This episode has no frames. If the env can render, pool.episodes(n, render=True) keeps them.")
        if is_video(self.frames):
            still = animation_html(self.frames, self._rate(), self._summary(), most_frames=_FRAMES_WITHOUT_SCRIPTS)
        else:
            still = self._repr_html_()
        fps = _STEPS_PER_SECOND if self.frames is None else self._rate()
        return EpisodePlayer(
            Recording(f"Episode of {self._summary()}", len(self), self.frames, fps, views, notes, still)
        )

    def save_gif(self, path: str | os.PathLike[str], *, fps: float | None = None) -> None:
        """Writes the frames as an animated GIF.

        Args:
            path: The file to write.
            fps: Frames per second. By default, the env's own rate.

        Raises:
            ValueError: The episode was not rendered, or the name has another ending than ".gif".
        """
        from nbrollout.display.gif import save_gif

        save_gif(path, self._pictures(), self._rate(fps))

    def save_video(self, path: str | os.PathLike[str], *, fps: float | None = None) -> None:
        """Writes the frames as an mp4 video. After an error, `path` is as it was.

        Args:
            path: The file to write.
            fps: Frames per second. By default, the env's own rate.

        Raises:
            ImportError: The extra `video` is missing. In the clone, run `pip install ".[video]"`.
            ValueError: The episode was not rendered, or the name has another ending than ".mp4".
        """
        from nbrollout.display.video import save_video

        save_video(path, self._pictures(), self._rate(fps))

    def _pictures(self) -> Any:
        if self.frames is None:
            raise ValueError("This episode has no frames. Play it with pool.episodes(n, render=True).")
        if is_text(self.frames):
            raise ValueError("This env renders only text, so there are no pictures. inspect() shows the text.")
        return self.frames

    def _rate(self, fps: float | None = None) -> float:
        return (self.fps or 30.0) if fps is None else fps

    def _summary(self) -> str:
        ending = " and ".join(name for name in ("terminated", "truncated") if getattr(self, name))
        return f"{len(self):,} steps, return {precise(score_of(self))}, {ending}, seed {self.seed}"

    def __repr__(self) -> str:
        return f"<Episode of {self._summary()}>"

    def _repr_html_(self) -> str:
        if self.frames is None or is_text(self.frames):
            rows = [(name, summaries.shapes(getattr(self, name))) for name in ("observations", "actions", "rewards")]
            return summaries.table(f"Episode of {self._summary()}", rows)
        from nbrollout.display.gif import animation_html

        return animation_html(self.frames, self._rate(), self._summary())


def score_of(episode: Episode) -> float:
    """The score that the env recorded, or else the sum of the rewards."""
    last_info = episode.infos[-1] if len(episode.infos) else {}
    return last_info[RECORDED_RETURN] if RECORDED_RETURN in last_info else episode.rewards.sum()


def origin_of(episode: Episode) -> EpisodeOrigin | None:
    return getattr(episode, "_origin", None)


def first_step_of(episode: Episode) -> int:
    return getattr(episode, "_first_step", 0)  # An episode that an earlier release pickled has none.


def _agent_steps(name: Any, own: Episode, game: Episode) -> "AgentSteps":
    from nbrollout.data.inspection.steps import AgentSteps

    origin = origin_of(own)
    return AgentSteps(
        name=str(name),
        first_step=0 if own is game else first_step_of(own),
        observations=own.observations,
        actions=own.actions,
        rewards=np.asarray(own.rewards, np.float64),
        terminated=own.terminated,
        infos=own.infos,
        extras=own.extras,
        spaces=origin.spaces if origin else None,
    )


def game_episode(game: Episode, agents: dict[Any, Episode]) -> Episode:
    """A copy of a multi-agent game's episode that has these agents, and their observations and actions by name."""
    observations = {name: each.observations for name, each in agents.items()}
    actions = {name: each.actions for name, each in agents.items()}
    whole = dataclasses.replace(game, observations=observations, actions=actions, agents=agents)
    whole._origin = origin_of(game)
    return whole
