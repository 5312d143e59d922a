"""Builds the small Keras network that commands use, without TensorFlow's start-up messages."""

import os
import sys
import tempfile
from typing import Any


def small_network(inputs: int, outputs: int, width: int) -> Any:
    """Returns a seeded Keras network. What native code prints meanwhile is shown only if building it fails."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    sys.stderr.flush()
    # Some messages come before TensorFlow has read its log level, so standard error itself is redirected.
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            import keras

            keras.utils.set_random_seed(0)
            layers = [keras.layers.Dense(width, "tanh"), keras.layers.Dense(width, "tanh"), keras.layers.Dense(outputs)]
            return keras.Sequential([keras.Input((inputs,)), *layers])
        except Exception:
            held.seek(0)
            stderr.write(held.read())
            raise
        finally:
            os.dup2(stderr.fileno(), 2)
