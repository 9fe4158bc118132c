"""ONNX Runtime's operators for attention and rotary positions."""

from collections.abc import Sequence
from typing import Any

from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.frontends.onnx import layers
from tilewright.frontends.onnx.context import Context, operator
from tilewright.frontends.onnx.fusions import rows_of
from tilewright.frontends.onnx.quantized_fusions import matmul_to_float
from tilewright.graph import operators
from tilewright.graph.attention import fits
from tilewright.graph.nodes import AttentionNode
from tilewright.graph.operators import affine, counting
from tilewright.graph.views import View
from tilewright.scalar import functions
from tilewright.scalar.expr import Expr, apply
from tilewright.scalar.functions import less, select
from tilewright.sizes import maximum

_LOWEST = -3.4028234663852886e38


def _heads(c: Context, x: View, count: int) -> View:
    return c.g.reshape(x, (*x.shape[:2], count, x.shape[2] // count)).swap(1, 2) if x.rank == 3 else x


def _hidden_keys(c: Context, mask: View, batch: int, keys: int) -> View:
    """A mask of ones and zeros or, in one axis, where each row of keys ends and perhaps where it starts."""
    if mask.rank > 1:
        return c.g.map(functions.logical_not, mask.unsqueeze(*range(1, 5 - mask.rank)), dtype=DType.bool)
    if mask.shape[0] != batch and mask.shape[0] != 2 * batch:
        raise InputError(f"a mask of shape {mask.shape} is not supported; give one or two numbers for each sequence")
    ends = operators.along(mask.slice(0, 0, batch), 0, 4)
    starts = operators.along(mask.slice(0, batch, None), 0, 4) if mask.shape[0] != batch else 0

    def is_hidden(key: Expr, start: Expr, end: Expr) -> Expr:
        return apply("or", less(key, start), apply("at_most", end, key))

    return c.g.map(is_hidden, counting(keys), starts, ends, dtype=DType.bool)


def _attend(
    c: Context,
    q: View,
    k: View,
    v: View,
    scale: float,
    mask: View | None,
    bias: View | None,
    past: int | None,
    fill: float,
) -> View:
    """Over (batch, heads, length, width). The heads are joined in the result.

    It is causal if `past` is given, which is how many keys come before the first query's own.
    """
    g, (batch, _, queries, width), keys = c.g, q.shape, k.shape[2]
    scores = affine(g, affine(g, g.matmul(q, k.swap()), scale or int(width) ** -0.5, None), None, bias)
    if mask:
        hidden = _hidden_keys(c, mask, batch, keys)
        scores = g.map(lambda x, hidden: select(hidden, x + fill, x), scores, hidden, dtype=operators.wide(scores))
    if past is not None:
        rows = counting(queries).unsqueeze(1)
        if past + queries < keys:  # ONNX Runtime hides nothing from the last query
            rows = g.map(lambda row, last, keys: select(less(row, last), row, keys), rows, queries - 1, keys)

        def past_only(x: Expr, row: Expr, key: Expr, past: Expr) -> Expr:
            return select(less(row + past, key), _LOWEST, x)

        scores = g.map(past_only, scores, rows, counting(keys), past, dtype=operators.wide(scores))
    mixed = g.matmul(operators.softmax(g, scores, [-1], v.dtype), v)
    return g.reshape(mixed.swap(1, 2), (batch, queries, v.shape[1] * v.shape[3]))


def _self_attention(
    c: Context,
    joined: View,
    mask: View | None,
    past: View | None,
    scores_bias: View | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -1e4,
) -> list[View]:
    """Queries, keys and values lie side by side in `joined`."""
    first, second, _ = qkv_hidden_sizes or [joined.shape[2] // 3] * 3
    bounds = (0, first), (first, first + second), (first + second, None)
    q, k, v = (_heads(c, joined.slice(2, *each), num_heads) for each in bounds)
    if past:
        k, v = (c.g.concat([past.select(0, which), new], 2) for which, new in enumerate((k, v)))
    earlier = k.shape[2] - q.shape[2] if unidirectional else None
    result = _attend(c, q, k, v, scale, mask, scores_bias, earlier, mask_filter_value)
    return [result, c.g.concat([k.unsqueeze(0), v.unsqueeze(0)], 0)] if c.outputs > 1 else [result]


@operator("com.microsoft.Attention", only={"do_rotary": 0, "past_present_share_buffer": 0, "rotary_embedding_dim": 0})
def _attention(
    c: Context,
    x: View,
    weights: View,
    bias: View | None = None,
    mask: View | None = None,
    past: View | None = None,
    scores_bias: View | None = None,
    **attributes: Any,
) -> list[View]:
    joined = affine(c.g, layers.matmul(c, x, weights), None, bias)
    return _self_attention(c, joined, mask, past, scores_bias, **attributes)


@operator("com.microsoft.QAttention", only={"do_rotary": 0, "past_present_share_buffer": 0})
def _quantized_attention(
    c: Context,
    x: View,
    weights: View,
    bias: View,
    x_scale: View,
    weights_scale: View,
    mask: View | None = None,
    x_zero: View | None = None,
    weights_zero: View | None = None,
    past: View | None = None,
    **attributes: Any,
) -> list[View]:
    joined = matmul_to_float(c, x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    return _self_attention(c, joined, mask, past, None, **attributes)


@operator("com.microsoft.MultiHeadAttention")
def _multi_head_attention(
    c: Context,
    q: View,
    k: View | None = None,
    v: View | None = None,
    bias: View | None = None,
    mask: View | None = None,
    scores_bias: View | None = None,
    past_keys: View | None = None,
    past_values: View | None = None,
    *,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -1e4,
) -> list[View]:
    if not v:  # packed as (batch, length, heads, 2 or 3, width)
        parts = [(k or q).select(3, which).swap(1, 2) for which in range((k or q).shape[3])]
        q, k, v = [q, *parts][-3:]
    assert k is not None
    given, start = list[View](), 0
    for x in (q, k, v):
        heads = _heads(c, x, num_heads)
        stop = start + heads.shape[1] * heads.shape[3]
        is_projected = x.rank == 4 and x is not q and len(given) and q.rank == 3
        own = None if is_projected or not bias else c.g.reshape(bias.slice(0, start, stop), (num_heads, 1, -1))
        given.append(affine(c.g, heads, None, own))
        start = stop
    q, k, v = given
    if past_keys and past_values:
        k, v = c.g.concat([past_keys, k], 2), c.g.concat([past_values, v], 2)
    earlier = k.shape[2] - given[1].shape[2] if unidirectional else None
    return [_attend(c, q, k, v, scale, mask, scores_bias, earlier, mask_filter_value), k, v]


def _rotated(c: Context, x: View, cos: View, sin: View, interleaved: int) -> View:
    """The first pairs of each head turn by the angles, which broadcast against them."""
    g, half = c.g, cos.shape[-1]
    first, second = ((0, 2 * half, 2), (1, 2 * half, 2)) if interleaved else ((0, half), (half, 2 * half))
    parts = x.slice(-1, *first), x.slice(-1, *second), cos, sin
    turned = [
        g.map(lambda a, b, cos, sin: a * cos - b * sin, *parts),
        g.map(lambda a, b, cos, sin: b * cos + a * sin, *parts),
    ]
    if interleaved:
        turned = [g.reshape(g.concat([each.unsqueeze(-1) for each in turned], -1), (*x.shape[:-1], 2 * half))]
    return g.concat([*turned, x.slice(-1, 2 * half, None)], -1)


@operator("com.microsoft.RotaryEmbedding", only={"is_packed_batching": 0, "scale": 1})
def _rotary(
    c: Context,
    x: View,
    positions: View,
    cos: View,
    sin: View,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> View:
    heads = _heads(c, x, num_heads or x.shape[-1] // (2 * cos.shape[1]))
    if positions.rank < 2:  # where the sequence starts
        positions = c.g.map(Expr.__add__, counting(heads.shape[2]), positions).unsqueeze(0)
    tables = (table.slice(1, 0, rotary_embedding_dim // 2 or None) for table in (cos, sin))
    cos, sin = (rows_of(c, table, positions).unsqueeze(1) for table in tables)
    result = _rotated(c, heads, cos, sin, interleaved)
    return result if x.rank == 4 else c.g.reshape(result.swap(1, 2), x.shape)


def _appended(c: Context, past: View | None, new: View, starts: View, capacity: int) -> View:
    """A cache of so many rows: each sequence's past up to its start, its new rows, and then zeros."""
    g, shape = c.g, (*new.shape[:2], capacity, new.shape[3])
    rows = counting(capacity).unsqueeze(1)
    own_rows = g.map(Expr.__sub__, rows, starts)

    def looked_up(table: View, indices: View) -> View:
        return g.lookup(table.swap().unsqueeze(2).broadcast((*shape, table.shape[2])), [indices])

    def pick(row: Expr, count: Expr, old: Expr, fresh: Expr) -> Expr:
        return select(less(row, 0), old, select(less(row, count), fresh, 0))

    old = looked_up(past, rows) if past and past.size else 0.0
    return g.map(pick, own_rows, new.shape[2], old, looked_up(new, own_rows), dtype=new.dtype)


@operator(
    "com.microsoft.GroupQueryAttention",
    only={"causal": 1, "smooth_softmax": 0, "qk_output": 0, "sliding_window_cache": 0}
    | {"k_quant_type": "NONE", "v_quant_type": "NONE"},
)
def _group_query_attention(
    c: Context,
    q: View,
    k: View | None,
    v: View | None,
    past_keys: View | None,
    past_values: View | None,
    last_keys: View,
    longest: View,
    cos: View | None = None,
    sin: View | None = None,
    positions: View | None = None,
    bias: View | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> list[View]:
    """A call with no past may have padded sequences. In any other, the new rows end at each sequence's last key."""
    g, (batch, queries, _), (total,) = c.g, q.shape, c.integers(longest)
    if k and v:
        q, k, v = _heads(c, q, num_heads), _heads(c, k, kv_num_heads), _heads(c, v, kv_num_heads)
    else:
        packed, ends = _heads(c, q, num_heads + 2 * kv_num_heads), (num_heads, num_heads + kv_num_heads)
        q, k, v = packed.slice(1, 0, ends[0]), packed.slice(1, *ends), packed.slice(1, ends[1], None)
    if not fits(q, k, v) or q.shape[2:] != k.shape[2:] or num_heads % kv_num_heads or total < queries:
        raise InputError(f"{q.dtype} queries of shape {q.shape} cannot attend to keys of {k.shape}, {total} in all")
    is_first = total == queries
    last_keys = operators.checked(g, g.reshape(last_keys, [batch]), total, from_end=False)
    lengths = g.map(Expr.__add__, last_keys, 1)
    starts = operators.along(g.map(lambda length, new: apply("max", length - new, 0), lengths, queries), 0, 4)
    if do_rotary and cos and sin:
        first = starts.without([2, 3]) if not positions else positions.slice(0, 0, 1).slice(1, 0, 1)
        positions = positions if positions and not is_first else g.map(Expr.__add__, counting(queries), first)
        cos, sin = (rows_of(c, table, positions).unsqueeze(1) for table in (cos, sin))
        q, k = (_rotated(c, each, cos, sin, rotary_interleaved) for each in (q, k))
    capacity = maximum(total, past_keys.shape[2]) if past_keys else total
    caches = [_appended(c, *each, starts, capacity) for each in ((past_keys, k), (past_values, v))]
    if not is_first:
        k, v = (cache.with_axes([*cache.axes[:2], (total, cache.strides[2]), cache.axes[3]]) for cache in caches)
    out, mask = g.new(q.dtype, q.shape, (0, 2, 1, 3)), bias and bias.broadcast((*q.shape[:3], total))
    seen = True, None if is_first else lengths, local_window_size - 1 if local_window_size > 0 else None
    g.append(AttentionNode(g.name, q, k, v, out, mask, scale or int(q.shape[3]) ** -0.5, *seen, softcap or None))
    return [g.reshape(out.swap(1, 2), (batch, queries, num_heads * q.shape[3])), *caches]
