"""The instructions that feed the cube from L1, and those that multiply."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.ascend.core import AiCore, Held, Sliding, offsets_of
from tilewright.backends.ascend.operands import Slot, Stage
from tilewright.backends.ascend.rules import GENERATIONS, MOST_SIDE, MULTIPLIED, check_img2col, is_small_product, one_of
from tilewright.backends.ascend.steps import PipeStep, expect, step
from tilewright.backends.ascend.tiles import BufferTile, ConvTile, Dims, fractal_layout
from tilewright.dtypes import DType, accumulator
from tilewright.errors import InputError
from tilewright.hardware.ascend import Ascend
from tilewright.layout.formats import FRACTAL_ROWS, c0_of
from tilewright.ops.conv import Window
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.tile.values import Call, Instruction, Int

_SET_WINDOW = """
    // Tells TIMG2COL how the filter slides over the pixels that the tile holds now.
    template <typename T>
    AICORE inline void set_window(T& tile, int filter_h, int filter_w, int stride_h, int stride_w, int dilation_h,
                                  int dilation_w, int top, int bottom, int left, int right, double pad_value) {
        constexpr int c0_axis = T::totalDimCount - 1;
        tile.SetChannelSize(tile.GetShape(c0_axis - 3) * tile.GetShape(c0_axis));
        tile.SetFmapH(tile.GetShape(c0_axis - 2));
        tile.SetFmapW(tile.GetShape(c0_axis - 1));
        tile.SetFilterH(filter_h);
        tile.SetFilterW(filter_w);
        tile.SetStrideH(stride_h);
        tile.SetStrideW(stride_w);
        tile.SetDilationH(dilation_h);
        tile.SetDilationW(dilation_w);
        tile.SetPadList(0, left);
        tile.SetPadList(1, right);
        tile.SetPadList(2, top);
        tile.SetPadList(3, bottom);
        tile.SetPadValue(static_cast<typename T::DType>(pad_value));
    }
