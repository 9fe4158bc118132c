"""Tenstorrent meshes: `device` models the chip and its instructions, and `group` is matmul on a group of cores."""
