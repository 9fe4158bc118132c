"""Maps and reduces on a GPU: how threads share the rows, and the code in front of kernels/sweep.cuh."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from tilewright.backends.cuda import codegen, params
from tilewright.backends.cuda.choices import LaunchChoices
from tilewright.backends.cuda.launch import Launch, LaunchSchedule, streaming_price
from tilewright.backends.cuda.params import Address
from tilewright.backends.cuda.sweep_code import evaluate_function
from tilewright.dtypes import FLOATS
from tilewright.hardware.machine import Gpu
from tilewright.ops.sweep import LONGEST_F32_SUM, Sweep, SweepGroup
from tilewright.ops.tensor import MAX_ALIGNMENT, Tensor, ceil_div
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import Price, require
from tilewright.scalar.expr import telling_operations
from tilewright.sizes import factor_of, gcd, is_open

_HELD_ELEMENTS = 32  # of a row, by one thread; more would cost resident warps
_SERIAL_ROW = 16  # so few vectors are not worth sharing: this is a pooling window
_BUSY_THREADS = 512  # on each SM
_MAP_THREADS = 256
_LONGEST_STEP = 1 << 15  # vectors, by which a team may overshoot its row
_LONG_AXIS = 1024
_FEW_ELEMENTS = 1 << 16  # vectors gain these nothing, so all their lengths share a kernel


def _power_of_two(at_least: int) -> int:
    return 1 << (max(at_least, 1) - 1).bit_length()


@dataclass(frozen=True)
class _Sharing:
    """`extents` count vectors along the vector axis. The rest is explained in sweep.cuh."""

    width: int
    extents: tuple[int, ...]
    rows: int
    row_length: int
    team: int
    spread: int
    unroll: int
    threads: int

    @property
    def is_one_pass(self) -> bool:
        """A lone thread that takes a row at once is compiled for its length."""
        return self.row_length <= self.team * self.unroll and not (self.team == 1 and is_open(self.row_length))

    @property
    def blocks(self) -> int:
        return ceil_div(self.rows, self.threads // self.team)

    @property
    def exchanged(self) -> int:
        """A bound on the partial totals that pass through shared memory at once."""
        step = max(self.spread, 32)
        return self.threads // step * self.spread * self.width if self.spread * self.team > step else 1


def _in_rows(sweep: Sweep, machine: Gpu) -> Sweep:
    """A map with a long, odd last axis has no vectors. As rows, its threads still have several loads in flight."""
    *outer, last = sweep.shape
    if sweep.row_rank or is_open(sweep.shape) or last % 4 == 0:
        return sweep
    return replace(sweep, row_rank=1) if last >= _LONG_AXIS and prod(outer) >= 2 * machine.sms else sweep


def _share(sweep: Sweep, machine: Gpu) -> _Sharing:
    axis = sweep.vector_axis
    narrowest = min((t.dtype.itemsize for t in sweep.tensors if t.strides[axis] == 1), default=MAX_ALIGNMENT)
    width = MAX_ALIGNMENT // max(narrowest, 2)
    if factor_of(extent := sweep.shape[axis]) % width and is_open(extent) and sweep.size < _FEW_ELEMENTS:
        extent = factor_of(extent)
    width = gcd(width, extent)
    extents = tuple(extent // width if each == axis else extent for each, extent in enumerate(sweep.shape))
    rows, length = prod(extents[: sweep.kept_rank]), prod(extents[sweep.kept_rank :])
    require(
        max(rows, length + _LONGEST_STEP) < 2**31,
        f"{sweep} has over 2³¹ rows, or vectors in a row; split it into batches",
    )
    held = min(8, _HELD_ELEMENTS // width)
    to_fill = _power_of_two(min(ceil_div(machine.sms * _BUSY_THREADS, rows), length, 1024))
    if axis >= sweep.kept_rank:
        team, spread = min(1024, max(_power_of_two(ceil_div(length, held)), to_fill)), 1
        if length > team * held and rows >= 2 * machine.sms:  # two blocks on an SM hide each other's barriers
            team, held = 512, min(16, _HELD_ELEMENTS // width)
        threads = max(team, 128)
    else:
        widest = max(32, min(128, _power_of_two(ceil_div(length, held))))  # over 32, only to save rounds of loads
        team = 1 if length <= _SERIAL_ROW else min(widest, to_fill)
        threads = _MAP_THREADS if team <= 32 else 2 * _MAP_THREADS
        spread = threads // team
        held = _SERIAL_ROW if length <= _SERIAL_ROW else held
    unroll = min(held, ceil_div(length, team))
    unroll = min(held, _power_of_two(unroll)) if is_open(length) else unroll  # so that lengths share a kernel
    return _Sharing(width, extents, rows, length, team, spread, unroll, threads)


def _operand(slot: int, tensor: Tensor, sweep: Sweep, width: int) -> str:
    axis, size = sweep.vector_axis, tensor.dtype.itemsize
    moves = sum(1 << each for each, stride in enumerate(tensor.strides[: len(sweep.shape)]) if stride)
    is_dense = tensor.strides[axis] == 1
    alignment = max(size, gcd(tensor.row_alignment(axis), width * size)) if is_dense else size
    value = "Real" if tensor.dtype in FLOATS else "i64"
    form = f"Form<{tensor.dtype}, {value}, {moves:#b}, {str(is_dense).lower()}, {alignment}>"
    return f"template <> struct Operand<{slot}> : {form} {{}};"


def _fixed_extents(sweep: Sweep, s: _Sharing) -> str:
    """Those of a row that one thread unrolls whole. Its taps then share their index arithmetic. Others are 0."""
    axes = range(sweep.kept_rank, len(s.extents)) if not is_open(s.row_length) and s.unroll == s.row_length else ()
    cases = "".join(f"axis == {axis} ? {s.extents[axis]} : " for axis in axes)
    return f"DEVICE constexpr u32 fixed_extent(int axis) {{ return {cases}0; }}"


def _part(
    name: str, sweep: Sweep, s: _Sharing, addresses: Sequence[Address], scalars: int, is_staged: bool = False
) -> tuple[str, params.Field]:
    """A sweep's namespace, and its parameters."""
    rank, tensors = len(sweep.shape), sweep.tensors
    lookups = max(1, *(len(tensor.shape) - rank for tensor in tensors))  # C++ has no empty arrays
    axes = [[*tensor.axes, *[(1, 0)] * lookups][: rank + lookups] for tensor in tensors]
    fields = {
        "data": params.array([params.pointer(each) for each in addresses]),
        "scalars": params.scalars(scalars),
        "strides": params.array([params.int64(stride) for each in axes for _, stride in each]),
        "limits": params.array([params.int64(extent) for each in axes for extent, _ in each[rank:]]),
        "extents": params.array([params.divisor(extent) for extent in s.extents]),
        "rows": params.int32(s.rows),
        "row_length": params.int32(s.row_length),
    }
    if sweep.arguments:
        fields["arguments"] = params.array([params.int64(argument) for argument in sweep.arguments])
    if rank % 2:  # a divisor is three words
        fields["padding"] = params.int32(0)
    staged = f"slot == {len(sweep.inputs)} ? staging : " if is_staged else ""
    definitions = [
        f"namespace {name} {{",
        codegen.aliases(Real=sweep.real),
        codegen.constants(RANK=rank, KEPT_RANK=sweep.kept_rank, LOOKUPS=lookups, VECTOR_AXIS=sweep.vector_axis),
        codegen.constants(WIDTH=s.width, THREADS=s.threads, TEAM=s.team, SPREAD=s.spread, UNROLL=s.unroll),
        codegen.constants(LONG_ROWS=not s.is_one_pass),
        _fixed_extents(sweep, s),
        params.declaration(fields),
        f"DEVICE void* address(const Params& p, int slot) {{ return {staged}p.data[slot]; }}",
        '#include "lanes.cuh"',
        "\n".join(_operand(slot, tensor, sweep, s.width) for slot, tensor in enumerate(tensors)),
        '#include "sweep.cuh"',
        evaluate_function(sweep, s.row_length // s.team * (s.width if s.spread == 1 else 1) > LONGEST_F32_SUM),
        f"}}  // namespace {name}",
    ]
    return "\n\n".join(definitions), params.Field(f"{name}::Params", 8, tuple(params.words(fields)))


def as_prologue(
    sweep: Sweep, machine: Gpu, threads: int, addresses: Sequence[Address]
) -> tuple[list[str], params.Field]:
    """The definitions and the parameters of one row, which a block of another kernel writes into its `staging`."""
    s = _share(sweep, machine)
    s = replace(s, team=threads, spread=1, threads=threads, unroll=ceil_div(s.row_length, threads))
    source, field = _part("prologue", sweep, s, addresses, 0, is_staged=True)
    staging = f"__shared__ Vector<{sweep.out.dtype}, {s.width}> staging[{s.unroll * threads}];"
    return [f"__shared__ u64 exchange[{s.exchanged}];", staging, source], field


def launch_of(
    op: Sweep | SweepGroup, machine: Gpu, addresses: Sequence[Address] = (), scalars: int = 0, dependent: bool = True
) -> Launch:
    """Each part of a group takes a run of the blocks. `addresses` are the tensors', if the kernel has others too."""
    group = op if isinstance(op, SweepGroup) else SweepGroup((op,))
    addresses = addresses or [Address(slot) for slot in range(len(op.tensors))]
    sweeps = [_in_rows(part, machine) for part in group.parts]
    sharings = [_share(sweep, machine) for sweep in sweeps]
    threads = max(
        (s.threads for sweep, s in zip(sweeps, sharings, strict=True) if sweep.row_rank), default=_MAP_THREADS
    )
    definitions = [f"__shared__ u64 exchange[{max(s.exchanged for s in sharings)}];"]
    fields, lines, ends = {}, [], [0]
    for number, (sweep, s, first) in enumerate(zip(sweeps, sharings, group.first_slots, strict=True)):
        name, s = f"part{number}", s if sweep.row_rank else replace(s, spread=threads, threads=threads)
        source, fields[name] = _part(name, sweep, s, addresses[first : first + len(sweep.tensors)], scalars)
        definitions.append(source)
        ends.append(ends[-1] + s.blocks)
        test = f"if (blockIdx.x < p.ends[{number}]) " if number + 1 < len(sweeps) else ""
        block = f"blockIdx.x - p.ends[{number - 1}]" if number else "blockIdx.x"
        lines += [
            f"  {'else ' if number else ''}{test}{{",
            *([f"    if (threadIdx.x >= {s.threads}) return;"] if s.threads < threads else []),
            f"    const auto row = {name}::Row::of(p.{name}, {block});",
            "    wait_for_previous_kernel();",
            f"    {name}::evaluate(row);",
            "  }",
        ]
    fields["ends"] = params.array([params.int32(end) for end in ends[1:]])
    head = f'extern "C" __global__ void __launch_bounds__({threads}) sweep(const __grid_constant__ Params p) {{'
    body = "\n".join(["", head, *lines, "}\n"])
    main = group.parts[0]
    kind = "group" if group.parts[1:] else "reduce" if main.row_rank else "map"
    name = "_".join([kind, main.out.dtype, *telling_operations(main.expr)])
    return Launch("sweep", "types.cuh", definitions, fields, ends[-1], threads, dependent=dependent, body=body).named(
        name
    )


@dataclass(frozen=True)
class GpuSweepSchedule(LaunchSchedule[Sweep | SweepGroup, LaunchChoices]):
    def launches(self) -> list[Launch]:
        return [launch_of(self.problem, self.machine, (), self.problem.scalars, self.choices.dependent_launch)]

    @property
    def steps(self) -> list[str]:
        return [str(self.problem)]

    @cached_property
    def price(self) -> Price:
        return streaming_price(self.machine, self.problem.least_bytes)


PLANNER = Planner(lambda sweep, machine: [LaunchChoices()], GpuSweepSchedule)
