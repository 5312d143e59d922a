"""`play`, and the `Game` that it returns."""

import functools
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import gymnasium as gym

from nbrollout.core import validation
from nbrollout.data.episodes import Episodes
from nbrollout.display.host import SuppressDrawErrors
from nbrollout.envs.factories import Batched, PackedEnvs
from nbrollout.envs.multi_agent import MultiAgent
from nbrollout.lifetime.owner import finalise
from nbrollout.platform import cells, reruns
from nbrollout.platform.ipython import kernel_shell
from nbrollout.playing.actions import KeyMap, checked_action, key_names
from nbrollout.playing.session import PlaySession
from nbrollout.playing.worker import MANY_AGENTS

if TYPE_CHECKING:
    from nbrollout.playing.widget import PlayWidget

_USUAL_FPS = 30.0
_FPS_WITHOUT_A_CLOCK = 5.0
"""How fast a held key repeats in an env that waits for keys and names no rate. At 30, a tap would be three steps."""

_shown: "dict[PlayWidget, tuple[PlaySession, reruns.CellRun | None]]" = {}
"""The open widgets, each with its session and the cell that made it."""


def play(
    env: Any, *, keys: Mapping[Any, Any] | None = None, fps: float | None = None, seed: int | None = None
) -> "Game":
    """Shows a widget in which you play an env, and records your games as episodes.

    Without `keys`, it has a button for each Discrete action or a slider for each dimension, and waits for each move.
    With them, it runs in real time while it has the focus. Moves that the env's `action_mask` forbids are disabled.

    >>> with nbr.play("FrozenLake-v1", seed=0) as game:
    ...     while not game.episodes:
    ...         _ = game.step(1)
    >>> game.episodes[0].terminated
    True

    Args:
        env: An id, an `EnvSpec`, an env class, a function that returns an env, or an instance, which is copied.
            With a `TurnBased`, you play against its opponent.
        keys: The action of each key, such as `{"ArrowUp": 2, "a": 1}`. A tuple of keys has an action for when all are
            held. `None` has the action for when none is. By default that is the action which does nothing, or the
            only one without a key, or zeros for a Box; if there is none of these, the game waits for a key.
        fps: Steps per second with `keys`. By default, the env's `render_fps`.
        seed: A whole number from 0. The games start as those of `pool.episodes(n, seed=seed)` do.

    Returns:
        The game. Its `episodes` are the finished games, and `step(action)`, `reset()` and `close()` work from code.

    Raises:
        TypeError, ValueError: An argument is wrong, such as a key's name or an action that is outside the space.
        TransferError: The env can't be sent to a worker.
        WorkerError: The env raised as it was made or reset.
    """
    _refuse_many(env)
    named_keys = None if keys is None else key_names(keys)
    if fps is not None:
        fps = validation.number("fps", fps, least=0.1, most=1000)
    if seed is not None:
        seed = validation.count("seed", seed, least=0)
    session = PlaySession(PackedEnvs(env, 1), seed)
    try:
        key_map = None if named_keys is None else KeyMap(named_keys, session.facts)
        session.new_game()
        has_clock = key_map is not None and key_map.idle is not None
        fps = fps or session.facts.fps or (_USUAL_FPS if has_clock else _FPS_WITHOUT_A_CLOCK)
        return Game(session, _show(session, key_map, fps))
    except BaseException:
        session.close()
        raise


