"""Looking into someone else's object never raises."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from real_workers import pool_for, seen

import nbrollout as nbr
from nbrollout import serialization

ODD = """
import sys, types
def fail(*args): raise RuntimeError("keep out")
Bare = eval("type('Bare', (), {})", {})
BareError = eval("type('BareError', (Exception,), {})", {})
class Secretive(type):
    __getattr__ = fail
    __module__ = property(fail)
class Agreeable(type):
    def __getattr__(cls, name):
        if name.startswith("__"): raise AttributeError(name)
        return True
class Incomparable(type):
    __eq__ = fail
class Proxy:
    __class__ = property(fail)
    __getattr__ = fail
class Lazy(types.ModuleType):
    __getattribute__ = fail
class Finder:
    def find_spec(self, name, *rest): return fail() if name == __name__ else None
def nameless(): return 1
nameless.__module__ = None
Numbered = type("Numbered", (), {"__module__": 3})
bare, numbered, proxy, lazy = Bare(), Numbered(), Proxy(), Lazy("lazy")
secretive, agreeable = Secretive("S", (), {})(), Agreeable("A", (), {})()
incomparable = Incomparable("I", (), {})()
def count(): return len([bare, numbered, proxy, lazy, secretive, agreeable, incomparable, nameless, Bare, Numbered])
def explode(): raise BareError("the reason")
"""


@pytest.mark.filterwarnings("error::nbrollout.WorkerWarning")
def test_a_module_full_of_odd_objects_is_used_as_any_other(module, monkeypatch):
    odd = module(ODD)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "odd_lazy", odd.lazy)
        patch.setitem(sys.modules, "odd_proxy", odd.proxy)
        patch.setattr(sys, "meta_path", [odd.Finder(), *sys.meta_path])
        payload = serialization.pack(odd.count, "count")
        assert serialization.fingerprint(odd.count) == serialization.fingerprint(odd.count)
    assert payload.open() is odd.count
    with pool_for(odd.count) as pool:
        assert seen(pool) == 10


def test_odd_objects_travel_and_an_odd_exception_is_reported(module):
    odd = module(ODD)
    with nbr.Executor(1) as executor:
        for name in ("bare", "numbered", "agreeable"):
            value = getattr(odd, name)
            value.size = 3
            assert executor.submit(lambda each: each.size, value).result() == 3
        assert executor.submit(odd.nameless).result() == 1
        error = executor.submit(odd.explode).exception()
        assert "BareError" in str(error.__cause__) and "the reason" in str(error.__cause__)
        assert executor.workers[0].restarts == 0


LANDER = """
import warnings, gymnasium as gym, nbrollout as nbr
warnings.simplefilter("error", nbr.WorkerWarning)
env = gym.make("LunarLander-v3")
first = env.reset(seed=1)[0]
import Box2D
assert "site-packages" not in Box2D.__file__
def make(): return gym.make("LunarLander-v3")
batches = []
for source in ("LunarLander-v3", make, env):
    with nbr.RolloutPool(source, num_envs=1, seed=0) as pool:
        batches.append(pool.collect(4).observations)
assert batches[0].shape == (4, 1, 8) and (batches[0] == batches[1]).all() and (batches[0] == batches[2]).all()
envs = nbr.ParallelVectorEnv([make], num_workers=1)
assert (envs.reset(seed=1)[0][0] == first).all()
envs.close()
with nbr.Executor(1) as executor:
    assert (executor.submit(lambda: make().reset(seed=1)[0]).result() == first).all()
    assert executor.submit(lambda: Box2D.b2Vec2(3, 4).length).result() == 5
"""


@pytest.mark.slow
@pytest.mark.parametrize("parts", ["Box2D", "[Bb]ox2[Dd]*"], ids=["as a checkout", "as pip --target leaves it"])
def test_box2d_outside_site_packages_gives_batches(tmp_path, parts):
    pytest.importorskip("Box2D")
    for part in Path(importlib.util.find_spec("Box2D").origin).parents[1].glob(parts):
        shutil.copytree(part, tmp_path / part.name)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command, environ = [sys.executable, "-c", LANDER], os.environ | {"PYTHONPATH": path}
    script = subprocess.run(command, env=environ, capture_output=True, text=True)
    assert script.returncode == 0, script.stderr
