"""A replay buffer for off-policy learners, in the notebook's memory."""

from typing import Any

import numpy as np

from nbrollout import validation
from nbrollout.data.batch import Batch
from nbrollout.platform import interrupts
from nbrollout.runtime import resources
from nbrollout.spaces import leaves_of, map_nested

_MASKS = {"mask", "next_mask"}
_BOOKKEEPING_BYTES = 32
"""What a transition takes beside its observation and action: a reward, flags, a link and small extras."""


class ReplayBuffer:
    """Keeps the latest transitions of a pool, and draws minibatches from them. `len(buffer)` is how many it has.

    Each observation is stored once, in its own dtype: a transition points to the one that follows it. Give the buffer
    to `run.keep`, and `resume=` and `checkpoint=` cover it.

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
        self._oldest = self._added = 0
        self._fields: dict[str, Any] = {}
        self._links = np.empty(0, np.int64)
        """The number of the transition that continues each; or, as `~slot`, where in `_spare` its successor is."""
        self._spare: Any = None
        """Successors that start no transition here: those at an episode's end, before a gap, and of the last step."""
        self._free_slots: list[int] = []
        self._unfinished = np.empty(0, np.int64)
        """For each column of the last batch, its last transition if the next batch may continue that; else -1."""

    def __len__(self) -> int:
        return self._added - self._oldest

    def add(self, batch: Batch) -> None:
        """Copies a batch's transitions in.

        Args:
            batch: A batch from `collect` or `stream`, with the same spaces as the earlier ones.

        Raises:
            TypeError: It is not a `Batch`.
            ValueError: It doesn't match the earlier ones, or the full buffer would not fit in memory.
        """
        if not isinstance(batch, Batch):
            raise TypeError(f"add takes a Batch from pool.collect, not {batch!r:.80}.")
        rows = batch.flatten()
        successors = rows.pop("next_observations")
        self._prepare(rows)
        numbers = np.where(batch.alive, self._added + batch.alive.cumsum().reshape(batch.alive.shape) - 1, -1)
        goes_on = batch.alive & ~batch.terminated & ~batch.truncated
        links = np.full(numbers.shape, -1)
        links[:-1] = np.where(goes_on[:-1] & ~batch.first[1:], numbers[1:], -1)
        with interrupts.put_off():
            self._continue_last_batch(batch, numbers[0])
            added = self._added + len(rows["rewards"])
            self._drop_before(added - self.capacity)
            # Of a batch that is larger than the buffer, only the end is kept.
            kept = slice(max(0, self._oldest - self._added), None)
            at, links = np.arange(self._added, added)[kept] % self.capacity, links[batch.alive][kept]
            slots = self._take_slots(int((links < 0).sum()))
            map_nested(lambda spare, new: spare.__setitem__(slots, new[kept][links < 0]), self._spare, successors)
            links[links < 0] = ~slots
            map_nested(lambda stored, new: stored.__setitem__(at, new[kept]), self._fields, rows)
            self._links[at], self._added = links, added
            self._unfinished = np.where(goes_on[-1], numbers[-1], -1)

    def sample(self, n: int, rng: Any, *, n_step: int = 1, gamma: float = 1.0) -> dict[str, Any]:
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
        n, n_step = validation.count("n", n), validation.count("n_step", n_step)
        gamma = validation.number("gamma", gamma, least=0, most=1)
        if not len(self):
            raise ValueError("The buffer is empty. Add a batch first.")
        first = np.random.default_rng(rng).integers(len(self), size=n)
        last = first = first if len(self) == self.capacity else (first + self._oldest) % self.capacity
        rewards, discounts = self._fields["rewards"][first], np.full(n, gamma)
        for _ in range(n_step - 1):
            goes_on = self._links[last] >= 0
            last = np.where(goes_on, self._links[last] % self.capacity, last)
            rewards += np.where(goes_on, discounts * self._fields["rewards"][last], 0)
            discounts[goes_on] *= gamma
        links = self._links[last]

        def successor(stored: np.ndarray, spare: np.ndarray) -> np.ndarray:
            found = stored[np.maximum(links, self._oldest) % self.capacity]
            found[links < 0] = spare[~links[links < 0]]
            return found

        found = {}
        for name, value in self._fields.items():
            at = last if name in ("terminated", "truncated") or name.startswith("next_") else first
            found[name] = map_nested(lambda stored, at=at: stored[at], value)
        following = map_nested(successor, self._fields["observations"], self._spare)
        return found | {"rewards": rewards, "next_observations": following, "discounts": discounts}

    def _check_room(self, bytes_each: int) -> None:
        """Raises unless the full buffer fits in memory, given the bytes of a transition's observation and action."""
        bytes_each += _BOOKKEEPING_BYTES
        if (needed := self.capacity * bytes_each) > (memory := resources.memory()).free:
            needed_text, free, limit = map(resources.show_bytes, (needed, memory.free, memory.limit))
            raise ValueError(
                f"A replay buffer of {self.capacity:,} transitions needs {needed_text}, at {bytes_each:,} bytes each, "
                f"and {free} of {limit} ({memory.source}) is free. Lower buffer_size to well under "
                f"{memory.free // bytes_each:,}, or make the observations smaller."
            )

    def _prepare(self, rows: dict[str, Any]) -> None:
        """Makes the arrays for the first batch, and checks a later one against them."""
        if not self._fields:
            self._check_room(sum(part[:1].nbytes for part in leaves_of(rows)))
            self._allocate(rows)
            self._spare = map_nested(lambda part: part[:0].copy(), rows["observations"])
        if (self._fields.keys() ^ rows.keys()) & _MASKS:
            raise ValueError(
                "Some of these transitions have masks and some don't. Keep mask= as it is, or use a new buffer."
            )
        for name in ("observations", "actions"):
            if (own := _form(self._fields[name])) != (given := _form(rows[name])):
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
            if not spare.dtype.hasobject:
                is_same &= (spare[~self._links[at]] == new[0, columns]).all(tuple(range(1, spare.ndim)))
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
        }

    def _restore(self, record: dict[str, Any]) -> None:
        """Copies in the latest transitions of a buffer that may have had another capacity."""
        if not record["fields"]:
            return
        self._allocate(record["fields"])
        self._added, self._unfinished = record["added"], record["unfinished"].copy()
        self._oldest = max(record["oldest"], self._added - self.capacity)
        for start in range(self._oldest, self._added, 4096):  # In parts, so that no third copy is ever made.
            numbers = np.arange(start, min(start + 4096, self._added))
            at, source = numbers % self.capacity, numbers % record["capacity"]
            for stored, old in zip(
                leaves_of([self._fields, self._links]), leaves_of([record["fields"], record["links"]])
            ):
                stored[at] = old[source]
        self._spare = map_nested(np.copy, record["spare"])
        links = self._links[np.arange(self._oldest, self._added) % self.capacity]
        self._free_slots = np.setdiff1d(np.arange(len(leaves_of(self._spare)[0])), ~links[links < 0]).tolist()

    def __repr__(self) -> str:
        return f"<ReplayBuffer with {len(self):,} of {self.capacity:,} transitions>"


def _form(value: Any) -> Any:
    return map_nested(lambda part: f"{part.dtype}{list(part.shape[1:])}", value)
