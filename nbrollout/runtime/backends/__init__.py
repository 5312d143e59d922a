"""Chooses the backend, the number of workers, and the environment that workers start in."""

import os
import sys
import traceback

from nbrollout.core import validation
from nbrollout.runtime import resources
from nbrollout.runtime.backends import in_process
from nbrollout.runtime.backends.base import LinkFactory
from nbrollout.runtime.resources import show_bytes

BACKENDS = ("auto", "spawn", "forkserver", "thread", "inline", "ray")
IN_PROCESS = ("thread", "inline")
# Asking for more is taken for a mistake, since that many processes could make the machine unusable.
_MAX_LOCAL_WORKERS = 256
# The memory of one worker, by backend and by whether it imports TensorFlow. These are a little under what workers
# really use, so that only what can't possibly fit is refused.
_MIN_WORKER_BYTES = {("spawn", False): 25 << 20, ("spawn", True): 250 << 20, "forkserver": 30 << 20}
# Each of these is set to 1. Otherwise every worker would start a thread per CPU, and they would compete.
_ONE_THREAD = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)


def resolve(backend: str, *, needs_tensorflow: bool) -> str:
    """Checks the user's `backend` argument, and returns the backend to use, which is never "auto"."""
    if backend == "fork":
        raise ValueError(
            'backend="fork" is refused: a fork copies TensorFlow\'s locks but not the threads that hold them, so the '
            'worker hangs. Use backend="auto", which sees your cells all the same.'
        )
    validation.choice("backend", backend, BACKENDS)
    if backend == "forkserver" and sys.platform != "linux":
        raise ValueError('backend="forkserver" needs Linux. Use backend="spawn", or leave it at "auto".')
    if backend != "auto":
        return backend
    return "forkserver" if needs_tensorflow and sys.platform == "linux" else "spawn"


def _refuse_recursive_start() -> None:
    """Raises if a worker is importing a module that starts workers, each of which would import it again."""
    module = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__") and name != "__main__":
            module = module or name
        elif module and name == "nbrollout.worker.process":
            raise RuntimeError(
                f"Workers import the module {module!r} for what it defines, and importing it starts workers again. "
                f'Move the lines of {module!r} that start them into a function, or under `if __name__ == "__main__":`.'
            )


def link_factory(backend: str, *, gpu: bool = False) -> LinkFactory:
    if backend not in IN_PROCESS:
        _refuse_recursive_start()
    if backend == "ray":
        from nbrollout.runtime.backends.ray import link

        return link.RayLinkFactory(worker_settings(gpu=gpu), gpu=gpu)
    if backend == "spawn":
        from nbrollout.runtime.backends import spawn

        return spawn.ProcessLink
    if sys.platform == "linux" and backend == "forkserver":
        from nbrollout.runtime.backends import forkserver

        return forkserver.open_link
    return in_process.ThreadLink if backend == "thread" else in_process.InlineLink


def count_workers(
    asked: int | None, *, backend: str, most: int | None, needs_tensorflow: bool, name: str = "num_workers"
) -> int:
    """Returns how many workers to start, or raises if `asked` is more than the machine or cluster allows.

    `most` is how many could be kept busy, and `name` is the user's name for `asked`, for errors.
    """
    if backend == "ray":
        from nbrollout.runtime.backends.ray import cluster

        return cluster.count_workers(asked, most, name)
    cap = resources.worker_cap()
    if asked is not None:
        asked = validation.count(name, asked)
        if asked > _MAX_LOCAL_WORKERS:
            raise ValueError(
                f"{name}={asked:,} is over the limit of {_MAX_LOCAL_WORKERS} workers on one machine, and this one "
                f'gives you {resources.cpus()} CPUs. Leave {name} out, or use backend="ray" on a cluster.'
            )
        if cap is not None and min(asked, most or asked) > cap and backend != "inline":
            raise ValueError(
                f"{name}={asked} is over the limit of {cap} that NBROLLOUT_MAX_WORKERS sets on this machine. "
                f"Ask for {cap} or fewer, or leave {name} out."
            )
    wanted = asked or (1 if backend == "inline" else min(resources.cpus(), 8, cap or 8))
    wanted = min(wanted, most or wanted)
    if backend in IN_PROCESS:
        return wanted
    each = _MIN_WORKER_BYTES.get((backend, needs_tensorflow)) or _MIN_WORKER_BYTES["forkserver"]
    memory = resources.memory()
    fit = memory.free // each
    if fit < (wanted if asked else 1):
        raise ValueError(
            f"{wanted} workers need at least {show_bytes(wanted * each)}, and {show_bytes(memory.free)} "
            f"of {show_bytes(memory.limit)} ({memory.source}) is free: the limit is {fit} workers. "
            'Ask for fewer, close other pools, or use backend="inline".'
        )
    return min(wanted, fit)


def worker_settings(*, gpu: bool) -> dict[str, str]:
    """Returns environment variables that give a worker one math thread, no GPU unless asked, and quiet libraries."""
    screen = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
    is_headless = sys.platform == "linux" and not any(map(os.environ.get, screen))
    return {
        **dict.fromkeys(_ONE_THREAD, "1"),
        # Without these, pygame looks for a screen and a sound card, and prints errors before it renders anyway.
        **({"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"} if is_headless else {}),
        **({"TF_FORCE_GPU_ALLOW_GROWTH": "true"} if gpu else {"CUDA_VISIBLE_DEVICES": "-1"}),
        "TF_CPP_MIN_LOG_LEVEL": "3",
        "PYGAME_HIDE_SUPPORT_PROMPT": "1",
        "MPLBACKEND": "agg",
        # Keras imports pandas and so Arrow, whose allocator would start a thread and make forking unsafe.
        "JE_ARROW_MALLOC_CONF": "background_thread:false",
    }


def search_path() -> tuple[str, ...]:
    """Returns `sys.path` with absolute entries, which mean the same after the working directory changes."""
    here = working_directory()
    entries = [os.path.join(here, entry) for entry in sys.path if isinstance(entry, str)]
    return tuple(os.path.normpath(entry) for entry in entries if os.path.isabs(entry))


def working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # The folder was deleted while the kernel was running in it.
        return ""


def warm_up() -> None:
    """Starts the fork server in the background, so that a later pool that needs TensorFlow starts at once.

    The fork server is a process that imports TensorFlow once, and from which such workers are forked. Call this at the
    top of a notebook, and the import overlaps with your own. It returns at once, and does nothing on macOS and Windows.
    """
    if sys.platform == "linux":
        from nbrollout.runtime.backends import forkserver

        forkserver.server_for({**os.environ, **worker_settings(gpu=False)}, search_path())
