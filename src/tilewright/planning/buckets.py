"""Buckets of sizes. All the sizes in one share the choices that are best for a typical member."""

from collections.abc import Callable, Mapping
from functools import lru_cache

from msgspec.structs import replace

from tilewright.errors import PlanError
from tilewright.hardware.machine import Machine
from tilewright.ops.attention import Attention
from tilewright.ops.extended_matmul import ExtendedMatmul
from tilewright.ops.gated_matmul import GatedMatmul
from tilewright.ops.matmul import Matmul
from tilewright.ops.op import Op, outputs_of
from tilewright.ops.sweep import Sweep, SweepGroup
from tilewright.ops.tensor import Tensor
from tilewright.planning.backend import Backend, Planner, planner_of
from tilewright.planning.schedule import AnySchedule
from tilewright.planning.search import decide
from tilewright.sizes import is_open

_BY_ROWS = Matmul, ExtendedMatmul, GatedMatmul
_FEW_ROWS, _TILE_ROWS = 4, 64
_BATCHES = (2, 4, 16, 64)  # where each bucket starts
_ELEMENTS = tuple(1 << bits for bits in range(10, 21, 2))


def _power_of_two(extent: int) -> int:
    return 1 << (extent - 1).bit_length() if is_open(extent) else extent


def _rows(extent: int) -> int:
    """Midway between two powers of two, which the usual heights of tiles divide."""
    if not is_open(extent):
        return extent
    return _FEW_ROWS if extent <= _FEW_ROWS else _power_of_two(extent) // 4 * 3


def _narrow_rows(extent: int) -> int:
    """The end of one of eight buckets between two powers of two."""
    top = max(1 << (extent - 1).bit_length(), _FEW_ROWS)
    step = min(top, max(top // 16, _TILE_ROWS))
    return next(end for end in range(step, top + 1, step) if extent <= end)


def has_narrow_buckets(planner: Planner, op: Op) -> bool:
    if not isinstance(op, _BY_ROWS):
        return False
    matmul = op if isinstance(op, Matmul) else op.matmul
    is_routed = not isinstance(op, Matmul) and op.offsets is not None  # so its waves are not known
    return planner.has_waves and not is_routed and is_open(op.extents[1]) and not is_open(matmul.b.shape)


def _batch(extent: int) -> int:
    """The least of its bucket, so that no choice counts on more matrices than there are."""
    return max((start for start in _BATCHES if start <= extent), default=1) if is_open(extent) else extent


def _typical(planner: Planner, op: Op, given: Op) -> Op:
    """Guards are left that keep `op` within the bucket."""
    if planner.typical:
        return planner.typical(op, given)
    if isinstance(op, _BY_ROWS) and isinstance(given, _BY_ROWS) and has_narrow_buckets(planner, op):
        return given.with_rows(_narrow_rows(op.extents[1]))
    if not isinstance(op, Matmul) or not isinstance(given, Matmul):
        for part in op.parts if isinstance(op, SweepGroup) else [op]:
            elements = part.size if isinstance(part, Sweep) else outputs_of(part)[0].size
            _ = _power_of_two(elements) if op.flops else sum(elements >= start for start in _ELEMENTS)
        if isinstance(op, Attention):
            _power_of_two(op.keys)
        return given
    *batch, m, n = op.out.shape
    if is_open(m) and not is_open(op.b.shape) and m <= _TILE_ROWS and m == given.extents[1]:
        return given  # a last tile's spare rows would be a large share of so few
    outer, inner, m, n, k = *map(_batch, batch), _rows(m), _power_of_two(n), _power_of_two(op.a.shape[3])

    def sized(tensor: Tensor, rows: int, columns: int) -> Tensor:
        return replace(tensor, shape=(outer, inner, rows, columns))

    out, *sides = (sized(tensor, m, n) for tensor in given.tensors[2:])
    epilogue = replace(given.epilogue, tensors=tuple(sides))
    return replace(given, a=sized(given.a, m, k), b=sized(given.b, n, k), out=out, epilogue=epilogue)


def _search(planner: Planner, op: Op, machine: Machine, overrides: tuple[tuple[str, object], ...]) -> AnySchedule:
    return decide(planner, op, machine, dict(overrides)).schedule


_searched: Callable[..., AnySchedule] = lru_cache(4096)(_search)  # layers repeat, within a model and between its sizes


def bucket_schedule(
    backend: Backend, op: Op, given: Op, machine: Machine, overrides: Mapping[str, object]
) -> AnySchedule:
    """`given` is `op` at the sizes of one call, or `op` itself if it has no open ones."""
    planner, pinned = planner_of(backend, op, machine), tuple(overrides.items())
    if given is op:
        return _searched(planner, op, machine, pinned)
    try:
        typical = _searched(planner, _typical(planner, op, given), machine, pinned)
        return planner.schedule(op, machine, typical.choices if pinned else planner.stretched(typical, op))
    except PlanError:
        return planner.schedule(op, machine, _searched(planner, given, machine, pinned).choices)
