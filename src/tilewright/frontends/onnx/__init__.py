"""The ONNX front end. Only this folder imports `onnx`."""
