"""Which tile program runs a product, and how it sees the op's tensors."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TypeAlias

from tilewright.dtypes import DType
from tilewright.kernels import products
from tilewright.kernels.stages import Link, StagedSchedule, staged_planner
from tilewright.ops.coding import PANEL, Coding
from tilewright.ops.extended_matmul import ExtendedMatmul
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import Tensor, ceil_div
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import Price, require
from tilewright.tile.lang.binding import Binding
from tilewright.tile.program import TileProgram

AnyMatmul: TypeAlias = Matmul | ExtendedMatmul
_Located: TypeAlias = tuple[Tensor, int, int]  # a tensor, its slot, and the bytes past that slot's address
_CODE_TYPES = {"int8": DType.i8, "int4": DType.u8, "fp8": DType.e4m3, "mxfp4": DType.u8}


def _extended(op: AnyMatmul) -> ExtendedMatmul:
    return op if isinstance(op, ExtendedMatmul) else ExtendedMatmul(op)


def _coded_parts(b: Tensor, coding: Coding) -> dict[str, _Located]:
    (_, experts, n, k), size = b.shape, coding.group_bytes
    groups = ceil_div(k, coding.group)
    shape = experts if b.strides[1] else 1, ceil_div(n, PANEL), groups
    strides = coding.nbytes(n, k), groups * size, size
    rows = ceil_div(coding.group, coding.steps_in_byte)
    codes = Tensor(_CODE_TYPES[coding.format], (*shape, rows, PANEL), (*strides, PANEL, 1))
    header = Tensor(DType.f32, (*shape, PANEL), (*(stride // 4 for stride in strides), 1))
    parts = {"b": (codes, 1, coding.header_bytes), "scales": (header, 1, 0)}
    return parts | ({"zeros": (header, 1, 4 * PANEL)} if coding.has_zeros else {})


def _located(op: ExtendedMatmul) -> dict[str, _Located]:
    b, sides = op.matmul.b, (f"side{index}" for index in range(len(op.matmul.epilogue.tensors)))
    names = "a", "b", "out", *sides, *op.extras
    located = {name: (tensor, slot, 0) for slot, (name, tensor) in enumerate(zip(names, op.tensors, strict=True))}
    return located | (_coded_parts(b, b.coding) if b.coding else {})


def _factors(op: Matmul) -> DType:
    """The narrowest type that tensor cores multiply, and that holds both operands."""
    wide = {tensor.dtype for tensor in (op.a, op.b) if tensor.dtype.itemsize > 1 and not tensor.coding}
    return DType.f32 if len(wide) > 1 else next(iter(wide), DType.f16)


def _stages(given: AnyMatmul) -> list[TileProgram]:
    op = _extended(given)
    matmul, tensors = op.matmul, {name: tensor for name, (tensor, _, _) in _located(op).items()}
    require(DType.f64 not in {tensor.dtype for tensor in op.tensors}, f"{op} cannot have f64 here; convert it to f32")
    require(matmul.precision is None, f"precision={matmul.precision!r} does not apply to {op}; leave it out")
    require(not (op.out_scale and matmul.b.coding), f"a tile of {op} would be narrower than a block")
    typed = matmul.before_quantizing() if op.out_scale else matmul
    require(not (reason := typed.why_not_typed()), str(reason))
    form = products.Form(_factors(matmul), matmul.epilogue.expr, matmul.b.coding, op.columns_in_a_block)
    scalars = tuple((f"scalar{index}", DType.f32) for index in range(op.scalars))
    function = products.experts if op.offsets else products.product
    return [Binding(function, tuple(tensors), scalars, (("form", form),)).trace(tuple(tensors.values()))]


@lru_cache(16)
def _with_mean_rows(op: ExtendedMatmul) -> TileProgram:
    experts, m, _, _ = op.matmul.extents
    return _stages(op.with_rows(ceil_div(m, experts)))[0]


@dataclass(frozen=True)
class _ProductSchedule(StagedSchedule):
    @cached_property
    def price(self) -> Price:
        """As if experts shared the rows evenly. The program's own price would give them all to each."""
        (schedule,), op = self.schedules, _extended(self.problem)
        price: Price = (replace(schedule, problem=_with_mean_rows(op)) if op.offsets else schedule).price
        return price

    @cached_property
    def given(self) -> dict[str, tuple[int, int]]:
        return {name: (slot, offset) for name, (_, slot, offset) in _located(_extended(self.problem)).items()}


def planner(tiles: Planner, link: Link) -> Planner:
    """Of both kinds of matmul, for a machine whose planner of tile programs is `tiles`."""
    return staged_planner(tiles, link, _stages, lambda op: op, _ProductSchedule)
