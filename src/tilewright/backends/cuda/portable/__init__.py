"""The mma.sync and FMA kernel, for every GPU from compute capability 8.0 on and every float type."""
