"""The fused operators that ONNX Runtime's optimisers write. They are taken apart, for our own passes to fuse."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.frontends.onnx import layers
from tilewright.frontends.onnx.context import OPERATORS, Context, operator
from tilewright.graph import operators
from tilewright.graph.builder import full
from tilewright.graph.operators import affine, counting
from tilewright.graph.views import View
from tilewright.scalar import functions
from tilewright.scalar.expr import Expr, apply
from tilewright.scalar.functions import less, select


def _gelu(approximate: str, c: Context, x: View, bias: View | None = None) -> View:
    return c.g.map(partial(functions.gelu, approximate=approximate), affine(c.g, x, None, bias))


operator("com.microsoft.Gelu", "com.microsoft.BiasGelu")(partial(_gelu, "none"))
operator("com.microsoft.FastGelu")(partial(_gelu, "tanh"))


@operator("com.microsoft.QuickGelu")
def _quick_gelu(c: Context, x: View, alpha: float = 1.702) -> View:
    return c.g.map(lambda x: x * apply("sigmoid", x * alpha), x)


@operator("com.microsoft.BiasAdd")
def _bias_add(c: Context, x: View, bias: View, skip: View) -> View:
    return c.g.map(lambda x, bias, skip: x + bias + skip, x, bias, skip)


@operator("com.microsoft.BiasSplitGelu")
def _bias_split_gelu(c: Context, x: View, bias: View) -> View:
    x, half = affine(c.g, x, None, bias), x.shape[-1] // 2
    return c.g.map(lambda x, gate: x * functions.gelu(gate, "none"), x.slice(-1, 0, half), x.slice(-1, half, None))


@operator("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def _fused_matmul(
    c: Context,
    a: View,
    b: View,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> View:
    def arranged(x: View, moves_first_axis: int, transposes: int) -> View:
        x = x.permute([*range(1, x.rank - 1), 0, x.rank - 1]) if moves_first_axis else x
        return x.swap() if transposes and x.rank > 1 else x

    product = layers.matmul(c, arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return affine(c.g, product, None if alpha == 1 else alpha, None)


def _activated(c: Context, x: View, activation: str, parameters: Sequence[Any]) -> View:
    if activation not in OPERATORS:
        raise InputError(f"the activation {activation!r} is not supported")
    result = OPERATORS[activation](c, x, *(each for each in parameters if each is not None))
    return result if isinstance(result, View) else result[0]


@operator("com.microsoft.FusedGemm")
def _fused_gemm(
    c: Context, *inputs: Any, activation: str, activation_alpha: Any = None, activation_beta: Any = None, **rest: Any
) -> View:
    return _activated(c, layers.gemm(c, *inputs, **rest), activation, [activation_alpha, activation_beta])


@operator("com.microsoft.FusedConv")
def _fused_conv(
    c: Context,
    x: View,
    w: View,
    bias: View | None = None,
    addend: View | None = None,
    activation: str = "Identity",
    activation_params: Sequence[float] = (),
    **rest: Any,
) -> View:
    return _activated(c, affine(c.g, layers.conv(c, x, w, bias, **rest), None, addend), activation, activation_params)


@operator("SimplifiedLayerNormalization")
def _simplified_norm(
    c: Context, x: View, scale: View, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> View:
    return layers.rms_norm(c, x, scale, axis, epsilon)


@operator("com.microsoft.SkipLayerNormalization")
def _skip_norm(
    c: Context,
    x: View,
    skip: View,
    scale: View,
    shift: View | None = None,
    bias: View | None = None,
    epsilon: float = 1e-12,
) -> list[View]:
    total = affine(c.g, affine(c.g, x, None, bias), None, skip)
    return [*layers.layer_norm(c, total, scale, shift, -1, epsilon), total]


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_simplified_norm(
    c: Context, x: View, skip: View, scale: View, bias: View | None = None, epsilon: float = 1e-12
) -> list[View]:
    """The two statistics are for training, and ONNX Runtime leaves them unwritten."""
    total, unused = affine(c.g, affine(c.g, x, None, bias), None, skip), full((*x.shape[:-1], 1), 0, DType.f32)
    return [c.g.cast(layers.rms_norm(c, total, scale, -1, epsilon), x.dtype), unused, unused, total]


def _rows(c: Context, table: View, indices: View) -> View:
    return operators.take(c.g, table, 0, [operators.checked(c.g, indices, table.shape[0], from_end=False)])


@operator("com.microsoft.EmbedLayerNormalization")
def _embed_norm(
    c: Context,
    ids: View,
    segment_ids: View | None,
    words: View,
    places: View,
    segments: View | None,
    scale: View,
    shift: View,
    mask: View | None = None,
    positions: View | None = None,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[View]:
    total = affine(c.g, _rows(c, words, ids), None, _rows(c, places, positions or counting(ids.shape[1])))
    total = affine(c.g, total, None, segments and segment_ids and _rows(c, segments, segment_ids))
    lengths = full(ids.shape[:1], 0, DType.i32)
    if mask:
        lengths = c.g.reduce("row_sum", c.g.map(lambda x: functions.equal(x, 1), mask), [1]).select(1, 0)
    return [layers.layer_norm(c, total, scale, shift, -1, epsilon)[0], lengths, total]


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
    c: Context, q: View, k: View, v: View, scale: float, mask: View | None, bias: View | None, causal: int, fill: float
) -> View:
    """Over (batch, heads, length, width). The heads are joined in the result."""
    g, (batch, _, queries, width), keys = c.g, q.shape, k.shape[2]
    scores = affine(g, affine(g, g.matmul(q, k.swap()), scale or int(width) ** -0.5, None), None, bias)
    if mask:
        hidden = _hidden_keys(c, mask, batch, keys)
        scores = g.map(lambda x, hidden: select(hidden, x + fill, x), scores, hidden, dtype=operators.wide(scores))
    if causal:
        rows = counting(queries).unsqueeze(1)

        def past_only(x: Expr, row: Expr, key: Expr, past: Expr) -> Expr:
            return select(less(row + past, key), _LOWEST, x)

        scores = g.map(past_only, scores, rows, counting(keys), keys - queries, dtype=operators.wide(scores))
    mixed = g.matmul(operators.softmax(g, scores, [-1], v.dtype), v)
    return g.reshape(mixed.swap(1, 2), (batch, queries, v.shape[1] * v.shape[3]))


_LOWEST = -3.4028234663852886e38


@operator("com.microsoft.Attention", only={"do_rotary": 0, "past_present_share_buffer": 0, "rotary_embedding_dim": 0})
def _attention(
    c: Context,
    x: View,
    weights: View,
    bias: View | None = None,
    mask: View | None = None,
    past: View | None = None,
    scores_bias: View | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -1e4,
) -> list[View]:
    joined = affine(c.g, layers.matmul(c, x, weights), None, bias)
    first, second, _ = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    bounds = (0, first), (first, first + second), (first + second, None)
    q, k, v = (_heads(c, joined.slice(2, *each), num_heads) for each in bounds)
    if past:
        k, v = (c.g.concat([past.select(0, which), new], 2) for which, new in enumerate((k, v)))
    result = _attend(c, q, k, v, scale, mask, scores_bias, unidirectional, mask_filter_value)
    return [result, c.g.concat([k.unsqueeze(0), v.unsqueeze(0)], 0)] if c.outputs > 1 else [result]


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
        is_projected = x.rank == 4 and x is not q and len(given) and not past_keys and q.rank == 3
        own = None if is_projected or not bias else c.g.reshape(bias.slice(0, start, stop), (num_heads, 1, -1))
        given.append(affine(c.g, heads, None, own))
        start = stop
    q, k, v = given
    if past_keys and past_values:
        k, v = c.g.concat([past_keys, k], 2), c.g.concat([past_values, v], 2)
    return [_attend(c, q, k, v, scale, mask, scores_bias, unidirectional, mask_filter_value), k, v]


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
    cos, sin = (_rows(c, table, positions).unsqueeze(1) for table in tables)
    result = _rotated(c, heads, cos, sin, interleaved)
    return result if x.rank == 4 else c.g.reshape(result.swap(1, 2), x.shape)
