"""Learners that train `pool.policy`, and the parts that they share, for writing more.

Importing this imports neither TensorFlow nor `cma`: each learner does that when it is called.
"""

from nbrollout.learn.background.job import start
from nbrollout.learn.parts.critics import make_critic
from nbrollout.learn.parts.gradients import trainable_variables
from nbrollout.learn.parts.hindsight_buffer import HindsightBuffer
from nbrollout.learn.parts.optimizers import make_optimizer
from nbrollout.learn.parts.penalties import constrain, penalty
from nbrollout.learn.parts.replay_buffer import ReplayBuffer
from nbrollout.learn.parts.steps import compile_steps
from nbrollout.learn.run.comparison import compare
from nbrollout.learn.run.history import History
from nbrollout.learn.run.run import Run
from nbrollout.learn.run.settings import Default
from nbrollout.learn.sweeping.sweep import sweep

# isort: split
# The learners take those parts from here, as a copy in a cell would.
from nbrollout.learn.cem import cem
from nbrollout.learn.clone import clone
from nbrollout.learn.cma_es import cma_es
from nbrollout.learn.dqn import dqn
from nbrollout.learn.ppo import ppo
from nbrollout.learn.sac import sac
from nbrollout.learn.trpo import trpo

__all__ = [
    "Default",
    "HindsightBuffer",
    "History",
    "ReplayBuffer",
    "Run",
    "cem",
    "clone",
    "cma_es",
    "compare",
    "compile_steps",
    "constrain",
    "dqn",
    "make_critic",
    "make_optimizer",
    "penalty",
    "ppo",
    "sac",
    "start",
    "sweep",
    "trainable_variables",
    "trpo",
]
