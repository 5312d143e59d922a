"""A replay buffer for off-policy learners."""

import zlib
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from nbrollout.core import validation
from nbrollout.core.spaces import FlatSpace, leaves_of, map_nested
from nbrollout.data.batch import Batch
from nbrollout.data.episode import Episode, origin_of
from nbrollout.data.episodes import Episodes
from nbrollout.learn.parts.demonstrations import played_parts
from nbrollout.platform import interrupts
from nbrollout.runtime import resources

_MASKS = {"mask", "next_mask"}
_BOOKKEEPING_BYTES = 32
"""What a transition takes beside its observation and action: a reward, flags, a link and small extras."""
_SUMMED_NUMBERS = 64
"""The checksum reads so many numbers of each observation. All of an image would slow every `add`."""


class ReplayBuffer:
    """Keeps the latest transitions of a pool, and draws minibatches from them. `len(buffer)` is how many it has.

    Each observation is stored once, in its own dtype: a transition points to the one that follows it. `resume=` and
    `checkpoint=` cover a buffer that is a learner's `buffer=`, or that was given to `run.keep`.

    Args:
        capacity: How many transitions it keeps. After that, each new one replaces the oldest.

    Raises:
        TypeError, ValueError: `capacity` is not a positive whole number.

    Example:
        >>> buffer = nbr.learn.ReplayBuffer(1000)
        >>> with nbr.RolloutPool("CartPole-v1", num_envs=2, seed=0) as pool:
        ...     buffer.add(pool.collect(10))
        >>> len(buffer), buffer.sample(32, 0)["next_observations"].shape
        (20, (32, 4))
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = validation.count("capacity", capacity)
        # Transitions are numbered as they come, and number `i` is in row `i % capacity` of each array.
        self._oldest = 0
        self._added = 0
        self._fields: dict[str, Any] = {}
        self._links = np.empty(0, np.int64)
        """The number of the transition that continues each; or, as `~slot`, where in `_spare` its successor is."""
        self._spare: Any = None
        """Successors that start no transition here: those at an episode's end, before a gap, and of the last step."""
        self._free_slots: list[int] = []
        self._unfinished = np.empty(0, np.int64)
        """For each column of the last batch, its last transition if the next batch may continue that; else -1."""
        self._checksum = 0
        """It covers all that was ever added, and tells a checkpoint's experiment from one with other demonstrations."""

    def __len__(self) -> int:
        return self._added - self._oldest

    def add(self, batch: Batch | Episodes) -> None:
        """Copies transitions in, with any changes that you have made to their arrays.

        Args:
            batch: A batch from `collect` or `stream`, or `Episodes`, with the same spaces as the earlier ones. The
                actions of episodes are stored as the env got them, which is clipped to its bounds.

        Raises:
            TypeError: It is something else.
            ValueError: It doesn't match the earlier ones, or the full buffer would not fit in memory.
            FloatingPointError: An observation, action or reward is NaN or infinite. Nothing is added.
        """
        if isinstance(batch, Batch):
            self._add_batch(batch)
            return
        episodes = list(batch) if isinstance(batch, Iterable) else [batch]
        if not all(isinstance(each, Episode) for each in episodes):
            raise TypeError(f"add takes a Batch from pool.collect, or Episodes; not {batch!r:.80}.")
        self._add_episodes([part for each in episodes for part in played_parts(each)])

    def _add_episodes(self, episodes: list[Episode]) -> None:
        if not episodes:
            return
        rows = Episodes(episodes).flatten()
        origin = origin_of(episodes[0])
        if origin is not None:
            space = FlatSpace(origin.action_space)
            actions = space.fit_actions(rows["actions"], "the episodes' actions", len(rows["rewards"]))
            rows["actions"] = space.nest(space.clipper()(actions))
        self._prepare(rows)
        is_last = np.roll(rows["first"], -1)
        with interrupts.put_off():
            self._store(rows, np.where(is_last, -1, self._added + 1 + np.arange(len(is_last))))

    def _add_batch(self, batch: Batch) -> None:
        rows = batch.flatten()
        self._prepare(rows)
        numbers = np.where(batch.alive, self._added + batch.alive.cumsum().reshape(batch.alive.shape) - 1, -1)
        goes_on = batch.alive & ~np.logical_or(batch.terminated, batch.truncated)
        links = np.full(numbers.shape, -1)
        # A successor that was edited is not the next row's observation, and so needs a place of its own.
        is_linked = goes_on[:-1] & ~batch.first[1:]
        for successor, observation in zip(leaves_of(batch.next_observations), leaves_of(batch.observations)):
            is_linked &= _are_equal(np.asarray(successor)[:-1], np.asarray(observation)[1:], leading_axes=2)
        links[:-1] = np.where(is_linked, numbers[1:], -1)
        with interrupts.put_off():
            self._continue_last_batch(batch, numbers[0])
            self._store(rows, links[batch.alive])
            self._unfinished = np.where(goes_on[-1], numbers[-1], -1)

    def _store(self, rows: dict[str, Any], links: np.ndarray) -> None:
        """`links` has the number of the transition that continues each row, or -1."""
        added = self._added + len(links)
        self._drop_before(added - self.capacity)
        # Of a batch that is larger than the buffer, only the end is kept.
        kept = slice(max(0, self._oldest - self._added), None)
        at = np.arange(self._added, added)[kept] % self.capacity
        links = links[kept]
        is_last = links < 0
        slots = self._take_slots(int(is_last.sum()))
        for spare, new in zip(leaves_of(self._spare), _leaves_like(self._spare, rows["next_observations"])):
            spare[slots] = new[kept][is_last]
        links[is_last] = ~slots
        for stored, new in zip(leaves_of(self._fields), _leaves_like(self._fields, rows)):
            stored[at] = new[kept]
        self._links[at] = links
        self._added = added
        for part in leaves_of([rows["observations"], rows["actions"], rows["rewards"]]):
            if len(part) and not part.dtype.hasobject:
                self._checksum = zlib.crc32(part.reshape(len(part), -1)[:, :_SUMMED_NUMBERS].tobytes(), self._checksum)

    def sample(
        self, n: int, rng: np.random.Generator | int | None, *, n_step: int = 1, gamma: float = 1.0
    ) -> dict[str, Any]:
        """Draws transitions uniformly, with replacement.

        Args:
            n: How many.
            rng: A NumPy generator, or a seed for one.
            n_step: Extend each over this many steps, or as many as its episode and the buffer have.
            gamma: The discount for adding up those steps' rewards.

        Returns:
            A dict with the keys of `batch.flatten()`, and `discounts`, which is `gamma` to the power of the steps
            taken. `rewards` is their discounted sum, and the flags and the `next_...` entries are the last one's.

        Raises:
            ValueError: The buffer is empty, or an argument is out of range.
        """
        n = validation.count("n", n)
        n_step = validation.count("n_step", n_step)
        gamma = validation.number("gamma", gamma, least=0, most=1)
        if not len(self):
            raise ValueError("The buffer is empty. Add a batch first.")
        rng = np.random.default_rng(rng)
        first = rng.integers(len(self), size=n)
        if len(self) < self.capacity:
            first = (first + self._oldest) % self.capacity
        return self._transitions(first, rng, n_step, gamma)

    def _transitions(self, first: np.ndarray, rng: np.random.Generator, n_step: int, gamma: float) -> dict[str, Any]:
        """What `sample` gives for the rows that it has drawn."""
        last = first
        rewards = self._fields["rewards"][first]
        discounts = np.full(len(first), gamma)
        for _ in range(n_step - 1):
            goes_on = self._links[last] >= 0
            last = np.where(goes_on, self._links[last] % self.capacity, last)
            rewards += np.where(goes_on, discounts * self._fields["rewards"][last], 0)
            discounts[goes_on] *= gamma
        return self._spanning(first, last) | {"rewards": rewards, "discounts": discounts}

    def _spanning(self, first: np.ndarray, last: np.ndarray) -> dict[str, Any]:
        """The fields of transitions that begin in the rows `first`, and end in the rows `last`."""
        found = {}
        for name, value in self._fields.items():
            at = last if name in ("terminated", "truncated") or name.startswith("next_") else first
            found[name] = map_nested(lambda stored, at=at: stored.take(at, 0), value)
        return found | {"next_observations": self._successors(last, self._fields["observations"], self._spare)}

    def _successors(self, rows: np.ndarray, observations: Any, spares: Any) -> Any:
        """The next observations of these rows. It takes the stored ones and the spare ones, or one part of both."""
        links = self._links[rows]

        def successor(stored: np.ndarray, spare: np.ndarray) -> np.ndarray:
            found = stored.take(np.maximum(links, self._oldest) % self.capacity, 0)
            found[links < 0] = spare[~links[links < 0]]
            return found

        return map_nested(successor, observations, spares)

    def _check_room(self, bytes_each: int) -> None:
        """Raises unless the full buffer fits in memory, given the bytes of a transition's observation and action."""
        bytes_each += _BOOKKEEPING_BYTES
        needed = (self.capacity - len(self)) * bytes_each
        memory = resources.memory()
        if needed > memory.free:
            needed_text, free, limit = map(resources.show_bytes, (needed, memory.free, memory.limit))
            raise ValueError(
                f"A replay buffer of {self.capacity:,} transitions needs {needed_text}, at {bytes_each:,} bytes each, "
                f"and {free} of {limit} ({memory.source}) is free. Lower buffer_size, or the capacity, to well under "
                f"{memory.free // bytes_each:,}, or make the observations smaller."
            )

    def _prepare(self, rows: dict[str, Any]) -> None:
        """Makes the arrays for the first batch, and checks a later one against them."""
        refuse_nan(rows)
        _check_successors(rows["next_observations"], rows["observations"])
        # An edit may have changed a dtype, as `np.where(rewards > 0, 1, 0)` does.
        rows["rewards"] = rows["rewards"].astype(self._fields["rewards"].dtype if self._fields else float)
        for name in ("terminated", "truncated"):
            rows[name] = rows[name].astype(bool)
        if not self._fields:
            fields = {name: value for name, value in rows.items() if name != "next_observations"}
            self._check_room(sum(part[:1].nbytes for part in leaves_of(fields)))
            self._allocate(fields)
            self._spare = map_nested(lambda part: part[:0].copy(), rows["observations"])
        if (self._fields.keys() ^ rows.keys()) & _MASKS:
            raise ValueError(
                "Some of these transitions have masks and some don't. Keep mask= as it is, or use a new buffer. "
                "Episodes have masks if their policy had mask=, or was a function with a parameter `mask`."
            )
        for name in ("observations", "actions"):
            own = _form(self._fields[name])
            given = _form(rows[name])
            if own != given:
                raise ValueError(f"The buffer holds {name} of {own}, and this batch has {given}.")
        # An extra such as `values` is dropped once a batch lacks it.
        self._fields = {
            name: own for name, own in self._fields.items() if name in rows and _form(own) == _form(rows[name])
        }

    def _allocate(self, rows: dict[str, Any]) -> None:
        self._fields = map_nested(lambda part: np.zeros((self.capacity, *part.shape[1:]), part.dtype), rows)
        self._links = np.zeros(self.capacity, np.int64)

    def _continue_last_batch(self, batch: Batch, numbers: np.ndarray) -> None:
        """Links the last batch's last step to this one's first, wherever this really starts from its successor."""
        if len(self._unfinished) != len(numbers):
            return
        columns = np.flatnonzero((self._unfinished >= self._oldest) & (numbers >= 0) & ~batch.first[0])
        at = self._unfinished[columns] % self.capacity
        is_same = np.ones(len(columns), bool)
        for spare, new in zip(leaves_of(self._spare), leaves_of(batch.observations)):
            is_same &= _are_equal(spare[~self._links[at]], np.asarray(new)[0, columns], leading_axes=1)
        self._free_slots += (~self._links[at[is_same]]).tolist()
        self._links[at[is_same]] = numbers[columns[is_same]]

    def _drop_before(self, number: int) -> None:
        links = self._links[np.arange(self._oldest, min(number, self._added)) % self.capacity]
        self._free_slots += (~links[links < 0]).tolist()
        self._oldest = max(self._oldest, number)

    def _take_slots(self, count: int) -> np.ndarray:
        if count > len(self._free_slots):
            size = len(leaves_of(self._spare)[0])
            more = max(count - len(self._free_slots), size // 2)
            self._spare = map_nested(
                lambda part: np.concatenate([part, np.zeros((more, *part.shape[1:]), part.dtype)]), self._spare
            )
            self._free_slots += range(size, size + more)
        return np.array([self._free_slots.pop() for _ in range(count)], np.int64)

    def _to_record(self) -> dict[str, Any]:
        """The contents as plain data, which shares its memory with the buffer."""
        fields = map_nested(lambda stored: stored[: self._added], self._fields)
        numbers = {"oldest": self._oldest, "added": self._added, "capacity": self.capacity}
        return numbers | {
            "fields": fields,
            "links": self._links[: self._added],
            "spare": self._spare,
            "unfinished": self._unfinished,
            "checksum": self._checksum,
        }

    def _restore(self, record: dict[str, Any]) -> None:
        """Copies in the latest transitions of a buffer that may have had another capacity."""
        if not record["fields"]:
            return
        self._allocate(record["fields"])
        self._added = record["added"]
        self._checksum = record.get("checksum", 0)
        self._unfinished = record["unfinished"].copy()
        self._oldest = max(record["oldest"], self._added - self.capacity)
        for start in range(self._oldest, self._added, 4096):  # In parts, so that no third copy is ever made.
            numbers = np.arange(start, min(start + 4096, self._added))
            at = numbers % self.capacity
            source = numbers % record["capacity"]
            for stored, old in zip(
                leaves_of([self._fields, self._links]), leaves_of([record["fields"], record["links"]])
            ):
                stored[at] = old[source]
        self._spare = map_nested(np.copy, record["spare"])
        links = self._links[np.arange(self._oldest, self._added) % self.capacity]
        self._free_slots = np.setdiff1d(np.arange(len(leaves_of(self._spare)[0])), ~links[links < 0]).tolist()

    def _nbrollout_parts(self) -> dict[str, Any]:
        """What the record of an experiment says of it."""
        return {"capacity": self.capacity, "contents": f"{self._added:,} transitions, checksum {self._checksum:08x}"}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} with {len(self):,} of {self.capacity:,} transitions>"


