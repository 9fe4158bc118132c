"""A product or an attention that quantises its result by rows.

A task runs those of the producer's tasks that make a band of whole rows. The band waits in its thread's cache, as f32,
until each row's scale is known.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import product
from math import gcd
from typing import Any, NamedTuple, TypeAlias

from msgspec.structs import replace

from tilewright.backends.cpu import contractions, gated, sweep_code
from tilewright.backends.cpu.arguments import TASK_SYMBOL, Form, new_task, unpack, words
from tilewright.backends.cpu.choices import BandChoices
from tilewright.backends.cpu.ir import I64, VOID
from tilewright.backends.cpu.jit import joined
from tilewright.backends.cpu.launch import Job, JobOperand
from tilewright.backends.cpu.nested import block_of
from tilewright.backends.cpu.pool import BAND_BYTES, SCRATCH_BYTES, SPARE_BYTES
from tilewright.backends.cpu.schedule import OVERHEAD, JobSchedule, lanes_of, shared_among
from tilewright.backends.cpu.sweep import vector_seconds
from tilewright.dtypes import DType
from tilewright.hardware.machine import Cpu
from tilewright.kernels.stages import StagedSchedule
from tilewright.ops.attention import Attention
from tilewright.ops.extended_matmul import ExtendedMatmul
from tilewright.ops.gated_matmul import GatedMatmul
from tilewright.ops.matmul import Matmul
from tilewright.ops.quantized import activation_code, activation_scale
from tilewright.ops.sweep import Sweep
from tilewright.ops.tensor import Tensor, ceil_div, round_up
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import Schedule, require
from tilewright.planning.search import default
from tilewright.scalar.expr import apply, tensor
from tilewright.tile.parts import Group
from tilewright.tile.passes.work import grid

Quantizing: TypeAlias = ExtendedMatmul | GatedMatmul | Attention
_BAND_ROWS = 96, 192, 48  # at most
_QUERY_ROWS = 6  # of a microtile


class _Bands(NamedTuple):
    """Band b of matrix g takes so many `tasks`, `step` apart, from first + g · per_matrix + b · per_band on."""

    rows: int
    tasks: int
    first: int
    per_matrix: int
    per_band: int
    step: int


class _Producer(NamedTuple):
    """It writes rows of f32, dense and of the whole width. Its last job is for one thread."""

    schedule: Schedule[Any, Any, Any]
    jobs: Sequence[Job]
    bands: _Bands
    check_host: Callable[[], None]


@cache
def _source(forms: tuple[Form, ...], out: int, producer: str, producer_words: int, coder: str, coder_words: int) -> str:
    """The operands are the producer's, with the codes in place of its `out`, and then the scales."""
    with new_task("bands") as f:
        block, task, scratch = f.arguments
        views, _, (m, n, *rest) = unpack(block, forms, 0, 2 + len(_Bands._fields) + producer_words + coder_words)
        (mc, count, first, per_matrix, per_band, step), given = rest[:6], rest[6:]
        matrix, band = task // m.blocks_of(mc), task % m.blocks_of(mc)
        waiting = scratch.convert("ptrtoint", I64) + (SCRATCH_BYTES + SPARE_BYTES)
        addresses = [view.base.address.convert("ptrtoint", I64) for view in views[:-1]]
        addresses[out] = waiting - (matrix * m + band * mc) * n * DType.f32.itemsize
        arguments = block_of([*addresses, *given[:producer_words]])
        first += matrix * per_matrix + band * per_band
        with f.loop(0, count) as index:
            f.call_named("produce", VOID, arguments, first + index * step, scratch)
        results = (views[slot].at(matrix, band * mc).address.convert("ptrtoint", I64) for slot in (out, -1))
        arguments = block_of([waiting, *results, *given[producer_words:]])
        with f.loop(0, (m - band * mc).at_most(mc)) as row:
            f.call_named("quantize", VOID, arguments, row, scratch)
    return joined(f.source, TASK_SYMBOL, {"produce": producer, "quantize": coder})


def _as_floats(codes: Tensor) -> Tensor:
    matrices, heads, m, width = codes.shape
    return Tensor.dense(DType.f32, (matrices, m, heads, width)).permuted(0, 2, 1, 3)


def _product(op: ExtendedMatmul | GatedMatmul, machine: Cpu, rows: int) -> _Producer:
    """With the choices that suit one band on one core."""
    b, one_core, floats = op.matmul.b, replace(machine, cores=1), _as_floats(op.matmul.out)
    require(not b.coding, "quantised weights would be expanded again for each band")
    require(b.panel > 0 and op.extras.keys() == {"out_scale"}, f"{op} must be a plain layer with prepacked weights")
    plain: GatedMatmul | Matmul
    if isinstance(op, GatedMatmul):
        planner, plain = gated.PLANNER, GatedMatmul(op.gate, replace(op.up, out=floats))
    else:
        planner, plain = contractions.PLANNER, replace(op.matmul, out=floats)
    c: Any = default(planner, plain.with_rows(rows), one_core).schedule.choices
    rows = round_up(rows, getattr(c, "mr", 1))
    schedule: Any = planner.schedule(plain, one_core, replace(c, mc=rows))
    across = ceil_div(op.extents[2], c.nc)
    return _Producer(schedule, schedule.launches, _Bands(rows, across, 0, 0, across, 1), schedule.check_host)


