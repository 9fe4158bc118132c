"""The packed, register-blocked kernel, which serves matmul and convolution."""
