"""Writes the player's page: the markup, and the data of each step that `player.js` fills it with."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nbrollout.core.frames import is_text, is_video
from nbrollout.display import assets, charts, gif, pictures
from nbrollout.display.markup import escape
from nbrollout.display.player.items import Item, Shower, heading
from nbrollout.display.player.screen import Screen
from nbrollout.files.archive import AnyPath, replacing

_MOST_BYTES = 8_000_000
"""About how large the steps' data may be. A notebook that holds more is slow to save and to open."""
_MOST_PICTURED_STEPS = 1500
"""A picture takes milliseconds to make, so more would keep the user waiting."""
_LEAST_SMOOTHED_SIDE = 300
"""A smaller frame is enlarged with sharp pixels."""
_SPEEDS = (0.1, 0.25, 0.5, 1, 2, 4, 10)
_KEYS = (
    "Click the player to use keys: <kbd>Space</kbd> plays, <kbd>←</kbd> <kbd>→</kbd> step (ten with <kbd>Shift</kbd>), "
    "<kbd>↑</kbd> <kbd>↓</kbd> set the speed. Drag on a curve to go to that step."
)


@dataclass(frozen=True)
class StepCard:
    """A titled box whose content changes from step to step."""

    title: str
    subtitle: str
    items: Shower


@dataclass(frozen=True)
class Curves:
    """One chart, with a line of a number per step for each name."""

    title: str
    lines: Mapping[str, np.ndarray]


@dataclass(frozen=True)
class View:
    """All that is shown of one agent. Its cards and curves count steps from its own first one."""

    name: str
    first_step: int
    length: int
    beside_screen: list[StepCard]
    columns: int
    """How many of those cards should be side by side."""
    below_screen: list[StepCard]
    curves: list[Curves]
    notes: list[str]

    def items(self, step: int) -> list[list[Item]]:
        cards = [*self.beside_screen, *self.below_screen]
        t = step - self.first_step
        if 0 <= t <= self.length:
            return [card.items(t) for card in cards]
        return [[heading("This agent is not in the game at this step.")]] * len(cards)


@dataclass(frozen=True)
class Recording:
    """An episode as the player takes it."""

    title: str
    length: int
    frames: Any
    fps: float
    views: list[View]
    notes: list[str]
    still_html: str
    """What is shown where scripts don't run."""


class EpisodePlayer:
    """What `Episode.inspect` gives. A notebook shows it as a player, and `save` writes it as a web page."""

    def __init__(self, recording: Recording) -> None:
        self._title = recording.title
        self._html = _page(recording)

    def save(self, path: AnyPath) -> None:
        """Writes one HTML file, which a browser opens without Python or a network. After an error, `path` is as it was.

        Args:
            path: The file to write, such as "episode.html".

        Raises:
            OSError: The file can't be written.
            ValueError: The name has the ending of another format. The episode has `save_gif` and `save_video`.
        """
        if Path(path).suffix.lower() != ".htm":
            gif.check_suffix(path, ".html", "Unlike episode.save_gif and save_video, a player's save writes a web page")
        head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">'
        page = (
            f'<!doctype html><html lang="en" class="nbr-page"><head>{head}<title>{escape(self._title)}</title></head>'
            f'<body style="max-width:1100px;margin:12px auto;padding:0 12px">{self._html}</body></html>'
        )
        with replacing(path) as file:
            file.write(page.encode())

    def _repr_html_(self) -> str:
        return self._html

    def __repr__(self) -> str:
        return f"<Player: {self._title}. Show it in a notebook, or call save('episode.html')>"


def _page(recording: Recording) -> str:
    frames = recording.frames
    screen = Screen(frames) if is_video(frames) else None

    def shown(step: int) -> list[Any]:
        frame: Any = None
        # Frames that the user has cut may be fewer than the steps.
        if screen is not None:
            frame = screen(min(step, len(frames) - 1))
        elif is_text(frames):
            frame = pictures.text_html(frames[min(step, len(frames) - 1)])
        return [frame, [view.items(step) for view in recording.views]]

    stride = _stride(recording.length, shown)
    steps = [*range(0, recording.length, stride), recording.length]
    data = {
        "html": _markup(recording, len(steps), stride, screen),
        "fps": recording.fps,
        "stride": stride,
        "steps": steps,
        "background": screen and screen.background(),
        "shown": list(map(shown, steps)),
    }
    script = assets.read("player.js")
    # The markup travels inside the script, so that it goes too wherever scripts are stripped.
    return (
        f'<div class="nbr-inspect"><div>{recording.still_html}</div>'
        f'<script type="application/json">{_json(data)}</script><script>{script}</script></div>'
    )


