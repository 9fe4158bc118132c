"""One matmul shared by a group of cores: its plan, kernels, cost and simulation."""
