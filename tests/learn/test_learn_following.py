"""A compiled step gives what its Python would, whatever has changed since it was traced."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import nbrollout as nbr
from nbrollout.learn import Run, compile_steps

ONES = {"x": np.ones(4, "f")}
coefficient = 1.0


def test_a_step_follows_the_numbers_that_it_and_its_helpers_read(monkeypatch):
    traces = 0
    shift = 0

    def scaled(x):
        return sum(coefficient * each for each in [x])

    def step(rows):
        nonlocal traces
        traces += 1
        return {"y": scaled(tf.reduce_mean(rows["x"])) + shift}

    update = compile_steps(step, jit_compile=False)

    def results():
        return [update(ONES, rows)["y"] for rows in ([[0, 1]], [[0, 1, 2]])]

    assert results() == [1, 1]
    monkeypatch.setitem(globals(), "coefficient", 10.0)
    assert results() == [10, 10]
    shift = np.float32(5)
    assert results() == [15, 15]
    shift = np.float32(5)
    assert results() == [15, 15] and traces == 6


def test_a_step_follows_what_a_tf_function_of_its_own_reads(monkeypatch):
    scaled = tf.function(lambda x: coefficient * x)
    update = compile_steps(lambda rows: {"y": scaled(tf.reduce_mean(rows["x"]))})
    assert update(ONES, [[0, 1]]) == {"y": 1}
    monkeypatch.setitem(globals(), "coefficient", 10.0)
    assert update(ONES, [[0, 1]]) == {"y": 10}


def test_a_step_follows_a_new_array_and_a_network_that_is_no_head():
    net = keras.Sequential([keras.Input(()), layers.Rescaling(2.0)])
    offsets = np.float32([0, 0])

    def step(rows):
        return {"y": tf.reduce_mean(net(rows["x"]) + offsets)}

    update = compile_steps(step, jit_compile=False)
    assert update(ONES, [[0, 1]]) == {"y": 2}
    net.layers[0].scale = 3.0
    assert update(ONES, [[0, 1]]) == {"y": 3}
    offsets = np.float32([1, 3])
    assert update(ONES, [[0, 1]]) == {"y": 5}
    net = keras.Sequential([keras.Input(()), layers.Rescaling(7.0)])
    assert update(ONES, [[0, 1]]) == {"y": 9}


def figure(rows, factor):
    return {"y": factor * tf.reduce_mean(rows["x"])}


class Agent:
    def step(self, rows):
        return figure(rows, self.factor())

    def factor(self):
        return coefficient

    @tf.function
    def traced_step(self, rows):
        return figure(rows, self.scale)

    @property
    def scale(self):
        return self.fixed()

    @staticmethod
    def fixed():
        return coefficient

    def __call__(self, rows):
        return figure(rows, coefficient)


class Heir(Agent):
    def factor(self):
        return 1 * super().factor()


@tf.custom_gradient
def scaled_one_way(x):
    return coefficient * x, tf.identity


factors = {"any": [lambda: coefficient]}
STEPS = {
    "a second method": Agent().step,
    "a base class": Heir().step,
    "a tf.function's object": (agent := Agent()).traced_step,
    "__call__": Agent(),
    "a custom gradient": lambda rows: figure(rows, scaled_one_way(tf.ones(()))),
    "containers": lambda rows: figure(rows, factors["any"][0]()),
    "a partial": partial(lambda owner, rows: owner.step(rows), Agent()),
    "a default": lambda rows, owner=agent: owner.step(rows),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_global_is_followed_behind(name, monkeypatch):
    update = compile_steps(STEPS[name], jit_compile=False)
    assert update(ONES, [[0, 1]]) == {"y": 1}
    monkeypatch.setitem(globals(), "coefficient", 10.0)
    assert update(ONES, [[0, 1]]) == {"y": 10}


@dataclass(slots=True)
class Settings:
    gain: float = 1.0
    updates: int = 0


def test_edits_in_place_are_followed_and_a_log_beside_them_is_not():
    array = np.ones(1, "f")
    items = [1.0]
    options = {"gain": 1.0, "updates": 0}
    settings = Settings()
    namespace = SimpleNamespace(gain=1.0)
    critics = [keras.Sequential([keras.Input(()), layers.Rescaling(1.0)])]
    calls = Counter()

    def step(rows):
        calls["traces"] += 1
        factor = array[0] * sum(items) * options["gain"] * settings.gain * namespace.gain
        return figure({"x": critics[0](rows["x"])}, factor)

    update = compile_steps(step, jit_compile=False)
    edits = [
        lambda: array.fill(2),
        lambda: items.append(1.0),
        lambda: options.update(gain=2.0),
        lambda: setattr(settings, "gain", 2.0),
        lambda: setattr(namespace, "gain", 2.0),
        lambda: setattr(critics[0].layers[0], "scale", 2.0),
        lambda: critics.insert(0, keras.Sequential([keras.Input(()), layers.Rescaling(4.0)])),
    ]
    assert update(ONES, [[0, 1]]) == {"y": 1}
    for done, edit in enumerate(edits, 1):
        edit()
        for _ in range(2):
            options["updates"] += 1
            settings.updates += 1
            assert update(ONES, [[0, 1]]) == {"y": 2**done}
        assert calls["traces"] == 1 + done


def test_an_agent_that_is_a_model_may_hold_its_pool():
    class Holder(keras.Model):
        def call(self, x):
            return 2 * x

    holder = Holder()
    with nbr.RolloutPool("CartPole-v1", backend="inline") as holder.pool:
        update = compile_steps(lambda rows: {"y": tf.reduce_mean(holder(rows["x"]))}, jit_compile=False)
        assert [update(ONES, [[0, 1]])["y"] for _ in range(2)] == [2, 2]


def test_a_seeded_step_that_is_traced_again_draws_new_noise():
    def drawn():
        def step(rows):
            return {"noise": tf.random.normal(()), "rate": tf.constant(rate)}

        keras.utils.set_random_seed(0)
        update = compile_steps(step)
        noises = []
        for rate in (1.0, 2.0, 3.0):  # noqa: B007
            noises.append(update(ONES, [[0]])["noise"])
        return noises

    first = drawn()
    assert len(set(first)) == 3 and drawn() == first


def test_a_checkpoint_brings_back_dropout_and_generators_where_they_were(tmp_path):
    def train(total, folder):
        keras.utils.set_random_seed(0)
        dropout = layers.Dropout(0.5)
        net = keras.Sequential([keras.Input((4,)), dropout, layers.Dense(2)])
        generator = tf.random.Generator.from_seed(0)

        def step(rows):
            return {"kept": tf.reduce_sum(dropout(tf.range(99.0), training=True)), "noise": generator.normal(())}

        with nbr.RolloutPool("CartPole-v1", nbr.Categorical(net), num_envs=1, seed=0, backend="inline") as pool:
            run = Run("own", pool, total=total, checkpoint=folder, progress=False)
            run.keep(generator=generator)
            update = compile_steps(step, jit_compile=False)
            with run:
                while run.going:
                    run.record(run.collect(8), **update(ONES, [[0]]))
        return run.history["kept"].tolist(), run.history["noise"].tolist()

    straight = train(32, None)
    train(16, tmp_path)
    assert train(32, tmp_path) == straight and len(set(straight[0])) == 4
