"""Turns one frame into what a browser can show: a compressed picture, or text in its terminal colours."""

import base64
import io
import re

import numpy as np

from nbrollout.display.markup import literal

_STYLE_CODE = re.compile(r"\x1b\[([0-9;]*)m")
_LONG_COLOUR = re.compile(r"(?<!\d)[345]8;(?:5;\d+|2(?:;\d+){3})")
# A terminal's eight colours, in shades that can be read on white and on black.
_COLOURS = ("#757c86", "#e0453a", "#1ba672", "#e69f00", "#2f86de", "#c455c9", "#1fb2cf", "#a9afb8")


def encode(frame: np.ndarray, *, is_exact: bool = False, longest_side: int | None = None) -> tuple[str, bytes]:
    """Returns the media type and the bytes of a picture of uint8 `[height, width, 3]`, or of grey `[height, width]`.

    By default it is a JPEG, which is quick to make and small for any scene. An exact one is a PNG, which suits small
    images and drawings with few colours.
    """
    from PIL import Image

    image = Image.fromarray(np.ascontiguousarray(frame))
    if longest_side is not None:
        image.thumbnail((longest_side, longest_side), Image.Resampling.BOX)
    file = io.BytesIO()
    if is_exact:
        image.save(file, "PNG")
        return "image/png", file.getvalue()
    # Without `subsampling=0`, thin coloured lines would bleed into their surroundings.
    image.save(file, "JPEG", quality=85, subsampling=0)
    return "image/jpeg", file.getvalue()


def data_uri(frame: np.ndarray, *, is_exact: bool = False, longest_side: int | None = None) -> str:
    """Returns `encode`'s picture as the `src` of an `<img>`."""
    media_type, data = encode(frame, is_exact=is_exact, longest_side=longest_side)
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def text_html(frame: str) -> str:
    """Escapes a frame of text for a `<pre>`, and keeps its colours, which are all that shows where Taxi's car is."""
    first, *rest = _STYLE_CODE.split(frame)
    html = literal(first)
    style: dict[str, str] = {}
    for codes, text in zip(rest[::2], rest[1::2]):
        # One of 256 or more colours is shown as blue, and its numbers must not be read as codes of their own.
        codes = _LONG_COLOUR.sub(lambda match: f"{match[0][0]}4", codes)
        for code in codes.split(";"):
            _apply(int(code[:4] or 0), style)
        rules = ";".join(f"{name}:{value}" for name, value in style.items())
        html += f'<span style="{rules}">{literal(text)}</span>' if rules else literal(text)
    return html


def _apply(code: int, style: dict[str, str]) -> None:
    tens, digit = divmod(code, 10)
    if code == 0:
        style.clear()
    elif code in (1, 22):
        style["font-weight"] = "bold" if code == 1 else "normal"
    elif tens in (3, 9):
        style["color"] = _COLOURS[digit] if digit < len(_COLOURS) else "inherit"
    elif tens in (4, 10):
        style["background-color"] = _COLOURS[digit] if digit < len(_COLOURS) else "transparent"
