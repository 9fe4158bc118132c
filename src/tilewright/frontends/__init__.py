"""The ways in: calls on arrays, workload strings, ONNX files and PyTorch's graphs."""
