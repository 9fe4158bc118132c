"""Elementwise expressions: one type for epilogues, maps and reduces on every back end."""
