import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    (built,) = folder.glob("*.whl")
    static = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("nbrollout/display/static/*")}
    wanted = {"nbrollout/py.typed", "nbrollout/notebooks/01_quickstart.ipynb", *static}
    assert static and wanted <= set(zipfile.ZipFile(built).namelist())
    return built


def git_url(folder):
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs git and a clone")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize(
    ("source", "arguments", "expected"),
    [(wheel, ["demo", "--seconds=2"], "steps per second"), (git_url, ["lab", "course", "--copy-only"], "course")],
    ids=["wheel", "git"],
)
def test_the_command_runs_when_installed_outside_the_checkout(source, arguments, expected, tmp_path):
    site = tmp_path / "site-packages"
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    run(sys.executable, "-m", "pip", "install", *options, source(tmp_path))
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(sys.executable, "-c", "import nbrollout; print(nbrollout.__file__)", **elsewhere)
    assert expected in run(shutil.which("nbrollout", path=site / "bin"), *arguments, **elsewhere)


@pytest.mark.slow
def test_a_litert_that_cannot_be_imported_gives_way_to_tensorflow(tmp_path):
    (tmp_path / "ai_edge_litert.py").write_text("raise ImportError('built for another system')")
    code = """if True:
        import keras, nbrollout as nbr
        net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        pool = nbr.RolloutPool("CartPole-v1", nbr.Categorical(net), num_envs=1)
        print(pool.engine, pool.collect(2).rewards.sum())
    """
    script = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert script.stdout == "tensorflow 2.0\n" and "built for another system" in script.stderr, script.stderr
