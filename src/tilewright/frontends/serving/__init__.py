"""Models that take calls of any size: their ports, their stages, and their saved files."""
