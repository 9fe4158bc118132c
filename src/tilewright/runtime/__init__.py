"""Running things: other libraries' arrays, machines, the kernel cache, timing, and a model's launches and memory."""
