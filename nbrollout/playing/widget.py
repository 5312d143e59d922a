"""The widget of `play`: it draws a session's position, and turns the browser's clicks and keys into moves."""

import contextlib
from collections.abc import Iterator
from typing import Any

import traitlets

from nbrollout.data.episode import score_of
from nbrollout.display.live_widget import LiveWidget
from nbrollout.display.markup import literal, printable
from nbrollout.display.text import precise
from nbrollout.platform.rate_limit import RateLimiter
from nbrollout.playing import controls
from nbrollout.playing.actions import KeyMap, Parts, checked_action, why_illegal
from nbrollout.playing.session import PlaySession

_GAMES_LISTED = 5
_DRAWS_PER_SECOND = 20
"""A loop of moves from code is drawn no more often, since Jupyter drops output that comes too fast."""


class PlayWidget(LiveWidget):
    """It never goes live: each frame is the answer to a move, so nothing is sent while nobody plays."""

    SCRIPT = "play.js"
    STYLES = ("play.css",)

    controls = traitlets.Dict().tag(sync=True)

    def __init__(self, session: PlaySession, key_map: KeyMap | None, fps: float) -> None:
        self._session = session
        self._key_map = key_map
        self._limiter = RateLimiter(_DRAWS_PER_SECOND, burst=_DRAWS_PER_SECOND)
        self._is_behind = False
        self._summary: dict[str, Any] = {"finished": -1}
        self._shown_problem = ""
        layout = controls.layout(session.facts, key_map, fps)
        super().__init__(session.title, status=self._corner(), state=self._state(), controls=layout)

    def handle(self, name: str, payload: Any) -> str:
        """Returns why no move was made, or an empty text if one was."""
        session = self._session
        with session.lock:
            if name == "rest":
                self.rest(self._corner())
            elif name == "new":
                with self._drawn_after(is_at_rest=True):
                    session.new_game()
            elif session.is_over:
                return "The game is over."
            else:
                return self._try_move(name, payload)
        return ""

    def draw_from_code(self) -> None:
        self._is_behind = True
        if self._limiter.allows() or self._session.problem:
            self.catch_up()

    def catch_up(self) -> None:
        """Draws the latest move from code, if it was left out."""
        if self._is_behind:
            self._is_behind = False
            self._draw(is_at_rest=True)

    def still_html(self, state: dict[str, Any]) -> str:
        scene = state["scene"]
        if scene["picture"]:
            style = "max-width:100%;max-height:360px;border-radius:8px"
            shown = f'<img src="{scene["picture"]}" alt="The last picture of the game" style="{style}">'
        else:
            shown = f"<pre>{scene['text']}</pre>"
        facts = [state["outcome"], f"Return {state['score']}", f"Step {state['steps']:,}"]
        if state["finished"]:
            facts.append(f"Finished games: {state['finished']:,}, best return {state['best']}")
        return f"{shown}<div>{literal(' · '.join(filter(None, facts)))}</div>"

    def _try_move(self, name: str, payload: Any) -> str:
        session = self._session
        try:
            candidates = list(self._candidates(name, payload))
        except (TypeError, ValueError) as error:
            return printable(error)
        reasons = [why_illegal(session.action_space, parts, session.position.mask) for parts in candidates]
        if "" not in reasons:
            return reasons[0] if reasons else "These keys have no action."
        # While the clock runs, the browser says when it stops. Until then the still picture need not keep up.
        with self._drawn_after(is_at_rest=self._key_map is None):
            session.move(candidates[reasons.index("")])
        return ""

    def _candidates(self, name: str, payload: Any) -> Iterator[Parts]:
        space = self._session.action_space
        if name == "fields":
            yield checked_action(space, controls.action_from(space, payload), "The action")
            return
        # What is held are the names of keys, and the Discrete actions of buttons.
        for action in reversed([each for each in payload if not isinstance(each, str)]):
            yield checked_action(space, action, "The action")
        if self._key_map is not None:
            yield from self._key_map.candidates([each for each in payload if isinstance(each, str)])

    @contextlib.contextmanager
    def _drawn_after(self, *, is_at_rest: bool) -> Iterator[None]:
        try:
            yield
        except Exception:
            if not self._session.problem:
                raise
        self._draw(is_at_rest=is_at_rest or self._session.is_over)

    def _draw(self, *, is_at_rest: bool) -> None:
        self.update(**self._state())
        if self._session.problem != self._shown_problem:
            self._shown_problem = self._session.problem
            self.show_error(self._shown_problem)
        if is_at_rest:
            self.rest(self._corner())

    def _corner(self) -> str:
        session = self._session
        seat = f"you are {session.position.seat}" if session.position.seat else ""
        return " · ".join(filter(None, [seat, f"seed {session.seed}"]))

    def _state(self) -> dict[str, Any]:
        session = self._session
        position = session.position
        mask = position.mask
        return self._finished_games() | {
            "scene": vars(position.scene) | {"note": session.why_unrendered or position.scene.note},
            "mask": None if mask is None else "".join("1" if is_legal else "0" for is_legal in mask.tolist()),
            "steps": position.steps,
            "score": precise(position.score),
            "reward": precise(position.reward) if position.steps else "",
            "outcome": "Stopped" if session.problem else position.outcome,
        }

    def _finished_games(self) -> dict[str, Any]:
        finished = self._session.finished
        if self._summary["finished"] != len(finished):
            is_a_match = bool(self._session.facts.game)
            latest = []
            for count, (episode, outcome) in list(enumerate(finished, 1))[-_GAMES_LISTED:]:
                how = outcome if is_a_match else f"{len(episode):,} {'step' if len(episode) == 1 else 'steps'}"
                latest.append([f"#{count}", how, precise(score_of(episode))])
            best = max((score_of(episode) for episode, _ in finished), default=0)
            self._summary = {"finished": len(finished), "latest": latest[::-1], "best": precise(best)}
        return self._summary
