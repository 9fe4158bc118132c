"""Tilewright beside its peers, and the method of comparison. Nothing here is on the run path."""
