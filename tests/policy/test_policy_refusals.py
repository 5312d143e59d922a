"""What a pool or a file couldn't do as it was told is refused, and nothing is changed."""

from functools import partial

import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import layers

import nbrollout as nbr
from nbrollout.policy.keeping import snapshots


def with_spaces(head):
    head.observation_space = spaces.Box(-5, 5, (4,))
    head.action_space = spaces.Discrete(2)
    return head


@pytest.mark.parametrize("name", ["__call__", "distribution", "log_prob", "set_flat"])
def test_a_subclass_whose_method_workers_would_ignore_is_refused(name, tmp_path):
    head = with_spaces(type("Mine", (nbr.Categorical,), {name: lambda self, *args: 0})(nbr.NumpyMLP([4, 2])))
    for use in (lambda: nbr.RolloutPool("CartPole-v1", head), head.frozen, lambda: head.save(tmp_path / "policy.zip")):
        with pytest.raises(TypeError, match=f"Mine replaces {name}"):
            use()


def test_a_subclass_with_its_own_call_runs_inside_a_function():
    class Contrary(nbr.Deterministic):
        def __call__(self, observations):
            return 1 - super().__call__(observations)

    head = with_spaces(Contrary(nbr.NumpyMLP([4, 2], seed=0)))
    with nbr.RolloutPool("CartPole-v1", lambda rows: head(rows), backend="inline", seed=0) as pool:
        batch = pool.collect(1)
    assert (batch.actions[0] == head.net(batch.observations[0]).argmin(1)).all()


def test_a_subclass_that_only_adds_to_a_head_is_followed():
    class Decaying(nbr.EpsilonGreedy):
        def decay(self):
            self.epsilon = 0.0

    head = Decaying(nbr.NumpyMLP([4, 2], seed=0), 1.0)
    with nbr.RolloutPool("CartPole-v1", head, backend="inline", seed=0) as pool:
        head.decay()
        batch = pool.collect(1)
    assert (batch.actions[0] == head.net(batch.observations[0]).argmax(1)).all()


def shifted(seed, outputs=2):
    x = keras.Input((4,))
    return keras.Model(x, layers.Dense(outputs)(x) + np.random.default_rng(seed).normal(size=outputs).astype("f4"))


@pytest.mark.slow
def test_load_refuses_a_network_that_computes_something_else(tmp_path):
    trained = with_spaces(nbr.Categorical(shifted(0), critic=shifted(0, 1)))
    trained.save(path := tmp_path / "policy.zip")
    for seeds, owner in (((1, 0), "network"), ((0, 1), "critic")):
        head = nbr.Categorical(shifted(seeds[0]), critic=shifted(seeds[1], 1))
        before = [head.get_flat(), head.critic.get_weights()[0]]
        with pytest.raises(ValueError, match=f"fit this {owner}, but it computes something else"):
            head.load(path)
        assert (head.get_flat() == before[0]).all() and (head.critic.get_weights()[0] == before[1]).all()
        assert head.observation_space is None and head.from_logits is None
    head = nbr.Categorical(shifted(0), critic=shifted(0, 1))
    head.load(path)
    assert (head.get_flat() == trained.get_flat()).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LiteRT can't run")
def test_load_also_knows_a_network_that_has_no_graph(tmp_path):
    def make(activation):
        hidden = layers.Dense(8, activation, dtype="float64")
        return nbr.Categorical(keras.Sequential([keras.Input((4,)), hidden, layers.Dense(2)]))

    trained = with_spaces(make("tanh"))
    kept = nbr.FrozenPolicy(snapshots.capture(trained))
    with pytest.raises(ValueError, match=r"LiteRT can't run.*policy\.load"):
        kept(np.zeros(4))
    kept.save(tmp_path / "policy.zip")
    with pytest.raises(ValueError, match="computes something else"):
        make("relu").load(tmp_path / "policy.zip")
    (head := make("tanh")).load(tmp_path / "policy.zip")
    assert (head.get_flat() == trained.get_flat()).all()


@pytest.mark.parametrize(
    ("options", "text"),
    [({"from_logits": False}, "from_logits=True"), ({"normalize": nbr.RunningNorm(clip=3)}, "clip=5.0")],
)
def test_load_refuses_to_replace_a_chosen_setting(options, text, tmp_path):
    with_spaces(nbr.Categorical(nbr.NumpyMLP([4, 2]), normalize=nbr.RunningNorm(clip=5))).save(tmp_path / "policy.zip")
    with pytest.raises(ValueError, match=text):
        nbr.Categorical(nbr.NumpyMLP([4, 2]), **options).load(tmp_path / "policy.zip")


def test_a_policy_that_needs_an_envs_statistics_is_not_saved_or_exported(tmp_path):
    head = with_spaces(nbr.Categorical(nbr.NumpyMLP([4, 2], seed=0)))
    head._env_normalizer = "NormalizeObservation"
    for use in (partial(head.save, tmp_path / "a.zip"), partial(head.frozen().save, tmp_path / "b.zip"), head.to_keras):
        with pytest.raises(ValueError, match=r"NormalizeObservation.*normalize="):
            use()
    assert not list(tmp_path.iterdir())
    other = nbr.Categorical(nbr.NumpyMLP([4, 2], seed=1))
    snapshots.restore(other, snapshots.capture(head, with_graphs=False), "a checkpoint")
    assert (other.get_flat() == head.get_flat()).all()
