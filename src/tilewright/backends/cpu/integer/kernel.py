"""A task packs its columns of b at their whole depth, unless they are prepacked, and then mr rows of a at a time."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache

from tilewright.backends.cpu.amx import microkernel as amx
from tilewright.backends.cpu.amx.tiles import Tiles
from tilewright.backends.cpu.arguments import Form, new_task, unpack
from tilewright.backends.cpu.epilogue import OutputWriter
from tilewright.backends.cpu.integer.words import SHIFT, WIDENED, Words, is_small
from tilewright.backends.cpu.ir import BIT, I32, Value, Variable
from tilewright.backends.cpu.memory import Pointer
from tilewright.dtypes import DType
from tilewright.ops.tensor import round_up
from tilewright.scalar.expr import ACC, Expr

_AHEAD_WORDS = 1024


def _multiply(
    words: Words, rows: list[Pointer], panel: Callable[[Value], list[Value]], count: Value, nr: int
) -> list[list[Value]]:
    """A microtile's sums. `panel` gives the vectors of one word of depth."""
    zero = count.function.constant(0, I32, words.lanes)
    sums = [[Variable(zero) for _ in range(0, nr, words.lanes)] for _ in rows]
    with count.function.loop(0, count) as word:  # unrolled, LLVM would regroup the sums and spill them
        b = panel(word)
        for row, totals in zip(rows, sums, strict=True):
            a = (row + word).load(DType.i32).splat(words.lanes)
            for each, total in zip(b, totals, strict=True):
                total.set(words.add_products(total.get(), a, each))
    return [[total.get() for total in totals] for totals in sums]


def finished_columns(words: Words, nr: int) -> int:
    """Those that take the epilogue together. With two vectors, a GELU mostly waits for its own results."""
    return nr if words.has_vnni else round_up(4 * words.lanes, nr)


