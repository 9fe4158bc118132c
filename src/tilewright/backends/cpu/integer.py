"""Exact products of 8-bit integers, of either signedness.

Operands are widened to 16 bits as they are packed, so that a 32-bit word holds two steps. One instruction then
multiplies both and adds them: vpmaddwd on AVX2, or VNNI's vpdpwssd. Unlike AVX2's product of bytes, it cannot saturate.
"""

from dataclasses import dataclass
from functools import cache, cached_property, partial

from tilewright.backends.cpu.arguments import Form, new_task, unpack
from tilewright.backends.cpu.choices import IntegerChoices
from tilewright.backends.cpu.epilogue import OutputWriter
from tilewright.backends.cpu.ir import F32, I16, I32, Number, Value, Variable, vector
from tilewright.backends.cpu.launch import Job
from tilewright.backends.cpu.memory import Pointer
from tilewright.backends.cpu.packing import transposed
from tilewright.backends.cpu.pool import SCRATCH_BYTES
from tilewright.backends.cpu.schedule import CpuSchedule, fma_cycles
from tilewright.dtypes import BYTES, FLOATS, DType
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.planning.schedule import require
from tilewright.scalar.expr import ACC, Expr
from tilewright.tile.parts import Group

_PACK, _MICROTILE = 6, 80  # cycles: for a vector of words, and to start and end a microtile


def _shorts(source: Pointer, lanes: int, count: Value | None, stride: Number) -> Value:
    """A stride that is 0 when compiling would fill the lanes past the count too."""
    known = stride if stride == 1 else source.address.function.constant(stride)
    return source.load(DType.i32, lanes, count, known).convert("trunc", I16)


