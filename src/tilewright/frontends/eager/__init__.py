"""Calls on arrays: checking their arguments, lowering them to ops, and launching."""
