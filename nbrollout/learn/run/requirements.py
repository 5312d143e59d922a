"""Checks that a learner can train a pool's policy by gradients, and says what would if it can't."""

import numpy as np

import nbrollout as nbr
from nbrollout.engines.tensorflow.networks import is_tensorflow_network, require_tensorflow_backend
from nbrollout.engines.torch.modules import is_module
from nbrollout.policy.heads.base import Head


def check_pool(name: str, pool: object) -> None:
    if not isinstance(pool, nbr.RolloutPool):
        raise TypeError(f"{name} takes a RolloutPool, such as nbr.RolloutPool(env, policy); not {pool!r:.80}.")
    if not isinstance(pool.policy, Head):
        raise TypeError(
            f"{name} trains the network in a head, and the policy is {pool.policy!r:.80}. "
            "Set pool.policy to one, such as nbr.Categorical(net) or nbr.SquashedGaussian(net)."
        )


def check_gradients(
    name: str, pool: nbr.RolloutPool, heads: tuple[type, ...], *, recurrent: bool, tensorflow: bool
) -> None:
    head = pool.policy
    if not isinstance(pool.policy, heads):
        expected = " or ".join(f"nbr.{each.__name__}" for each in heads)
        others = f"{head._LEARNERS}; or " if head._LEARNERS else ""
        raise TypeError(
            f"{name} needs the head {expected}, and the policy's is {type(head).__name__}, over "
            f"{pool.action_space}. Change pool.policy; or use {others}cem or cma_es, which train any head."
        )
    if tensorflow and (is_module(head.net) or is_module(head.critic)):
        raise TypeError(
            f"{name} is written in TensorFlow, so it can't train a PyTorch network. Write the learner in PyTorch with "
            "nbr.learn.Run, as docs/pytorch.md does for PPO; or use cem or cma_es; or use Keras on TensorFlow."
        )
    if not (is_module(head.net) or is_tensorflow_network(head.net)):
        kind = "table" if isinstance(head.net, np.ndarray) else type(head.net).__name__
        raise TypeError(
            f"{name} needs gradients, which a {kind} doesn't give. Put a Keras model in the "
            f"nbr.{type(head).__name__}; or use cem or cma_es."
        )
    if head.state is not None and not recurrent:
        raise ValueError(
            f"{name} trains on shuffled steps, so it can't train a recurrent policy. Use an "
            f"nbr.{type(head).__name__} without state=, on stacked frames; or use ppo, cem or cma_es."
        )
    if not is_module(head.net):
        require_tensorflow_backend()
