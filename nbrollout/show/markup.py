"""Other people's text, made safe to show."""

import html
import re

_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# Control characters are not allowed in SVG, and a lone surrogate can't be encoded for the browser.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff\ufffe\uffff]")


def printable(text: object) -> str:
    return _UNPRINTABLE.sub("\ufffd", _TERMINAL_CODES.sub("", str(text)).replace("\r", ""))


def escape(text: object) -> str:
    """Text for HTML or SVG, in an element or a quoted attribute."""
    return html.escape(printable(text))


def literal(text: object) -> str:
    """Text for an HTML element in a notebook, where MathJax would otherwise typeset `$x$` and `\\(x\\)`."""
    # MathJax never matches a delimiter across elements.
    return re.sub(r"[$\\]", r"<span>\g<0></span>", escape(text))
