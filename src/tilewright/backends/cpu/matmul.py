"""The matmul kernel.

A task owns an mc × nc block of the output. For each kc of depth it packs that block of B into panels
that stay in L2. Then mr rows of A at a time, held in L1, meet each panel in the microkernel. Sums wait in
scratch memory between depths, and pass through the epilogue after the last.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Generic, NamedTuple, TypeVar

from tilewright.backends.cpu import vector_math
from tilewright.backends.cpu.arguments import Form, View, unpack
from tilewright.backends.cpu.ir import I64, POINTER, Function, Value, Variable, new_module
from tilewright.backends.cpu.memory import STORAGE, Pointer
from tilewright.backends.cpu.packing import pack
from tilewright.dtypes import DType
from tilewright.scalar.expr import Expr, interpret

T = TypeVar("T")
_UNROLL = 4


class Sizes(NamedTuple, Generic[T]):
    """The run-time arguments. Offsets and pitches in scratch memory count accumulator elements."""

    inner_batch: T
    m: T
    n: T
    k: T
    mc: T
    nc: T
    kc: T
    a_rows: T
    a_pitch: T
    b_offset: T
    sums_offset: T


@dataclass(frozen=True)
class MatmulCode:
    """All that the generated code depends on."""

    forms: tuple[Form, ...]
    dtype: DType
    lanes: int
    mr: int
    nr: int
    pack_a: bool
    pack_b: bool
    epilogue: Expr
    scalars: int


def microkernel(code: MatmulCode, rows: Sequence[Pointer], panel: Pointer, depth: Value, sums: list[Variable]) -> None:
    """sums[i, j] += Σ rows[i][k] · panel[k, j], for k below `depth`."""
    f, vectors = depth.function, code.nr // code.lanes

    def step(k: Value) -> None:
        b = [(panel + k * code.nr + j * code.lanes).load(code.dtype, code.lanes) for j in range(vectors)]
        for i, row in enumerate(rows):
            a = (row + k).load(code.dtype).splat(code.lanes)
            for j, total in enumerate(sums[i * vectors : (i + 1) * vectors]):
                total.set(a.fma(b[j], total.get()))

    unrolled = depth - depth % _UNROLL
    with f.loop(0, unrolled, _UNROLL) as k:
        for offset in range(_UNROLL):
            step(k + offset)
    with f.loop(unrolled, depth) as k:
        step(k)


def finish(
    code: MatmulCode,
    tile: Pointer,
    shape: tuple[Value, Value],
    origin: tuple[Value, ...],
    views: Sequence[View],
    scalars: Sequence[Value],
) -> None:
    """Passes a tile of sums through the epilogue into the output. `views` are the output and its sides."""
    f, (*batch, top, left), (out, *sides) = tile.address.function, origin, views
    with f.loop(0, shape[0]) as i, f.loop(0, shape[1], code.lanes) as j:
        where = (*batch, top + i, left + j)
        for whole in f.either(shape[1] - j >= code.lanes):
            count = None if whole else shape[1] - j
            acc = (tile + i * code.nr + j).load(code.dtype, code.lanes)
            inputs = {
                "acc": [acc],
                "tensor": [side.at(*where).load(code.dtype, code.lanes, count, side.strides[-1]) for side in sides],
                "scalar": [acc.like(scalar.convert("fptrunc", acc.element)) for scalar in scalars],
            }
            out.at(*where).store(_evaluate(code.epilogue, inputs), count, out.strides[-1])


def _evaluate(expr: Expr, inputs: dict[str, list[Value]]) -> Value:
    def leaf(node: Expr) -> Value:
        return inputs["acc"][0].like(node.value) if node.op == "const" else inputs[node.op][node.index]

    return interpret(expr, vector_math.OPERATIONS, leaf)


def _columns_of_b(b: View, panel: int, batch: Sequence[Value], column: Value, k: Value, depth: Value) -> Pointer:
    if panel:
        return b.base + (column - column % panel) * depth + k * panel + column % panel
    return b.at(*batch, column, k)


@cache
def matmul_source(code: MatmulCode) -> str:
    module, mr, nr, lanes = new_module("matmul"), code.mr, code.nr, code.lanes
    with Function(module, "task", [POINTER, I64, POINTER]) as f:
        block, task, scratch_address = f.arguments
        (a, b, *outputs), scalars, words = unpack(block, code.forms, code.scalars, len(Sizes._fields))
        size, scratch, b_panel = Sizes(*words), Pointer(scratch_address, code.dtype), code.forms[1].panel

        across, down = (size.n + size.nc - 1) // size.nc, (size.m + size.mc - 1) // size.mc
        left, top, matrix = task % across * size.nc, task // across % down * size.mc, task // across // down
        batch = (matrix // size.inner_batch, matrix % size.inner_batch)
        height, width = (size.m - top).at_most(size.mc), (size.n - left).at_most(size.nc)

        with f.loop(0, size.k.at_least(1), size.kc) as k:
            depth = (size.k - k).at_most(size.kc)

            def packed_b(j: Value) -> Pointer:
                return scratch + size.b_offset + j * depth

            if code.pack_b:
                piece = min(b_panel, nr) or nr
                with f.loop(0, width, piece) as j:
                    source = _columns_of_b(b, b_panel, batch, left + j, k, size.k)
                    shape = (depth, (width - j).at_most(piece))
                    pack(source, (b.strides[3], b.strides[2]), shape, packed_b(j - j % nr) + j % nr, nr, lanes)

            with f.loop(0, height, mr) as i:
                count = (height - i).at_most(mr)
                first, pitch = a.at(*batch, top + i, k), a.strides[2]
                if code.pack_a:
                    with f.when(i % size.a_rows < 1):
                        shape = ((height - i).at_most(size.a_rows), depth)
                        pack(first, (a.strides[2], a.strides[3]), shape, scratch, size.a_pitch, lanes)
                    first, pitch = scratch + i % size.a_rows * size.a_pitch, size.a_pitch
                # Rows past the end repeat the last one, and are never stored.
                rows = [first + (count - 1).at_most(row) * pitch for row in range(mr)]

                with f.loop(0, width, nr) as j:
                    panel = packed_b(j) if code.pack_b else _columns_of_b(b, nr, batch, left + j, k, size.k)
                    tile = scratch + size.sums_offset + (size.k > size.kc).select(i * size.nc + j * mr, 0)
                    cells = [tile + offset for offset in range(0, mr * nr, lanes)]
                    sums = [Variable(f.constant(0, STORAGE[code.dtype], lanes)) for _ in cells]
                    for cell in cells:
                        cell.prefetch()
                    microkernel(code, rows, panel, depth, sums)
                    with f.when(k > 0):
                        for cell, total in zip(cells, sums, strict=True):
                            total.set(total.get() + cell.load(code.dtype, lanes))
                    for cell, total in zip(cells, sums, strict=True):
                        cell.store(total.get())
                    with f.when(k + depth >= size.k):
                        shape = (count, (width - j).at_most(nr))
                        finish(code, tile, shape, (*batch, top + i, left + j), outputs, scalars)
    return str(module)


@cache
def prepack_source(weights: Form, packed: Form, lanes: int) -> str:
    """A task copies one panel of an (n, k) matrix."""
    module, nr = new_module("prepack"), packed.panel
    with Function(module, "task", [POINTER, I64, POINTER]) as f:
        block, task = f.arguments[:2]
        (source, target), _, (n, k) = unpack(block, [weights, packed], 0, 2)
        first, zero = task * nr, f.constant(0)
        panel = target.base + first * k
        with f.when(n - first < nr), f.loop(0, k * nr, lanes) as offset:
            (panel + offset).store(f.constant(0, STORAGE[DType.f32], lanes))
        strides = (source.strides[1], source.strides[0])
        pack(source.at(first, zero), strides, (k, (n - first).at_most(nr)), panel, nr, lanes)
    return str(module)
