"""Keeps a person's games in the notebook, and has a worker make the moves.

The env runs in a worker because a kernel handles clicks on any thread, where pygame and MuJoCo may crash. There it also
can't draw from the notebook's random generators, and its crash loses only the game that is under way.
"""

import secrets
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from nbrollout.core.spaces import FlatSpace
from nbrollout.core.task import SyncTask, Task
from nbrollout.data.episode import Episode, EpisodeOrigin
from nbrollout.envs import seeding
from nbrollout.envs.factories import PackedEnvs
from nbrollout.envs.tasks import CreateEnvs
from nbrollout.errors import WorkerDied, WorkerError
from nbrollout.lifetime.owner import supervise_envs
from nbrollout.playing.actions import Parts, why_illegal
from nbrollout.playing.recording import Position
from nbrollout.playing.worker import DescribePlay, EnvFacts, MakeMove, PlayWorker, StartGame
from nbrollout.runtime import resources
from nbrollout.runtime.supervisor import Supervisor
from nbrollout.runtime.worker_errors import without_pool_advice

_TIMEOUT = 60.0
"""How long a move may take. The kernel runs no cell while it waits for a click's move."""
_GRACE = 2.0
_SHARE_OF_FREE_MEMORY = 1 / 6
"""What one game may take. A finished one is in the worker, in the reply and in the notebook at once."""


class PlaySession:
    """The game that is under way, and those that are finished. Hold `lock` to move, or to read several attributes."""

    position: Position
    seed: int

    def __init__(self, envs: PackedEnvs, seed: int | None) -> None:
        """Starts the worker, and learns of the env. Call `new_game` next."""
        self.lock = threading.RLock()
        self.finished: list[tuple[Episode, str]] = []
        """Each finished game, with the words on how it ended."""
        self.problem = ""
        """Why the game that was under way can't go on, if it can't."""
        self.why_unrendered = ""
        """Why a game's first frame couldn't be rendered. No later game tries, since MuJoCo aborts at a second try."""
        self.is_closed = False
        self._envs = envs
        self._base_seed = secrets.randbits(31) if seed is None else seed
        self._games_begun = 0
        self._supervisor: Supervisor | None = None
        try:
            self.facts: EnvFacts = self._run(DescribePlay())
        except BaseException:
            self.close()
            raise
        self.title = envs.title_from([self.facts.name])
        self.action_space = FlatSpace(self.facts.action_space)
        self._clip = self.action_space.clipper()
        self._origin = EpisodeOrigin(self.facts.observation_space, self.facts.action_space, envs.spec)

    @property
    def is_over(self) -> bool:
        return bool(self.problem) or self.position.episode is not None

    def new_game(self) -> None:
        """Starts a game with the next seed. These are the seeds of `pool.episodes(n, seed=seed)`."""
        first_seed = seeding.first_seed(self._base_seed, seeding.SeedUse.EPISODES)
        self.seed = seeding.nth_seed(first_seed, self._games_begun)
        self._games_begun += 1
        self._start()

    def move(self, parts: Parts) -> None:
        reason = why_illegal(self.action_space, parts, self.position.mask)
        if reason:
            raise ValueError(reason)
        if self._supervisor is None:  # The worker was released before this game's first move.
            self._start()
        self._advance(MakeMove(self._clip(parts)))

    def release(self) -> None:
        """Ends the worker and its threads, and with them the game that is under way. A new game starts another."""
        supervisor = self._supervisor
        self._supervisor = None
        if supervisor is not None:
            supervisor.close(grace=_GRACE)

    def close(self) -> None:
        # This doesn't take the lock, which a move holds for as long as its env hangs.
        self.is_closed = True
        self.release()

    def check_open(self) -> None:
        if self.is_closed:
            raise RuntimeError("This game is closed, or its cell was run again. Its episodes are still there.")

    def _start(self) -> None:
        max_bytes = int(resources.memory().free * _SHARE_OF_FREE_MEMORY)
        try:
            self._advance(StartGame(self.seed, max_bytes, may_render=not self.why_unrendered))
        except WorkerDied:
            # Without a graphics driver, a simulator may abort at its first frame. It can still be played by numbers.
            self._advance(StartGame(self.seed, max_bytes, may_render=False))
        self.why_unrendered = self.why_unrendered or self.position.scene.note

    def _advance(self, task: Task) -> None:
        # If this is interrupted, the worker may be a move ahead, so the game counts as broken until the reply is in.
        self.problem = "This game was interrupted."
        try:
            position = self._run(task)
            if position is None:
                raise WorkerDied("The worker that held this game has ended.")
        except Exception as error:
            self.problem = f"{type(error).__name__}: {error}"
            raise
        if position.episode is not None:
            position.episode._origin = self._origin
            self.finished.append((position.episode, position.outcome))
        self.position = position
        self.problem = ""

    def _run(self, task: Task) -> Any:
        self.check_open()
        supervisor = self._supervisor or self._start_worker()
        try:
            return supervisor.call("play", partial(_run_once, supervisor, task))
        except WorkerError as error:
            self._envs.advice.add_to(error)
            text = without_pool_advice(str(error))
            error.args = (text.replace("env 0 (worker 0) raised", "The env raised", 1),)
            raise

    def _start_worker(self) -> Supervisor:
        create = CreateEnvs(PlayWorker, self._envs.setup(range(1), self._base_seed, {}))
        supervisor, _ = supervise_envs(self._envs, _sync_with(create), backend="auto", num_workers=1, timeout=_TIMEOUT)
        self._supervisor = supervisor
        supervisor.start()
        if self.is_closed:  # Another thread has closed the session meanwhile, and found no worker to end.
            self.release()
        return supervisor


def _sync_with(create: CreateEnvs) -> Callable[[list[range]], Callable[[int, Mapping[Any, Any]], list[SyncTask]]]:
    def sync(index: int, synced: Mapping[Any, Any]) -> list[SyncTask]:
        return [] if "envs" in synced else [SyncTask("envs", True, create)]

    return lambda shares: sync


def _run_once(supervisor: Supervisor, task: Task) -> Any:
    """Unlike `Supervisor.run`, it doesn't try again after a death, since a new worker doesn't have the game."""
    request = supervisor.submit(0, task)
    supervisor.wait([request])
    return supervisor.result(request)