def _stride(length: int, shown: Callable[[int], list[Any]]) -> int:
    """Keeps every so many steps, judging by a few of them."""
    trials = [_json(shown(step)) for step in np.linspace(0, length, 9).astype(int).tolist()]
    most = _MOST_BYTES * len(trials) / sum(map(len, trials))
    if any('"data:image/' in each for each in trials):
        most = min(most, _MOST_PICTURED_STEPS)
    return max(1, math.ceil(length / most))


def _json(data: Any) -> str:
    """With no "<" and only ASCII in it, no text can end the script or open a comment."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _markup(recording: Recording, count: int, stride: int, screen: Screen | None) -> str:
    views = recording.views

    def for_each_view(part: Callable[[View], str]) -> str:
        return "".join(f'<div data-view="{at}">{part(view)}</div>' for at, view in enumerate(views))

    agents = ""
    if len(views) > 1:
        options = "".join(f"<option>{escape(view.name)}</option>" for view in views)
        agents = f'<label>Agent <select data-control="agent">{options}</select></label>'
    thinning = ""
    if stride > 1:
        text = f"To open quickly, this player is thinned to one step in {stride:,}. The curves have every step."
        thinning = f'<div class="nbr-note">{text}</div>'
    picture = ""
    if screen is not None:
        size = "nbr-step-small" if max(recording.frames.shape[1:3]) < _LEAST_SMOOTHED_SIDE else ""
        picture = f'<canvas class="{size}" role="img" aria-label="The env"></canvas>'
    elif is_text(recording.frames):
        picture = "<pre></pre>"
    picture = picture and f'<div class="nbr-card nbr-step-screen">{picture}</div>'
    return (
        f"{assets.style_html('player.css')}"
        '<div class="nbr nbr-player mathjax_ignore tex2jax_ignore" tabindex="0" role="group" '
        'aria-label="Episode player" data-lm-suppress-shortcuts="true">'
        f'<div class="nbr-head"><span class="nbr-title">{escape(recording.title)}</span>{agents}</div>'
        f"{_controls(recording.length, count)}{thinning}"
        f'<div class="nbr-cards">{picture}{for_each_view(lambda view: _cards(view, recording.length))}</div>'
        f"{for_each_view(lambda view: _notes([*recording.notes, *view.notes]))}"
        f'<div class="nbr-step-small-print">{_KEYS}</div></div>'
    )


def _controls(length: int, count: int) -> str:
    speeds = "".join(f'<option value="{each}"{" selected" if each == 1 else ""}>{each}×</option>' for each in _SPEEDS)
    return (
        '<div class="nbr-row"><button type="button" class="nbr-primary" data-control="play" title="Space">Play</button>'
        '<button type="button" data-control="back" aria-label="Step back" title="Step back (←)">←</button>'
        '<button type="button" data-control="next" aria-label="Step forward" title="Step forward (→)">→</button>'
        f'<input type="range" data-control="slider" aria-label="Step" min="0" max="{count - 1}" value="0">'
        f'<span>step <b data-control="step" style="min-width:{len(f"{length:,}")}ch"></b> of {length:,}</span>'
        f'<label>Speed <select data-control="speed">{speeds}</select></label></div>'
    )


def _cards(view: View, length: int) -> str:
    main = "".join(map(_card, view.beside_screen))
    details = "".join([*map(_card, view.below_screen), *(_chart(each, view, length) for each in view.curves)])
    return (
        f'<div class="nbr-cards nbr-step-main" style="--nbr-columns:{view.columns}">{main}</div>'
        f'<div class="nbr-step-details">{details}</div>'
    )


def _card(card: StepCard) -> str:
    return (
        f'<section class="nbr-card"><div class="nbr-label">{escape(card.title)}</div>'
        f'<div class="nbr-step-small-print">{escape(card.subtitle)}</div><div class="nbr-step-items"></div></section>'
    )


def _chart(curves: Curves, view: View, length: int) -> str:
    series = [
        charts.Series(name, view.first_step + np.arange(len(line)), line, gaps=True)
        for name, line in curves.lines.items()
    ]
    is_finite = all(np.isfinite(line).all() for line in curves.lines.values())
    chart = charts.chart_html(
        series,
        x_label="step",
        y_label=curves.title if is_finite else f"{curves.title}; a gap is NaN or infinity",
        height=100,
        x_ticks=4,
        legend=len(series) > 1,
        x_cover=(0, length),
        cursor=True,
    )
    return f'<div class="nbr-card">{chart}</div>'


def _notes(notes: list[str]) -> str:
    return "".join(f'<div class="nbr-step-small-print">{escape(note)}</div>' for note in notes)
