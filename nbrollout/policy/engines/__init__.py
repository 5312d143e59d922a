"""The engines that prepare a network in the notebook and run it in a worker: NumPy, LiteRT and TensorFlow."""
