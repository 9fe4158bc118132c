"""Which tile programs run an attention, and in what form."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from tilewright.dtypes import DType
from tilewright.kernels import attention as programs
from tilewright.kernels import masks
from tilewright.kernels.attention import Form
from tilewright.kernels.stages import Link, stage, staged_planner
from tilewright.ops.attention import Attention, AttentionGradients
from tilewright.ops.op import Op
from tilewright.ops.tensor import Tensor, ceil_div
from tilewright.planning.backend import Planner
from tilewright.planning.tile_programs import blurred
from tilewright.sizes import is_open
from tilewright.tile.program import TileProgram

_MOST_PACKED_QUERIES = 32  # with more, one head fills half a tile by itself
_LATE_SCALES = 2.0**-20, 2.0**20
_ONE_TILE = 64  # keys, among which nothing can be skipped


class Abilities(NamedTuple):
    """A machine's."""

    has_whole_tiles: bool = True  # it computes past a tile's edge, and has to mask that
    has_fma: bool = True
    skips_holes: bool = False
    has_wide_tiles: bool = False


class _Buckets(NamedTuple):
    """Where those of open sizes end."""

    batches: Sequence[int]
    queries: Sequence[int]
    keys: Sequence[int]
    heeds_mask_pitch: bool = True


_FEW_BUCKETS = _Buckets((3, 16), (64, 128, 512, 2048), (64, 128, 512, 2048, 8192))
_ONE_BUCKET = _Buckets([2], [384], [1024], False)  # where a tile costs only as much as it is filled


class _Survey(NamedTuple):
    """The stages that find what a mask hides, and their result as the others see it."""

    stages: list[TileProgram]
    tensors: dict[str, Tensor]


def _varies(mask: Tensor, axis: int) -> bool:
    return mask.shape[axis] > 1 and mask.strides[axis] != 0


def _packs(op: Attention) -> bool:
    _, heads, queries, _ = op.q.shape
    return queries <= _MOST_PACKED_QUERIES and (heads > op.k.shape[1] or queries == 1)


def _form(op: Attention, may_pack: bool, machine: Abilities) -> Form:
    seen, queries, mask = op.visibility, op.q.shape[2], op.visibility.mask
    is_packed = may_pack and _packs(op)
    mask_has_heads = is_packed and mask is not None and _varies(mask, 1)
    is_moderate = _LATE_SCALES[0] < op.scale < _LATE_SCALES[1]
    sees_to_the_end = not seen.top_left and seen.right is not None and seen.right >= queries - 1
    return Form(
        left=seen.left,
        right=None if sees_to_the_end else seen.right,
        top_left=seen.top_left,
        keys=op.keys,
        has_whole_tiles=machine.has_whole_tiles,
        has_wide_tiles=machine.has_wide_tiles,
        is_packed=is_packed,
        scale=op.scale,
        softcap=op.softcap,
        scales_late=machine.has_fma and is_moderate and op.softcap is None and not seen.is_additive,
        mask_has_rows=mask is not None and (_varies(mask, 2) or mask_has_heads),
        mask_has_heads=mask_has_heads,
        is_additive=seen.is_additive,
    )


def _stretched(tensor: Tensor, *extents: int) -> Tensor:
    stretched = tensor.broadcast([*extents, *tensor.shape[len(extents) :]])
    assert stretched is not None
    return stretched


def _distinct(mask: Tensor) -> Tensor:
    """Without the rows that repeat others."""
    return _stretched(mask.unbroadcast, *mask.unbroadcast.shape[:3], mask.shape[3])


def _bounds(mask: Tensor, halves: int) -> _Survey:
    *matrices, rows, _ = (distinct := _distinct(mask)).shape
    bounds = Tensor.dense(DType.i64, [*matrices, ceil_div(rows, masks.BOUNDED_ROWS), 2 * halves])
    finding = stage(masks.mask_bounds, {"mask": distinct, "bounds": bounds})
    return _Survey([finding], {"bounds": _stretched(bounds, *mask.shape[:2])})


def _runs(mask: Tensor, names: Sequence[str]) -> _Survey:
    *matrices, rows, keys = (distinct := _distinct(mask)).shape
    blocks = Tensor.dense(DType.i32, [*matrices, ceil_div(rows, masks.BLOCK), ceil_div(keys, masks.BLOCK)])
    survey = _Survey([stage(masks.mask_blocks, {"mask": distinct, "blocks": blocks})], {})
    for name in names:
        view = blocks
        if name == "query_runs":
            view = _stretched(blocks, *matrices, ceil_div(mask.shape[2], masks.BLOCK)).permuted(0, 1, 3, 2)
        runs = Tensor.dense(DType.i32, [*view.shape[:3], view.shape[3] + 1, len(masks.COLUMNS)])
        finding = stage(masks.mask_runs, {"blocks": view, "runs": runs})
        survey.stages.append(replace(finding, names=("blocks", name)))
        survey.tensors[name] = _stretched(runs, *mask.shape[:2])
    return survey


