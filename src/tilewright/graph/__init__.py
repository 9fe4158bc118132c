"""Whole models: a graph of contractions, maps and reduces over strided views, and the passes that improve it."""
