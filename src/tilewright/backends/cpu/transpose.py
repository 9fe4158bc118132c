"""A copy whose source and target are dense along different axes. Squares are transposed in registers."""

from collections.abc import Mapping
from functools import cache, partial
from math import prod

from tilewright.backends.cpu.arguments import Form, new_task, unpack
from tilewright.backends.cpu.launch import Job, JobOperand
from tilewright.backends.cpu.packing import carrier, transposed
from tilewright.dtypes import WIDE_FLOATS
from tilewright.ops.sweep import Sweep
from tilewright.ops.tensor import ceil_div

_BLOCK = 64  # a task's side


def is_transposition(sweep: Sweep, lanes: int) -> bool:
    if sweep.expr.op != "tensor" or sweep.out.dtype not in WIDE_FLOATS or sweep.inputs[0].dtype is not sweep.out.dtype:
        return False
    *outer, (columns, stride) = sweep.inputs[0].axes
    has_dense_rows = any(step == 1 and extent >= lanes for extent, step in outer)
    return has_dense_rows and stride > 1 and columns >= lanes and sweep.out.strides[-1] == 1


def transposition(sweep: Sweep, lanes: int, threads: int, limits: Mapping[str, float]) -> Job:
    *outer, last = range(len(sweep.shape))
    dense = max(outer, key=lambda axis: (sweep.inputs[0].strides[axis] == 1, sweep.shape[axis]))
    order = [*(axis for axis in outer if axis != dense), dense, last]
    source, target = (tensor.permuted(*order) for tensor in sweep.tensors)
    *batch, rows, columns = target.shape
    return Job(
        name="transpose",
        step=str(sweep),
        source=partial(_source, Form.of(source), Form.of(target), lanes),
        operands=[JobOperand(source, 0), JobOperand(target, 1)],
        sizes=target.shape,
        tasks=prod(batch) * ceil_div(rows, _BLOCK) * ceil_div(columns, _BLOCK),
        threads=threads,
        limits=limits,
    )


@cache
def _source(given: Form, wanted: Form, lanes: int) -> str:
    with new_task("transpose") as f:
        block, task = f.arguments[:2]
        (source, target), _, (*extents, rows, columns) = unpack(block, [given, wanted], 0, len(given.strides))
        indices = []
        for count in reversed([*extents, rows.blocks_of(_BLOCK), columns.blocks_of(_BLOCK)]):
            indices.append(task % count)
            task //= count
        *batch, down, across = reversed(indices)
        with (
            f.loop(down * _BLOCK, rows.at_most((down + 1) * _BLOCK), lanes) as row,
            f.loop(across * _BLOCK, columns.at_most((across + 1) * _BLOCK), lanes) as column,
        ):
            i, j = row.at_most(rows - lanes), column.at_most(columns - lanes)  # the last squares step back to fit
            dtype = carrier(source.base, target.base)
            square = transposed([source.at(*batch, i, j + lane).load(dtype, lanes) for lane in range(lanes)])
            for lane, values in enumerate(square):
                target.at(*batch, i + lane, j).store(values)
    return f.source
