"""Remembers which run last had each network and pool, so that going back overwrites no training."""

import weakref
from dataclasses import dataclass
from typing import Any

from nbrollout.engines.registry import engine_for
from nbrollout.engines.weights import value_of
from nbrollout.learn.run.experiment import Experiment
from nbrollout.policy.heads.base import Head
from nbrollout.pool import RolloutPool
from nbrollout.serialization.describing import array_text
from nbrollout.serialization.identity import IdentityMap


@dataclass(frozen=True)
class TrainingNote:
    """How the latest run on a network left it."""

    run_id: float
    """See `RunState.run_id`."""
    done: int
    weights: list[str]
    is_expendable: bool
    """Whether those weights are in a checkpoint too, or the run failed in a way that spoilt them."""
    experiment: Experiment
    head: "weakref.ref[Head]"
    pool: "weakref.ref[RolloutPool]"
    all_run_ids: frozenset[float]
    """Of every run that has trained this network."""


notes: IdentityMap[TrainingNote] = IdentityMap()
"""By network."""


def weight_texts(net: Any) -> list[str]:
    return [array_text(value_of(weight)) for _, weight in engine_for(net).named_weights(net)]