"""


def _fractal_bytes(held: Held) -> int:
    """MTE1 moves whole fractals."""
    rows, columns = held.dims if held.tile.location == "Left" else reversed(held.dims)
    return round_up(rows, FRACTAL_ROWS) * round_up(columns, c0_of(held.tile.dtype)) * held.tile.dtype.itemsize


def _check_images(tile: BufferTile) -> None:
    one_of("location", tile.location, ["Mat"], "the source of TIMG2COL")
    one_of("layout", tile.layout, ["NC1HWC0", "NDC1HWC0"], "the source of TIMG2COL")


def set_window(stage: Stage, fields: Sequence[Int], pad_value: float) -> Call:
    """`fields` are two each for the filter, the stride and the dilation, then four for the padding."""

    def check(fields: tuple[Any, ...]) -> None:
        check_img2col(filter=fields[:2], stride=fields[2:4], dilation=fields[4:6], padding=fields[6:])

    def effect(core: AiCore, slot: Slot, *values: Any) -> None:
        fields, held = values[:-1], core.held(slot)
        *_, blocks, height, width, c0 = held.dims
        check(fields)
        check_img2col(height=(height,), width=(width,), channels=(blocks * c0,))
        stride_h, stride_w, dilation_h, dilation_w, top, bottom, left, right = fields[2:]
        windows = Window(stride_h, dilation_h, top, bottom), Window(stride_w, dilation_w, left, right)
        held.sliding = Sliding(held.dims, fields[:2], windows, pad_value)

    _check_images(stage.tile)
    check(tuple(fields))
    spelling = (
        "set_window({0}, /*filter*/ {1}, {2}, /*stride*/ {3}, {4}, /*dilation*/ {5}, {6},"
        "\n           /*padding*/ {7}, {8}, {9}, {10}, /*pad value*/ {11})"
    )
    return Instruction(spelling, effect, _SET_WINDOW)(stage.value, *fields, pad_value)


def _patches(images: Held, sliding: Sliding, across: int, m: NDArray[Any], k: NDArray[Any]) -> NDArray[Any]:
    """Rows `m` and columns `k` of the matrix whose columns run over C1, the filter's taps, and C0."""
    offsets = images.offsets.reshape(images.dims[-4:])
    blocks, height, width, c0 = offsets.shape
    block, tap_h, tap_w, lane = np.unravel_index(k, (blocks, *sliding.taps, c0))
    vertical, horizontal = sliding.windows
    h, w = vertical.source(m[:, None] // across, tap_h), horizontal.source(m[:, None] % across, tap_w)
    inside = (h >= 0) & (h < height) & (w >= 0) & (w < width)
    values = images.read(offsets[block, h * inside, w * inside, lane])
    values[~inside] = sliding.pad_value
    return values


def timg2col(machine: Ascend, left: Stage, images: Stage, m: Int, k: Int) -> PipeStep:
    generation, dtype = GENERATIONS[machine.generation], images.tile.dtype
    _check_images(images.tile)
    one_of("location", left.tile.location, ["Left"], "the target of TIMG2COL")
    one_of("dtype", dtype, generation.img2col_types, f"TIMG2COL on {machine.name}")
    one_of("dtype", left.tile.dtype, [dtype], f"the target of TIMG2COL from {dtype}")
    check_img2col(m=(m,), k=(k,))

    def effect(core: AiCore, left: Held, images: Held, m: int, k: int) -> float:
        (*leading, blocks, height, width, c0), (rows, columns), sliding = images.dims, left.dims, images.sliding
        expect(sliding and sliding.dims == images.dims, f"call set_window on {images.name}, and again after each bind")
        assert sliding is not None
        expect(prod(leading) == 1, f"a device unfolds one image at a time, and the tile holds {prod(leading)}")
        check_img2col(m=(m,), k=(k,))
        down, across = map(Window.positions, sliding.windows, (height, width), sliding.taps)
        pixels, depth = max(down, 0) * max(across, 0), blocks * prod(sliding.taps) * c0
        fault = f"img2col field out of range: it takes {left.dims} at {(m, k)} from a matrix of {(pixels, depth)}"
        expect(m + rows <= pixels and k + columns <= depth, fault)
        expect(k % c0 == 0 and (columns % c0 == 0 or k + columns > depth - c0), f"{fault}; k moves in steps of {c0}")
        is_whole = rows % FRACTAL_ROWS == 0 or dtype.itemsize == 4
        expect(is_whole or m + rows == pixels, f"{fault}; only the last rows may be no multiple of {FRACTAL_ROWS}")
        if core.with_data:
            left.write(_patches(images, sliding, across, np.arange(m, m + rows), np.arange(k, k + columns)))
        return machine.routes.to_l0a.cycles(_fractal_bytes(left))

    pitch = "{1}.SetDstStride(({0}.GetValidRow() + 15) / 16);\n" * generation.img2col_needs_pitch
    types = f"{left.declaration.name}_t, {images.declaration.name}_t, SetFmatrixMode::FMATRIX_A_AUTO"
    spelling = f"{pitch}TIMG2COL<{types}>({{0}}, {{1}}, {{2}}, {{3}})"
    return step("TIMG2COL", "MTE1", effect, left, images, m, k, spelling=spelling)


def _as_matrix(held: Held) -> Dims:
    """Filters in FRACTAL_Z are a k × n matrix in ZN."""
    if not isinstance(held.tile, ConvTile):
        return held.dims
    filters = held.dims[3] if len(held.dims) == 5 else held.dims[1] * FRACTAL_ROWS
    return prod(held.dims) // filters, filters


def textract(machine: Ascend, target: Stage, source: Stage, *corner: Int) -> PipeStep:
    """With no `corner` it is TMOV, which takes the whole of a matrix, and may also fill the bias table."""
    name, location, dtype = "TEXTRACT" if corner else "TMOV", target.tile.location, source.tile.dtype
    is_filters = isinstance(source.tile, ConvTile)
    one_of("location", source.tile.location, ["Mat"], f"the source of {name}")
    if is_filters:
        places, layouts = ["Right"], ["FRACTAL_Z", "FRACTAL_Z_3D"]
    else:
        places = ["Left", "Right"] if corner else ["Left", "Right", "Bias"]
        layouts = ["ND"] if location == "Bias" else ["NZ", "ZN"]
    one_of("location", location, places, f"the target of {name} from {source.tile.layout}")
    one_of("layout", source.tile.layout, layouts, f"the source of {name} into {location}")
    widened = DType.f32 if (location, dtype) == ("Bias", DType.f16) else dtype
    one_of("dtype", target.tile.dtype, [widened], f"the target of {name} from {dtype}")
    fractal = (FRACTAL_ROWS, c0_of(dtype)) if location == "Left" else (c0_of(dtype), FRACTAL_ROWS)
    route = machine.routes.to_l0a if location == "Left" else machine.routes.to_l0b

    def effect(core: AiCore, target: Held, source: Held, row: int = 0, column: int = 0) -> float:
        (rows, columns), whole = target.dims, _as_matrix(source)
        fits = 0 <= row <= whole[0] - rows and 0 <= column <= whole[1] - columns
        if not (fits if corner or is_filters else whole == target.dims):
            raise InputError(f"it takes {target.dims} at {(row, column)}, but the source is {whole}")
        if row % fractal[0] or column % fractal[1]:
            raise InputError(f"misaligned address: {(row, column)} is not the corner of a fractal of {fractal}")
        if core.with_data:
            offsets = offsets_of(fractal_layout("ZN", whole, fractal)) if is_filters else source.offsets
            target.write(source.read(offsets[row : row + rows, column : column + columns]))
        if location == "Bias":
            return machine.routes.to_bias.cycles(columns * dtype.itemsize)
        return route.cycles(_fractal_bytes(target))

    return step(name, "MTE1", effect, target, source, *corner, cycles=route.cycles(target.tile.nbytes))


def cube_steps(m: int, n: int, k: int, dtype: DType) -> int:
    return ceil_div(m, FRACTAL_ROWS) * ceil_div(n, FRACTAL_ROWS) * ceil_div(k, c0_of(dtype))


def tmatmul(
    machine: Ascend, acc: Stage, left: Stage, right: Stage, *bias: Stage, accumulates: bool = False
) -> PipeStep:
    name, dtype = "TMATMUL" + "_ACC" * accumulates + "_BIAS" * len(bias), left.tile.dtype
    one_of("dtype", dtype, MULTIPLIED, name)
    roles = {"Acc": accumulator(dtype), "Left": dtype, "Right": dtype, "Bias": accumulator(dtype)}
    for stage, (location, wanted) in zip((acc, left, right, *bias), roles.items(), strict=False):
        one_of("location", stage.tile.location, [location], f"{stage.declaration.name} in {name}")
        one_of("dtype", stage.tile.dtype, [wanted], f"{stage.declaration.name} in {name} of {dtype}")

    def check(acc: Dims, left: Dims, right: Dims) -> None:
        if (acc, left[1]) != ((left[0], right[1]), right[0]):
            raise InputError(f"{left} times {right} does not give {acc}")

    check(acc.tile.dims, left.tile.dims, right.tile.dims)

    def effect(core: AiCore, acc: Held, left: Held, right: Held, *bias: Held) -> float:
        check(acc.dims, left.dims, right.dims)
        (m, n), k = acc.dims, left.dims[1]
        expect(max(m, n, k) <= MOST_SIDE, f"m, n and k are {(m, n, k)}, and each is at most {MOST_SIDE}")
        expect(not bias or bias[0].dims[1] >= n, f"the bias has fewer than {n} columns")
        if core.with_data:
            operands = (each.read().astype(acc.tile.dtype.numpy) for each in (left, right))
            sums = np.einsum("mk,kn->mn", *operands)  # on a busy host, waking BLAS's threads takes ten times as long
            if accumulates or bias:
                sums += acc.read() if accumulates else bias[0].read()[:, :n]
            acc.write(sums)
        return machine.cube.cycles(cube_steps(m, n, k, dtype), dtype is DType.f32)

    spelling = "TMATMUL_ACC({0}, {0}, {1}, {2})" if accumulates else ""
    overtakes = (lambda held: is_small_product(*held.dims)) if accumulates else None
    (m, k), n = left.tile.dims, acc.tile.dims[1]
    cycles = machine.cube.cycles(cube_steps(m, n, k, dtype), dtype is DType.f32)
    return step(
        name,
        "M",
        effect,
        acc,
        left,
        right,
        *bias,
        spelling=spelling,
        updates=accumulates,
        cycles=cycles,
        overtakes=overtakes,
    )
