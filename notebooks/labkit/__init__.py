"""What the course's notebooks share: self-checks, worked solutions, pictures and a game board. Keep it beside them."""

from labkit.marking import check, marks, solution

__all__ = ["check", "marks", "solution"]
