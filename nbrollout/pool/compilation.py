"""Has a pool's workers compile their envs, and tells the user in the notebook if they can't."""

from collections.abc import Callable

from nbrollout.policy.masks import MaskSpec
from nbrollout.pool.warnings import PoolWarnings
from nbrollout.rollout.tasks import Compile
from nbrollout.runtime.supervisor import Supervisor
from nbrollout.runtime.worker_errors import with_cell_names


class Compilation:
    """Knows whether the envs run compiled. Unless `is_wanted`, which takes a `CompiledEnv`, it does nothing."""

    def __init__(self, supervisor: Supervisor, warnings: PoolWarnings, is_wanted: bool) -> None:
        self._supervisor, self._warnings, self._is_wanted = supervisor, warnings, is_wanted
        self._has_compiled: bool | None = None
        self._has_other_mask = False

    @property
    def is_compiled(self) -> bool:
        return bool(self._has_compiled) and not self._has_other_mask

    def refresh(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Has the workers compile. Call it again after the envs were changed, since a value may not fit its field."""
        workers = range(self._supervisor.size) if self._is_wanted else ()
        requests = [self._supervisor.submit(index, Compile()) for index in workers]
        meanwhile()
        reasons = [reason for reply in self._supervisor.gather(requests) for reason in reply]
        is_news, self._has_compiled = self._has_compiled is not False, self._is_wanted and not reasons
        if reasons and is_news:
            self._warn(with_cell_names(reasons[0]))

    def note_mask(self, mask: MaskSpec | None) -> None:
        self._has_other_mask = self._is_wanted and mask is not None and mask.name != "action_mask"
        if mask and self._has_other_mask:
            self._warn(f'the mask {mask.name!r} is a Python method. Write legal(self, out), and use mask="action_mask"')

    def _warn(self, reason: str) -> None:
        stop = "" if "\n" in reason or reason.endswith((".", ']"')) else "."
        self._warnings.warn_once({reason: f"This CompiledEnv runs in Python, and so slowly, because {reason}{stop}"})
