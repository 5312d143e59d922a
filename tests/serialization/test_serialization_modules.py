import os
import time

import pytest

_edits = iter(range(1, 1000))


def write(nb, name, text):
    path = nb.folder / f"{name}.py"
    path.write_text(text)
    later = time.time() + 10 * next(_edits)  # Python's bytecode cache counts whole seconds.
    os.utime(path, (later, later))
    for run in (nb.cell, nb.worker):
        run("__import__('importlib').invalidate_caches()")


def helper(n):
    return f"def f(): return {n}\nclass A:\n    def g(self): return {n}\n"


def test_a_reloaded_helper_is_reloaded_in_the_worker(nb):
    write(nb, "reloaded", helper(1))
    nb.cell("import importlib, reloaded\nold = reloaded.A()\ndef policy(): return reloaded.f(), old.g()")
    nb.watch()
    nb.sync()
    assert nb.worker("policy()") == (1, 1)
    for n in (2, 3):
        write(nb, "reloaded", helper(n))
        assert nb.sync() is None
        nb.cell("importlib.reload(reloaded);None\nNone")
        nb.sync()
        assert nb.worker("policy()") == nb.cell("policy()") == (n, 1)


@pytest.mark.slow
def test_autoreload_reaches_the_worker(nb):
    write(nb, "auto", helper(1))
    nb.cell("%load_ext autoreload\n%autoreload 2")
    try:
        nb.cell("import auto\nfrom auto import f\na = auto.A()\ndef policy(): return f(), auto.f(), a.g()")
        nb.watch()
        nb.sync()
        for n, extra in ((2, ""), (3, "NEW = [1]\n"), (4, "NEW = [1]\n")):
            write(nb, "auto", helper(n) + extra)
            nb.sync()
            assert nb.worker("policy()") == nb.cell("policy()") == (n, n, n)
    finally:
        nb.cell("%autoreload 0")


def test_a_helper_that_was_dropped_and_imported_again_is_new_in_the_worker(nb):
    for n in (1, 2):
        write(nb, "dropped", helper(n))
        nb.cell("sys.modules.pop('dropped', None)\nfrom dropped import f as policy")
        nb.send("policy")
        assert nb.worker("policy()") == n


def test_settings_that_the_notebook_changed_in_a_helper_reach_the_worker(nb):
    text = """
GAIN = 1
CONFIG = {"size": 2}
_ready, table = False, None
def load():
    global _ready, table
    if not _ready: _ready, table = True, (i for i in range(9))
    return table is not None
def f(): return GAIN, CONFIG["size"], load()
"""
    write(nb, "settings", text)
    nb.cell("import settings\npolicy = settings.f\npolicy()")
    nb.watch()
    for gain, size in ((1, 2), (5, 2), (5, 7), (1, 2)):
        nb.cell(f"settings.GAIN = {gain}; settings.CONFIG['size'] = {size}")
        nb.sync()
        assert nb.worker("policy()") == (gain, size, True)


def test_a_class_setting_travels_out_and_a_reply_never_changes_it(nb):
    write(
        nb,
        "tuned",
        "import enum\nclass E(enum.Enum):\n A = 1\nclass T:\n K = 1\n def f(self): return self.K, E.A.value",
    )
    nb.cell("from tuned import T\nT.K = 2; policy = T().f")
    nb.send("policy")
    assert nb.worker("policy()") == (2, 1)
    frames = nb.worker("type(policy.__self__).K = 3\nencode(policy, 'the result')")
    assert nb.cell(f"decode({frames!r})()") == (2, 1)


def test_a_module_that_was_loaded_from_a_path_travels_whole(nb, tmp_path):
    (tmp_path / "far.py").write_text(helper(7))
    nb.cell(f"""
        import importlib.util as u
        spec = u.spec_from_file_location("far", {str(tmp_path / "far.py")!r})
        far = sys.modules["far"] = u.module_from_spec(spec); spec.loader.exec_module(far)
        def policy(): return far.f(), far.A().g()
    """)
    nb.send("policy")
    assert nb.worker("policy()") == (7, 7)


def test_a_script_that_was_run_with_percent_run_travels(nb):
    write(nb, "script", "K = 4\nclass A:\n    def g(self): return K\ndef f(): return A().g()")
    nb.cell("%run script.py")
    nb.send("f")
    assert nb.worker("f()") == 4


def test_a_library_that_the_code_does_not_use_is_not_imported(nb):
    write(nb, "like_mpi", "import gymnasium\nclass World: pass\nworld = World()\ngymnasium.register('Mpi-v0', World)")
    nb.cell("import like_mpi\nfrom like_mpi import world\nclass E(gym.Env): pass\nmake = lambda: (E, gym.make('Taxi'))")
    nb.send("make")
    assert not nb.worker("'like_mpi' in sys.modules")


def test_local_modules_are_the_users_own(nb):
    write(nb, "own", "")
    names = nb.cell("import own\nset(local_modules())")
    assert "own" in names
    assert not names & {"__main__", "numpy", "os", "nbrollout", "nbrollout.serialization", "ipykernel"}
