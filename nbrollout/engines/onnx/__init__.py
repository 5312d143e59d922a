"""ONNX Runtime, in which workers run an exported network without PyTorch."""
