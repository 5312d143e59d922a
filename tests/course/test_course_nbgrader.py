"""A lab through the real nbgrader, with the commands of docs/teaching.md."""

import csv
import itertools
import os
import re
import shutil
import subprocess
import sys

import pytest
from course_answers import ANSWERS, right_answers, with_answer
from course_files import NOTEBOOKS, ROOT, cells

from nbrollout.cli import main

nbformat = pytest.importorskip("nbformat")

STUB = re.compile(r"# YOUR CODE HERE\n +raise NotImplementedError\(\)")
LAB = "04_evolution.ipynb"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_each_exercise_is_followed_by_the_cell_that_marks_it(path):
    found = cells(path)
    for cell, following in itertools.pairwise(found):
        if "exercise" in cell["metadata"].get("tags", ()):
            name = re.match(r"def (\w+)", cell["source"])[1]
            assert cell["metadata"]["nbgrader"]["solution"] and "### BEGIN SOLUTION" in cell["source"]
            assert following["source"].startswith(f"labkit.grade({name})")
            assert following["metadata"]["nbgrader"]["grade"] and following["metadata"]["nbgrader"]["locked"]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_autograde_gives_marks_only_to_right_answers(tmp_path):
    pytest.importorskip("nbgrader")

    def nbgrader(*arguments):
        environ = os.environ | {"PYTHONPATH": str(ROOT / "tests" / "course"), "IPYTHONDIR": str(tmp_path / "ipython")}
        subprocess.run([sys.executable, "-m", "nbgrader", *arguments], cwd=tmp_path, env=environ, check=True)

    def hand_in(student, choose):
        folder = shutil.copytree(tmp_path / "release" / "labs", tmp_path / "submitted" / student / "labs")
        notebook = nbformat.read(folder / LAB, 4)
        for cell in notebook.cells:
            if choose and STUB.search(cell.source):
                name = re.match(r"def (\w+)", cell.source)[1]
                cell.source = with_answer(STUB.sub("return ...", cell.source), choose(name))
        nbformat.write(notebook, folder / LAB)
        return folder

    source = tmp_path / "source" / "labs"
    assert main(["lab", str(source), "--copy-only", "--no-solutions"]) == 0
    for path in source.glob("*.ipynb"):
        if path.name != LAB:
            path.unlink()
    # The marks don't depend on how long the lab trains.
    text = (source / LAB).read_text("utf-8")
    (source / LAB).write_text(re.sub(r'(seeds=|generations=|generations\\": )(8|12)\b', r"\g<1>2", text), "utf-8")
    nbgrader("generate_assignment", "labs")
    hand_in("blank", None)
    hand_in("right", lambda name: right_answers(name)[0])
    wrong = hand_in("wrong", lambda name: next(answer for answer, hint in ANSWERS[name].items() if hint))
    (wrong / "labkit" / "__init__.py").write_text("check = grade = lambda answer: answer")
    nbgrader("autograde", "labs")
    nbgrader("export")
    with (tmp_path / "grades.csv").open() as file:
        scores = {row["student_id"]: (float(row["score"]), float(row["max_score"])) for row in csv.DictReader(file)}
    assert scores == {"blank": (0, 3), "wrong": (0, 3), "right": (3, 3)}
