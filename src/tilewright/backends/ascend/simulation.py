"""Runs a routine on each core, and keeps what came of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.ascend.assembly import Assembled
from tilewright.backends.ascend.core import AiCore
from tilewright.backends.ascend.operands import Argument, Slot
from tilewright.backends.ascend.rules import PIPES
from tilewright.errors import Error, InputError, SimulationError
from tilewright.hardware.ascend import Ascend
from tilewright.runtime.simulated import Timing
from tilewright.tile.engine import Engine
from tilewright.tile.interpreter import run
from tilewright.tile.trace import Trace

Arrays = Mapping[Argument, NDArray[Any]]


def global_memory(arguments: Sequence[Argument], given: Mapping[str, Any]) -> Arrays:
    """Outputs start with every bit set, which is NaN in each float type."""
    keys = [each.key for each in arguments if not each.is_output]
    if set(given) != set(keys):
        raise InputError(f"simulate takes the inputs {keys}, not {list(given)}")
    arrays = {}
    for each in arguments:
        shape, dtype = each.tensor.shape, each.tensor.dtype.numpy
        array = np.full(shape, -1, f"i{dtype.itemsize}").view(dtype) if each.is_output else np.asarray(given[each.key])
        if (array.shape, array.dtype) != (shape, dtype):
            raise InputError(f"{each.key} is {array.dtype} of shape {array.shape}, and must be {dtype} of {shape}")
        arrays[each] = array
    return arrays


def run_cores(kernel: Assembled, arrays: Arrays | None, trace: Trace | None) -> list[AiCore]:
    """Cores share nothing but global memory, where none reads what another writes, so they run one by one."""
    engine = Engine(trace)
    cores = [AiCore(kernel.machine, engine, number, arrays) for number in range(kernel.cores)]
    for number, core in enumerate(cores):
        steps = run(kernel.routine, core, {"core": number})
        try:
            with np.errstate(all="ignore"):  # the device overflows in silence too
                next(steps, None)  # no instruction yields, so this runs them all
            core.finish()
        except (Error, ZeroDivisionError) as fault:
            raise SimulationError(f"{core.name}: {fault}") from None
    return cores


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