class Game:
    """An env that a person plays, and the games that they have finished.

    Its worker ends when it is closed or dropped, or when the cell that made it is run again.
    """

    _nbrollout_stays = True  # The pickler refuses to send such an object to a worker.

    def __init__(self, session: PlaySession, widget: "PlayWidget | None") -> None:
        self._session = session
        self._widget = widget
        self._shown_in = cells.clock.run_id
        weakref.finalize(self, finalise, functools.partial(_put_away, session, widget))

    @property
    def episodes(self) -> Episodes:
        """The finished games, in order. One that was left for a new game, or that raised, is not among them."""
        return Episodes(episode for episode, _ in list(self._session.finished))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Makes a move. If the last game is over, it is the first move of a new one.

        Args:
            action: An action from the env's space. A Box's is clipped to its bounds, and recorded so.

        Returns:
            The observation, reward, `terminated`, `truncated` and info, as from the env's own `step`.

        Raises:
            TypeError, ValueError: The action is outside the space, or illegal now. No move was made.
            WorkerError: The env raised, which ends this game and loses no finished one.
            RuntimeError: The game is closed.
        """
        session = self._session
        parts = checked_action(session.action_space, action, "The action")
        with session.lock:
            session.check_open()
            try:
                if session.is_over:
                    session.new_game()
                session.move(parts)
            finally:
                self._draw()
            position = session.position
        episode = position.episode
        terminated = episode is not None and episode.terminated
        truncated = episode is not None and episode.truncated
        return position.observation, position.reward, terminated, truncated, position.info

    def reset(self) -> tuple[Any, dict[str, Any]]:
        """Starts a new game, unless no move has been made in this one.

        Returns:
            The game's first observation and info.

        Raises:
            WorkerError: The env raised.
            RuntimeError: The game is closed.
        """
        session = self._session
        with session.lock:
            session.check_open()
            try:
                if session.is_over or session.position.steps:
                    session.new_game()
            finally:
                self._draw()
            return session.position.observation, session.position.info

    def close(self) -> None:
        """Ends the worker, and leaves the last picture in the notebook. `episodes` stays."""
        _close(self._session, self._widget)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Game of {self._session.title}: {len(self._session.finished):,} finished>"

    def _ipython_display_(self, **_: Any) -> None:
        if self._widget is None:
            print(repr(self))
        elif not cells.is_running(self._shown_in):  # Otherwise `play` has just shown it.
            self._widget._ipython_display_()

    def _draw(self) -> None:
        if self._widget is not None:
            with SuppressDrawErrors():
                self._widget.draw_from_code()


def _refuse_many(env: Any) -> None:
    if isinstance(env, MultiAgent):
        raise TypeError(MANY_AGENTS)
    if isinstance(env, list | tuple):
        raise TypeError("play takes one env, and not a list of them. Pass one, such as envs[0].")
    if isinstance(env, Batched | gym.vector.VectorEnv):
        raise TypeError("play takes one env, and not a Batched or vector env. Pass the id or the class of its envs.")


def _show(session: PlaySession, key_map: KeyMap | None, fps: float) -> "PlayWidget | None":
    shell = kernel_shell()
    if shell is None:
        return None
    from nbrollout.playing.widget import PlayWidget  # Only a notebook needs ipywidgets.

    for event, callback in (("pre_run_cell", _before_cell), ("post_run_cell", _after_cell)):
        if callback not in shell.events.callbacks[event]:
            shell.events.register(event, callback)
    widget = PlayWidget(session, key_map, fps)
    _shown[widget] = (session, reruns.running_cell())
    widget._ipython_display_()
    return widget


def _before_cell(*_: Any) -> None:
    cell = reruns.running_cell()
    for widget, (session, made_in) in list(_shown.items()):
        if cell is not None and made_in is not None and cell.repeats(made_in):
            _close(session, widget)


def _after_cell(*_: Any) -> None:
    for widget in list(_shown):
        widget.catch_up()


def _close(session: PlaySession, widget: "PlayWidget | None") -> None:
    session.close()
    if widget is not None and _shown.pop(widget, None) is not None:
        widget.catch_up()
        widget.close()


def _put_away(session: PlaySession, widget: "PlayWidget | None") -> None:
    """Ends the worker of a dropped game. Its widget may still be on show, and starts another if it is played."""
    if session.is_closed:
        return
    session.release()
    if widget is not None and session.position.steps and not session.is_over:
        session.problem = "This game ended when the last variable that held it was dropped. Start a new one."
        widget.draw_from_code()
