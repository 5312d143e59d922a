"""The small HTML table with which a result, such as a `Batch`, shows itself in the notebook."""

from collections.abc import Sequence

from nbrollout.display.markup import literal

# Inline styles survive in an untrusted notebook, and translucent greys suit both themes.
_CELL = "text-align:left;padding:3px 18px 3px 0;border:none;border-top:1px solid rgba(128,128,128,0.25)"


def heading_html(title: str) -> str:
    return f'<div style="font-weight:600;padding:4px 0">{literal(title)}</div>'


def table_html(title: str, rows: Sequence[tuple[str, str]]) -> str:
    """Returns a titled table of names and values. All of them are escaped."""
    body = "".join(
        f'<tr style="background:transparent"><th scope="row" style="{_CELL};font-weight:normal;opacity:0.7">'
        f'{literal(name)}</th><td style="{_CELL}">{literal(value)}</td></tr>'
        for name, value in rows
    )
    return (
        f"<div>{heading_html(title)}"
        f'<table style="border-collapse:collapse;table-layout:auto;margin:0 0 6px 0;font-size:13px">'
        f"{body}</table></div>"
    )
