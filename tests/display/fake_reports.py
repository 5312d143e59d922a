"""Made-up reports, for drawing without workers."""

import dataclasses

import numpy as np

from nbrollout.core.status import ErrorStatus, Sample, State, StatusReport, TimeSpent, WorkerStatus

MIB = 2**20
TIME = 1_800_000_000.0
HOSTILE = '</div></svg><img src=x onerror="window.pwned=1"><script>window.pwned=1</script> $a^2$ &amp;'


def worker(index=0, **changes):
    usual = WorkerStatus(
        index, 4100 + index, State.RUNNING, 1000, 500.0, 60 * MIB, 0, 4, 97.0, None, TimeSpent(6, 3, 0.5, 1)
    )
    return dataclasses.replace(usual, **changes)


def report(workers=2, samples=40, *, spacing=0.5, memory=lambda index, seconds: 60 * MIB, **changes):
    """A healthy run: each worker makes about 10,000 steps a second while the return climbs."""
    generator, history = np.random.default_rng(0), []
    statuses = tuple(worker(index, steps=0, steps_per_second=0.0) for index in range(workers))
    for number in range(1, samples + 1):
        seconds = number * spacing
        statuses = tuple(
            worker(
                index,
                steps=int(10_000 * seconds),
                time_spent=TimeSpent(0.6 * seconds, 0.35 * seconds, 0.05 * seconds, 0),
                steps_per_second=generator.normal(10_000, 600),
                cpu_percent=generator.uniform(88, 100),
                memory_bytes=int(memory(index, seconds)),
            )
            for index in range(workers)
        )
        score = 20 + 480 / (1 + np.exp(5 - 10 * number / samples)) * generator.uniform(0.8, 1)
        history.append(Sample(seconds, statuses, 400 * MIB, float(score)))
    usual = StatusReport(
        time=TIME,
        title="CartPole-v1",
        backend="spawn",
        engine="litert",
        unit="steps",
        workers=statuses,
        samples=tuple(history),
        cpus=max(2, workers),
        kernel_bytes=400 * MIB,
        other_bytes=0,
        memory_limit=16 * 1024 * MIB,
        memory_limit_source="machine",
        output=(),
        last_error=None,
        call=None,
        active=True,
        closed=False,
    )
    return dataclasses.replace(usual, **changes)


def error(text, *, has_recovered=False):
    return ErrorStatus(text, TIME - 60, has_recovered)


def with_worker(base, index, **changes):
    workers = [dataclasses.replace(each, **changes) if each.index == index else each for each in base.workers]
    return dataclasses.replace(base, workers=tuple(workers))
