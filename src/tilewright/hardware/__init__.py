"""Machines as data. Every hardware constant that a plan depends on lives here."""
