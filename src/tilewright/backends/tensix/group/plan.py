"""The public face of a group's program."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.tensix.formats import TILE
from tilewright.backends.tensix.group import cost, simulation
from tilewright.backends.tensix.group.program import GroupProgram
from tilewright.errors import InputError
from tilewright.tile.trace import Trace


class Simulated(NamedTuple):
    """`output` has a leading axis for the members when they are independent. `trace` is JSON for Perfetto."""

    output: NDArray[np.float32] | None
    seconds: float
    trace: str | None


class GroupPlan:
    """What `plan_group` returns."""

    def __init__(self, program: GroupProgram) -> None:
        blocking, storage = program.blocking, program.storage
        self._program, self._blocking, self.members = program, blocking, program.members
        self.mode, self.block = blocking.team.mode, (blocking.block_m, blocking.block_n)
        self.block_depth, self.buffers, self.l1 = blocking.depth, blocking.buffers, blocking.regions
        self.distinct_endpoints, self.warnings = storage.distinct_endpoints, storage.collisions
        self.row_collisions = len(self.warnings)

    @property
    def predicted_seconds(self) -> float:
        return cost.price(self._blocking).seconds

    def sources(self) -> dict[str, str]:
        """The three TT-Metalium kernels, by file name."""
        return dict(self._program.sources)

    def to_json(self) -> str:
        """All that a runtime needs to launch the kernels of `sources`."""
        return self._program.to_json()

    def simulate(self, a: Any = None, b: Any = None, *, trace: bool = False) -> Simulated:
        """Runs the kernels, with the members' arguments as they now stand. Without operands it only keeps time."""
        blocking, operands = self._blocking, None
        if a is not None or b is not None:
            operands = np.asarray(a), np.asarray(b)
            depth = blocking.kt * TILE
            shapes = (blocking.mt * TILE, depth), (depth, blocking.nt * TILE)
            for name, array, shape in zip("ab", operands, shapes, strict=True):
                if array.shape != shape or not np.can_cast(array.dtype, np.float32, "same_kind"):
                    raise InputError(
                        f"{name} must be real numbers of shape {shape}, not {array.dtype} of {array.shape}"
                    )
        simulation.check_size(blocking, 1, with_data=operands is not None)
        outputs, timing = self._program.run(operands, Trace(blocking.team.machine.clock_hz) if trace else None)
        output = outputs if outputs is None or self.mode == "independent" else outputs[0]
        return Simulated(output, timing.seconds, timing.trace.to_json() if timing.trace else None)

    def __repr__(self) -> str:
        return f"<GroupPlan: {self.mode} on {len(self.members)} cores of {self._blocking.team.machine.name}>"
