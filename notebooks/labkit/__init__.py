"""What the course's notebooks share: self-checks, worked solutions and a few pictures. Keep it beside them."""

from labkit.marking import check, marks, solution

__all__ = ["check", "marks", "solution"]
