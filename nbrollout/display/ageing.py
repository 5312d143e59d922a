"""Makes a live output in the notebook say, by itself, when its updates have stopped.

A dead kernel can't say that it is dead. So each frame holds what to show while it is fresh and what to show after that,
and a CSS animation switches between them. The next frame starts the animation again. Where there is no stylesheet, as
in an untrusted notebook, the frame shows as aged from the start.
"""

from nbrollout.display.markup import literal
from nbrollout.display.text import moment

SPARE_SECONDS = 3.0
"""How late a frame may be before the one on show ages."""

# The animations last no time, and hold their first keyframe during their delay, so the browser has nothing to redraw.
# An HTML export's body has the class jp-Notebook, and nothing in an export is live.
RULES = """
.nbr-ages {display:inline-grid;justify-items:end}
.nbr-ages > * {grid-area:1/1}
.nbr-fresh {display:block!important;visibility:hidden;animation:nbr-shown 0s var(--nbr-life) backwards}
.nbr-aged {animation:nbr-hidden 0s var(--nbr-life) backwards}
.nbr-live .nbr-fades {filter:grayscale(1);opacity:0.6;animation:nbr-vivid 0s var(--nbr-life) backwards}
body.jp-Notebook .nbr-saved * {animation:none!important}
@keyframes nbr-shown {from, to {visibility:visible}}
@keyframes nbr-hidden {from, to {visibility:hidden}}
@keyframes nbr-vivid {from, to {filter:none;opacity:1}}
"""


def live_frame(html: str, seconds_to_next: float) -> str:
    """Wraps a frame whose successor is due in so many seconds. Its parts of the class nbr-fades go grey as it ages."""
    return f'<div class="nbr-live" style="--nbr-life:{SPARE_SECONDS + 2 * seconds_to_next:.0f}s">{html}</div>'


def status_html(fresh: str, time: float) -> str:
    """Returns HTML that shows `fresh` at first, and then that there has been no update since `time`."""
    return (
        f'<div class="nbr-ages"><div class="nbr-fresh" style="display:none">{fresh}</div>'
        '<div class="nbr-aged" style="padding:0 7px;border-radius:4px;background-color:rgba(230,159,0,0.25)">'
        f"<b>Not live</b> since {literal(moment(time))}</div></div>"
    )
