"""The built-in tile programs."""
