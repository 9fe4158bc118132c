"""Kernels for quantised weights, which they expand to fp32 as they read them."""
