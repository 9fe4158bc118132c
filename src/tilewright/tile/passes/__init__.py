"""Analyses and rewrites of tile programs, which every machine shares."""
