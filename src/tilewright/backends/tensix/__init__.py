"""Tenstorrent: `device` models the chip, `group` is matmul on a group of cores, and `language` lowers tile programs."""
