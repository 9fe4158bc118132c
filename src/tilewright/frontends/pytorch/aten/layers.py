"""ATen's products, convolutions, pooling and normalisations, and our own operators."""

from collections.abc import Sequence
from math import inf, prod
from typing import Any

from tilewright.dtypes import FLOATS, DType
from tilewright.frontends.eager.attention import order_of
from tilewright.frontends.eager.conv2d import windows_of
from tilewright.frontends.pytorch.aten.table import AtenCall, operator, require
from tilewright.graph import operators
from tilewright.graph.attention import fits
from tilewright.graph.nodes import AttentionGradientsNode, AttentionNode
from tilewright.graph.operators import affine, along
from tilewright.graph.views import Sizes, View
from tilewright.graph.windows import conv_transpose, pool
from tilewright.ops.attention import DTYPES
from tilewright.ops.conv import Window
from tilewright.scalar.activations import ACTIVATIONS, NUMBERED
from tilewright.scalar.expr import Expr, apply, integer
from tilewright.scalar.functions import equal, less, select

_MEAN = 1  # among a loss's reductions
_BOTTOM_RIGHT = 1  # among the kinds of causal attention

operator("_softmax")(lambda c, x, dim, _: operators.softmax(c.g, x, [dim], c.dtype))
operator("_log_softmax")(lambda c, x, dim, _: operators.softmax(c.g, x, [dim], c.dtype, log=True))


@operator("nll_loss_backward")
def _nll_loss_gradient(
    c: AtenCall, gradient: View, x: View, target: View, weight: View | None, reduction: int, ignored: int, total: View
) -> View:
    """As a map, it fuses into the gradient of the log-softmax, and the one-hot matrix is never stored."""
    require(weight is None and x.rank == 2)
    share = c.g.map(lambda gradient, total: -gradient / total, gradient, total if reduction == _MEAN else 1.0)

    def at_target(share: Expr, column: Expr, target: Expr, ignored: Expr) -> Expr:
        return select(equal(target, ignored), 0, select(equal(column, target), share, 0))

    return c.g.map(at_target, share.unsqueeze(-1), operators.counting(x.shape[1]), target.unsqueeze(1), ignored)


@operator("native_layer_norm")
def _layer_norm(
    c: AtenCall, x: View, shape: Sizes, scale: View | None, shift: View | None, epsilon: float
) -> list[View]:
    normal, *statistics = operators.standardise(c.g, x, range(-len(shape), 0), epsilon)
    return [affine(c.g, normal, scale, shift, c.dtype), *statistics]


@operator("native_group_norm")
def _group_norm(
    c: AtenCall, x: View, scale: View | None, shift: View | None, *sizes_and_epsilon: Any
) -> Sequence[View]:
    *_, groups, epsilon = sizes_and_epsilon
    return operators.group_norm(c.g, x, groups, scale, shift, epsilon)


@operator("_native_batch_norm_legit_no_training")
def _batch_norm(
    c: AtenCall,
    x: View,
    scale: View | None,
    shift: View | None,
    mean: View,
    variance: View,
    momentum: float,
    epsilon: float,
) -> list[View | None]:
    return [operators.batch_norm(c.g, x, scale, shift, mean, variance, epsilon), None, None]


@operator("_native_batch_norm_legit.no_stats")
def _training_batch_norm(
    c: AtenCall, x: View, scale: View | None, shift: View | None, training: bool, momentum: float, epsilon: float
) -> list[View]:
    """By the batch's own statistics. PyTorch writes instance norm this way too."""
    require(training and x.size)
    axes = [0, *range(2, x.rank)]
    normal, *statistics = operators.standardise(c.g, x, axes, epsilon)
    scale, shift = (side and along(side, 1, x.rank) for side in (scale, shift))
    return [affine(c.g, normal, scale, shift, c.dtype), *(statistic.without(axes) for statistic in statistics)]


