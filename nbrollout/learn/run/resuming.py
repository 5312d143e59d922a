"""`resume=` and `checkpoint=`: checks the cell against the earlier run, and puts that run back.

    Run(...)        finds the earlier run, and puts its policy into the head
    run.check(...)  notes the settings
    run.keep(...)   compares the experiments, and fills the learner's variables
    with run:       compares once more, and changes the envs as the earlier run had them

A refusal at any of these points takes back what was put into the head and the variables. `check` and `keep` work inside
the `with` block too, where they compare at once.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nbrollout.engines.weights import assign
from nbrollout.envs.running_statistics import Record
from nbrollout.learn.parts.replay_buffer import ReplayBuffer
from nbrollout.learn.run import env_changes, experiment, head_restoring, kept, layer_settings
from nbrollout.learn.run.checkpoints import RunState, Surroundings
from nbrollout.learn.run.earlier_runs import EarlierRun
from nbrollout.learn.run.env_changes import SavedChange
from nbrollout.learn.run.experiment import Difference, Experiment, Setup
from nbrollout.learn.run.head_restoring import Undo
from nbrollout.learn.run.history import History
from nbrollout.learn.run.training_notes import TrainingNote, notes, weight_texts
from nbrollout.policy.heads.base import Head
from nbrollout.policy.keeping import snapshots
from nbrollout.pool import RolloutPool
from nbrollout.rollout.carried_over import CarriedOver

_SEED = "the pool's seed"


class Resumer:
    """Knows what a run was set up as, and what of `earlier` it has taken over."""

    def __init__(self, pool: RolloutPool, seed: int | None, total: int, earlier: EarlierRun | None) -> None:
        self.kept = kept.Kept(head_restoring.variables_of(pool.policy))
        self._pool = pool
        self._total = total
        self._earlier = earlier
        self._settings: dict[str, Any] = {"seed": seed}
        self._undo = Undo()
        self._is_restored = False
        self._has_begun = False
        head = pool.policy
        self._cell = self.setup(head)
        self._weights = weight_texts(head.net)
        self._note = notes.get(head.net)
        self._past = earlier.state.surroundings if earlier else None
        """None for a new run, and for a checkpoint of format 1, which recorded none."""
        self._statistics: list[Record] | None = None
        self._carried_over: list[CarriedOver] = []
        self.starting_changes = env_changes.changes_of(pool)
        """The changes that the envs had when the run began, in this kernel or in an earlier one."""
        self._starting_layers = layer_settings.read(head_restoring.networks_of(head))
        self._experiment = Experiment(self._cell, self._cell, self._weights, self._note is not None, total)
        if earlier is not None:
            self._undo.remember_head(head)
            # A cell that will be refused is left alone. The error waits for the settings, so that it can list them too.
            if earlier.is_deliberate or not self._differences():
                with self.undoing_after_errors():
                    self._restore_head(head, earlier)

    @contextlib.contextmanager
    def undoing_after_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._undo.undo()
            raise

    def note_settings(self, settings: Mapping[str, Any]) -> None:
        """The first value of each name is the one that the experiment starts with."""
        new = {name: value for name, value in settings.items() if name not in self._settings}
        self._settings |= settings
        self._cell["settings"] |= experiment.describe_settings(new)
        if self._has_begun:  # Before that, the comparison waits, so that it can list all settings at once.
            self._refuse_another_experiment()

    def keep(self, things: Mapping[str, Any], *, restores: bool) -> None:
        """See `Run.keep`. Without `restores`, the things start afresh, whatever the earlier run had."""
        variables = {
            name: list(self.kept.variables_of(name, thing))
            for name, thing in things.items()
            if not isinstance(thing, ReplayBuffer)
        }
        new = {name: thing for name, thing in things.items() if name not in self.kept.things}
        self._refuse_another_experiment()
        self._cell["settings"] |= experiment.describe_kept(kept.settings_in(new))
        self._refuse_another_experiment()
        networks = kept.networks_in(new)
        self._starting_layers = layer_settings.read(networks) | self._starting_layers
        if self._earlier is not None and restores:
            self._restore_layers(networks)
            for name, thing in new.items():
                # Inside `with`, a learner may keep something that the earlier run hadn't got to yet.
                if not self._has_begun or name in self.unclaimed_variables or name in self.unclaimed_buffers:
                    self._fill(name, thing, variables.get(name, []), self._earlier)
        self.kept.things |= things
        if self._has_begun:
            self._let_go_of_claimed()

    @property
    def unclaimed_variables(self) -> dict[str, list[np.ndarray]]:
        """What the earlier run kept and this one hasn't yet. A checkpoint holds on to it, in case that comes later."""
        return {} if self._earlier is None else self._earlier.state.variables

    @property
    def unclaimed_buffers(self) -> dict[str, dict[str, Any]]:
        return {} if self._earlier is None else self._earlier.state.buffers

    def _let_go_of_claimed(self) -> None:
        """Frees the earlier run's copy of what the learner now has, which for a replay buffer may be gigabytes."""
        self._undo = Undo()
        if self._earlier is None:
            return
        claimed = self.kept.things
        state = dataclasses.replace(
            self._earlier.state,
            variables={name: each for name, each in self.unclaimed_variables.items() if name not in claimed},
            buffers={name: each for name, each in self.unclaimed_buffers.items() if name not in claimed},
        )
        self._earlier = dataclasses.replace(self._earlier, state=state)

    def begin(self) -> None:
        """Finishes going on from the earlier run, once the learner has set itself up."""
        self._refuse_another_experiment()
        earlier = self._earlier
        past = self._past
        if earlier is not None and past is not None:
            self._restore_envs(earlier, past, self._differences())
            start = past.experiment.start_after(self._differences(with_total=True), self._cell)
            self._experiment = dataclasses.replace(past.experiment, start=start, total=self._total)
        elif earlier is not None:
            self._start_new_episodes(earlier)
        if earlier is not None and earlier.is_from_folder:
            state = earlier.state
            print(f"{state.name} goes on from {earlier.source}, after {state.done:,} {state.unit}.")
        self._has_begun = True
        self._let_go_of_claimed()

    def setup(self, head: Head) -> Setup:
        """Describes the experiment as it is now."""
        pool = self._pool
        kept_settings = experiment.describe_kept(kept.settings_in(self.kept.things))
        return {
            "settings": experiment.describe_settings(self._settings) | kept_settings,
            "pool": {_SEED: str(pool.training.given_seed), **experiment.describe_envs(pool.training.envs)},
            "changes": experiment.describe_changes(env_changes.changes_of(pool)),
            "head": experiment.describe_head(head),
            "networks": experiment.describe_networks(head),
        }

    def surroundings(self, head: Head) -> Surroundings:
        # A pool that is closed or streaming, or whose workers keep dying, must not cost the run its last save.
        with contextlib.suppress(RuntimeError):
            self._statistics = self._pool.training.read_statistics()
            self._carried_over = self._pool.training.read_carried_over()
        return Surroundings(
            experiment=dataclasses.replace(self._experiment, latest=self.setup(head)),
            starting_changes=self.starting_changes,
            changes=env_changes.changes_of(self._pool),
            starting_layers=self._starting_layers,
            layers=layer_settings.read(head_restoring.networks_of(head) | kept.networks_in(self.kept.things)),
            statistics=self._statistics,
            carried_over=self._carried_over,
        )

    def leave_note(self, head: Head, history: History, state: RunState | None, *, is_expendable: bool) -> None:
        """`state` is what has just been captured, if anything could be."""
        now = state.surroundings if state else None
        before = notes.get(head.net)
        run_id = history[0]["seconds"]
        note = TrainingNote(
            run_id=run_id,
            done=int(history[-1][history.unit]),
            weights=weight_texts(head.net),
            is_expendable=is_expendable,
            experiment=now.experiment if now else dataclasses.replace(self._experiment, latest=self.setup(head)),
            head=weakref.ref(head),
            pool=weakref.ref(self._pool),
            all_run_ids=frozenset([run_id, *(before.all_run_ids if before else ())]),
        )
        notes.put(head.net, note)

    @property
    def _own_note(self) -> TrainingNote | None:
        """The network's note, if the earlier run left it."""
        note = self._note
        earlier = self._earlier
        return note if note and earlier and note.run_id == earlier.state.run_id else None

    def _differences(self, *, with_total: bool = False) -> list[Difference]:
        if self._past is None:
            return []
        past = self._past.experiment
        note = self._own_note
        # After NaN no checkpoint is written, so the objects may hold changes that only the note knows of.
        left = note.experiment.latest if note and note.experiment.start == past.start else None
        found = past.differences(self._cell, self._weights, left)
        return [each for each in found if with_total or not past.is_only_the_total(each, self._total)]

    def _refuse_another_experiment(self) -> None:
        earlier = self._earlier
        if earlier is None or earlier.is_deliberate:
            return
        found = self._differences()
        if found:
            raise ValueError(
                f"{earlier.subject} is from another experiment:\n{experiment.listed(found)}\n"
                "To start a new run, give checkpoint= another folder. To go on from this one with these changes, "
                f"add resume={earlier.folder_name!r}."
            )

    def _restore_head(self, head: Head, earlier: EarlierRun) -> None:
        keeps_weights = head_restoring.keeps_its_weights(head, earlier, self._weights, self._note)
        note = self._own_note
        if earlier.is_deliberate and keeps_weights and note is not None and note.head() is head:
            # This is the very head that the run left, so whatever is different in it now is the user's doing.
            snapshots.has_same_weights(head, earlier.state.policy, earlier.source)
            return
        changed = [each.path for each in self._differences()]
        saved = head_restoring.as_the_cell_says(head, earlier.state.policy, changed, keeps_weights=keeps_weights)
        snapshots.restore(head, saved, earlier.source)
        self._is_restored = True
        self._restore_layers(head_restoring.networks_of(head))
        if self._past is not None and not earlier.is_deliberate:
            missing = self._past.experiment.unrestored("networks", experiment.describe_networks(head))
            if missing:
                raise ValueError(
                    f"The run in {earlier.folder_name!r} changed its networks in a way that a file can't hold. Before "
                    f"this call, set these as the run last had them:\n{experiment.listed(missing)}"
                )

    def _restore_layers(self, networks: Mapping[str, Any]) -> None:
        """What the run has changed comes back, unless the cell itself gives another value than it did at the start."""
        if self._past is None:
            return
        start = self._past.starting_layers
        latest = self._past.layers
        settings = layer_settings.read(networks)
        self._undo.remember_layers(networks, dict(settings))
        for key, value in settings.items():
            if key in latest and layer_settings.is_equal(value, start.get(key, value)):
                settings[key] = latest[key]
            if key in start and key in latest and layer_settings.is_equal(settings[key], latest[key]):
                self._starting_layers[key] = start[key]
        if self._is_restored:
            layer_settings.write(networks, settings)

    def _fill(self, name: str, thing: Any, variables: list[tuple[str, Any]], earlier: EarlierRun) -> None:
        saved = earlier.state.buffers if isinstance(thing, ReplayBuffer) else earlier.state.variables
        if name not in saved:
            raise ValueError(f"{earlier.subject} has no {name}, so it is from another version of this learner.")
        if isinstance(thing, ReplayBuffer):
            if not self._has_other_transitions(name, thing):
                self._undo.remember_attributes(thing)
                thing._restore(earlier.state.buffers[name])
            return
        values = earlier.state.variables[name]
        pairs = snapshots.matched(variables, [name] * len(values), values, f"the learner's {name}", earlier.source)
        self._undo.remember_values([variable for variable, _ in pairs])
        for variable, value in pairs:
            assign(variable, value)

    def _has_other_transitions(self, name: str, buffer: ReplayBuffer) -> bool:
        """Whether the user's own buffer holds something that the earlier run didn't, which mustn't be overwritten."""
        if self._settings.get(name) is not buffer or not len(buffer):
            return False
        return self._past is None or any(each.path in (name, f"{name}.contents") for each in self._differences())

    def _restore_envs(self, earlier: EarlierRun, past: Surroundings, changed: list[Difference]) -> None:
        pool = self._pool
        note = self._own_note
        own = self.starting_changes
        overridden = env_changes.overridden(own, past.starting_changes, past.changes, [each.path for each in changed])
        is_same_pool = note is not None and note.pool() is pool
        if not (is_same_pool and earlier.is_deliberate):
            wanted: list[SavedChange] = [each for each in past.changes if each.path not in overridden]
            last_word = [each for each in own if each.path in overridden]
            overridden |= env_changes.make_again(pool, wanted, last_word, earlier.subject, earlier.is_deliberate)
        self.starting_changes = env_changes.at_start(own, past.starting_changes, overridden, pool.num_envs)
        self._statistics = past.statistics
        is_where_it_was = is_same_pool and note is not None and note.done == earlier.state.done
        if past.statistics is not None and not is_where_it_was:
            pool.training.restore_statistics(past.statistics)

        # A seeded reset makes an env forget what it has carried over, so that comes back after it.
        has_been_reset = self._start_new_episodes(earlier)
        has_other_envs = any(each.section in ("pool", "changes") and each.path != _SEED for each in changed)
        self._carried_over = [] if has_other_envs else past.carried_over
        if any(self._carried_over) and (has_been_reset or not is_where_it_was):
            pool.training.restore_carried_over(self._carried_over)
            if has_been_reset:
                pool.reset()

    def _start_new_episodes(self, earlier: EarlierRun) -> bool:
        """A new pool with the old seed would play the run's first episodes again. It returns whether it has reset."""
        pool = self._pool
        done = earlier.state.done
        if not earlier.is_from_folder or done >= self._total:
            return False
        pool.training.reseed(int(np.random.SeedSequence([pool.seed, done]).generate_state(1)[0]))
        return True
