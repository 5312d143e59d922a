"""Keras models and `tf.Module`s: traces them in the notebook, and runs in a worker those that LiteRT can't."""
