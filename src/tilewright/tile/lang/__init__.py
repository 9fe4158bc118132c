"""The tile language: what a kernel's Python does, either at once in NumPy or by tracing it into a program."""
