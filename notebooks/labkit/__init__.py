"""What the course's notebooks share: self-checks, worked solutions, pictures and a game board. Keep it beside them."""

from nbrollout.cli.lab import course_folder

# A course that was handed out without its solutions takes its checks from the installed package.
__path__.append(str(course_folder() / "labkit"))

from labkit.marking import check, grade, marks, solution  # noqa: E402

__all__ = ["check", "grade", "marks", "solution"]
