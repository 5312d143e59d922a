"""The colours of the notebook's dashboard, and the small HTML elements that it is built from.

The layout is in inline styles, which an untrusted notebook keeps. It drops the stylesheet, so that holds only
refinements. Text takes the notebook's own colour and backgrounds are translucent, so nothing needs to know the theme.
"""

from collections.abc import Iterable

from nbrollout.display import ageing
from nbrollout.status import State

BLUE, GREEN, AMBER, RED, GREY = "#2f86de", "#1ba672", "#e69f00", "#e0453a", "#8b929c"
KERNEL = "rgba(139,146,156,0.5)"
OTHERS = "rgba(176,137,92,0.6)"
RETURN = "#d9569b"
TINT = "rgba(128,128,128,0.07)"
ERROR_TINT = "rgba(224,69,58,0.1)"
TEXT = "font-size:13px;line-height:1.4;text-align:left"
STATE_COLORS = {
    State.STARTING: BLUE,
    State.IDLE: GREY,
    State.RUNNING: GREEN,
    State.STALLED: AMBER,
    State.RESTARTING: BLUE,
    State.FAILED: RED,
    State.CLOSED: GREY,
}
TIME_COLORS = ("#8467d7", "#e377ae", "#f0ad32", "rgba(128,128,128,0.35)")
"""The colours of the time spent in the env, in the policy, in transfer and waiting."""
WAITING_FOR_OTHERS = "rgba(128,128,128,0.65)"

# These run from dark to light as well as blue to green, so their order shows without hue. Red is kept for faults.
_RAMP = ("#4a5fd9", "#3a7fe3", "#2b9be0", "#1fb2cf", "#22c1b0", "#4bcb8c", "#83d06b", "#b9d04f")
BANDS = len(_RAMP)

STYLESHEET = f"""<style>
.nbr-root {{container-type:inline-size;width:100%;max-width:1400px;font-variant-numeric:tabular-nums}}
.nbr-root.widget-vbox {{box-sizing:border-box;padding-right:20px;max-width:1420px}}
.nbr-root .widget-html {{display:block;margin:0;width:100%;flex:none}}
.nbr-root .widget-html > .widget-html-content {{line-height:0}}
.nbr-root .nbr-workers {{max-height:392px;overflow:auto}}
.nbr-root .jupyter-widgets-disconnected::before, .nbr-root.jupyter-widgets-disconnected::before {{display:none}}
.nbr-root table.nbr-table > * > tr {{background:none;border:none}}
.nbr-root table.nbr-table > * > tr > * {{padding:0 6px;height:27px;white-space:nowrap;text-align:right;
 vertical-align:middle;line-height:1;border:none;border-bottom:1px solid rgba(128,128,128,0.14)}}
.nbr-root table.nbr-table > tbody > tr:hover {{background:{TINT}}}
.nbr-root table.nbr-table > thead {{position:sticky;top:0;z-index:1;border:none;
 background:var(--jp-layout-color0,var(--colab-primary-surface-color,var(--vscode-editor-background,white)))}}
.nbr-root table.nbr-table svg, .nbr-root table.nbr-table img {{display:block;margin:0}}
@container (max-width:1060px) {{.nbr-root .nbr-hosts .nbr-from-940 {{display:none}}}}
@container (max-width:940px) {{.nbr-root .nbr-from-940, .nbr-root .nbr-hosts .nbr-from-740 {{display:none}}}}
@container (max-width:740px) {{.nbr-root .nbr-from-740 {{display:none}}
 .nbr-root table.nbr-table > thead > tr > th {{width:auto!important;white-space:normal}}}}
@container (max-width:540px) {{.nbr-root .nbr-from-540 {{display:none}}
 .nbr-root table.nbr-table > * > tr > * {{padding:0 3px;font-size:12px}}}}
@container (max-width:420px) {{.nbr-root .nbr-from-420 {{display:none}}}}
{ageing.RULES}</style>"""


def band_colors(count: int) -> list[str]:
    """Returns `count` colours, at most `BANDS`, spread evenly over the ramp."""
    first, last = (1, 2 * count) if count < 4 else (0, BANDS - 1)
    return [_RAMP[first + round(n * (last - first) / max(count - 1, 1))] for n in range(count)]


def swatch(color: str, *, dot: bool = False) -> str:
    return (
        f'<span style="display:inline-block;width:9px;height:9px;margin-right:6px;border-radius:{5 if dot else 2}px;'
        f'background-color:{color}"></span>'
    )


def dim(html: str) -> str:
    return f'<span style="opacity:0.68;font-weight:normal">{html}</span>'


def bar(pieces: Iterable[tuple[float, str]], height: int) -> str:
    """Returns a horizontal bar made of pieces, each a share of the width and a colour."""
    inside = "".join(
        f'<div style="width:{100 * min(share, 1):.1f}%;background-color:{color}"></div>'
        for share, color in pieces
        if share > 0
    )
    return (
        f'<div style="display:flex;height:{height}px;border-radius:{min(4, height // 2)}px;overflow:hidden;'
        f'background-color:rgba(128,128,128,0.14)">{inside}</div>'
    )


def row(items: Iterable[str], *, gap: int = 14, style: str = "") -> str:
    """Lays items side by side, and wraps them where the column is narrow."""
    return (
        f'<div style="display:flex;flex-wrap:wrap;align-items:baseline;column-gap:{gap}px;row-gap:2px;{style}">'
        f"{''.join(f'<div>{item}</div>' for item in items if item)}</div>"
    )


def spread(left: str, right: str, *, style: str = "") -> str:
    return row([left, right], style=f"justify-content:space-between;{style}")