def _attention(planner: Planner, op: Attention, machine: Cpu, rows: int) -> _Producer:
    """A band is one tile of queries in every head. Tasks count down through sequences, heads and tiles."""
    (batch, heads, queries, width), plain = op.out.shape, replace(op, out=_as_floats(op.out), out_scale=None)
    require(heads == 1 or op.out.strides[1] == width * op.out.strides[3], f"the heads of {op} must lie side by side")
    rows = round_up(rows, _QUERY_ROWS)
    best = default(planner, plain, replace(machine, cores=1)).schedule.choices
    schedule = planner.schedule(plain, machine, replace(best, block_rows=rows, splits=1))
    assert isinstance(schedule, StagedSchedule)
    last, tiles = schedule.schedules[-1], ceil_div(queries, rows)
    is_banded = queries > rows // 2 and grid(last.pieces.main) == [batch, heads, tiles]
    require(is_banded, f"{op} has too few queries for bands of {rows}")
    jobs = [job for each in schedule.schedules for job in each.jobs_at(schedule.places(each.problem))]
    bands = _Bands(rows, heads, jobs[-1].tasks - 1, -heads * tiles, -1, -tiles)
    return _Producer(schedule, jobs, bands, last.check_host)


@dataclass(frozen=True)
class BandSchedule(JobSchedule[Quantizing, BandChoices]):
    producer: _Producer

    def __post_init__(self) -> None:
        nbytes = self.coder.inputs[0].size * DType.f32.itemsize
        require(nbytes <= BAND_BYTES, f"a band takes {nbytes:,} bytes, of {BAND_BYTES:,}")

    def check_host(self) -> None:
        self.producer.check_host()

    @cached_property
    def results(self) -> list[Tensor]:
        """The codes and their scales."""
        return [self.problem.tensors[slot] for slot in self.problem.output_slots]

    @cached_property
    def coder(self) -> Sweep:
        """Of one band."""
        codes, scales = self.results
        shape = self.producer.bands.rows, codes.shape[1] * codes.shape[3]
        scale = activation_scale(apply("row_max", apply("abs", tensor(0))), codes.dtype)
        code = activation_code(tensor(0), scale, codes.dtype)
        results = apply("to_int", code) if codes.dtype is DType.i8 else code, scale
        outputs = Tensor(codes.dtype, shape, codes.strides[2:]), Tensor(DType.f32, shape, (scales.strides[2], 0))
        return Sweep(shape, results, outputs, (Tensor.dense(DType.f32, shape),), row_rank=1, vector_axis=1)

    @property
    def parts(self) -> Sequence[Group]:
        matrices, _, m, _ = self.results[0].shape
        return [Group("tasks", matrices, ceil_div(m, self.producer.bands.rows))]

    @property
    def peak_flops(self) -> float:
        alone = self.producer.schedule
        return float(alone.peak_flops * self.machine.cores / alone.machine.cores)

    def _moved(self, job: Job) -> Job:
        """The scales have a slot among the op's tensors, and none among the producer's."""
        first = self.problem.output_slots[1]
        return job._replace(operands=[each._replace(slot=each.slot + (each.slot >= first)) for each in job.operands])

    @cached_property
    def launches(self) -> list[Job]:
        (*surveys, job), bands, coder = map(self._moved, self.producer.jobs), self.producer.bands, self.coder
        out, tasks = [each.slot for each in job.operands].index(self.problem.output_slots[0]), self.parts[0].size
        codes, scales = (
            JobOperand(each.with_axes([each.axes[0], each.axes[2]]), slot)
            for each, slot in zip(self.results, self.problem.output_slots, strict=True)
        )
        operands = [*job.operands[:out], codes, *job.operands[out + 1 :], scales]
        forms = tuple(Form(each.tensor.dtype, (None,) * len(each.tensor.shape)) for each in operands)
        given = words([each.tensor for each in job.operands], job.sizes)
        own = words(coder.tensors, sweep_code.sizes(coder, bands.rows, units_per_task=1, piece=1))

        def source() -> str:
            lanes = 2 * lanes_of(self.machine, DType.f32)
            return _source(forms, out, job.source(), len(given), sweep_code.source(coder, lanes, 1), len(own))

        limits = {name: seconds for name, seconds in job.limits.items() if name != OVERHEAD}
        limits["quantising"] = vector_seconds(coder, self.machine) * self.results[0].size / coder.size
        threads, sizes = self.choices.threads, [self.results[0].shape[2], coder.row_length, *bands, *given, *own]
        shared, step = shared_among(self.machine, tasks, threads, limits), f"{job.step}, and quantise each band of rows"
        return [*surveys, Job("bands", step, source, operands, sizes, tasks, threads, shared)]


def _candidates(op: Quantizing, machine: Cpu) -> Iterator[BandChoices]:
    """The bands are of one height, and all threads get as many."""
    matrices, _, m, _ = op.tensors[op.output_slots[0]].shape
    for most, threads in product(_BAND_ROWS, dict.fromkeys((machine.cores, 1))):
        bands = round_up(ceil_div(max(m, 1), most), threads // gcd(threads, matrices))
        yield BandChoices(max(ceil_div(m, bands), 1), threads)


def with_row_quantization(plain: Planner, is_attention: bool = False) -> Planner:
    """It hands on the ops that have an `out_scale`."""
    producer = partial(_attention, plain) if is_attention else _product
    banded = Planner(_candidates, lambda op, machine, c: BandSchedule(op, machine, c, producer(op, machine, c.mc)))
    return dataclasses.replace(plain, delegate=lambda op, cpu: banded if op.out_scale else plain.delegate(op, cpu))
