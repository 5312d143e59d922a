import importlib.metadata
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
from support.waiting import until_ended

import nbrollout as nbr
from nbrollout import cli
from nbrollout.cli import doctor

# As after a plain `pip install`: no extra can be imported, in the command or in its workers.
NO_EXTRAS = """
import sys
from importlib.machinery import PathFinder
EXTRAS = "cma pandas matplotlib pygame ray torch stable_baselines3 ipykernel scipy cv2".split()
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in EXTRAS else find(name, *rest)
"""


def environment(**more):
    return {name: value for name, value in os.environ.items() if not name.startswith(("TF_", "NBROLLOUT_"))} | more


def command(*arguments, **more):
    line = [sys.executable, "-m", "nbrollout", *arguments]
    return subprocess.run(line, env=environment(**more), capture_output=True, text=True, errors="replace", check=False)


def test_help_is_given_without_loading_anything_heavy():
    code = "import sys, nbrollout.cli as c; c.main([]); assert not {'numpy', 'tensorflow'} & set(sys.modules)"
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert re.search(r"demo +Run a Keras policy", shown)
    assert re.search(r"doctor +Check this installation", shown)


def test_the_installed_command_is_this_one_and_knows_its_version(capsys):
    (entry,) = importlib.metadata.entry_points(group="console_scripts", name="nbrollout")
    with pytest.raises(SystemExit):
        entry.load()(["--version"])
    assert capsys.readouterr().out == f"nbrollout {nbr.__version__}\n"


@pytest.mark.parametrize("arguments", ["dmeo", "demo --envs 0", "demo --seconds nan", "demo --backend fork"])
def test_a_wrong_argument_is_named_at_once(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments.split())
    assert arguments.split()[-1] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_demo_runs_keras_in_workers_with_no_extras_and_no_chatter(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NO_EXTRAS)
    done = command("demo", "--seconds=2", "--workers=2", PYTHONPATH=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert "16 envs on 2 workers (backend spawn, engine litert)" in done.stdout
    assert re.search(r"Collected [\d,]+ steps in [\d.]+ s: [\d,]+ steps per second", done.stdout)
    before, after = map(int, re.search(r"from (\d+) to (\d+)", done.stdout).groups())
    assert after > before
    assert len(set(re.findall(r"pid (\d+)", done.stdout))) == 2
    assert {line.split()[0] for line in done.stderr.splitlines() if line.strip()} == {"collecting", "training"}
    assert re.search(r"\| [\d,]+ steps/s", done.stderr) and "|," not in done.stderr


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_ends_the_demo_with_no_traceback_and_no_worker():
    code = "import signal, sys, nbrollout.cli as c; signal.signal(2, signal.default_int_handler); sys.exit(c.main())"
    line = [sys.executable, "-c", code, "demo", "--seconds=200"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment()) as demo:
        try:
            assert any("worker" in said for said in demo.stdout)
            workers = psutil.Process(demo.pid).children()
            demo.send_signal(signal.SIGINT)
            complaints = demo.communicate(timeout=60)[1]
        finally:
            demo.kill()
    assert (demo.returncode, "Traceback" in complaints) == (130, False)
    assert workers
    until_ended(workers)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_doctor_tries_every_backend_and_finds_a_sound_machine_sound():
    done = command("doctor", CPU_LIMIT="1", MEM_LIMIT="1.9G")
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    for name in ["inline", "thread", "spawn", "Keras on LiteRT", *["forkserver"] * (sys.platform == "linux")]:
        assert re.search(rf"ok +{name}: started and took 200 steps", done.stdout)
    assert f"tensorflow {importlib.metadata.version('tensorflow')}" in done.stdout
    assert re.search(r"note +1 of the machine's \d+ CPUs can be used\n +Workers will take turns", done.stdout)
    assert re.search(r"note .* of 1.9 GiB \(MEM_LIMIT\) is free\n +Prefer heads", done.stdout)


@pytest.mark.slow
def test_the_doctor_says_what_to_do_when_workers_can_not_start(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif 'nbrollout.worker' in sys.orig_argv: print('no workers here', flush=True); os._exit(9)"
    )
    done = command("doctor", "--quick", PYTHONPATH=str(tmp_path))
    assert done.returncode == 1
    assert re.search(r"PROBLEM +spawn: .*exited with code 9", done.stdout)
    assert 'use backend="thread"' in done.stdout
    assert re.search(r"ok +thread:", done.stdout)
    assert done.stdout.endswith("1 problem found.\n")


@pytest.mark.parametrize(
    ("installed", "variables", "text", "advice"),
    [
        ({"gymnasium": "0.29.1"}, {}, "gymnasium 0.29.1 is older than", 'pip install "gymnasium>='),
        ({"dill": None}, {}, "dill is not installed", 'pip install "dill>='),
        ({"jupyterlab": "4.0", "jupyterlab_widgets": None}, {}, "lacks the extension", "jupyterlab_widgets>="),
        ({"ipywidgets": "7.7.1", "jupyterlab_widgets": "3.0.17"}, {}, "lacks the extension", "widgets>=1,<3"),
        ({}, {"KERAS_BACKEND": "jax"}, "KERAS_BACKEND is 'jax'", "KERAS_BACKEND=tensorflow"),
        ({}, {"MEM_LIMIT": "300M"}, "of 300 MiB (MEM_LIMIT)", "Shut down other kernels"),
        ({}, {"NBROLLOUT_MAX_WORKERS": "few"}, "NBROLLOUT_MAX_WORKERS is 'few'", "Set it to a whole number"),
    ],
)
def test_each_problem_comes_with_what_to_do(monkeypatch, installed, variables, text, advice):
    real = doctor._version
    monkeypatch.setattr(doctor, "_version", lambda name: installed.get(name, real(name)))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    findings = [*doctor.versions(), *doctor.machine(), *doctor.notebooks()]
    (problem,) = [finding for finding in findings if finding.severity is doctor.Severity.PROBLEM]
    assert text in problem.text
    assert advice in problem.text + problem.advice


@pytest.mark.slow
def test_the_doctor_names_a_backend_from_keras_s_own_file(tmp_path):
    (tmp_path / "keras.json").write_text('{"backend": "jax"}')
    done = command("doctor", "--quick", KERAS_HOME=str(tmp_path), KERAS_BACKEND="")
    assert done.returncode == 1 and done.stdout.endswith("1 problem found.\n")
    assert re.search(
        r"PROBLEM +Keras's backend is 'jax' in .*keras.json.*\n +Put \"backend\": \"tensorflow\"", done.stdout
    )


@pytest.mark.parametrize(("text", "variable"), [('{"backend": "jax"}', "tensorflow"), ("{", ""), ("{}", "")])
def test_the_doctor_reads_the_backend_as_keras_does(tmp_path, monkeypatch, text, variable):
    (tmp_path / "keras.json").write_text(text)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setenv("KERAS_BACKEND", variable)
    assert list(doctor.keras_backend()) == []
