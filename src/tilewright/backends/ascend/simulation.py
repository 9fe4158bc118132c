"""Runs a routine on each core, and keeps what came of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.ascend.assembly import Assembled
from tilewright.backends.ascend.core import AiCore
from tilewright.backends.ascend.fifos import Queue
from tilewright.backends.ascend.operands import Argument, Slot
from tilewright.backends.ascend.rules import PIPES, VECTOR_CORES
from tilewright.errors import Error, InputError, SimulationError
from tilewright.hardware.ascend import Ascend
from tilewright.runtime.simulated import Timing
from tilewright.tile.engine import Engine, Steps
from tilewright.tile.interpreter import run
from tilewright.tile.trace import Trace

Arrays = Mapping[Argument, NDArray[Any]]


def global_memory(arguments: Sequence[Argument], given: Mapping[str, Any], scalars: Mapping[str, Any]) -> Arrays:
    """Outputs start with every bit set, which is NaN in each float type."""
    keys = [*(each.key for each in arguments if not each.is_output), *scalars]
    if {*given, *scalars} != set(keys):
        raise InputError(f"simulate takes the inputs {keys}, not {list(given)}")
    arrays = {}
    for each in arguments:
        shape, dtype = each.shape(scalars), each.tensor.dtype.numpy
        if min(shape) < 1:
            raise InputError(f"the scalars give {each.key} the shape {shape}, but each extent must be at least 1")
        array = np.full(shape, -1, f"i{dtype.itemsize}").view(dtype) if each.is_output else np.asarray(given[each.key])
        if (array.shape, array.dtype) != (shape, dtype):
            raise InputError(f"{each.key} is {array.dtype} of shape {array.shape}, and must be {dtype} of {shape}")
        arrays[each] = array
    return arrays


def _run_together(running: dict[AiCore, Steps]) -> None:
    """Each runs until it must wait for another. If a round takes none of them further, none ever will."""
    waits: dict[AiCore, object] = {}
    stalls = 0
    while running:
        before = [sum(pipe.seen[pipe.unit] for pipe in core.pipes.values()) for core in running]
        for core, steps in list(running.items()):
            try:
                if (wait := next(steps, None)) is None:
                    del running[core]
                    core.finish()
                waits[core] = wait
            except (Error, ZeroDivisionError) as fault:
                raise SimulationError(f"{core.name}: {fault}") from None
        after = [sum(pipe.seen[pipe.unit] for pipe in core.pipes.values()) for core in running]
        stalls = stalls + 1 if before == after else 0
        if stalls > 1:  # one round may only have freed slots
            raise SimulationError(
                "\n  ".join(["deadlock:", *(f"{core.name} waits for {waits[core]}" for core in running)])
            )


def run_cores(
    kernel: Assembled, arrays: Arrays | None, trace: Trace | None, scalars: Mapping[str, Any]
) -> list[AiCore]:
    """Cube cores share nothing but global memory, where none reads what another writes, so they run one by one."""
    engine, cores, partners = Engine(trace), [], []
    for number in range(kernel.cores):
        cores.append(core := AiCore(kernel.machine, engine, f"core {number}", arrays, scalars))
        core.queues = {fifo: Queue.of(fifo) for fifo in kernel.fifos}
        running = {core: run(kernel.routine, core, {"core": number})}
        for half in range(VECTOR_CORES if kernel.is_split else 1) if kernel.partner else ():
            assert kernel.partner is not None
            partners.append(partner := AiCore(kernel.machine, engine, f"{core.name}, vector {half}", arrays, scalars))
            partner.half, partner.queues = half, core.queues
            running[partner] = run(kernel.partner.routine, partner, {"core": number})
        with np.errstate(all="ignore"):  # the device overflows in silence too
            _run_together(running)
        for fifo, queue in core.queues.items():
            if len(counts := {*map(len, queue.pushed), *map(len, queue.freed)}) > 1:
                raise SimulationError(
                    f"{core.name}: unpaired {fifo.name}: {min(counts)} of {max(counts)} tiles are popped and freed"
                )
    return cores + partners


def timing_of(machine: Ascend, cores: Sequence[AiCore], trace: Trace | None, least_seconds: float = 0.0) -> Timing:
    seconds = machine.launch_seconds + max(least_seconds, *(core.now / machine.clock_hz for core in cores))
    busy = {pipe: max(core.pipes[pipe].busy for core in cores) / machine.clock_hz / seconds for pipe in PIPES}
    return Timing(seconds, {pipe: share for pipe, share in busy.items() if share}, trace)


class Simulation:
    """`outputs` by name, the simulated `seconds`, and the share of those for which each pipe was `busy`."""

    def __init__(self, cores: Sequence[AiCore], timing: Timing, slot_of: Callable[[Any], Slot]) -> None:
        self.outputs = {each.key: array for each, array in cores[0].arrays.items() if each.is_output}
        self.seconds, self.busy = timing.seconds, timing.busy
        self._cores, self._slot_of = cores, slot_of

    def read(self, tile: Any, core: int = 0) -> NDArray[Any]:
        """What a tile, or a stage of a ring, holds at the end, in the shape that it then has."""
        if core not in range(len(self._cores)):
            raise InputError(f"core={core!r} must lie in 0..{len(self._cores) - 1}")
        held = self._cores[core].held(self._slot_of(tile))
        held.check_intact()
        return held.read()
