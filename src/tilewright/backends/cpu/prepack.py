"""The layouts of prepacked weights, and the copies that make them.

Matrices and filters become panels: for each tap and then each step of depth, one row of neighbouring columns.
For narrow groups, a panel spans several groups, and its rows are the diagonals that the depthwise kernel reads.
"""

from collections.abc import Sequence
from functools import cache, partial

from tilewright.backends.cpu.arguments import Form, StridedPointer, new_task, unpack
from tilewright.backends.cpu.ir import Function, Value
from tilewright.backends.cpu.launch import Job, JobOperand
from tilewright.backends.cpu.memory import STORAGE, Pointer
from tilewright.backends.cpu.packing import pack
from tilewright.backends.cpu.schedule import lanes_of, shared_among
from tilewright.dtypes import DType, accumulator
from tilewright.hardware.machine import Cpu
from tilewright.ops.tensor import Tensor, ceil_div, merge_axes

TAPS_FIRST = (2, 3, 0, 1)  # the order in which kernels see filters: (R, S, K, C)


def panel_widths(machine: Cpu, dtype: DType) -> list[int]:
    """Widest first. With six rows, the widest fills three quarters of the registers with sums."""
    return [vectors * lanes_of(machine, dtype) for vectors in (4, 2, 1) if 8 * vectors <= machine.vector_registers]


def has_narrow_groups(filters: Tensor, groups: int, machine: Cpu) -> bool:
    """Whether vectors run across groups, with the same lanes for their inputs and their outputs.

    A group with several times as many filters as channels counts as so many, which have the same channels.
    """
    count, channels = filters.shape[:2]
    lanes = lanes_of(machine, filters.dtype)
    is_narrow = 0 < channels < lanes and lanes % channels == 0 and 0 < count <= groups * lanes
    return groups > 1 and is_narrow and count % (groups * channels) == 0


def packed_matrix(matrix: Tensor, machine: Cpu) -> tuple[Tensor, int]:
    """An (n, k) matrix as panels, and their bytes."""
    (n, k), panel = matrix.shape, panel_widths(machine, matrix.dtype)[0]
    return Tensor(matrix.dtype, (n, k), (1, panel), panel=panel), ceil_div(n, panel) * panel * k * matrix.dtype.itemsize


def packed_filters(filters: Tensor, groups: int, machine: Cpu) -> tuple[Tensor, int]:
    """Each group has panels of its own, so in place of the first stride stands the number of filters in a group."""
    count, channels, r, s = filters.shape
    if has_narrow_groups(filters, groups, machine):
        panel = lanes_of(machine, filters.dtype)
        panels = ceil_div(count, panel)
    else:
        widths = panel_widths(machine, filters.dtype)
        panel = min((width for width in widths if width >= count // groups), default=widths[0])
        panels = groups * ceil_div(count // groups, panel)
    tap = channels * panel
    packed = Tensor(filters.dtype, filters.shape, (count // groups, panel, s * tap, tap), panel=panel)
    return packed, panels * r * s * tap * filters.dtype.itemsize


def has_dense_taps(filters: Tensor) -> bool:
    """Whether each filter is one run of (C, R, S), as PyTorch keeps them by default."""
    axes = merge_axes(filters.shape[1:], [filters.strides[1:]])
    return len(axes) == 1 and axes[0][1] == (1,) and not filters.is_contiguous_along(1)


def pack_filters(
    filters: StridedPointer, extents: Sequence[Value], dense_taps: bool, target: Pointer, panel: int, lanes: int
) -> None:
    """Copies (R, S, K, C) `extents` from the start of `filters` into one panel."""
    f, (r, s, count, channels) = target.address.function, extents
    *_, filter_stride, channel_stride = filters.strides
    taps, zero = r * s, f.constant(0)
    if dense_taps:

        def place(row: Value) -> Value:
            return row % taps * channels + row // taps

        pack(filters.base, (1, filter_stride), (channels * taps, count), target, panel, lanes, place)
        return
    with f.loop(0, taps) as tap:
        source, rows = filters.at(tap // s, tap % s, zero, zero), target + tap * channels * panel
        pack(source, (channel_stride, filter_stride), (channels, count), rows, panel, lanes)


def prepack_launch(weights: JobOperand, packed: JobOperand, groups: int, machine: Cpu, threads: int) -> Job:
    """`weights` are an (n, k) matrix or (K, C, R, S) filters."""
    filters, panel = weights.tensor, packed.tensor.panel
    filters = filters.with_axes([*filters.axes, (1, 0), (1, 0)][:4])
    taps_first, lanes = filters.permuted(*TAPS_FIRST), lanes_of(machine, filters.dtype)
    r, s, count, channels = taps_first.shape
    if has_narrow_groups(filters, groups, machine):
        source, panels, tasks = partial(_diagonals_source, Form.of(taps_first), panel), ceil_div(count, panel), r * s
    else:
        count //= groups
        source = partial(_panels_source, Form.of(taps_first), has_dense_taps(filters), panel, lanes)
        panels = tasks = groups * ceil_div(count, panel)
    whole = Tensor.dense(filters.dtype, [1, panels * r * s * channels * panel])
    operands = [weights._replace(tensor=taps_first), packed._replace(tensor=whole)]
    limits = shared_among(machine, tasks, threads, {"packing": 2 * filters.size / machine.clock_hz})
    return Job("weights", "lay w out", source, operands, [r, s, count, channels], tasks, threads, limits)


def _arguments(f: Function, filters: Form) -> tuple[StridedPointer, Pointer, list[Value]]:
    (source, target), _, sizes = unpack(f.arguments[0], [filters, Form(filters.dtype, (None, None))], 0, 4)
    return source, target.base, sizes


@cache
def _panels_source(filters: Form, dense_taps: bool, panel: int, lanes: int) -> str:
    """A task copies one panel."""
    with new_task("panels") as f:
        (source, packed, (r, s, count, channels)), task = _arguments(f, filters), f.arguments[1]
        panels, length = count.blocks_of(panel), r * s * channels * panel
        first, target = task % panels * panel, packed + task * length
        with f.when(count - first < panel), f.loop(0, length, lanes) as offset:
            (target + offset).store(f.constant(0, STORAGE[accumulator(filters.dtype)], lanes))
        start = StridedPointer(source.base + (task // panels * count + first) * source.strides[2], source.strides)
        pack_filters(start, (r, s, (count - first).at_most(panel), channels), dense_taps, target, panel, lanes)
    return f.source


@cache
def _diagonals_source(filters: Form, panel: int) -> str:
    """A task copies one tap. Diagonal d holds, for each input channel c, its weight in filter c xor d."""
    with new_task("diagonals") as f:
        (source, packed, (r, s, count, width)), tap = _arguments(f, filters), f.arguments[1]
        with f.loop(0, width) as diagonal, f.loop(0, count) as channel:
            weight = source.at(tap // s, tap % s, f.emit("xor", channel, diagonal), channel & (width - 1))
            row = (channel // panel * r * s + tap) * width + diagonal
            (packed + row * panel + channel % panel).store(weight.load(accumulator(filters.dtype)))
    return f.source
