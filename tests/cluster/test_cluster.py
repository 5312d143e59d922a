import ctypes
import importlib
import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from local_ray import NODE, SETTINGS, local_cluster
from support.waiting import until, until_ended

import nbrollout as nbr

if importlib.util.find_spec("ray") is None:  # Importing it here would slow every quick run.
    pytest.skip("needs the extra `ray`", allow_module_level=True)
pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two nodes with a CPU each, and one GPU in name only. What is put in `site` is installed on the second only."""
    site = tmp_path_factory.mktemp("site")
    with local_cluster(1, num_gpus=1) as nodes:
        import ray

        def add_node():
            return nodes.add_node(num_cpus=1, env_vars={"PYTHONPATH": str(site)}, **NODE)

        yield SimpleNamespace(ray=ray, nodes=nodes, add_node=add_node, second=add_node(), site=site)


@pytest.fixture
def ray(cluster):
    yield cluster.ray
    until(lambda: cluster.ray.available_resources().get("CPU") == 2)


def node_id():
    import ray

    return ray.get_runtime_context().get_node_id()


class Counting(gym.Env):
    """Counts 0 to 3, and does as `mood` says on the way."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)
    mood, gate = "", None
    node = staticmethod(node_id)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        if self.mood == "raise":
            return 1 / 0
        while self.mood == "spin":
            time.sleep(0.01)
        if self.mood == "seize":
            ctypes.PyDLL(None).sleep(600)
        if self.gate:
            (self.gate / str(os.getpid())).touch()
            until((self.gate / "open").exists)
        return np.full(1, self.count, np.float32), self.np_random.random(), self.count == 3, False, {}


