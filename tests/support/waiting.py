"""Waiting for something that another thread or process does."""

import time

import psutil


def until(condition, what="the condition", *, seconds=60, sleep=lambda: time.sleep(0.01)):
    """Gives the first true value of `condition()`, and fails the test if there is none in time."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what} after {seconds:g} s."
        sleep()
    return value


def is_running(process):
    """Takes a `psutil.Process` or a pid. A zombie counts as ended."""
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def until_ended(processes, seconds=3):
    until(lambda: not any(map(is_running, processes)), f"the end of {processes}", seconds=seconds)


def patience(seconds):
    """Stretches a promised delay by the machine's load, but at most fourfold, so that a slow path still fails."""
    return seconds * min(max(1.0, 2 * psutil.getloadavg()[0] / psutil.cpu_count()), 4.0)
