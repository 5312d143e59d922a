"""One clean server forks every pool's workers, and hands out nothing stale."""

import os

import psutil
import pytest
from fault_tools import processes, warnings_in
from support.kernel import IMPORTS, TRAINING, Kernel
from support.marks import linux_only
from support.waiting import until_ended

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300), linux_only]


def parents(kernel, pool="pool"):
    return {worker.ppid() for worker in processes(kernel.value(f"[worker.pid for worker in {pool}.workers]"))}


def test_auto_forks_from_one_server_only_when_workers_need_tensorflow(notebook):
    notebook.run("""
pool = make("CartPole-v1", nbr.Categorical(trained), backend="auto")
first = make("CartPole-v1", nbr.Categorical(trained), backend="auto", engine="tensorflow")
second = make("CartPole-v1", lambda rows: tf.argmax(trained(rows), 1), backend="auto")
for each in (pool, first, second): each.collect(3)
""")
    assert notebook.value("pool.backend, first.backend, second.backend") == ["spawn", "forkserver", "forkserver"]
    assert parents(notebook) == {notebook.pid}
    (server,) = processes(parents(notebook, "first") | parents(notebook, "second"))
    assert (server.ppid(), server.num_threads()) == (notebook.pid, 1)


def test_a_new_pool_sees_the_modules_folder_path_and_variables_of_now(nb, tmp_path):
    nb.run("""
import importlib, tempfile
class Witness(Ledger):
    def look(self):
        return [importlib.import_module("beside").WORD, os.getcwd(), os.environ.get("WORD"), tempfile.gettempdir()]
home, environ = os.getcwd(), dict(os.environ)
""")
    try:
        for word in ("one", "three", None):
            (folder := tmp_path / str(word)).mkdir()
            (folder / "library").mkdir()
            (folder / "library" / "beside.py").write_text(f"WORD = {word!r}")
            nb.run(f"""
os.chdir({str(folder)!r}); sys.path.insert(0, "library"); os.environ["TMPDIR"] = os.getcwd()
os.environ.update(WORD={word!r}) if {word!r} else os.environ.pop("WORD")
pool = make(Witness, num_envs=1)
sys.path.remove("library")
""")
            assert nb.value("pool.call('look')") == [[word, str(folder), word, str(folder)]]
    finally:
        nb.run("os.chdir(home); os.environ.clear(); os.environ.update(environ)")


def test_a_new_pool_runs_a_helper_module_as_it_was_last_reloaded(nb):
    nb.run("import importlib")
    for reward in (1.0, 22.0):
        (nb.cwd / "helper.py").write_text(f"def reward(_): return {reward}")
        nb.run("importlib.invalidate_caches(); import helper; importlib.reload(helper)")
        nb.run("pool = make(lambda: gym.wrappers.TransformReward(Ledger(), helper.reward), num_envs=1)")
        assert nb.value("pool.collect(1).rewards") == [[reward]]


def test_a_pool_starts_in_a_folder_that_was_deleted(nb, tmp_path):
    nb.run(f"home = os.getcwd(); os.chdir({str(tmp_path)!r}); os.rmdir(os.getcwd())")
    try:
        nb.run("Auditor().check(make(num_envs=1).collect(3), 3, 1)")
    finally:
        nb.run("os.chdir(home)")


def test_warm_up_starts_the_server_that_is_later_used_and_idleness_ends_it():
    with Kernel(env={"NBROLLOUT_FORKSERVER_IDLE": "3600"}) as kernel:
        kernel.run(f"{IMPORTS}\nnbr.warm_up(); nbr.warm_up()")
        assert not kernel.value("'tensorflow' in sys.modules")
        (server,) = kernel.descendants()
        kernel.run(TRAINING, timeout=200)
        kernel.run("make = lambda: nbr.RolloutPool('CartPole-v1', trained, num_envs=1, engine='tensorflow')")
        kernel.run("pool = make()")
        assert parents(kernel) == {server.pid}

        # Its death is no loss to the workers that it forked.
        server.kill()
        assert not kernel.run("pool.collect(3);").stderr
        kernel.run("os.environ['NBROLLOUT_FORKSERVER_IDLE'] = '0.5'; pool = make(); time.sleep(1.5)")
        (server,) = processes(parents(kernel))
        assert server.pid != kernel.pid
        kernel.run("pool.collect(3); pool.close()")
        until_ended([server], 10)


def test_a_server_that_is_not_clean_spawns_instead_and_another_serves_other_variables(notebook, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, threading\n"
        "if 'fork' in sys.orig_argv: threading.Thread(target=threading.Event().wait, daemon=True).start()"
    )
    notebook.run("pool = make(backend='forkserver')")
    (clean,) = parents(notebook)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    cell = notebook.run(f"""
from unittest import mock
with mock.patch.dict(os.environ, PYTHONPATH={path!r}):
    other = make(num_envs=1, backend="forkserver")
Auditor().check(other.collect(5), 5, 1)
""")
    assert "could not fork safely, so this worker was spawned" in cell.stdout
    assert parents(notebook, "other") == {notebook.pid}
    assert not warnings_in(notebook.run("pool.collect(1); other.close(); pool = make(backend='forkserver')"))
    assert parents(notebook) == {clean}
    until_ended(set(psutil.Process(notebook.pid).children()) - {psutil.Process(clean)})
