"""Reads the package's stylesheets and scripts, which are the plain files in `static/`."""

from functools import cache
from importlib import resources

_SHARED = ("look.css", "ageing.css")


@cache
def read(name: str) -> str:
    return resources.files("nbrollout.display").joinpath("static", name).read_text(encoding="utf-8")


def css(*own: str) -> str:
    """Returns the rules that all displays share, followed by those of the files named."""
    return "".join(read(name) for name in (*_SHARED, *own))


def style_html(*own: str) -> str:
    return f"<style>{css(*own)}</style>"
