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
from tilewright.scalar.expr import apply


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


def rows_of(c: Context, table: View, indices: View) -> View:
    return operators.take(c.g, table, 0, [operators.checked(c.g, indices, table.shape[0], from_end=False)])


def lengths_of(c: Context, ids: View, mask: View | None) -> View:
    if not mask:
        return full(ids.shape[:1], 0, DType.i32)
    return c.g.reduce("row_sum", c.g.map(lambda x: functions.equal(x, 1), mask), [1]).select(1, 0)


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
    total = affine(c.g, rows_of(c, words, ids), None, rows_of(c, places, positions or counting(ids.shape[1])))
    total = affine(c.g, total, None, segments and segment_ids and rows_of(c, segments, segment_ids))
    return [layers.layer_norm(c, total, scale, shift, -1, epsilon)[0], lengths_of(c, ids, mask), total]
