"""ATen's products of 8-bit operands and among experts. On GPUs other than Hopper they stay with PyTorch."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

from tilewright.dtypes import BYTES, WIDE_FLOATS, DType
from tilewright.frontends.pytorch.aten.table import AtenCall, operator, require
from tilewright.graph.nodes import BlockScaledNode, ContractionNode, ExpertsNode
from tilewright.graph.operators import affine
from tilewright.graph.views import View
from tilewright.ops.coding import SCALE_BLOCK
from tilewright.ops.quantized import LARGEST_CODES
from tilewright.ops.tensor import ceil_div
from tilewright.scalar.expr import ACC
from tilewright.scalar.functions import clamp

# Those that may take or give fp8.
FP8_OPERATORS = """
    _scaled_mm _scaled_mm_v2 _to_copy prims::convert_element_type _assert_tensor_metadata alias clone detach
    view _unsafe_view reshape squeeze.dim unsqueeze expand permute t transpose.int slice.Tensor select.int
""".split()  # noqa: SIM905
_TENSOR_WISE, _ROW_WISE = 0, 1  # of torch.nn.functional.ScalingType


@cache
def _saturates() -> bool:
    """Older releases turn what is too large for fp8 into NaN."""
    torch = sys.modules["torch"]
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        return not torch.tensor(1e9, device="cpu").to(torch.float8_e4m3fn).float().isnan()


@operator("_to_copy prims::convert_element_type")
def _convert(c: AtenCall, x: View, *dtype: Any, **storage: Any) -> View:
    if c.dtype is not DType.e4m3 or x.dtype is DType.e4m3 or not _saturates():
        return x
    largest = float(LARGEST_CODES["fp8"])
    return c.g.map(lambda value: clamp(value, -largest, largest), c.g.cast(x, DType.f32), dtype=c.dtype)


@operator("_int_mm")
def _integer_product(c: AtenCall, a: View, b: View) -> View:
    require(c.has_narrow_products and a.dtype in BYTES and b.dtype in BYTES)
    return c.g.matmul(a, b, DType.i32)


def _block_scaled(c: AtenCall, a: View, b: View, scale_a: View, scale_b: View, dtype: DType) -> View:
    """In blocks of 1×128 for `a`, and of 128×1 or 128×128 for `b`."""
    (m, k), n = a.shape, b.shape[1]
    blocks = ceil_div(k, SCALE_BLOCK)
    require(scale_a.shape == (m, blocks) and scale_b.shape in ((blocks, n), (blocks, ceil_div(n, SCALE_BLOCK))))
    out = c.g.new(dtype, (m, n))
    result, a, b, *scales = (view.unsqueeze(0, 1) for view in (out, a, b.swap(), scale_a, scale_b.swap()))
    c.g.append(BlockScaledNode(c.g.name, ContractionNode(c.g.name, result, ACC, (), a, b), *scales))
    return out


@operator("_scaled_mm")
def _scaled_product(
    c: AtenCall,
    a: View,
    b: View,
    scale_a: View,
    scale_b: View,
    bias: View | None = None,
    scale_result: View | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> View:
    """With a scale for the tensor, for each row, or for each block."""
    require(c.has_narrow_products and c.dtype in WIDE_FLOATS and scale_result is None and a.size and b.size)
    scales = [(scale_a, (a.shape[0], 1)), (scale_b, (1, b.shape[1]))]
    require(scale_a.dtype is scale_b.dtype is DType.f32)
    if not all(scale.shape == shape or scale.size == 1 for scale, shape in scales):
        product = _block_scaled(c, a, b, scale_a, scale_b, DType.f32 if bias else c.dtype)
        return affine(c.g, product, None, bias, c.dtype) if bias else product
    product = c.g.matmul(a, b, DType.f32)
    for scale, shape in scales:
        product = affine(c.g, product, scale if scale.shape == shape else c.g.reshape(scale, ()), None)
    return affine(c.g, product, None, bias, c.dtype)


@operator("_scaled_mm_v2")
def _scaled_product_by_recipe(
    c: AtenCall,
    a: View,
    b: View,
    scale_a: Sequence[View],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[View],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: View | None,
    out_dtype: Any,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> View:
    require(len(scale_a) == len(scale_b) == 1 and {*recipe_a, *recipe_b} <= {_TENSOR_WISE, _ROW_WISE})
    require(not (any(swizzle_a) or any(swizzle_b) or contraction_dim))
    return _scaled_product(c, a, b, scale_a[0], scale_b[0], bias)


# Hugging Face has an operator of its own for the types that PyTorch's will not trace.
@operator("_grouped_mm transformers::grouped_mm_fallback")
def _grouped_product(
    c: AtenCall, a: View, b: View, offs: View | None = None, bias: View | None = None, out_dtype: Any = None
) -> View:
    require(c.on_host or (c.has_narrow_products and a.dtype.itemsize == 2))
    require(bias is None and a.dtype is b.dtype and a.dtype in WIDE_FLOATS and b.rank == 3)
    if offs is None:
        return c.g.matmul(a, b, c.dtype)
    require(a.rank == 2 and a.size and b.size)
    require(a.shape[1] == b.shape[1])  # which also fixes a depth that an earlier stage has left open
    out = c.g.new(c.dtype, c.shape)
    c.g.append(ExpertsNode(c.g.name, out, ACC, (), a, b.swap(), offs))
    return out
