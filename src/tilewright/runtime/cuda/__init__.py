"""The CUDA driver, and the memory, streams and graphs that we ask of it."""
