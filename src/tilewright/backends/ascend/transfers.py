"""The instructions that reach global memory, TLOAD and TSTORE, and TTRANS, which converts what they carry."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.ascend.core import AiCore, Held
from tilewright.backends.ascend.operands import GlobalTensor, LocatedPart, Stage
from tilewright.backends.ascend.rules import (
    GENERATIONS,
    MOST_GAP,
    MOST_LOADED_ROWS,
    MOST_SIDE,
    MOST_STORED_ROWS,
    STORED_AS,
    one_of,
)
from tilewright.backends.ascend.steps import GlobalView, PipeStep, expect, step
from tilewright.backends.ascend.tiles import ConvTile, Dims
from tilewright.hardware.ascend import Ascend
from tilewright.layout.formats import BLOCK_BYTES, FRACTAL_ROWS, c0_of, format_layout, from_format, to_format
from tilewright.ops.tensor import round_up

# Counted from the last, the axes of a stored tensor that the columns of a matrix run over. Rows run over the others.
_COLUMN_AXES = {
    "ND": (-1,),
    "NHWC": (-1,),
    "NCHW": (-3,),
    "NCDHW": (-4,),
    "NZ": (-5, -4, -1),
    "NC1HWC0": (-4, -1),
    "NDC1HWC0": (-5, -4, -1),
}
_CONVERSIONS = {"NCHW": ("NC1HWC0",), "NC1HWC0": ("NCHW", "FRACTAL_Z")}


def _same_extents(first: Dims, second: Dims) -> bool:
    """Leading axes of one element do not count."""
    return (1,) * len(second) + first == (1,) * len(first) + second


def _check_bursts(held: Held, box: LocatedPart, tensor: GlobalTensor) -> None:
    """The limits of the fields in which a load counts its rows and the gaps between them."""
    if isinstance(held.tile, ConvTile):
        if tensor.layout != held.tile.layout:
            return
        axis = -3 if tensor.layout.endswith("C0") else -4
        rows, row = box.shape[axis], prod(box.shape[axis + 1 :])
        gap = (box.strides[axis] - row) // c0_of(tensor.dtype) if rows > 1 else 0
        most = MOST_SIDE if gap else MOST_GAP
    elif held.tile.layout == "ND":
        rows, most, gap = held.dims[0], MOST_SIDE, 0
        nbytes = held.dims[1] * tensor.dtype.itemsize
        expect(
            held.tile.location == "Vec" or nbytes % BLOCK_BYTES == 0, f"a row of {nbytes} bytes is no multiple of 32"
        )
    else:
        axis = -1 if tensor.layout == "DN" else -2
        rows, most, gap = held.dims[axis], MOST_LOADED_ROWS, max(box.strides[-2:])
    expect(rows <= most, f"it moves {rows:,} rows, and one load moves at most {most:,}")
    expect(gap <= MOST_GAP, f"its rows lie {gap:,} apart, and a load steps over at most {MOST_GAP:,}")


def tload(machine: Ascend, stage: Stage, tensor: GlobalTensor, source: GlobalView) -> PipeStep:
    tile = stage.tile
    one_of("dtype", tensor.dtype, [tile.dtype], f"the source of TLOAD into a tile of {tile.dtype}")
    if isinstance(tile, ConvTile):
        one_of("location", tile.location, ["Mat"], "a ConvTile that TLOAD fills")
        loads = GENERATIONS[machine.generation].conv_loads
        one_of("layout", tile.layout, loads, f"a ConvTile that TLOAD fills on {machine.name}")
        sources = loads[tile.layout]
    else:
        one_of("location", tile.location, ["Mat", "Vec"], "a tile that TLOAD fills")
        expect(tile.location == "Mat" or tile.layout == "ND", f"illegal layout {tile.layout} for TLOAD into Vec")
        sources = ("DN",) if tile.layout == "ZN" else ("ND",)
    one_of("layout", tensor.layout, sources, f"the source of TLOAD into {tile.layout} on {machine.name}")
    converts = isinstance(tile, ConvTile) and tensor.layout != tile.layout
    logical = (0, 3, 1, 2) if tensor.layout == "NHWC" else range(len(tensor.shape))
    route = machine.routes.to_l1 if tile.location == "Mat" else machine.routes.to_ub

    def effect(core: AiCore, held: Held, box: LocatedPart) -> float:
        shape = box.shape
        if converts:
            _, shape = format_layout(tile.layout, [shape[axis] for axis in logical], c0_of(tile.dtype))
        elif tile.layout == "ND":
            shape = (prod(shape[:-1]), shape[-1])
        expect(_same_extents(shape, held.dims), f"the tile is {held.dims} but the source {shape}; bind it to match")
        _check_bursts(held, box, tensor)
        if (values := box.values) is not None:
            held.write((to_format(values.transpose(logical), tile.layout) if converts else values).reshape(held.dims))
        return route.cycles(prod(shape) * tile.dtype.itemsize)

    return step("TLOAD", "MTE2", effect, stage, source)


def tstore(machine: Ascend, tensor: GlobalTensor, target: GlobalView, stage: Stage, relu: bool) -> PipeStep:
    tile = stage.tile
    expect(
        not isinstance(tile, ConvTile),
        "illegal layout for TSTORE: no device stores a ConvTile; assign a Vec MatrixTile to its address and store that",
    )
    one_of("location", tile.location, ["Acc"] if relu else ["Acc", "Vec"], "the source of TSTORE" + " with relu" * relu)
    expect(tile.layout != "DN", "illegal layout DN for TSTORE; spread the column with TROWEXPAND")
    from_acc = tile.location == "Acc"
    layouts = GENERATIONS[machine.generation].acc_stores if from_acc else ("ND",)
    one_of("layout", tensor.layout, layouts, f"the target of TSTORE from {tile.location} on {machine.name}")
    dtypes = STORED_AS[tile.dtype] if from_acc else (tile.dtype,)
    one_of("dtype", tensor.dtype, dtypes, f"the target of TSTORE from {tile.dtype}")
    rank = len(tensor.shape)
    across = [rank + axis for axis in _COLUMN_AXES[tensor.layout] if rank + axis >= 0]
    order = [axis for axis in range(rank) if axis not in across] + across
    route = machine.routes.from_l0c if from_acc else machine.routes.from_ub

    def effect(core: AiCore, box: LocatedPart, held: Held) -> float:
        columns = prod(box.shape[axis] for axis in across)
        rows = prod(box.shape) // columns
        expect((rows, columns) == held.dims, f"the tile is {held.dims} but the target {(rows, columns)}")
        most = (MOST_STORED_ROWS, MOST_SIDE) if from_acc else (MOST_SIDE, columns)
        expect(rows <= most[0] and columns <= most[1], f"it stores {held.dims}, and one store takes at most {most}")
        if box.values is not None:
            values = np.maximum(held.read(), 0) if relu else held.read()
            stored = box.values.transpose(order)
            stored[...] = values.reshape(stored.shape)
        return route.cycles(rows * columns * tensor.dtype.itemsize)

    types = f"{stage.declaration.name}_t, {target.alias}, AtomicType::AtomicNone, ReluPreMode::NormalRelu"
    spelling = f"TSTORE<{types}>({{}}, {{}})" if relu else ""
    return step("TSTORE", "FIX" if from_acc else "MTE3", effect, target, stage, spelling=spelling)


def ttrans(machine: Ascend, target: Stage, source: Stage, scratch: Stage) -> PipeStep:
    for stage in (target, source, scratch):
        one_of("location", stage.tile.location, ["Vec"], "a tile of TTRANS")
        one_of("dtype", stage.tile.dtype, [source.tile.dtype], f"a tile of TTRANS from {source.tile.dtype}")
    before, after, dtype = source.tile.layout, target.tile.layout, source.tile.dtype
    one_of("layout", before, _CONVERSIONS, "the source of TTRANS")
    one_of("layout", after, _CONVERSIONS[before], f"the target of TTRANS from {before}")
    c0, row_multiple = c0_of(dtype), max(c0_of(dtype), FRACTAL_ROWS)

    def effect(core: AiCore, target: Held, source: Held, scratch: Held) -> float:
        images, blocks, height, width = source.dims[:4]
        logical, pixels = (images, blocks * (c0 if before == "NC1HWC0" else 1), height, width), height * width
        _, shape = format_layout(after, logical, c0)
        expect(target.dims == shape, f"{source.dims} in {before} is {shape} in {after}, not {target.dims}")
        expect(prod(shape) == prod(source.dims), f"it would leave the padding of {shape} undefined; pad the source")
        if after != "FRACTAL_Z":
            expect(pixels % c0 == 0, f"an image of {pixels} pixels is no multiple of {BLOCK_BYTES} bytes")
            needed = pixels * row_multiple if before == "NCHW" else c0 * round_up(pixels, row_multiple)
            expect(scratch.tile.buffer_size >= needed, f"shape over capacity: the scratch needs {needed:,} elements")
        scratch.site.is_unread = False
        if core.with_data:
            values: NDArray[Any] = to_format(from_format(source.read(), before, logical), after)
            scratch.memory.forget(*scratch.site.region[1:])
            target.write(values)
        return machine.routes.within_ub.cycles(prod(shape) * dtype.itemsize)

    return step("TTRANS", "V", effect, target, source, scratch, writes=(0, 2))
