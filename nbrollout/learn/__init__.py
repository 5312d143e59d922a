"""Learners that train `pool.policy` in the notebook, and the parts that they share, for writing more.

Importing this imports neither TensorFlow nor `cma`: each learner does that when it is called.
"""

from nbrollout.learn.comparison import compare
from nbrollout.learn.critics import make_critic
from nbrollout.learn.gradients import trainable_variables
from nbrollout.learn.history import History
from nbrollout.learn.replay_buffer import ReplayBuffer
from nbrollout.learn.run import Run
from nbrollout.learn.steps import compile_steps

# isort: split
# The learners take those parts from here, as a copy in a cell would.
from nbrollout.learn.cem import cem
from nbrollout.learn.cma_es import cma_es
from nbrollout.learn.dqn import dqn
from nbrollout.learn.ppo import ppo
from nbrollout.learn.sac import sac
from nbrollout.learn.trpo import trpo

__all__ = [
    "History",
    "ReplayBuffer",
    "Run",
    "cem",
    "cma_es",
    "compare",
    "compile_steps",
    "dqn",
    "make_critic",
    "ppo",
    "sac",
    "trainable_variables",
    "trpo",
]
