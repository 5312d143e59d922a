"""An object that is a handle to something in a library of this process is refused, and stays usable."""

import ctypes
import gc
import os
import sys

import gymnasium as gym
import numpy as np
import pytest
from real_workers import cell

import nbrollout as nbr
from nbrollout import serialization

pytestmark = pytest.mark.filterwarnings("error::nbrollout.WorkerWarning")

BULLET = """
class Base(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(9), gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None): return 0, {}
    def step(self, action):
        pybullet.createMultiBody(physicsClientId=self.id())
        return pybullet.getNumBodies(self.id()), 0.0, False, False, {}
class WithClient(Base):
    def __init__(self): self.client = BulletClient(pybullet.DIRECT)
    def id(self): return self.client._client
class ClosedById(WithClient):
    def __init__(self): super().__init__(); self.number = self.id()
    def close(self): self.client.disconnect(self.number)
class Unnumbered(Base):
    def __init__(self): pybullet.connect(pybullet.DIRECT)
class NeverClosed(Base):
    def __init__(self): self.number = pybullet.connect(pybullet.DIRECT)
    def id(self): return self.number
class ClosedByHelper(NeverClosed):
    def __init__(self): self.start()
    def start(self): self.number = pybullet.connect(pybullet.DIRECT)
    def close(self): self.stop()
    def stop(self): pybullet.disconnect(self.number)
class Rebuilt(ClosedByHelper, gym.utils.EzPickle):
    def __init__(self): gym.utils.EzPickle.__init__(self); self.start()
class Lazy(ClosedByHelper):
    def __init__(self): self.number = -1
    def reset(self, *, seed=None, options=None):
        self.start()
        return 0, {}
class Renewed(ClosedByHelper):
    def reset(self, *, seed=None, options=None):
        self.start()
        return 0, {}
class Reconnected(ClosedByHelper):
    def reset(self, *, seed=None, options=None):
        self.stop()
        self.number = pybullet.connect(pybullet.DIRECT)
        return 0, {}
"""


@pytest.fixture
def bullet():
    pybullet = pytest.importorskip("pybullet")
    from pybullet_utils.bullet_client import BulletClient

    return cell(BULLET, pybullet=pybullet, BulletClient=BulletClient)


def has_a_world_for_each_env(source, backend="spawn"):
    with nbr.RolloutPool(source, num_envs=2, num_workers=1, backend=backend) as pool:
        return pool.collect(3).observations.T.tolist() == [[0, 1, 2]] * 2


@pytest.mark.parametrize("backend", ["spawn", "inline"])
@pytest.mark.parametrize("kind", ["WithClient", "NeverClosed", "ClosedByHelper", "ClosedById", "Reconnected"])
@pytest.mark.slow
def test_an_env_with_a_pybullet_client_asks_for_a_factory_and_stays_connected(bullet, kind, backend):
    env = bullet[kind]()
    with pytest.raises(nbr.TransferError, match="handle to something in this process.*pybullet.*factory"):
        nbr.RolloutPool(gym.wrappers.TimeLimit(env, 9), backend=backend)
    gc.collect()
    assert env.step(0)[0] == 1
    assert has_a_world_for_each_env(bullet[kind], backend)


def test_an_env_that_uses_the_default_client_asks_for_a_factory(bullet):
    with pytest.raises(nbr.TransferError, match="Unnumbered that has a handle.*factory"):
        nbr.RolloutPool(bullet["Unnumbered"]())


@pytest.mark.parametrize("kind", ["Rebuilt", "Lazy", "Renewed"])
def test_an_instance_whose_copies_connect_for_themselves_is_sent(bullet, kind):
    assert has_a_world_for_each_env(bullet[kind]())


@pytest.mark.skipif(sys.platform == "win32", reason="needs the C library by the name None")
def test_a_ctypes_library_is_loaded_again_and_a_pointer_into_it_is_refused():
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    libc.atof.restype = ctypes.c_double
    notebook = cell(
        """
        class Buffer:
            def __init__(self): self.lib, self.address = libc, libc.malloc(8)
            def __del__(self): self.lib.free(self.address)
        def parse(): return libc.atof(b"1.5")
        """,
        libc=libc,
    )
    with nbr.Executor(1) as executor:
        assert executor.submit(notebook["parse"]).result() == 1.5
        with pytest.raises(nbr.TransferError, match="Buffer whose `address` is a handle"):
            executor.submit(id, notebook["Buffer"]())


def test_a_file_descriptor_is_refused():
    code = """
        class Reader:
            def __init__(self): self.fd = os.open(os.devnull, os.O_RDONLY)
            def __del__(self): os.close(self.fd)
    """
    with pytest.raises(nbr.TransferError, match="`fd` is a handle.*os.close"):
        serialization.pack(cell(code, os=os)["Reader"](), "reader")


def test_an_env_that_holds_what_cannot_be_pickled_asks_for_a_factory():
    env = gym.make("CartPole-v1")
    env.unwrapped.world = ctypes.c_void_p(8)
    with pytest.raises(nbr.TransferError, match="world.*factory in place of the env instance"):
        nbr.RolloutPool(env)


def test_a_number_that_a_python_library_releases_is_refused_but_not_a_figures(module):
    library = module("def release(number): pass")
    code = "class Seat:\n number = 3\n def close(self): library.release(self.number)"
    with pytest.raises(nbr.TransferError, match="a Seat whose `number` is a handle.*factory"):
        serialization.pack(cell(code, library=library)["Seat"](), "seat")
    plotter = cell(code.replace("release", "close"), library=pytest.importorskip("matplotlib.pyplot"))["Seat"]()
    assert serialization.pack(plotter, "plotter").open().number == 3


def test_a_finaliser_that_frees_no_number_is_no_reason_to_refuse():
    code = """
        class Tidy:
            def __init__(self): self.steps, self.free = 4, {4}
            def __del__(self): self.close()
            def close(self):
                self.release(self.steps); np.delete(np.zeros(9), self.steps); self.free.discard(self.steps)
            def release(self, number): pass
    """
    assert serialization.pack(cell(code, np=np)["Tidy"](), "tidy").open().steps == 4