@cache
def source(forms: tuple[Form, ...], words: Words, mr: int, nr: int, on_amx: bool, expr: Expr, scalars: int) -> str:
    lanes, is_prepacked, panel_width = words.lanes, bool(forms[1].panel), forms[1].panel or nr
    columns, small = range(0, nr, lanes), words.for_small(forms[1].dtype) if is_prepacked else None
    span = finished_columns(words, nr)
    with new_task("integer") as f:
        block, task, scratch = f.arguments
        (a, b, *outputs), scalar_values, sizes = unpack(block, forms, scalars, 8)
        inner_batch, m, n, k, mc, nc, pitch, panel_rows = sizes
        output, across, down = OutputWriter(expr, DType.f32, outputs, scalar_values), n.blocks_of(nc), m.blocks_of(mc)
        left, top, matrix = task % across * nc, task // across % down * mc, task // across // down
        batch = matrix // inner_batch, matrix % inner_batch
        width, bottom, zero = (n - left).at_most(nc), m.at_most(top + mc), f.constant(0)
        tile = Pointer(scratch, DType.i32)
        strip, row_sums = tile + mr * span, Pointer(f.stack(I32, mr), DType.i32)
        tiles, depth = Tiles(f), k.blocks_of(words.steps)
        small_strip = strip + pitch * mr  # where b would be, were it not prepacked

        def panel_at(j: Value) -> Pointer:
            start, column = (b.base.to(DType.i32), left + j) if is_prepacked else (strip + pitch * mr, j)
            return start + (column - column % panel_width) * panel_rows + column % panel_width

        def multiply_tiles(j: Value) -> None:
            def b(column: int, word: Value) -> amx.Rows:
                return amx.Rows(panel_at(j) + (word + 1) * panel_width + column, panel_width)

            amx.multiply(tiles, (mr, nr), amx.Rows(strip, pitch), b, depth, amx.Rows(tile, nr), f.constant(0, BIT))

        def multiply_words(j: Value, words: Words, strip: Pointer) -> None:
            def vectors(word: Value) -> list[Value]:
                row = panel_at(j) + (word + 1) * panel_width
                if is_prepacked and mr < 4:  # so few rows wait for memory
                    for column in columns:
                        (row + _AHEAD_WORDS + column).prefetch()
                return [(row + column).load(DType.i32, lanes) for column in columns]

            rows = [strip + pitch * row for row in range(mr)]
            for row, found in enumerate(_multiply(words, rows, vectors, k.blocks_of(words.steps), nr)):
                for column, sums in zip(columns, found, strict=True):
                    if words is small and words.is_shifted(forms[0].dtype, "a"):
                        sums -= (panel_at(j) + column).load(DType.i32, lanes) * SHIFT
                    (tile + row * span + j % span + column).store(sums)

        def is_widened(j: Value) -> Value:
            return panel_at(j).load(DType.i32).compare("==", WIDENED)

        def multiply_vectors(j: Value) -> None:
            for is_usual in f.either(is_widened(j)) if small else [True]:
                multiply_words(j, *((small, small_strip) if small and not is_usual else (words, strip)))

        def finish(i: Value, row: Value, j: Value, column: Value, lanes: int, count: Value | None) -> None:
            sums, start = (tile + row * span + column).load(DType.i32, lanes), output.row(*batch, i + row, left + j)
            if words.is_shifted(forms[0].dtype, "a"):
                sums -= (panel_at(j) + column).load(DType.i32, lanes) * SHIFT
            if words.is_shifted(forms[1].dtype, "b"):
                sums += (row_sums + row).load(DType.i32) * SHIFT
            if forms[2].dtype is DType.i32 and expr == ACC:
                output.moved(start, column)[0].store(sums, count, outputs[0].strides[-1])
            else:
                output.store(sums, output.moved(start, column), count)

        if not is_prepacked:
            with f.loop(0, width, lanes) as j:
                strides, shape = (b.strides[2], b.strides[3]), ((width - j).at_most(lanes), k)
                words.pack_columns(b.at(*batch, left + j, zero), strides, shape, panel_at(j), nr)
        has_usual, has_small = Variable(f.constant(not small, BIT)), Variable(f.constant(0, BIT))
        if small:
            with f.loop(0, width, nr) as j:
                has_usual.set(has_usual.get() | is_widened(j))
                has_small.set(has_small.get() | f.emit("not_", is_widened(j)))
        with tiles.configured() if on_amx else nullcontext(), f.loop(top, bottom, mr) as i:
            height = (bottom - i).at_most(mr)
            with f.loop(0, height) as row:
                for own, target, is_needed in (words, strip, has_usual), (small, small_strip, has_small):
                    if own:
                        with f.when(is_needed.get()):
                            own.pack_row(a.at(*batch, i + row, zero), a.strides[3], k, target + row * pitch)
                if words.is_shifted(forms[1].dtype, "b"):
                    (row_sums + row).store(words.row_sum(strip + row * pitch, k, forms[0].dtype))
                if on_amx:  # which takes whole vectors of words, whatever b holds past its depth
                    (strip + row * pitch + depth).store(f.constant(0, I32, lanes), (zero - depth) % lanes)
            with f.loop(0, width, span) as j:
                with f.loop(j, width.at_most(j + span), nr) as first:
                    (multiply_tiles if on_amx else multiply_vectors)(first)
                with f.loop(0, height) as row:
                    for is_whole in f.either(width - j >= span):
                        if is_whole:  # as one long vector, so that the chains of an epilogue run side by side
                            finish(i, row, j, zero, span, None)
                        else:
                            with f.loop(0, width - j, lanes) as column:
                                finish(i, row, j, column, lanes, width - j - column)
    return f.source


@cache
def prepacking_source(weights: Form, words: Words, panel: int) -> str:
    """A task lays out one panel of an (n, k) matrix."""
    with new_task("integer panels") as f:
        block, task = f.arguments[:2]
        (b, packed), _, (n, k, panel_rows) = unpack(block, [weights, Form(DType.i32, (None,))], 0, 3)
        target = packed.base + task * panel * panel_rows
        with f.loop(0, panel_rows * panel, panel) as word:  # so that a saved model holds nothing by chance
            (target + word).store(f.constant(0, I32, panel))
        first, last, zero = task * panel, n.at_most((task + 1) * panel), f.constant(0)
        strides, small = (b.strides[0], b.strides[1]), words.for_small(weights.dtype)
        for suits in f.either(is_small(b.at(first, zero), strides, (last - first, k))) if small else [False]:
            with f.loop(first, last, words.lanes) as j:
                own, shape = small if small and suits else words, ((n - j).at_most(words.lanes), k)
                own.pack_columns(b.at(j, zero), strides, shape, target + j % panel, panel)
    return f.source
