"""NVIDIA GPUs: CUDA C++ through NVRTC, launched through the driver."""
