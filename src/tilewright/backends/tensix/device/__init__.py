"""A simulated Tensix chip, and the instructions of TT-Metalium kernels that run on it."""
