"""An Ascend processor: cube cores with two vector cores each, and their buffers and pipes."""

from typing import Literal

from tilewright.hardware.machine import Count, Machine, Rate, Record


class Buffers(Record, frozen=True):
    """The bytes of each, in one core."""

    ub: Count
    l1: Count
    l0a: Count
    l0b: Count
    l0c: Count
    bias: Count


class Route(Record, frozen=True):
    """What one instruction pays to move data."""

    bytes_per_cycle: Rate
    start_cycles: Rate

    def cycles(self, nbytes: float, transfers: float = 1) -> float:
        return transfers * self.start_cycles + nbytes / self.bytes_per_cycle


class Routes(Record, frozen=True):
    to_l1: Route
    to_ub: Route
    to_l0a: Route
    to_l0b: Route
    to_bias: Route
    from_l0c: Route
    from_ub: Route
    within_ub: Route


class Cube(Record, frozen=True):
    """A step multiplies one fractal by another, and takes a cycle unless they hold f32."""

    start_cycles: Rate
    f32_step_cycles: Rate

    def cycles(self, steps: float, is_f32: bool, products: float = 1) -> float:
        return products * self.start_cycles + steps * (self.f32_step_cycles if is_f32 else 1)


class VectorUnit(Record, frozen=True):
    """An instruction repeats over `repeat_bytes` at a time. A barrier waits for the last to drain."""

    repeat_bytes: Count = 256
    start_cycles: Rate = 12
    drain_cycles: Rate = 16
    scalar_cycles: Rate = 8  # for one element that the scalar unit moves
    from_l0c: Route = Route(74.3, 20)  # only A5 has it, and this is the rate from L0C to L1 on A2


class Ascend(Machine, frozen=True, kw_only=True, tag="ascend"):
    generation: Literal["a2a3", "a5"]  # whose rules the instructions follow
    cores: Count
    launch_seconds: Rate
    buffers: Buffers
    cube: Cube
    routes: Routes
    vector: VectorUnit = VectorUnit()
