"""Functions and Keras schedules as the learners' settings."""

import ipywidgets
import keras
import numpy as np
import pytest
from gymnasium import spaces
from learn_envs import Sampled

import nbrollout as nbr
from nbrollout import learn
from nbrollout.learn.parts import adam, loops

pytestmark = pytest.mark.slow


def trained(name="ppo", **settings):
    keras.utils.set_random_seed(0)
    net = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    box = spaces.Box(-1, 1, (2,))
    policy = nbr.EpsilonGreedy(net, 1) if name == "dqn" else nbr.SquashedGaussian(net)
    env = Sampled(box, spaces.Discrete(2) if name == "dqn" else box)
    settings = {"total_steps": 64, "batch_size": 16, "minibatch_size": 8, "jit_compile": False} | settings
    with nbr.RolloutPool(env, policy, backend="inline", seed=0) as pool:
        history = getattr(learn, name)(pool, progress=False, **settings)
    return history, policy.get_flat()


def test_functions_replace_annealing_are_traced_once_and_become_columns(monkeypatch):
    usual, weights = trained(learning_rate=0.01, clip_range=0.01, entropy_coef=0.5)
    assert "learning_rate" not in usual.columns
    traces = []
    trace = loops._traced
    monkeypatch.setattr(loops, "_traced", lambda *args, **kwargs: traces.append(1) or trace(*args, **kwargs))
    history, same = trained(
        learning_rate=lambda left: 0.01 * left, clip_range=lambda left: 0.01, entropy_coef=lambda left: np.float32(0.5)
    )
    assert np.array_equal(same, weights) and len(traces) == 1
    assert history["learning_rate"].tolist() == [0.01, 0.0075, 0.005, 0.0025]
    assert history["clip_range"].tolist() == [0.01] * 4 and history["entropy_coef"].tolist() == [0.5] * 4


@pytest.mark.parametrize(("name", "column"), [("trpo", "value_loss"), ("dqn", "q_loss"), ("sac", "q_loss")])
def test_a_keras_schedule_gets_the_count_of_gradient_steps(name, column, monkeypatch):
    rates = []
    apply = loops.StepLoop.run
    optimizers = []
    make = adam.FlatAdam.__init__
    monkeypatch.setattr(adam.FlatAdam, "__init__", lambda own, *rest: optimizers.append(own) or make(own, *rest))

    def run(loop, data, rows):
        figures = apply(loop, data, rows)
        if column in figures:
            rates.append([float(each.learning_rate) for each in optimizers])
        return figures

    monkeypatch.setattr(loops.StepLoop, "run", run)
    schedule = keras.optimizers.schedules.ExponentialDecay(0.01, decay_steps=1, decay_rate=0.9)
    history, _ = trained(name, learning_rate=schedule)
    steps_per_update = {"trpo": 20, "dqn": 4, "sac": 16}[name]
    expected = 0.01 * 0.9 ** (steps_per_update * np.arange(4))
    np.testing.assert_allclose(history["learning_rate"], expected, rtol=1e-4)
    assert len(optimizers) == 1 + (name == "sac")
    for used in np.transpose(rates):
        np.testing.assert_allclose(used, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "schedule", "error", "text"),
    [
        ("learning_rate", lambda left: np.nan, ValueError, r"learning_rate\(1\) must be a finite number.*nan"),
        ("clip_range", lambda left: -1, ValueError, r"clip_range\(1\) must be"),
        ("entropy_coef", lambda left: None, TypeError, r"entropy_coef\(1\) must be a number"),
        ("entropy_coef", keras.optimizers.schedules.CosineDecay(1, 9), TypeError, "can't be entropy_coef"),
    ],
)
def test_a_schedule_that_gives_no_usable_number_is_named_before_the_first_update(name, schedule, error, text):
    with pytest.raises(error, match=text) as caught:
        trained(**{name: schedule})
    assert len(caught.value.history) == 0


def test_a_checkpoint_goes_on_wherever_a_slider_stands_and_refuses_another_function(tmp_path):
    def cell(position, **settings):
        slider = ipywidgets.FloatSlider(position)
        return trained(entropy_coef=lambda left: slider.value * left, checkpoint=tmp_path, **settings)[0]

    cell(1.0, callback=lambda history: len(history) == 2)
    assert cell(2.0)["entropy_coef"].tolist() == [1, 0.75, 1, 0.5]
    with pytest.raises(ValueError, match="entropy_coef has other code"):
        trained(entropy_coef=lambda left: left, checkpoint=tmp_path)
