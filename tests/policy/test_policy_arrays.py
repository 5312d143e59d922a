"""An array that a functional model was built with is followed when it is edited in place."""

import keras
import numpy as np
import pytest

import nbrollout as nbr

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("engine", ["litert", "tensorflow"])
def test_workers_and_losses_follow_an_array_in_a_model_inside_a_model(engine):
    prior, x = np.zeros(2, "f4"), keras.Input((4,))
    inner = keras.Model(x, keras.layers.Dense(2, kernel_initializer="zeros")(x) + prior)
    head = nbr.Categorical(keras.Sequential([keras.Input((4,)), inner]))
    with nbr.RolloutPool("CartPole-v1", head, num_envs=2, seed=0, backend="inline", engine=engine) as pool:
        for chances in ([0.5, 0.5], [0.1, 0.9]):
            prior[:] = np.log(chances)
            batch = pool.collect(10)
            for log_probs in (batch.extras["log_probs"], head.log_prob(batch.observations, batch.actions)):
                np.testing.assert_allclose(np.exp(log_probs), np.take(chances, batch.actions), atol=1e-5)
