"""What each choice means, in a line."""

_MEANINGS = {
    "kernel": "The family of kernels",
    "block_m": "The rows of the output that a worker takes at a time",
    "block_n": "The columns of the output that a worker takes at a time",
    "block_k": "The depth of one step along K",
    "stages": "How many loads a ring holds, so that loading runs ahead of multiplying",
    "slots": "Each warp's staging tiles for the output; 0 stores from registers",
    "group_m": "Blocks of a cluster along M, which multicast the b that they share",
    "group_n": "Blocks of a cluster along N, which multicast the a that they share",
    "split_k": "Workers that share one tile's depth, and then add their sums in order",
    "shards": "Split-K through the workspace, whose partial sums a second launch adds",
    "pingpong": "Two consumers take tiles in turn, so that one's epilogue hides behind the other's multiplying",
    "swap": "Compute the transpose, so that the operands change roles",
    "patches": "A convolution loads each pixel once for all the taps of its filter",
    "resident": "Each block loads all of b once, and keeps it",
    "permute": "Permute the columns, so that each thread stores 16 bytes at once",
    "widen": "Multiply fp32 on the fp64 tensor cores",
    "dependent_launch": "Set up while the kernel before is ending",
    "mr": "The rows of accumulators in registers",
    "nr": "The columns of accumulators in registers",
    "mc": "The rows of the output that one task owns",
    "nc": "The columns of the output that one task owns",
    "kc": "The depth of a block that stays in cache",
    "threads": "How many threads share the tasks",
    "dot": "Take dot products of rows, with no packing, as suits a few rows",
    "winograd": "Multiply in Winograd's domain, which takes fewer products for a 3 × 3 filter",
    "pack_a": "Copy blocks of a even where it could be read in place",
    "pack_b": "Copy blocks of b into panels",
    "mode": "How the cores divide the output, and which operands they multicast",
    "grid": "Rows × columns of cores",
    "weight": "Where b lies: interleaved over all the banks, or each panel in a near bank",
    "activation": "Where a lies: interleaved in DRAM, or sharded in L1",
    "output": "Where the output goes: interleaved in DRAM, or sharded in L1",
    "activation_format": "The number format of a's tiles",
    "weight_format": "The number format of b's tiles",
    "output_format": "The number format of the output's tiles",
    "accumulate": "The number format of the sums in DEST",
    "packer_adds": "The packer adds partial sums in L1, which saves reloading them",
    "chunk": "The depth of one load into L1",
    "cores": "How many cores share the tiles",
    "within_row": "A tile's pixels lie in one row, so that L1 need not hold whole rows",
}


def meaning(setting: str) -> str:
    """Of `key=value`."""
    return _MEANINGS.get(setting.partition("=")[0], "One of this kernel's choices, which --set overrides")
