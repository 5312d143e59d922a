"""The CPUs and memory that a container or a hub really grants."""

import os
import subprocess
import sys
import types

import pytest
from support.marks import linux_only
from support.waiting import until

import nbrollout as nbr
from nbrollout.platform import cgroups, system
from nbrollout.runtime import backends, resources
from nbrollout.runtime.child_memory import children

GB, MB = 1 << 30, 1 << 20


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A host of 64 CPUs and 256 GiB. Calling it lays out its cgroup files."""
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(
        resources.psutil, "virtual_memory", lambda: types.SimpleNamespace(total=256 * GB, available=99 * GB)
    )
    for name in ("CPU_LIMIT", "MEM_LIMIT", "NBROLLOUT_MAX_WORKERS"):
        monkeypatch.delenv(name, raising=False)
    # Another pool's monitor could fill the cache before the files are there.
    monkeypatch.setattr(cgroups, "memory_limits", cgroups.memory_limits.__wrapped__)

    def lay_out(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return lay_out


def default_workers():
    return backends.count_workers(None, backend="spawn", most=100, needs_tensorflow=False)


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("", {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "100000 100000"}, 1),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/", {"cpu.max": "what"}, 64),
        ("0::/pods/me", {"pods/cpu.max": "300000 100000", "pods/me/cpu.max": "max 100000"}, 3),
        ("0::/pods/me", {"pods/other/cpu.max": "100000 100000"}, 64),
        ("3:cpu,cpuacct:/docker/abc", v1("cpu", 400000), 4),
        ("3:cpu,cpuacct:/me", v1("cpu,cpuacct/me", 200000), 2),
        ("4:cpuset:/other\n3:cpu:/me\n0::/", v1("cpu/me", -1) | v1("cpu/other", 100000), 64),
    ],
)
def test_the_cpu_quota_is_read_from_either_version_of_cgroups(machine, membership, files, cpus):
    machine(membership, files)
    assert (resources.cpus(), default_workers()) == (cpus, min(cpus, 8))


@pytest.mark.parametrize(("text", "cpus"), [("2.0", 2), ("0.25", 1), ("", 64), ("0", 64), ("lots", 64), ("nan", 64)])
def test_the_hubs_cpu_limit_counts(machine, monkeypatch, text, cpus):
    monkeypatch.setenv("CPU_LIMIT", text)
    assert resources.cpus() == cpus


@linux_only
def test_affinity_counts():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(before)})
    try:
        assert default_workers() == 1
    finally:
        os.sched_setaffinity(0, before)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "max"}, (256 * GB, "machine", 99 * GB)),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, (256 * GB, "machine", 99 * GB)),
        (
            "0::/",
            {"memory.max": 2 * GB, "memory.current": GB, "memory.stat": f"inactive_file {MB}\nactive_file {2 * MB}"},
            (2 * GB, "container", GB + 3 * MB),
        ),
        (
            "0::/a/b",
            {"a/memory.max": 8 * GB, "a/memory.current": 7 * GB, "a/b/memory.max": 4 * GB, "a/b/memory.current": GB},
            (4 * GB, "container", GB),
        ),
        (
            "4:memory:/docker/abc",
            {
                "memory/memory.limit_in_bytes": 2 * GB,
                "memory/memory.usage_in_bytes": 2 * GB,
                "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {5 * MB}",
            },
            (2 * GB, "container", 5 * MB),
        ),
    ],
)
def test_free_memory_is_read_from_either_version_of_cgroups(machine, membership, files, expected):
    machine(membership, files)
    assert resources.memory() == resources.Memory(*expected)


@pytest.mark.parametrize("text", ["2G", "2147483648", "2 GiB", "2048mb"])
def test_the_hubs_memory_limit_counts(machine, monkeypatch, text):
    monkeypatch.setenv("MEM_LIMIT", text)
    monkeypatch.setattr(children, "total", lambda: 100 * MB)
    assert resources.memory(500 * MB) == resources.Memory(2 * GB, "MEM_LIMIT", 2 * GB - 600 * MB)


@pytest.fixture
def hub(machine, monkeypatch):
    """A hub's limit of 64 GiB. What earlier tests left running, such as the fork server, doesn't count against it."""
    monkeypatch.setenv("MEM_LIMIT", "64G")
    descendants, earlier = system.descendants, system.descendants(os.getpid())
    monkeypatch.setattr(system, "descendants", lambda pid: [each for each in descendants(pid) if each not in earlier])
    for name, empty in {"_readers": set(), "_others": {}, "_due": 0.0}.items():
        monkeypatch.setattr(children, name, empty)


@pytest.mark.slow
def test_any_process_that_the_kernel_started_counts_against_the_hubs_memory_limit(hub):
    assert resources.memory(0).free == 64 * GB
    with subprocess.Popen([sys.executable, "-c", f"kept = b'x' * {300 * MB}; input()"], stdin=subprocess.PIPE) as child:
        until(lambda: resources.memory(0).free < 64 * GB - 300 * MB, "the child to be counted", seconds=30)
        child.communicate(b"\n")
    until(lambda: resources.memory(0).free == 64 * GB, "the child to be dropped", seconds=30)


def test_open_pools_count_against_the_hubs_memory_limit(hub):
    with nbr.RolloutPool("CartPole-v1", num_envs=1) as pool:
        assert pool.workers[0].memory_bytes > 5 * MB
        while_open = resources.memory(0).free
    assert resources.memory(0).free - while_open > 5 * MB


def test_what_can_not_fit_is_refused_with_the_figures(machine):
    machine("0::/", {"memory.max": 2 * GB, "memory.current": 2 * GB - 110 * MB})
    with pytest.raises(
        ValueError, match=r"8 workers need at least 200 MiB, and 110 MiB of 2.0 GiB \(container\).* 4 workers"
    ):
        nbr.RolloutPool("CartPole-v1", num_workers=8)
    assert default_workers() == 4
    with nbr.RolloutPool("CartPole-v1", backend="inline") as pool:
        with pytest.raises(ValueError, match=r"110 MiB of 2.0 GiB \(container\) is free: the limit is [\d,]+ steps"):
            pool.collect(10**6)
        assert pool.collect(3).rewards.shape == (3, 8)


def test_the_instructors_cap_lowers_the_default_and_refuses_more(machine, monkeypatch):
    monkeypatch.setenv("NBROLLOUT_MAX_WORKERS", "3")
    assert default_workers() == 3
    for make in (lambda: nbr.RolloutPool("CartPole-v1", num_workers=4), lambda: nbr.Executor(4)):
        with pytest.raises(ValueError, match="limit of 3 that NBROLLOUT_MAX_WORKERS sets"):
            make()


@pytest.mark.parametrize("text", ["0", "-1", "two", "1.5"])
def test_a_cap_that_is_no_count_is_an_error(machine, monkeypatch, text):
    monkeypatch.setenv("NBROLLOUT_MAX_WORKERS", text)
    with pytest.raises(ValueError, match="Set it to a whole number"):
        nbr.RolloutPool("CartPole-v1")


@pytest.mark.parametrize("value", [0, -5, "1.2.3", "much", True, float("nan"), "1e999"])
def test_a_memory_limit_that_is_no_size_is_refused(value):
    with pytest.raises(ValueError, match='memory_limit must be a positive number of bytes or text such as "500MB"'):
        nbr.RolloutPool("CartPole-v1", memory_limit=value)