def python(code, **environ):
    environ = {**{k: v for k, v in os.environ.items() if k != "RAY_ADDRESS"}, **SETTINGS, **environ}
    return subprocess.run([sys.executable, "-c", code], env=environ, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("address", ["", "local"])
def test_without_a_cluster_the_error_gives_the_line_to_run_and_starts_none(monkeypatch, address):
    import ray

    monkeypatch.setenv("RAY_ADDRESS", address)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    with mock.patch.object(ray, "init") as init, pytest.raises(RuntimeError, match=r"ray\.init\("):
        nbr.RolloutPool("CartPole-v1", backend="ray")
    init.assert_not_called()


def test_keras_policy_gives_the_same_data_as_on_spawn_from_workers_on_both_nodes(ray):
    import keras

    actor = keras.Sequential([keras.Input((4,)), keras.layers.Dense(64, "tanh"), keras.layers.Dense(64, "tanh")])
    actor.add(keras.layers.Dense(2))
    head = nbr.Categorical(actor)
    with (
        nbr.RolloutPool("CartPole-v1", head, num_envs=5, num_workers=1, seed=3, backend="spawn") as here,
        nbr.RolloutPool("CartPole-v1", head, num_envs=5, seed=3, backend="ray") as there,
    ):
        assert (there.backend, there.engine, there.num_workers) == ("ray", "litert", 2)
        for _ in range(2):
            head.set_flat(head.get_flat() * 1.5)
            ours, theirs = here.collect(2000), there.collect(2000)
            for field in ("observations", "actions", "rewards", "next_observations", "first"):
                np.testing.assert_array_equal(getattr(theirs, field), getattr(ours, field))
            np.testing.assert_array_equal(theirs.extras["log_probs"], ours.extras["log_probs"])
            theirs.observations[:] = 0
        np.testing.assert_array_equal(there.episodes(7, seed=1).returns, here.episodes(7, seed=1).returns)
        assert sum(worker.steps for worker in there.workers) >= 20_000
        assert all(worker.host == socket.gethostname() and worker.memory_bytes > 1e7 for worker in there.workers)
        pids = [worker.pid for worker in there.workers]
    until_ended(pids, 60)
    assert ray.is_initialized()


def test_weights_are_stored_once_per_update_however_many_workers_there_are(cluster, ray, monkeypatch):
    monkeypatch.setenv("NBROLLOUT_MAX_WORKERS", "1")
    head = nbr.Categorical(nbr.NumpyMLP([1, 256, 256, 2], seed=0))
    with nbr.RolloutPool(Counting, head, num_envs=2, num_workers=2, backend="ray") as pool:
        assert len(set(pool.call("node"))) == 2
        pool.collect(1)
        with mock.patch.object(ray, "put", wraps=ray.put) as put:
            for updates in (1, 2):
                head.set_flat(head.get_flat() + 0.01)
                pool.collect(1)
                pool.collect(1)
                assert put.call_count == updates


def test_errors_timeouts_and_interrupts_leave_the_pool_usable(ray):
    with nbr.RolloutPool(Counting, num_envs=1, backend="ray", timeout=3) as pool:

        def fails(mood, error, match=None):
            pool.set_attr("mood", mood)
            with pytest.raises(error, match=match):
                pool.collect(4)
            pool.set_attr("mood", "")
            assert pool.collect(4).observations.ravel().tolist() == [0, 1, 2, 0]

        fails("raise", nbr.WorkerError, "return 1 / 0")
        fails("spin", nbr.WorkerTimeout, r"time\.sleep\(0\.01\)")
        fails("seize", nbr.WorkerTimeout, r"sleep\(600\)")
        pid = pool.workers[0].pid
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            pool.collect(1_000_000)
        assert pool.collect(4).observations.ravel().tolist() == [0, 1, 2, 0]
        assert pool.workers[0].pid == pid


def test_executor_task_prints_raises_crashes_and_makes_a_pool_as_it_does_locally(ray, monkeypatch, capsys):
    def crash():
        print("last words")
        ctypes.string_at(0)

    def steps():
        with nbr.RolloutPool(Counting, num_envs=2, num_workers=1) as pool:
            return pool.collect(3).rewards.size

    monkeypatch.setenv("NOTEBOOK_SECRET", "1")
    with nbr.Executor(1, "ray", initializer=lambda: os.environ.update(READY="yes")) as executor:
        executor.submit(lambda: (print("from Python"), os.write(2, b"from C\n"))).result()
        assert "[worker 0] from Python\n[worker 0] from C\n" in capsys.readouterr().out
        with pytest.raises(KeyError) as caught:
            executor.submit(lambda: {}["missing"]).result()
        assert '{}["missing"]' in str(caught.value.__cause__)
        doomed = executor.submit(crash)
        names = ["READY", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "NOTEBOOK_SECRET"]
        assert list(executor.map(lambda name: os.environ.get(name), names)) == ["yes", "1", "-1", None]
        with pytest.raises(nbr.WorkerDied, match=r"(?s)SIGSEGV.*last words"):
            doomed.result()
        assert executor.submit(steps).result() == 6
        big = executor.submit(lambda x: np.add(x, 1, out=x), np.zeros(1 << 20)).result()
        assert big.flags.writeable and big.sum() == 1 << 20


def test_a_sweep_on_ray_gives_the_serial_results_and_reports_its_curves(ray, monkeypatch):
    from nbrollout.learn.sweeping.trial_task import CurveSoFar

    def train(seed, pause=0.0):
        with nbr.RolloutPool("CartPole-v1", nbr.NumpyMLP([4, 2], seed), seed=seed) as pool:
            settings = {"population": 4, "max_steps": 20, "callback": lambda history: time.sleep(pause)}
            return nbr.learn.cem(pool, generations=5, progress=False, **settings)

    curves = []
    read = CurveSoFar.read
    monkeypatch.setattr(CurveSoFar, "read", lambda news: curves.append(read(news)) or curves[-1])
    (histories,) = nbr.learn.sweep(train, seeds=2, pause=0.5, backend="ray").histories.values()
    serial = [train(seed)["mean_return"].tolist() for seed in range(2)]
    assert [each["mean_return"].tolist() for each in histories] == serial
    assert curves[0].y in [each[: len(curves[0].y)] for each in serial]


def test_crash_is_not_taken_for_a_hang_while_its_cause_is_fetched(ray):
    from nbrollout.runtime.backends.ray.link import RayLink

    with nbr.Executor(1, "ray", timeout=3) as executor:
        executor.submit(abs, 1).result()
        fetch = RayLink._fetch_final_output
        with mock.patch.object(RayLink, "_fetch_final_output", lambda link: (time.sleep(4), fetch(link))):
            assert type(executor.submit(os._exit, 1).exception()) is nbr.WorkerDied


def test_gpu_memory_limit_and_dashboard_hold_on_ray(ray, capsys):
    def leak():
        sys.leaked = np.ones(400 << 20, np.uint8)
        return os.getpid()

    with nbr.Executor(1, "ray", gpu=True, memory_limit="400MB") as executor:
        assert executor.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result() == "0"
        pid = executor.submit(leak).result()
        with pytest.warns(nbr.WorkerWarning, match="memory_limit"):
            assert executor.submit(os.getpid).result() != pid
        executor._ipython_display_()
        assert socket.gethostname() in capsys.readouterr().out


def test_helper_modules_reach_nodes_that_cannot_read_their_folder(ray, tmp_path, monkeypatch):
    folder = tmp_path / "notebook"
    (folder / "cluster_tools").mkdir(parents=True)
    (folder / "cluster_tools/__init__.py").write_text("")
    (folder / "cluster_tools/gain.txt").write_text("10")
    (folder / "cluster_helper.py").write_text(
        "import importlib.resources\n"
        "def gain(): return 1 * int((importlib.resources.files('cluster_tools') / 'gain.txt').read_text())\n"
    )
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    with nbr.Executor(1, "ray") as executor:
        helper = importlib.import_module("cluster_helper")
        assert executor.submit(helper.gain).result() == 10
        (folder / "cluster_helper.py").write_text((folder / "cluster_helper.py").read_text().replace("1 *", "2 *"))
        importlib.reload(helper)
        assert executor.submit(helper.gain).result() == 20
        monkeypatch.chdir(tmp_path)
        shutil.rmtree(folder)
        assert isinstance(executor.submit(os._exit, 1).exception(), nbr.WorkerDied)
        assert executor.submit(helper.gain).result() == 20
    del sys.modules["cluster_helper"]


def test_node_with_other_versions_gets_an_error_that_names_both(cluster, ray):
    (record := cluster.site / "gymnasium-0.0.1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: gymnasium\nVersion: 0.0.1\n")
    try:
        with pytest.raises(nbr.WorkerError, match=f"has gymnasium 0.0.1, .* has gymnasium {gym.__version__}"):
            nbr.RolloutPool("CartPole-v1", num_workers=2, backend="ray")
    finally:
        shutil.rmtree(record)


def test_node_without_nbrollout_gets_an_error_that_says_what_to_install(cluster, ray):
    (cluster.site / "sitecustomize.py").write_text("import sys; sys.modules['nbrollout'] = None")
    try:
        with pytest.raises(nbr.WorkerError, match=f"could not import nbrollout.*nbrollout=={nbr.__version__}"):
            nbr.RolloutPool("CartPole-v1", num_workers=2, backend="ray")
    finally:
        (cluster.site / "sitecustomize.py").unlink()


def test_more_workers_than_the_cluster_can_place_is_an_error_and_not_a_wait(ray, monkeypatch):
    with pytest.raises(ValueError, match="num_workers=3 is more than the Ray cluster can place.* has 2"):
        nbr.RolloutPool("CartPole-v1", num_workers=3, backend="ray")
    other_work = ray.util.placement_group([{"CPU": 1}])
    assert other_work.wait(60)
    monkeypatch.setenv("NBROLLOUT_RAY_WAIT", "2")
    try:
        with pytest.raises(nbr.WorkerError, match="could not place worker . within 2 s"):
            nbr.RolloutPool("CartPole-v1", num_workers=2, backend="ray")
    finally:
        ray.util.remove_placement_group(other_work)


def test_cell_can_run_again_while_its_old_pool_holds_every_cpu(ray):
    for _ in range(2):
        pool = nbr.RolloutPool(Counting, num_envs=2, backend="ray")
        assert len(set(pool.call("node"))) == 2
    time.sleep(1)
    assert "CPU" not in ray.available_resources()
    del pool


def test_vector_env_steps_on_ray(ray):
    envs = nbr.ParallelVectorEnv([Counting] * 3, backend="ray")
    try:
        envs.reset(seed=0)
        assert [envs.step(np.zeros(3, int))[0].ravel().tolist() for _ in range(2)] == [[1] * 3, [2] * 3]
    finally:
        envs.close()


def test_script_joins_through_ray_address_and_leaves_nothing_when_it_exits(cluster, ray):
    code = "import nbrollout as nbr; pool = nbr.RolloutPool('CartPole-v1', num_workers=1, backend='ray')\n"
    script = python(
        code + "print(pool.collect(2).rewards.sum(), pool.workers[0].pid)", RAY_ADDRESS=cluster.nodes.address
    )
    assert script.returncode == 0 and "Traceback" not in script.stderr, script.stderr
    total, pid = script.stdout.split()[-2:]
    assert float(total) == 16
    until_ended([int(pid)], 60)


def test_call_gives_the_same_episodes_when_a_node_is_removed_in_the_middle_of_it(cluster, ray, tmp_path):
    def remove_node():
        until(lambda: len(os.listdir(tmp_path)) == 2)
        cluster.nodes.remove_node(cluster.second, allow_graceful=False)
        until(lambda: any(worker.restarts for worker in pool.workers))
        (tmp_path / "open").touch()

    with nbr.RolloutPool(Counting, num_envs=4, num_workers=2, seed=0, backend="ray") as pool:
        expected = pool.episodes(40, seed=5).returns
        pool.collect(1)
        pool.set_attr("gate", tmp_path)
        threading.Thread(target=remove_node, daemon=True).start()
        with pytest.warns(nbr.WorkerWarning, match="lost with its node"):
            np.testing.assert_array_equal(pool.episodes(40, seed=5).returns, expected)
        assert set(pool.call("node")) == {node_id()}
        assert sorted(pool.collect(1).first.ravel()) == [False, False, True, True]
    cluster.second = cluster.add_node()


SHUTTING_DOWN = """
import os, random, sys, threading
import pytest, ray
import nbrollout as nbr
from nbrollout.runtime.backends.ray.cluster import shutdown_lock

assert shutdown_lock is ray._private.worker._connect_or_shutdown_lock
sys.setswitchinterval(1e-5)
random.seed(0)
with nbr.RolloutPool("CartPole-v1", num_envs=1, backend="ray") as pool:
    for steps in (1_000_000, 2, 2):
        (shutting_down := threading.Timer(random.uniform(0.1, 0.5), ray.shutdown)).start()
        with pytest.raises(nbr.WorkerError, match="Ray has been shut down"):
            while True:
                pool.collect(steps)
        with pytest.raises(nbr.WorkerError, match="Ray has been shut down"):
            pool.collect(1)
        shutting_down.join()
        assert not ray.is_initialized()
        ray.init(address=os.environ["RAY_ADDRESS"])
        print("first:", pool.collect(2).first.ravel().tolist())
"""


def test_pool_says_when_ray_was_shut_down_and_goes_on_when_it_is_back(cluster, ray):
    script = python(SHUTTING_DOWN, RAY_ADDRESS=cluster.nodes.address)
    assert script.returncode == 0, script.stderr
    assert script.stdout.count("first: [True, False]") == 3


def test_compiled_envs_masks_and_frozen_opponents_give_the_same_data_as_inline(ray):
    pytest.importorskip("numba")
    pytest.importorskip("pettingzoo")

    player = nbr.Categorical(nbr.NumpyMLP([18, 9], seed=0), mask="action_mask")
    balancer = nbr.Categorical(nbr.NumpyMLP([4, 2], seed=0))
    for env, policy in ((nbr.compiled("CartPole-v1"), balancer), (nbr.TurnBased("classic/tictactoe_v3"), player)):
        batches = []
        for backend in ("inline", "ray"):
            with nbr.RolloutPool(env, policy, num_envs=4, seed=0, backend=backend) as pool:
                assert pool.compiled == (policy is balancer)
                if policy is player:
                    pool.set_attr("opponent", player.frozen())
                batches.append(pool.collect(50))
        for field in ("actions", "rewards", "first"):
            np.testing.assert_array_equal(*[getattr(batch, field) for batch in batches])
