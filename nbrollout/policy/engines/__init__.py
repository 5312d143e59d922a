"""The engines that run a network: LiteRT, TensorFlow and NumPy."""