def _leaves_like(stored: Any, given: Any) -> list[np.ndarray]:
    """The leaves of `given` in the order of those of `stored`, and without any that `stored` lacks."""
    return leaves_of(map_nested(lambda _, part: part, stored, given))


def refuse_nan(rows: dict[str, Any]) -> None:
    """One such transition would stop training whenever it is drawn, also after a restart from a checkpoint."""
    for name in ("observations", "actions", "rewards", "next_observations"):
        if any(part.dtype.kind == "f" and not np.isfinite(part).all() for part in leaves_of(rows[name])):
            raise FloatingPointError(f"There is NaN or infinity in {name}, so nothing was trained on this batch.")


def _check_successors(successors: Any, observations: Any) -> None:
    """Successors are stored in the observations' arrays, which must not cut them down to whole numbers."""
    new = leaves_of(successors)
    old = leaves_of(observations)
    if len(new) != len(old) or any(
        a.shape != b.shape or not (np.can_cast(a.dtype, b.dtype, "same_kind") or np.array_equal(a, a.astype(b.dtype)))
        for a, b in zip(new, old)
    ):
        raise ValueError(
            f"The batch has observations of {_form(observations)} and next_observations of {_form(successors)}. "
            "Convert both in the same way."
        )


def _are_equal(a: np.ndarray, b: np.ndarray, *, leading_axes: int) -> np.ndarray:
    """Compares two arrays row by row. They may hold objects, such as text or graphs."""
    same = (
        np.frompyfunc(partial(data_equivalence, exact=True), 2, 1)(a, b).astype(bool) if a.dtype.hasobject else a == b
    )
    return np.asarray(same.all(tuple(range(leading_axes, a.ndim))))


def _form(value: Any) -> Any:
    return map_nested(lambda part: f"{part.dtype}{list(part.shape[1:])}", value)
