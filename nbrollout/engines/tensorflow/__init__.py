"""The engine for Keras models and `tf.Module`s: tracing, losses, export, and running what LiteRT can't."""
