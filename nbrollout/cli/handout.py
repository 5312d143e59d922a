"""Takes the solutions and the answers out of the course's files, for `nbrollout lab --no-solutions`."""

import json
import re
from pathlib import Path

NOTICE = Path("labkit", "NO_SOLUTIONS.txt")
_NOTICE_TEXT = b"This course was handed out without its solutions. `nbrollout lab` keeps it that way.\n"
_ANSWERS = re.compile(r"\n*<details><summary>Answers</summary>.*?</details>", re.DOTALL)
_STAND_IN = re.compile(r"^Until your answer is right, the worked solution stands in.*$", re.MULTILINE)


def without_solutions(files: dict[Path, bytes]) -> dict[Path, bytes]:
    """The checks go too, since they compute the right results. `labkit` then imports the installed ones."""
    kept = {NOTICE: _NOTICE_TEXT}
    for name, content in files.items():
        if name.suffix == ".ipynb":
            kept[name] = _without_answers(content)
        elif name.stem != "solutions" and not name.stem.startswith("check_"):
            kept[name] = content
    return kept


def _without_answers(content: bytes) -> bytes:
    notebook = json.loads(content)
    for cell in notebook["cells"]:
        if cell["cell_type"] == "markdown":
            text = _ANSWERS.sub("", "".join(cell["source"]))
            cell["source"] = _STAND_IN.sub("The cells after an exercise need your answer.", text).splitlines(True)
    return (json.dumps(notebook, indent=1, ensure_ascii=False) + "\n").encode()
