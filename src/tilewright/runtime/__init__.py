"""What every running back end needs: other libraries' arrays, the kernel cache, timing and the log."""
