"""Which tile programs run an attention, and in what form."""

import dataclasses
from functools import partial

from msgspec.structs import replace

from tilewright.dtypes import DType
from tilewright.kernels import attention as programs
from tilewright.kernels.attention import MASK_ROWS, Form
from tilewright.kernels.stages import Link, stage, staged_planner
from tilewright.ops.attention import Attention, AttentionGradients
from tilewright.ops.op import Op
from tilewright.ops.tensor import Tensor, ceil_div
from tilewright.planning.backend import Planner
from tilewright.planning.tile_programs import blurred
from tilewright.sizes import is_open
from tilewright.tile.program import TileProgram

_MOST_PACKED_QUERIES = 32  # with more, one head fills half a tile by itself
_TYPICAL_BATCH, _TYPICAL_QUERIES, _TYPICAL_KEYS = 2, 384, 1024
_LATE_SCALES = 2.0**-20, 2.0**20


def _varies(mask: Tensor, axis: int) -> bool:
    return mask.shape[axis] > 1 and mask.strides[axis] != 0


def _packs(op: Attention) -> bool:
    _, heads, queries, _ = op.q.shape
    return queries <= _MOST_PACKED_QUERIES and (heads > op.k.shape[1] or queries == 1)


def _form(op: Attention, may_pack: bool, has_whole_tiles: bool, has_fma: bool) -> Form:
    seen, queries, mask = op.visibility, op.q.shape[2], op.visibility.mask
    is_packed = may_pack and _packs(op)
    is_moderate = _LATE_SCALES[0] < op.scale < _LATE_SCALES[1]
    sees_to_the_end = not seen.top_left and seen.right is not None and seen.right >= queries - 1
    return Form(
        left=seen.left,
        right=None if sees_to_the_end else seen.right,
        top_left=seen.top_left,
        keys=op.keys,
        has_whole_tiles=has_whole_tiles,
        is_packed=is_packed,
        scale=op.scale,
        softcap=op.softcap,
        scales_late=has_fma and is_moderate and op.softcap is None and not seen.is_additive,
        mask_has_rows=mask is not None and (_varies(mask, 2) or (is_packed and _varies(mask, 1))),
        is_additive=seen.is_additive,
    )


def _bounds(op: Attention, form: Form) -> tuple[list[TileProgram], dict[str, Tensor]]:
    """The stage that finds which keys a mask hides altogether, and its result as the others see it."""
    mask = op.visibility.mask
    if mask is None or not mask.size or not _varies(mask, 3) or (form.is_packed and _varies(mask, 1)):
        return [], {}
    distinct = mask.unbroadcast
    bounds = Tensor.dense(DType.i64, [*distinct.shape[:2], ceil_div(distinct.shape[2], MASK_ROWS), 2])
    stretched = bounds.broadcast([*mask.shape[:2], ceil_div(mask.shape[2], MASK_ROWS), 2])
    assert stretched is not None
    return [stage(programs.mask_bounds, {"mask": distinct, "bounds": bounds})], {"bounds": stretched}


def forward_stages(op: Attention, has_whole_tiles: bool = True, has_fma: bool = True) -> list[TileProgram]:
    form = _form(op, may_pack=True, has_whole_tiles=has_whole_tiles, has_fma=has_fma)
    before, bounds = _bounds(op, form)
    return [*before, stage(programs.attention, op.named | bounds, form=form)]


def backward_stages(op: AttentionGradients, has_whole_tiles: bool = True, has_fma: bool = True) -> list[TileProgram]:
    forward, form = op.forward, _form(op.forward, may_pack=False, has_whole_tiles=has_whole_tiles, has_fma=has_fma)
    before, bounds = _bounds(forward, form)
    shapes = {"tops": op.named["logsumexp"].shape, "means": forward.q.shape[:3]}
    statistics = {name: Tensor.dense(DType.f32, shape, pitch_multiple=4) for name, shape in shapes.items()}

    def named(*names: str) -> dict[str, Tensor]:
        return {name: op.named[name] for name in names} | statistics

    common = named("q", "k", "v", "d_out") | forward.visibility.tensors
    return [
        *before,
        stage(programs.row_statistics, named("out", "logsumexp", "d_out")),
        stage(programs.attention_dq, common | named("d_q") | bounds, form=form),
        stage(programs.attention_dkv, common | named("d_k", "d_v"), form=form),
    ]


def _blurred(tensor: Tensor) -> Tensor:
    return blurred(tensor, kept=(*tensor.shape[:2], *tensor.shape[3:]))


def _representative(op: Attention) -> Attention:
    """Neighbouring lengths share their choices."""
    if op.visibility.mask is not None or op.logsumexp is not None:
        return op
    return replace(op, q=_blurred(op.q), k=_blurred(op.k), v=_blurred(op.v), out=_blurred(op.out))


def _at_typical_lengths(op: Attention, given: Attention) -> Attention:
    """Where a tile costs only as much as it is filled, one kernel serves all lengths about as well as any."""
    batch, _, queries, _ = op.q.shape
    batch = _TYPICAL_BATCH if is_open(batch) else batch
    if is_open(queries):
        queries = _MOST_PACKED_QUERIES if _packs(op) else _TYPICAL_QUERIES
    keys = _TYPICAL_KEYS if is_open(op.keys) else op.keys

    def sized(tensor: Tensor, *lengths: int) -> Tensor:
        return _blurred(replace(tensor, shape=(batch, tensor.shape[1], *lengths, *tensor.shape[2 + len(lengths) :])))

    mask, logsumexp = given.visibility.mask, given.logsumexp
    q, out, k, v = sized(given.q, queries), sized(given.out, queries), sized(given.k, keys), sized(given.v, keys)
    seen = replace(given.visibility, mask=mask and sized(mask, queries, keys))
    return replace(given, q=q, k=k, v=v, out=out, visibility=seen, logsumexp=logsumexp and sized(logsumexp, queries))


def planners(
    tiles: Planner, link: Link | None = None, has_whole_tiles: bool = True, has_fma: bool = True
) -> dict[type[Op], Planner]:
    """For a machine whose planner of tile programs is `tiles`."""
    forward, backward = (
        partial(each, has_whole_tiles=has_whole_tiles, has_fma=has_fma) for each in (forward_stages, backward_stages)
    )
    attention = staged_planner(tiles, link, forward, _representative)
    return {
        Attention: attention if has_whole_tiles else dataclasses.replace(attention, typical=_at_typical_lengths),
        AttentionGradients: staged_planner(tiles, link, backward, lambda op: op),
    }
