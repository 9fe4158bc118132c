"""Maps and reduces on a GPU: how threads share the rows, and the code in front of kernels/sweep.cuh."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from math import inf, prod

from tilewright.backends.cuda import codegen, params
from tilewright.backends.cuda.choices import LaunchChoices
from tilewright.backends.cuda.launch import Launch, LaunchSchedule, launch_seconds
from tilewright.backends.cuda.params import Address
from tilewright.dtypes import FLOATS, DType
from tilewright.hardware.machine import Gpu
from tilewright.ops.sweep import LONGEST_F32_SUM, Sweep
from tilewright.ops.tensor import MAX_ALIGNMENT, Tensor, ceil_div
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import Price, require
from tilewright.scalar.expr import READS, STEPS, Expr, nodes, telling_operations
from tilewright.sizes import factor_of, gcd, is_open

_HELD_ELEMENTS = 32  # of a row, by one thread; more would cost resident warps
_SERIAL_ROW = 16  # so few vectors are not worth sharing: this is a pooling window
_BUSY_THREADS = 512  # on each SM
_FEW_ELEMENTS = 1 << 16  # vectors gain these nothing, so all their lengths share a kernel
_IDENTITIES = {"add": (0, "0"), "mul": (1, "1"), "max": (-inf, "1ull << 63"), "min": (inf, "~0ull >> 1")}
_SPELLINGS = codegen.SPELLINGS | {
    op: f"math::{name}({{}}, {{}})" for op, name in (("add", "add"), ("sub", "subtract"), ("mul", "multiply"))
}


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


def _share(sweep: Sweep, machine: Gpu) -> _Sharing:
    axis = sweep.vector_axis
    narrowest = min((t.dtype.itemsize for t in sweep.tensors if t.strides[axis] == 1), default=MAX_ALIGNMENT)
    width = MAX_ALIGNMENT // max(narrowest, 2)
    if factor_of(extent := sweep.shape[axis]) % width and is_open(extent) and sweep.out.size < _FEW_ELEMENTS:
        extent = factor_of(extent)
    width = gcd(width, extent)
    extents = tuple(extent // width if each == axis else extent for each, extent in enumerate(sweep.shape))
    rows, length = prod(extents[: sweep.kept_rank]), prod(extents[sweep.kept_rank :])
    require(max(rows, length) < 2**31, f"{sweep} has over 2³¹ rows, or vectors in a row; split it into batches")
    held = min(8, _HELD_ELEMENTS // width)
    to_fill = _power_of_two(min(ceil_div(machine.sms * _BUSY_THREADS, rows), length, 1024))
    if axis >= sweep.kept_rank:
        team, spread = min(1024, max(_power_of_two(ceil_div(length, held)), to_fill)), 1
        threads = max(team, 128)
    else:
        team = 1 if length <= _SERIAL_ROW else min(32, to_fill)
        spread, threads = 256 // team, 256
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


def _lambda(op: str, arity: int) -> str:
    names = "xyz"[:arity]
    return f"[]({', '.join(f'auto {name}' for name in names)}) {{ return {_SPELLINGS[op].format(*names)}; }}"


def _accuracy(sweep: Sweep) -> DType:
    """The type to whose last bit the mathematics must be right."""
    has_steps = any(node.op in (*STEPS, "less", "at_most", "equal") for node in nodes(sweep.expr))
    return sweep.real if has_steps or sweep.real is DType.f64 else sweep.out.dtype


def _evaluate(sweep: Sweep, is_long: bool) -> str:
    lines, numbers = ["template <class Row> DEVICE void evaluate(const Row& row) {"], count()

    def emit(place: str, node: Expr, args: list[str]) -> str:
        if node.op in READS:
            value = f"load<{node.index}>({', '.join([place, *args])})"
        elif args:
            value = f"each({_lambda(node.op, len(args))}, {', '.join(args)})"
        elif node.op == "argument":
            return f"uniform({place}.p.arguments[{node.index}])"
        elif node.op == "scalar":
            return f"uniform(Real({place}.p.scalars[{node.index}]))"
        else:
            integer = f"i64({node.index % 2**64:#x}ull)" if abs(node.index) >= 2**31 else f"i64({node.index})"
            return f"uniform({integer if node.op == 'int' else codegen.literal(node.value, 'Real')})"
        name = f"v{next(numbers)}"
        lines.append(f"{'  ' if place == 'at' else ''}  const auto {name} = {value};")
        return name

    def over_row(call: str, body: Callable[[str], str]) -> None:
        lines.append(f"  {call}[&](const auto& at) {{")
        result = body("at")
        lines.extend([f"    return {result};", "  });"])

    def reduce(op: str, body: Callable[[str], str]) -> str:
        name, (real, integer) = f"v{next(numbers)}", _IDENTITIES[op]
        identity = codegen.literal(real, "f64" if is_long and op == "add" else "Real")
        over_row(f"const auto {name} = row.reduce({identity}, {integer}, {_lambda(op, 2)}, ", body)
        return name

    over_row("row.write(", sweep.trace("row.start", emit, reduce))
    return "\n".join([*lines, "}"])


def launch_of(
    sweep: Sweep, machine: Gpu, addresses: Sequence[Address] = (), scalars: int = 0, dependent: bool = True
) -> Launch:
    """`addresses` are the tensors', if the kernel is not called with those alone."""
    s, rank, tensors = _share(sweep, machine), len(sweep.shape), sweep.tensors
    lookups = max(1, *(len(tensor.shape) - rank for tensor in tensors))  # C++ has no empty arrays
    axes = [[*tensor.axes, *[(1, 0)] * lookups][: rank + lookups] for tensor in tensors]
    definitions = [
        codegen.aliases(Real=sweep.real),
        codegen.constants(
            RANK=rank, KEPT_RANK=sweep.kept_rank, LOOKUPS=lookups, VECTOR_AXIS=sweep.vector_axis, OUT=len(sweep.inputs)
        ),
        codegen.constants(WIDTH=s.width, THREADS=s.threads, TEAM=s.team, SPREAD=s.spread, UNROLL=s.unroll),
        codegen.constants(LONG_ROWS=not s.is_one_pass, WRITES_ROWS=sweep.varies_in_row(sweep.out)),
        codegen.constants(CHECKS=sweep.is_check),
        codegen.math_namespace(_accuracy(sweep)),
        _fixed_extents(sweep, s),
        '#include "lanes.cuh"',
        "\n".join(_operand(slot, tensor, sweep, s.width) for slot, tensor in enumerate(tensors)),
        _evaluate(sweep, s.row_length // s.team * (s.width if s.spread == 1 else 1) > LONGEST_F32_SUM),
    ]
    fields = {
        "data": params.array([params.pointer(each) for each in addresses or map(Address, range(len(tensors)))]),
        "scalars": params.scalars(scalars),
        "strides": params.array([params.int64(stride) for each in axes for _, stride in each]),
        "limits": params.array([params.int64(extent) for each in axes for extent, _ in each[rank:]]),
        "extents": params.array([params.divisor(extent) for extent in s.extents]),
        "rows": params.int32(s.rows),
        "row_length": params.int32(s.row_length),
    }
    if sweep.arguments:
        fields["arguments"] = params.array([params.int64(argument) for argument in sweep.arguments])
    blocks = ceil_div(s.rows, s.threads // s.team)
    name = "_".join(["reduce" if sweep.row_rank else "map", sweep.out.dtype, *telling_operations(sweep.expr)])
    return Launch("sweep", "sweep.cuh", definitions, fields, blocks, s.threads, dependent=dependent).named(name)


@dataclass(frozen=True)
class GpuSweepSchedule(LaunchSchedule[Sweep, LaunchChoices]):
    def launches(self) -> list[Launch]:
        return [launch_of(self.problem, self.machine, (), self.problem.scalars, self.choices.dependent_launch)]

    @property
    def steps(self) -> list[str]:
        return [str(self.problem)]

    @cached_property
    def price(self) -> Price:
        machine = self.machine
        limits = {"launch": launch_seconds(machine), "memory": self.problem.least_bytes / machine.memory_bandwidth}
        return Price(sum(limits.values()), limits)


PLANNER = Planner(lambda sweep, machine: [LaunchChoices()], GpuSweepSchedule)
