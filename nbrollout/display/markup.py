"""Other people's text, made safe to show."""

import html
import re

_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# Control characters are not allowed in SVG, and a lone surrogate can't be encoded for the browser.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
# Colours and styles, but not code 8, which hides text. The numbers after 38 and 48 are a colour's own.
_STYLE = r"(?:[345]8;5;\d{1,3}|[345]8;2(?:;\d{1,3}){3}|(?!0*8[;m])\d{0,3})"
_COLOUR_OR_CONTROL = re.compile(
    rf"(\x1b\[(?>{_STYLE})(?:;(?>{_STYLE}))*m)|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_RESET = "\x1b[0m"


def for_terminal(text: str) -> str:
    """Text that can't move the cursor or command the terminal: controls are spelled out, and colours end with it."""
    text = _COLOUR_OR_CONTROL.sub(lambda match: match[1] or ascii(match[0])[1:-1], text.replace("\r\n", "\n"))
    last_colour = text.rfind("\x1b")
    return text if last_colour < 0 or text.startswith(_RESET, last_colour) else text + _RESET


def printable(text: object) -> str:
    return _UNPRINTABLE.sub("\ufffd", _TERMINAL_CODES.sub("", str(text)).replace("\r", ""))


def escape(text: object) -> str:
    """Text for HTML or SVG, in an element or a quoted attribute."""
    return html.escape(printable(text))


def literal(text: object) -> str:
    """Text for an HTML element in a notebook, where MathJax would otherwise typeset `$x$` and `\\(x\\)`."""
    # MathJax never matches a delimiter across elements.
    return re.sub(r"[$\\]", r"<span>\g<0></span>", escape(text))