def _words(shorts: Value) -> Value:
    return shorts.function.emit("bitcast", shorts, vector(I32, shorts.lanes // 2))


def _dot(a: Value, b: Value) -> Value:
    """LLVM knows this pattern."""
    x, y = (word.function.emit("bitcast", word, vector(I16, 2 * word.lanes)).convert("sext", I32) for word in (a, b))
    products = x * y
    even, odd = (products.shuffle(products, range(first, products.lanes, 2)) for first in (0, 1))
    return even + odd


def _pack_row(source: Pointer, stride: Number, k: Value, target: Pointer, lanes: int) -> None:
    f = k.function
    with f.loop(0, k, 2 * lanes) as step:
        for is_whole in f.either(k - step >= 2 * lanes):
            shorts = _shorts(source + step * stride, 2 * lanes, None if is_whole else k - step, stride)
            (target + step // 2).store(_words(shorts))


def _pack_columns(
    source: Pointer, strides: tuple[Number, Number], shape: tuple[Value, Value], target: Pointer, nr: int, lanes: int
) -> None:
    """Up to a vector of columns, into rows of words that are `nr` apart. Spare columns hold anything."""
    f, (across, down), (columns, k) = source.address.function, strides, shape
    if down == 1:
        starts = [source + (columns - 1).at_most(column) * across for column in range(lanes)]
        with f.loop(0, k, 2 * lanes) as step:
            for is_whole in f.either(k - step >= 2 * lanes):
                rows = [_words(_shorts(start + step, 2 * lanes, None if is_whole else k - step, 1)) for start in starts]
                for row, words in enumerate(transposed(rows)):
                    (target + (step // 2 + row) * nr).store(words)
        return
    with f.loop(0, k, 2) as step:
        for is_whole in f.either((columns >= lanes) & (step + 1 < k)):
            counts = (None, None) if is_whole else (columns, (step + 1 < k).select(columns, 0))
            even, odd = (_shorts(source + (step + half) * down, lanes, counts[half], across) for half in (0, 1))
            pairs = even.shuffle(odd, [half * lanes + lane for lane in range(lanes) for half in (0, 1)])
            (target + step // 2 * nr).store(_words(pairs))


def _multiply(strip: Pointer, pitch: Value, panel: Pointer, words: Value, mr: int, nr: int, lanes: int) -> list[Value]:
    """A microtile's sums, row by row."""
    f, columns = pitch.function, range(0, nr, lanes)
    sums = [[Variable(f.constant(0, I32, lanes)) for _ in columns] for _ in range(mr)]
    with f.loop(0, words) as word:  # unrolled, LLVM would regroup the sums and spill them
        b = [(panel + word * nr + column).load(DType.i32, lanes) for column in columns]
        for row, totals in enumerate(sums):
            a = (strip + pitch * row + word).load(DType.i32).splat(lanes)
            for each, total in zip(b, totals, strict=True):
                total.set(total.get() + _dot(a, each))
    return [total.get() for totals in sums for total in totals]


@cache
def _source(forms: tuple[Form, ...], lanes: int, mr: int, nr: int, expr: Expr, scalars: int) -> str:
    """A task packs its columns of b at their whole depth, and then mr rows of a at a time."""
    with new_task("integer") as f:
        block, task, scratch = f.arguments
        (a, b, *outputs), scalar_values, (inner_batch, m, n, k, mc, nc, pitch) = unpack(block, forms, scalars, 7)
        output, across, down = OutputWriter(expr, DType.f32, outputs, scalar_values), n.blocks_of(nc), m.blocks_of(mc)
        left, top, matrix = task % across * nc, task // across % down * mc, task // across // down
        batch, width, bottom = (
            (matrix // inner_batch, matrix % inner_batch),
            (n - left).at_most(nc),
            m.at_most(top + mc),
        )
        tile = Pointer(scratch, DType.i32)
        strip = tile + mr * nr
        panels = strip + pitch * mr
        with f.loop(0, width, lanes) as j:
            target, shape = panels + (j - j % nr) * pitch + j % nr, ((width - j).at_most(lanes), k)
            _pack_columns(b.at(*batch, left + j, k.like(0)), (b.strides[2], b.strides[3]), shape, target, nr, lanes)
        with f.loop(top, bottom, mr) as i:
            height = (bottom - i).at_most(mr)
            with f.loop(0, height) as row:
                _pack_row(a.at(*batch, i + row, k.like(0)), a.strides[3], k, strip + row * pitch, lanes)
            with f.loop(0, width, nr) as j:
                for index, sums in enumerate(
                    _multiply(strip, pitch, panels + j * pitch, k.blocks_of(2), mr, nr, lanes)
                ):
                    (tile + index * lanes).store(sums)
                with f.loop(0, height) as row, f.loop(j, width.at_most(j + nr), lanes) as column:
                    sums = (tile + row * nr + (column - j)).load(DType.i32, lanes)
                    for is_whole in f.either(width - column >= lanes):
                        start, count = output.row(*batch, i + row, left + column), None if is_whole else width - column
                        if forms[2].dtype is DType.i32:
                            start[0].store(sums, count, outputs[0].strides[-1])
                        else:
                            output.store(sums.convert("sitofp", F32), start, count)
    return f.source


def row_words(k: int, lanes: int) -> int:
    """Whole vectors, and an odd number of them, so that rows spread over the sets of L1."""
    return ceil_div(k, 2 * lanes) // 2 * 2 * lanes + lanes


@dataclass(frozen=True)
class IntegerSchedule(CpuSchedule[Matmul, IntegerChoices]):
    def __post_init__(self) -> None:
        super().__post_init__()
        c, (a, b, out, *sides) = self.choices, self.problem.tensors
        require(a.dtype in BYTES and b.dtype in BYTES, f"of integers the CPU multiplies i8 and u8, not {self.problem}")
        is_plain = out.dtype is DType.i32 and self.problem.epilogue.expr == ACC
        is_real = all(tensor.dtype in FLOATS for tensor in (out, *sides))
        require(is_plain or is_real, "a product of integers is i32 as it stands; for more, give floats and out_dtype")
        require(c.nr % self.lanes == c.nc % c.nr == 0, f"nc={c.nc} and nr={c.nr} must hold whole panels and vectors")
        self.require_registers((c.mr + 1) * (c.nr // self.lanes) + 2)
        scratch = 4 * (c.mr * c.nr + (c.mr + c.nc) * row_words(a.shape[3], self.lanes))
        require(scratch <= SCRATCH_BYTES, f"at k={a.shape[3]}, blocks take {scratch:,} bytes, of {SCRATCH_BYTES:,}")

    @cached_property
    def blocks(self) -> Group:
        _, m, n, _ = self.problem.extents
        return Group("tasks", ceil_div(m, self.choices.mc), ceil_div(n, self.choices.nc))

    @property
    def parts(self) -> list[Group]:
        return [self.blocks]

    @property
    def peak_flops(self) -> float:
        return 2 * super().peak_flops

    @cached_property
    def launches(self) -> list[Job]:
        c, problem, blocks, hertz = self.choices, self.problem, self.blocks, self.machine.clock_hz
        (batch, m, n, k), vectors = problem.extents, c.nr // self.lanes
        microtile = ceil_div(k, 2) * (fma_cycles(self.machine, c.mr * vectors, c.mr + vectors) + 1) + _MICROTILE
        packed = batch * k * (m * blocks.n + round_up(n, self.lanes) * blocks.m)
        limits = {
            "vector units": batch * ceil_div(m, c.mr) * ceil_div(n, c.nr) * microtile / hertz,
            "packing": packed / (2 * self.lanes) * _PACK / hertz,
            "memory": (packed + problem.out.distinct_bytes) / self.bandwidth,
        }
        forms, epilogue = tuple(map(Form.of, problem.tensors)), problem.epilogue
        source = partial(_source, forms, self.lanes, c.mr, c.nr, epilogue.expr, epilogue.scalars)
        sizes = [problem.out.shape[1], m, n, k, c.mc, c.nc, row_words(k, self.lanes)]
        step = "multiply in pairs of 16 bits, packing a and b block by block"
        return [self.launch("integer", step, source, self.given, sizes, batch * blocks.size, limits)]
