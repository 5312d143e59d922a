"""The quick ways that nbrollout takes where it can, each with a switch for tests and benchmarks.

A pool's shortcut gives the very same data as the general way. tests/pool/test_pool_shortcuts.py holds it to that, and
`python -m benchmarks shortcuts` measures what it gains. Users have no reason to turn one off, so there is no option.
"""

from dataclasses import dataclass

from nbrollout.core.task import WorkerContext


@dataclass(eq=False)
class Shortcut:
    """One quick way, in this process."""

    name: str
    is_on: bool = True
    uses: int = 0
    """How often it was really taken. Without this, a test might compare the general way with itself."""


IN_PLACE = Shortcut("in-place network")
COMPILED_STEPPER = Shortcut("compiled stepper")
COMPILED_LOOP = Shortcut("compiled loop")
COMPILED_NETWORK = Shortcut("compiled network")
COMPILED_EVALUATE = Shortcut("compiled evaluate")
ENV_GROUPS = Shortcut("env groups")
NOISE_AHEAD = Shortcut("noise ahead")
SHARED_CANDIDATES = Shortcut("shared candidates")
REUSED_INTERPRETER = Shortcut("reused interpreter")
COMPACT_MESSAGES = Shortcut("compact messages")
OWN_CPU = Shortcut("own CPU")
WATCHED_MODEL = Shortcut("watched model")
REUSED_TRACES = Shortcut("reused traces")
REWRITTEN_STEP = Shortcut("rewritten step")

ALL = (
    IN_PLACE,
    COMPILED_STEPPER,
    COMPILED_LOOP,
    COMPILED_NETWORK,
    COMPILED_EVALUATE,
    ENV_GROUPS,
    NOISE_AHEAD,
    SHARED_CANDIDATES,
    REUSED_INTERPRETER,
    COMPACT_MESSAGES,
    OWN_CPU,
    WATCHED_MODEL,
    REUSED_TRACES,
    REWRITTEN_STEP,
)


@dataclass(frozen=True)
class SwitchOff:
    """Turns the shortcuts with these names off, and all others on. It is also a task, to do so in a worker."""

    names: tuple[str, ...] = ()

    def run(self, context: WorkerContext | None = None) -> set[str]:
        """Returns the names of the shortcuts that were taken since the last switch."""
        taken = {shortcut.name for shortcut in ALL if shortcut.uses}
        for shortcut in ALL:
            shortcut.is_on = shortcut.name not in self.names
            shortcut.uses = 0
        return taken