def _survey(op: Attention, machine: Abilities, is_backward: bool = False) -> _Survey:
    mask, survey = op.visibility.mask, _Survey([], {})
    if mask is None or not mask.size or not (_varies(mask, 2) or _varies(mask, 3)):
        return survey
    runs = ["key_runs"] if machine.skips_holes and op.keys > masks.SHORT else []
    is_one_tile = not is_open(op.keys) and op.keys <= _ONE_TILE
    if not runs and not is_one_tile and op.visibility.bounds is None:
        survey = _bounds(mask, masks.count_halves(op.keys) if machine.skips_holes else 1)
    if is_backward and machine.skips_holes and max(mask.shape[2:]) > masks.BLOCK:
        runs.append("query_runs")
    if runs:
        found = _runs(mask, runs)
        survey = _Survey(survey.stages + found.stages, survey.tensors | found.tensors)
    return survey


def forward_stages(op: Attention, machine: Abilities) -> list[TileProgram]:
    form = _form(op, may_pack=True, machine=machine)
    survey = _survey(op, machine)
    return [*survey.stages, stage(programs.attention, op.named | survey.tensors, form=form)]


def backward_stages(op: AttentionGradients, machine: Abilities) -> list[TileProgram]:
    forward, form = op.forward, _form(op.forward, may_pack=False, machine=machine)
    survey = _survey(forward, machine, is_backward=True)
    shapes = {"tops": op.named["logsumexp"].shape, "means": forward.q.shape[:3]}
    statistics = {name: Tensor.dense(DType.f32, shape, pitch_multiple=4) for name, shape in shapes.items()}

    def named(*names: str) -> dict[str, Tensor]:
        return {name: op.named[name] for name in names} | statistics

    common = named("q", "k", "v", "d_out") | forward.visibility.tensors | survey.tensors
    return [
        *survey.stages,
        stage(programs.row_statistics, named("out", "logsumexp", "d_out")),
        stage(programs.attention_dq, common | named("d_q"), form=form),
        stage(programs.attention_dkv, common | named("d_k", "d_v"), form=form),
    ]


def _blurred(tensor: Tensor) -> Tensor:
    return blurred(tensor, kept=(*tensor.shape[:2], *tensor.shape[3:]))


def _representative(op: Attention) -> Attention:
    """Neighbouring lengths share their choices."""
    if op.visibility.mask is not None or op.logsumexp is not None or op.out_scale is not None:
        return op
    return replace(op, q=_blurred(op.q), k=_blurred(op.k), v=_blurred(op.v), out=_blurred(op.out))


def _resized(op: Attention, batch: int, queries: int, keys: int) -> Attention:
    def sized(tensor: Tensor, *lengths: int) -> Tensor:
        return _blurred(replace(tensor, shape=(batch, tensor.shape[1], *lengths, *tensor.shape[2 + len(lengths) :])))

    mask = op.visibility.mask
    q, out, k, v = sized(op.q, queries), sized(op.out, queries), sized(op.k, keys), sized(op.v, keys)
    groups = ceil_div(queries, masks.BOUNDED_ROWS) if mask and _varies(mask, 2) else 1
    bounds = op.visibility.bounds and sized(op.visibility.bounds, groups)
    seen = replace(op.visibility, mask=mask and sized(mask, queries, keys), bounds=bounds)
    logsumexp, out_scale = (each and sized(each, queries) for each in (op.logsumexp, op.out_scale))
    return replace(op, q=q, k=k, v=v, out=out, visibility=seen, logsumexp=logsumexp, out_scale=out_scale)


def _bucket(extent: int, ends: Sequence[int]) -> int:
    """The first of the `ends` that an open extent does not pass, or the last."""
    return next((end for end in ends[:-1] if extent <= end), ends[-1]) if is_open(extent) else extent


def _typical(buckets: _Buckets, op: Attention, given: Attention) -> Attention:
    batch, _, queries, _ = op.q.shape
    queries = _bucket(queries, [_MOST_PACKED_QUERIES] if _packs(op) else buckets.queries)
    if not buckets.heeds_mask_pitch and (mask := given.visibility.mask):
        strides = tuple(stride if stride in (0, 1) else buckets.keys[0] for stride in mask.strides)
        given = replace(given, visibility=replace(given.visibility, mask=replace(mask, strides=strides)))
    return _resized(given, _bucket(batch, buckets.batches), queries, _bucket(op.keys, buckets.keys))


def planners(tiles: Planner, abilities: Abilities, link: Link | None = None) -> dict[type[Op], Planner]:
    """For a machine whose planner of tile programs is `tiles`."""
    attention = staged_planner(tiles, link, partial(forward_stages, machine=abilities), _representative)
    buckets = _FEW_BUCKETS if abilities.has_whole_tiles else _ONE_BUCKET
    attention = dataclasses.replace(attention, typical=partial(_typical, buckets))
    gradients = staged_planner(tiles, link, partial(backward_stages, machine=abilities), lambda op: op)
    return {Attention: attention, AttentionGradients: gradients}
