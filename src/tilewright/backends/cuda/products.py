"""Products that are narrow, scaled in blocks, shared among experts or gated, on Hopper's wgmma kernel."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import exp
from statistics import fmean
from typing import Any, TypeAlias, TypeGuard

from msgspec.structs import replace

from tilewright.backends.cuda import contractions, invariance
from tilewright.backends.cuda.choices import GpuChoices, WgmmaChoices
from tilewright.backends.cuda.gemm import product
from tilewright.backends.cuda.hopper import candidates as hopper
from tilewright.backends.cuda.hopper.block import ATOM_ROWS
from tilewright.backends.cuda.hopper.schedule import HopperSchedule
from tilewright.backends.cuda.hopper.variant import Whole
from tilewright.backends.cuda.launch import Launch, LaunchSchedule
from tilewright.backends.cuda.output import Output
from tilewright.dtypes import BYTES, DType
from tilewright.errors import PlanError
from tilewright.hardware.machine import Gpu
from tilewright.ops.extended_matmul import ExtendedMatmul
from tilewright.ops.gated_matmul import GatedMatmul
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import Tensor, round_up
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import Facade, Price, require
from tilewright.sizes import example

Product: TypeAlias = Matmul | Whole
_HALVES = DType.bf16, DType.f16
_MOST_EXPERTS = 1024
_POPULARITIES = 0.42, 0.71, 0.99, 1.27, 1.61  # of equal shares of the experts. No tile divides them all


def _matmul(op: Product) -> Matmul:
    return op if isinstance(op, Matmul) else op.matmul


def _has_operands(op: Matmul) -> bool:
    a, b = op.a.dtype, op.b.dtype
    if coding := op.b.coding:
        return a in _HALVES and coding.suits_wgmma(op.extents[3])
    return (a in BYTES and b in BYTES) or (a is b and a in (*_HALVES, DType.e4m3))


def _has_epilogue(op: Product) -> bool:
    if isinstance(op, Matmul) or not op.out_scale:
        return _matmul(op).has_real_epilogue
    return op.matmul.before_quantizing().has_real_epilogue and Output.of(op.matmul).run >= 8  # codes go eight at a time


def _is_routed(op: Product) -> TypeGuard[Whole]:
    return not isinstance(op, Matmul) and op.offsets is not None


@lru_cache(16)
def runs(op: Product, machine: Gpu) -> bool:
    """Whatever does not is left to a tile program or, if it is gated, to two launches."""
    matmul = _matmul(op)
    if machine.capability != 90 or matmul.precision or not (_has_operands(matmul) and _has_epilogue(op)):
        return False
    if isinstance(op, GatedMatmul) and (op.gate.b != op.up.b or product(matmul, k_major=(True, True)).b.copy):
        return False
    if isinstance(op, ExtendedMatmul) and op.is_scaled:
        are_f32 = all(scale.dtype is DType.f32 for scale in (op.a_scale, op.b_scale) if scale)
        if not (are_f32 and matmul.dtype.itemsize == 1 and matmul.out.dtype is not DType.i32):
            return False
    if _is_routed(op) and (matmul.extents[0] > _MOST_EXPERTS or matmul.out.strides[2] == 1):
        return False
    return matmul.extents[3] > 0


def _evenly_routed(op: Whole, popularity: float) -> Whole:
    """The batch of products that it would be if all the experts that get any tokens were so popular."""
    experts, m, _, _ = map(example, op.matmul.extents)
    busy = max(1, round(experts * (1 - exp(-m / experts))))
    rows = max(1, min(m, round(popularity * m / busy)))

    def batched(tensor: Tensor) -> Tensor:
        outer, (_, stride), (_, pitch), columns = tensor.axes
        return tensor.with_axes([outer, (busy, stride or rows * pitch), (rows, pitch), columns])

    def batch(matmul: Matmul) -> Matmul:
        a, b, *results = matmul.tensors
        out, *sides = map(batched, results)
        epilogue, b = replace(matmul.epilogue, tensors=tuple(sides)), replace(b, shape=(1, busy, *b.shape[2:]))
        return Matmul(batched(a), b, out, epilogue)

    if isinstance(op, GatedMatmul):
        return GatedMatmul(batch(op.gate), batch(op.up))
    return replace(op, matmul=batch(op.matmul), offsets=None)


@dataclass(frozen=True)
class WholeSchedule(Facade[Whole, Gpu, WgmmaChoices], LaunchSchedule[Whole, WgmmaChoices]):
    inner: HopperSchedule  # of its matmul

    @cached_property
    def price(self) -> Price:
        op = self.problem
        if not op.offsets:
            return self.inner.price
        batches = (_evenly_routed(op, popularity) for popularity in _POPULARITIES)
        prices = [HopperSchedule(each.matmul, self.machine, self.choices, each).price for each in batches]
        limits = {name: fmean(price.limits.get(name, 0) for price in prices) for name in prices[0].limits}
        return Price(fmean(price.seconds for price in prices), limits)

    def launches(self) -> list[Launch]:
        return self.inner.launches()


def _check(op: Product, machine: Gpu) -> None:
    contractions.check_extents(_matmul(op))
    require(runs(op, machine), f"{machine.name} has no kernel for {op}")


def _suits_experts(c: WgmmaChoices, busiest: Matmul) -> bool:
    """A cluster along the tokens would round each expert's up further, and a low tile reads too much from L2."""
    is_low = c.block_m == ATOM_ROWS and min(busiest.extents[1:3]) > ATOM_ROWS
    return c.split_k == c.shards == (c.group_n if c.swap else c.group_m) == 1 and not (c.stream_k or is_low)


def _candidates(op: Product, machine: Gpu) -> Iterator[WgmmaChoices]:
    _check(op, machine)
    if _is_routed(op):
        busiest = _evenly_routed(op, _POPULARITIES[-1]).matmul
        return (c for c in hopper.candidates(busiest, machine, op) if _suits_experts(c, busiest))
    return hopper.candidates(_matmul(op), machine, None if isinstance(op, Matmul) else op)


def _schedule(op: Product, machine: Gpu, choices: GpuChoices) -> LaunchSchedule[Any, Any]:
    matmul = _matmul(op)
    _check(op, machine)
    if not isinstance(choices, WgmmaChoices):
        raise PlanError(f"only the wgmma kernel runs {op}")
    if choices.batch_invariant:
        invariance.check(matmul, machine, choices)
    if isinstance(op, Matmul):
        return HopperSchedule(op, machine, choices)
    return WholeSchedule(op, machine, choices, HopperSchedule(matmul, machine, choices, op))


def _representative(op: Product) -> Product:
    """Experts share their rows unevenly anyway, so four sizes between two powers of two are enough."""
    m = contractions.representative(_matmul(op)).extents[1]
    if _is_routed(op):
        m = round_up(m, 1 << max(m.bit_length() - 3, 0))
    return op.with_rows(m)


PLANNER = Planner(_candidates, _schedule, _representative, contractions.PLANNER.spelling, has_waves=True)
