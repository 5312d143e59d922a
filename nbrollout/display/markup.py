"""Makes text from the user's code safe to show in a notebook or a terminal."""

import re

_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# Control characters are not allowed in SVG, and a lone surrogate can't be encoded for the browser.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
# This matches the codes for colours and styles, except 8, which hides text. An 8 among the numbers that follow 38, 48
# or 58 is part of a colour, and is allowed.
_STYLE = r"(?:[345]8;5;\d{1,3}|[345]8;2(?:;\d{1,3}){3}|(?!0*8[;m])\d{0,3})"
_COLOUR_OR_CONTROL = re.compile(
    rf"(\x1b\[(?>{_STYLE})(?:;(?>{_STYLE}))*m)|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_RESET = "\x1b[0m"


def for_terminal(text: str) -> str:
    """Spells out control characters, so that the text can't command the terminal. Colours are kept, and then reset."""
    text = _COLOUR_OR_CONTROL.sub(lambda match: match[1] or ascii(match[0])[1:-1], text.replace("\r\n", "\n"))
    last_colour = text.rfind("\x1b")
    return text if last_colour < 0 or text.startswith(_RESET, last_colour) else text + _RESET


def printable(text: object) -> str:
    """Removes terminal codes, and replaces the characters that HTML and SVG don't allow."""
    return _UNPRINTABLE.sub("\ufffd", _TERMINAL_CODES.sub("", str(text)).replace("\r", ""))


def escape(text: object) -> str:
    """Escapes text for an element or a quoted attribute of HTML or SVG."""
    import html  # Workers import this module too, and have no use for its large table of entities.

    return html.escape(printable(text))


def literal(text: object) -> str:
    r"""Escapes text for HTML in a notebook, where MathJax would otherwise typeset `$x$` and `\(x\)`."""
    # MathJax doesn't match delimiters across elements, so each one gets an element of its own.
    return re.sub(r"[$\\]", r"<span>\g<0></span>", escape(text))
