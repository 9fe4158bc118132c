"""Exact products of 8-bit integers, of either signedness."""
