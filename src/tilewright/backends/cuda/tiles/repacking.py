"""Factors that cannot be read in 16-byte pieces. One copy may cost less than fetching them by elements, many times."""

from functools import lru_cache

from msgspec.structs import replace

from tilewright.backends.cuda.copy import Copy
from tilewright.backends.cuda.operands import LINE_BYTES, why_unaddressable
from tilewright.ops.tensor import Tensor
from tilewright.tile.passes.edges import is_bulk_operand
from tilewright.tile.pipeline.placement import dense_side
from tilewright.tile.program import TileProgram


@lru_cache(16)
def repacked(program: TileProgram) -> tuple[TileProgram, dict[int, Copy]]:
    """The program on the copies, and the copy of each slot that has one."""
    copies = {}
    for operand in (arg for dot in program.find("dot") for arg in program[dot].args[:2]):
        load = program[operand]
        if is_bulk_operand(program, operand) and (side := dense_side(program, load)) in load.along:
            tensor, axis = program.tensors[load.number], load.along.index(side)
            reason = why_unaddressable(tensor, axis, distinct_from=len(tensor.shape))
            if reason and 0 < tensor.size < 2**30:
                order = sorted(range(len(tensor.shape)), key=lambda each: each == axis)
                line = LINE_BYTES if tensor.shape[axis] * tensor.dtype.itemsize >= 4 * LINE_BYTES else 16
                target = Tensor.dense(tensor.dtype, tensor.shape, order, line // tensor.dtype.itemsize)
                copies[load.number] = Copy(program.names[load.number], reason, tensor, target, axis)
    tensors = (copies[slot].target if slot in copies else tensor for slot, tensor in enumerate(program.tensors))
    return replace(program, tensors=tuple(tensors)), copies
