import importlib
import os
import subprocess
import sys

import pytest
from real_workers import cell, pool_for, seen

import nbrollout as nbr

FINDERS = """
import importlib.util
class FromFile:
    def find_spec(self, name, path, target=None):
        return importlib.util.spec_from_file_location(name, FILE) if name == NAME else None
class FromText:
    def find_spec(self, name, path, target=None):
        return importlib.util.spec_from_loader(name, self) if name == NAME else None
    def create_module(self, spec): return None
    def exec_module(self, module): exec(TEXT, vars(module))
"""
TEXT = "def answer(): return 7\n"


@pytest.fixture
def hook(tmp_path, monkeypatch):
    """Adds a finder from a cell, and gives it with the name of the module that it finds."""
    name = f"hooked_{tmp_path.name}"
    (file := tmp_path / "source.py").write_text(TEXT)

    def add(kind):
        finder = cell(FINDERS, FILE=str(file), NAME=name, TEXT=TEXT)[kind]()
        monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, finder])
        return finder, name

    yield add
    sys.modules.pop(name, None)


@pytest.mark.parametrize("kind", ["FromFile", "FromText"])
def test_a_module_from_a_finder_in_a_cell_works(hook, kind):
    _, name = hook(kind)
    with nbr.Executor(1) as executor:
        late = cell(f"def late():\n    import {name}\n    return {name}.answer()")["late"]
        assert executor.submit(late).result() == 7
    with pool_for(importlib.import_module(name).answer) as pool:
        assert seen(pool) == 7


@pytest.mark.parametrize("kind", ["FromFile", "FromText"])
def test_a_module_whose_finder_is_gone_travels_whole(hook, kind):
    finder, name = hook(kind)
    hooked = importlib.import_module(name)
    sys.meta_path.remove(finder)
    with pool_for(hooked.answer) as pool:
        assert seen(pool) == 7


def test_a_finder_that_cannot_travel_gives_the_way_out_and_only_where_it_is_needed(hook):
    finder, name = hook("FromFile")
    finder.pending = (each for each in ())
    hooked = importlib.import_module(name)
    with nbr.Executor(1) as executor:
        assert executor.submit(abs, -1).result() == 1
        for function in (hooked.answer, cell(f"def late(): import {name}")["late"]):
            with pytest.raises(nbr.TransferError, match=rf"'{name}'.*import hook.*folder on sys\.path"):
                executor.submit(function).result()


def test_a_finder_that_python_starts_with_is_not_sent(tmp_path):
    (tmp_path / "source.py").write_text(TEXT)
    setup = f"FILE, NAME = {str(tmp_path / 'source.py')!r}, 'editable'\nimport sys\nsys.meta_path.append(FromFile())"
    (tmp_path / "sitecustomize.py").write_text(FINDERS + setup)
    code = """
import editable, nbrollout as nbr
from nbrollout import serialization
with nbr.Executor(1) as executor:
    print(executor.submit(editable.answer).result(), serialization.pack(editable.answer, "").finders)
"""
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environ = os.environ | {"PYTHONPATH": path}
    script = subprocess.run([sys.executable, "-c", code], env=environ, capture_output=True, text=True)
    assert script.stdout == "7 {}\n", script.stderr
