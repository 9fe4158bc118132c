"""A mapping in pictures: the longest epoch's chip, all the epochs, the longest from close by, and the other chips."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import get_args

from tilewright.backends.tensix.formats import TILE
from tilewright.mesh.epoch import Epoch, PlacedOp
from tilewright.mesh.l1 import Purpose, usable_l1
from tilewright.mesh.mapping import MeshMapping
from tilewright.mesh.op_model import OpModel
from tilewright.mesh.simulator.timing import EpochTiming
from tilewright.planning.assignment import Assignment
from tilewright.report.drawing import Figure, Span, lanes, legend_of
from tilewright.report.figures import MOST_CANDIDATES, Work, roofline_of
from tilewright.report.mesh.chip import chip
from tilewright.report.mesh.text import blocking, by, count, extent, size
from tilewright.report.tiling import tiling

_LONGEST_NAME = 44
_TILE_FLOPS = 2 * TILE**3


def _timeline(timings: Sequence[EpochTiming]) -> Figure:
    ends = list(accumulate(timing.cycles for timing in timings))
    spans = [
        Span(end - timing.cycles, timing.cycles, str(number), f"epoch {number}: bound by {timing.bottleneck}", number)
        for number, (end, timing) in enumerate(zip(ends, timings, strict=True))
    ]
    return lanes(
        "Epochs, as simulated", [("one microbatch", spans, f"{ends[-1]:,.0f} cycles")], ends[-1], axis="{:,.0f}".format
    )


def _roofline(mapping: MeshMapping, timings: Sequence[EpochTiming]) -> Figure:
    machine, works = mapping.machine, []
    uses = [use for queue in mapping.queues.values() if not queue.is_on_host for use in queue.uses]
    for number, (epoch, timing) in enumerate(zip(mapping.epochs, timings, strict=True)):
        flops = epoch.microbatch * sum(op.operator.tile_products for op in epoch.ops) * _TILE_FLOPS
        nbytes = sum(use.nbytes for use in uses if use.epoch == number)
        works.append(Work(f"epoch {number}", flops, nbytes, timing.cycles / machine.clock_hz, timing.bottleneck))
    phases = min((op.phases for op in mapping.flow.operators if op.kind == "matmul"), default=1)
    peak = _TILE_FLOPS / (phases * machine.mesh.ideal_phase_cycles) * prod(machine.grid) * machine.clock_hz
    caption = "Each epoch's simulated rate in matmuls of whole tiles, against FLOP for each byte to or from DRAM."
    return roofline_of(works, peak, machine.memory_bandwidth, caption)


def _buffers(mapping: MeshMapping, number: int) -> Figure:
    rows, room = [], usable_l1(mapping.machine)
    for op in mapping.epochs[number].ops:
        spans = []
        for buffer in op.buffers:
            start, colour = buffer.address - op.buffers[0].address, get_args(Purpose).index(buffer.purpose)
            detail = f"{buffer.purpose} buffer of {op.name}, at {extent(buffer)}: {buffer.tensor.name}"
            spans.append(Span(start, buffer.nbytes, buffer.purpose, detail, colour))
        rows.append(
            (op.name if len(op.name) <= _LONGEST_NAME else f"…{op.name[-_LONGEST_NAME:]}", spans, size(op.l1_bytes))
        )
    caption = f"What each core keeps in its {size(room)} of L1 in epoch {number}, the longest."
    return replace(lanes("Buffers", rows, room, caption), legend=legend_of(rows))


def _tiling(op: PlacedOp) -> Figure:
    (_, m, n), (rows, columns), (down, across) = op.operator.out.shape, op.model.block_tiles, op.model.grid

    def taker(i: int, j: int) -> tuple[int, int]:
        return i % down * across + j % across, i // down * op.model.t[1] + j // across

    figure = tiling(Assignment.even("core", (m, n), (rows * TILE, columns * TILE), taker, "by multicast"))
    subject = f"The mblocks of the slowest operator there, {op.name}, whose grid is {by(op.model.grid)}."
    return replace(figure, caption=f"{subject} {figure.caption}")


def _verdict(rival: OpModel, own: OpModel, free: int) -> str:
    if rival.cycles >= own.cycles:
        return "no faster"
    if rival.cores > own.cores + free:
        return f"{count(rival.cores - own.cores - free, 'core')} short"
    return "faster, not taken"


def _candidates(mapping: MeshMapping, epoch: Epoch) -> Figure:
    op, free = epoch.slowest, prod(mapping.machine.grid) - epoch.cores
    slowest_first = sorted(mapping.legal.get(op.operator, ()), key=lambda model: -model.cycles)
    fastest = {model.grid: model for model in slowest_first} | {op.model.grid: op.model}
    nearest = sorted(fastest.values(), key=lambda model: (model is not op.model, abs(model.cores - op.model.cores)))
    shown, rows = sorted(nearest[:MOST_CANDIDATES], key=lambda model: (model.cores, model.cycles)), []
    for model in shown:
        verdict = "chosen" if model is op.model else _verdict(model, op.model, free)
        detail = f"{by(model.grid)}: {blocking(model)}; bound by its {model.bound}"
        span = Span(0, model.cycles, "", detail, int(model is op.model))
        rows.append((f"{by(model.grid)}: {verdict}", [span], f"{model.cycles:,.0f} cycles"))
    caption = f"Its legal grids of about that size, each at its fastest. In this epoch, {epoch.reason}."
    return lanes("Candidates", rows, max(model.cycles for model in shown), caption)


def mesh_figures(mapping: MeshMapping, timings: Sequence[EpochTiming]) -> list[Figure]:
    if not timings:
        return []
    longest = timings.index(max(timings, key=lambda timing: timing.cycles))
    return [
        chip(mapping, longest, timings[longest], has_legend=True),
        _timeline(timings),
        _roofline(mapping, timings),
        _buffers(mapping, longest),
        _tiling(mapping.epochs[longest].slowest),
        _candidates(mapping, mapping.epochs[longest]),
        *(chip(mapping, number, timing, False) for number, timing in enumerate(timings) if number != longest),
    ]
