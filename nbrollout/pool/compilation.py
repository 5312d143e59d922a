"""Has a pool's workers compile their envs, reads their plans, and tells the user if the envs run in Python."""

from collections.abc import Callable
from typing import Any

from nbrollout.policy.acting.masks import MaskSpec
from nbrollout.pool.warnings import PoolWarnings
from nbrollout.rollout.plan import CompileResult, Plan, why_in_python
from nbrollout.rollout.tasks import Compile
from nbrollout.runtime.supervisor import Supervisor
from nbrollout.runtime.worker_errors import with_cell_names


class Compilation:
    """Knows whether the envs run compiled. Unless `is_wanted`, which takes a `CompiledEnv`, they never do.

    After a `collect`, that is what the workers' plans say. If the envs or the mask have changed since, it is what their
    next plans will say: `plan.py`'s own rule, applied to what the workers found when they last compiled.
    """

    def __init__(self, supervisor: Supervisor, warnings: PoolWarnings, is_wanted: bool) -> None:
        self._supervisor = supervisor
        self._warnings = warnings
        self._is_wanted = is_wanted
        self._is_compiled: bool | None = None
        """None until the workers have first replied."""
        self._results: list[CompileResult] = []
        self._plans: list[tuple[Any, ...]] = []
        self._follows_plans = False
        """Whether nothing has changed since the plans came."""
        self._mask: MaskSpec | None = None

    @property
    def is_compiled(self) -> bool:
        return bool(self._is_compiled)

    @property
    def plans(self) -> list[Plan]:
        """How each worker has carried out the latest `collect`."""
        return [Plan(*fields) for fields in self._plans]

    def refresh(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Has the workers compile. Call it again after the envs were changed, since a value may not fit its field."""
        workers = range(self._supervisor.size) if self._is_wanted else ()
        requests = [self._supervisor.submit(index, Compile()) for index in workers]
        meanwhile()
        self._results = list(self._supervisor.gather(requests))
        self._follow_results()

    def note_mask(self, mask: MaskSpec | None) -> None:
        has_changed = (mask and mask.name) != (self._mask and self._mask.name)
        self._mask = mask
        if has_changed:
            self._follow_results()

    def note_fallback(self, reason: str) -> None:
        """`reason` is empty unless a worker has given up on compiled code while it played whole episodes."""
        if reason:
            self._results = [CompileResult(reason)] * len(self._results)
            self._follow_results()

    def note_plans(self, plans: list[tuple[Any, ...]], mask: MaskSpec | None) -> None:
        """Takes the fields of each worker's `Plan`, from a `collect` whose policy had this mask."""
        is_old = self._follows_plans and plans == self._plans
        self._plans = plans
        if is_old or not self._is_wanted:
            return
        self._follows_plans = True
        self._mask = mask
        is_compiled = True
        for worker, plan in enumerate(self.plans):
            is_compiled &= plan.stepper == "compiled"
            if plan.compiled is not None:
                self._results[worker] = CompileResult(*plan.compiled)
        if is_compiled != self._is_compiled:
            self._set(is_compiled)

    def _follow_results(self) -> None:
        self._follows_plans = False
        if self._results:
            self._set(not self._why_in_python())

    def _why_in_python(self) -> str:
        reasons = [why_in_python(result, self._mask) for result in self._results]
        return next(filter(None, reasons), "")

    def _set(self, is_compiled: bool) -> None:
        is_news = self._is_compiled is not False
        self._is_compiled = is_compiled
        self._supervisor.monitor.is_compiled = is_compiled
        reason = with_cell_names(self._why_in_python())
        if reason and is_news:
            stop = "" if "\n" in reason or reason.endswith((".", ']"')) else "."
            text = f"This CompiledEnv runs in Python, and so slowly, because {reason}{stop}"
            self._warnings.warn_once({reason: text})
