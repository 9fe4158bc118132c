"""The wgmma kernel for compute capability 9.0."""