def _windows(count: int, stride: Sizes, padding: Sizes, dilation: Sizes) -> list[Window]:
    axes = zip(*(list(sizes) * (count // len(sizes)) for sizes in (stride, padding, dilation)), strict=True)
    return [Window(step, gap, pad, pad) for step, pad, gap in axes]


@operator("max_pool2d_with_indices")
def _max_pool(
    c: AtenCall,
    x: View,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> list[View | None]:
    windows = _windows(2, stride or kernel, padding, dilation)
    return [pool(c.g, "row_max", x, (kernel[0], kernel[-1]), windows, ceil_mode), None]


@operator("avg_pool2d")
def _average_pool(
    c: AtenCall,
    x: View,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> View:
    require(divisor_override is None and c.dtype in FLOATS)
    windows = _windows(2, stride or kernel, padding, [1])
    return pool(c.g, "row_sum", x, (kernel[0], kernel[-1]), windows, ceil_mode, count_include_pad)


@operator("_adaptive_avg_pool2d")
def _adaptive_pool(c: AtenCall, x: View, size: Sizes) -> View:
    require(all(size) and not any(old % new for old, new in zip(x.shape[-2:], size, strict=True)))
    return _average_pool(c, x, [old // new for old, new in zip(x.shape[-2:], size, strict=True)])


@operator("mm bmm")
def _matmul(c: AtenCall, a: View, b: View) -> View:
    return c.g.matmul(a, b)


@operator("addmm addmv baddbmm")
def _addmm(c: AtenCall, bias: View, a: View, b: View, beta: float = 1, alpha: float = 1) -> View:
    require(c.dtype in FLOATS or not (isinstance(alpha, float) or isinstance(beta, float)))  # PyTorch truncates them
    return operators.scaled_product(c.g, a, b, alpha, bias, beta)


@operator("convolution")
def _convolution(
    c: AtenCall,
    x: View,
    w: View,
    bias: View | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
) -> View:
    require(x.rank <= 4 and c.dtype in FLOATS and x.size)
    windows = _windows(x.rank - 2, stride, padding, dilation)
    if transposed:
        return conv_transpose(c.g, x, w, bias, windows, list(extra) * (len(windows) // len(extra)), groups)
    y = c.g.conv(x, w, windows, groups)
    return affine(c.g, y, None, bias and along(bias, 1, y.rank))


@operator("scaled_dot_product_attention")
def _spelt_out_attention(
    c: AtenCall,
    q: View,
    k: View,
    v: View,
    attn_mask: View | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> View:
    """Of an exported program, whose machine is not known yet. `graph.attention` finds it again where that pays."""
    require(not dropout_p and isinstance(scale, float | None) and q.size and k.size)

    def repeated(x: View) -> View:
        *batch, heads, length, width = x.shape
        spread = x.unsqueeze(x.rank - 2).broadcast((*batch, heads, q.shape[-3] // heads, length, width))
        return c.g.reshape(spread, (*batch, q.shape[-3], length, width))

    k, v = map(repeated, (k, v)) if enable_gqa else (k, v)
    scale = int(q.shape[-1]) ** -0.5 if scale is None else scale
    scores = affine(c.g, c.g.matmul(q, k.swap(), operators.wide(q)), scale, None)
    if is_causal:
        rows, keys = map(operators.counting, scores.shape[-2:])
        scores = c.g.map(lambda x, row, key: select(less(row, key), -inf, x), scores, rows.unsqueeze(1), keys)
    elif attn_mask and attn_mask.dtype is DType.bool:
        scores = c.g.map(lambda x, is_seen: select(is_seen, x, -inf), scores, attn_mask)
    elif attn_mask:
        scores = affine(c.g, scores, None, attn_mask, scores.dtype)
    weights, peaks = operators.softmax(c.g, scores, [-1]), c.g.reduce("row_max", scores, [-1])
    return c.g.matmul(c.g.map(lambda x, peak: select(equal(peak, -inf), 0, x), weights, peaks, dtype=v.dtype), v)


def _trained_attention(c: AtenCall, q: View, k: View, v: View, out: View, logsumexp: View, *seen: Any) -> AttentionNode:
    """The forms that stand in for PyTorch's. Others are calls of `tw.attention` with its own checks."""
    mask, lengths, pages, causal, left, right, scale, softcap, *pins = seen
    require(all(each is None for each in (lengths, pages, left, right, softcap, *pins)) and causal != _BOTTOM_RIGHT)
    require(q.rank == k.rank == v.rank == 4 and not any(view.is_open for view in filter(None, (q, k, v, mask))))
    require(fits(q, k, v) and q.shape[::3] == k.shape[::3] and q.shape[1] % k.shape[1] == 0)
    require(not mask or mask.dtype in (DType.bool, *DTYPES))
    mask, scale = mask and mask.broadcast((*q.shape[:3], k.shape[2])), q.shape[3] ** -0.5 if scale is None else scale
    return AttentionNode(c.g.name, q, k, v, out, mask, scale, bool(causal), logsumexp=logsumexp)


@operator("tilewright::attention")
def _own_attention(c: AtenCall, q: View, k: View, v: View, mask: View | None, *rest: Any) -> Sequence[View]:
    require(q.rank == 4)
    (batch, heads, queries, _), is_additive = q.shape, mask is not None and mask.dtype is not DType.bool
    out = c.g.new(c.dtype, c.shape, order_of(q.tensor))
    logsumexp = c.g.new(DType.f32, (batch, heads * (1 + is_additive), queries))
    c.g.append(node := _trained_attention(c, q, k, v, out, logsumexp, mask, *rest))
    return node.writes


@operator("tilewright::attention_gradients")
def _own_attention_gradients(
    c: AtenCall, q: View, k: View, v: View, out: View, logsumexp: View, d_out: View, *seen: Any
) -> Sequence[View]:
    forward = _trained_attention(c, q, k, v, out, logsumexp, *seen)
    gradients = tuple(c.g.new(x.dtype, x.shape, order_of(x.tensor)) for x in (q, k, v))
    c.g.append(AttentionGradientsNode(c.g.name, forward, d_out, gradients))
    return gradients


@operator("tilewright::dropout_mask")
def _dropout_mask(c: AtenCall, seeds: View, number: int, shape: Sizes, p: float) -> View:
    def is_kept(seed: Expr, row: Expr, column: Expr) -> Expr:
        key = seed + apply("random", seed, row) * integer(1 << 32 | 1)  # so that no row repeats another, even shifted
        return apply("at_most", integer(round(p * 2**32)), apply("random", key, column))

    *leading, width = c.shape or [1]
    rows, columns = (c.g.cast(operators.counting(count), DType.i32) for count in (prod(leading), width))
    mask = c.g.map(is_kept, seeds.select(0, number), rows.unsqueeze(1), columns, dtype=DType.bool)
    return c.g.reshape(mask, c.shape)


def _finish(c: AtenCall, product: View, bias: View | None, residual: View | None, activation: int) -> View:
    for addend in (bias, residual):
        product = affine(c.g, product, None, addend)
    return c.map(ACTIVATIONS[name], product) if (name := NUMBERED[activation]) else product


@operator("tilewright::matmul")
def _own_matmul(
    c: AtenCall,
    a: View,
    b: View,
    bias: View | None,
    residual: View | None,
    activation: int,
    alpha: float,
    out_dtype: Any,
    *pins: str | None,
) -> View:
    require(not any(pins) and a.dtype is b.dtype)
    with c.g.strict():
        product = c.g.matmul(a, b, c.dtype)
    return _finish(c, affine(c.g, product, None if alpha == 1 else alpha, None), bias, residual, activation)


@operator("tilewright::conv2d")
def _own_conv2d(
    c: AtenCall,
    x: View,
    w: View,
    bias: View | None,
    residual: View | None,
    activation: int,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    out_dtype: Any,
    *pins: str | None,
) -> View:
    require(not any(pins) and x.dtype is w.dtype is c.dtype and x.rank == 4)
    with c.g.strict():
        product = c.g.conv(x, w, windows_of(w.shape[2:], stride, padding or "same", dilation), groups)
    return _finish(c, product, along(bias, 1, 4) if bias and bias.rank == 1 else bias, residual, activation)
