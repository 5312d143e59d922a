import importlib.util
import json
import os
import secrets
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from course_files import COURSE, NOTEBOOKS, ROOT
from support.waiting import until

from nbrollout.cli import main

MAIN = "import sys, nbrollout.cli; sys.exit(nbrollout.cli.main())"


def files(folder):
    found = [*folder.glob("*.ipynb"), *folder.glob("labkit/*.py")]
    return {path.relative_to(folder): path.read_bytes() for path in found}


def test_lab_copies_the_course_into_a_default_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["lab", "--copy-only"]) == 0
    assert files(tmp_path / "nbrollout-course") == files(COURSE) and len(files(COURSE)) > 6


def test_lab_inside_the_course_uses_that_course(tmp_path, monkeypatch):
    main(["lab", str(tmp_path / "mine"), "--copy-only"])
    (tmp_path / "mine" / NOTEBOOKS[0].name).unlink()
    for folder in ("mine", "mine/labkit"):
        monkeypatch.chdir(tmp_path / folder)
        assert main(["lab", "--copy-only"]) == 0
    assert not list(tmp_path.rglob("nbrollout-course")) and files(tmp_path / "mine") == files(COURSE)


def test_lab_inside_a_course_that_has_lost_labkit_brings_it_back(tmp_path, monkeypatch):
    main(["lab", str(tmp_path), "--copy-only"])
    (tmp_path / "sweeps").mkdir()
    for folder in (tmp_path, tmp_path / "sweeps"):
        shutil.rmtree(tmp_path / "labkit")
        monkeypatch.chdir(folder)
        assert main(["lab", "--copy-only"]) == 0
        assert not list(tmp_path.rglob("nbrollout-course")) and files(tmp_path) == files(COURSE)


def test_a_course_without_solutions_has_none_and_stays_so(tmp_path):
    for options in (["--no-solutions"], []):
        assert main(["lab", str(tmp_path), "--copy-only", *options]) == 0
        text = b"".join(files(tmp_path).values()).decode()
        assert text.count("def refit") == 1 and "<summary>" not in text and "solution stands in" not in text
    code = "import labkit\ndef speedup(share, workers): return 1\nassert labkit.check(speedup) is speedup"
    code += "\nlabkit.solution('speedup')"
    ran = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert "not yet" in ran.stdout and "without its solutions" in ran.stderr


def test_no_solutions_refuses_a_folder_that_has_them(tmp_path, capsys):
    main(["lab", str(tmp_path), "--copy-only"])
    assert main(["lab", str(tmp_path), "--copy-only", "--no-solutions"]) == 1
    assert "Name a new folder" in capsys.readouterr().err and files(tmp_path) == files(COURSE)


def test_lab_brings_an_unedited_file_of_an_earlier_release_up_to_date(tmp_path):
    (tmp_path / "labkit").mkdir()
    released = (
        "What the course's notebooks share: self-checks, worked solutions and a few pictures. Keep it beside them."
    )
    code = 'from labkit.marking import check, marks, solution\n\n__all__ = ["check", "marks", "solution"]\n'
    (tmp_path / "labkit" / "__init__.py").write_bytes(f'"""{released}"""\n\n{code}'.encode())
    main(["lab", str(tmp_path), "--copy-only"])
    assert files(tmp_path) == files(COURSE)


@pytest.mark.skipif(sys.platform == "win32", reason="A symbolic link needs a privilege there.")
def test_lab_keeps_edits_and_brings_back_what_was_deleted(tmp_path, capsys):
    folder = tmp_path / "Zoë's labs" / "week 1"
    main(["lab", str(folder), "--copy-only"])
    edited, deleted, linked = (folder / path.name for path in NOTEBOOKS[:3])
    edited.write_text("my answers")
    deleted.unlink()
    linked.unlink()
    linked.symlink_to(tmp_path / "elsewhere")
    capsys.readouterr()

    assert main(["lab", str(folder), "--copy-only"]) == 0
    assert edited.read_text() == "my answers" and not (tmp_path / "elsewhere").exists()
    assert deleted.read_bytes() == NOTEBOOKS[1].read_bytes()
    said = capsys.readouterr().out
    assert "Copied 1 file " in said and edited.name in said and deleted.name not in said


def test_a_file_in_place_of_the_folder_is_refused_and_kept(tmp_path, capsys):
    (tmp_path / "notes").write_text("mine")
    assert main(["lab", str(tmp_path / "notes"), "--copy-only"]) == 1
    assert "Name a folder" in capsys.readouterr().err and (tmp_path / "notes").read_text() == "mine"


@pytest.mark.skipif(sys.platform == "win32", reason="It has no limit on a file's size.")
def test_a_full_disk_leaves_no_half_file_to_be_taken_for_an_edit(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    command = [sys.executable, "-B", "-c", f"{limit}; {MAIN}", "lab", tmp_path, "--copy-only"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "Can't copy" in result.stderr
    assert not files(tmp_path)


def test_without_jupyterlab_it_says_what_to_install(tmp_path, monkeypatch, capsys):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "jupyterlab" else find(name))
    assert main(["lab", str(tmp_path)]) == 1
    said = capsys.readouterr().err
    assert "JupyterLab" in said and 'pip install ".[lab]"' in said
    assert files(tmp_path) == files(COURSE)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_lab_from_a_wheel_serves_the_quickstart(tmp_path):
    pytest.importorskip("jupyterlab")
    pytest.importorskip("build")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], cwd=tmp_path, check=True)
    site = tmp_path / "site"
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), site, "zip")
    (site / "nbrollout" / "notebooks" / "labkit" / "from_the_wheel.py").touch()

    token, folder = secrets.token_hex(16), tmp_path / "course"
    env = os.environ | {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    env |= {"PYTHONPATH": str(site), "JUPYTER_TOKEN": token}
    options = ["--no-browser", "--jupyter", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    server = subprocess.Popen([sys.executable, "-c", MAIN, "lab", folder, *options], cwd=tmp_path, env=env)

    def address():
        assert server.poll() is None
        try:
            return json.loads(next((tmp_path / "RUNTIME").glob("jpserver-*.json")).read_text())["url"]
        except (StopIteration, ValueError):
            return None

    def get(path):
        request = urllib.request.Request(url + path, headers={"Authorization": f"token {token}"})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
                return response.url, response.read()
        except OSError:
            return None

    try:
        url = until(address, seconds=200)
        assert "/lab/tree/01_quickstart.ipynb" in until(lambda: get(""), seconds=30)[0]
        assert json.loads(get("api/contents/01_quickstart.ipynb")[1])["type"] == "notebook"
    finally:
        server.kill()
        server.wait()
    assert files(folder) == files(COURSE) | {Path("labkit/from_the_wheel.py"): b""}
