"""The settings with which a worker plays whole episodes."""

from dataclasses import dataclass

from nbrollout.serialization import Payload


class NoRoomForFrames(ValueError):
    """Rendered episodes have used up `EpisodeOptions.max_bytes`."""


@dataclass(frozen=True)
class EpisodeOptions:
    """The settings of one call of `episodes` or `evaluate`, which hold for all of its jobs."""

    first_seed: int
    episodes: int
    """Job `j` is episode `j % episodes` of candidate `j // episodes`."""
    max_steps: int | None
    deterministic: bool
    render: bool
    is_batch_invariant: bool
    """Whether an episode is the same however many others run beside it."""
    max_bytes: int
    """How much memory the results of one task may take."""
    max_info_bytes: int
    """How much more their infos may take."""
    reset_options: Payload | None
    gives_details: bool = False
    """Whether a candidate's job gives the fields of a `GameResult`, and not just the score."""
    uses_evaluation_envs: bool = False
