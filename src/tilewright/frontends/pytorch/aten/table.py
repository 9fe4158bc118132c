"""The table of translations, and what each is given. One may decline, and PyTorch then runs the operator."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tilewright.dtypes import FLOATS, DType, accumulator, parse_dtype, promote
from tilewright.graph.builder import Builder, Operand
from tilewright.graph.operators import map_as
from tilewright.graph.views import View
from tilewright.scalar.expr import Expr

F = TypeVar("F", bound=Callable[..., Any])

# By the overload's name, less `aten::`. Each takes a Call and the arguments. None is a result that it does not make.
OPERATORS: dict[str, Callable[..., View | Sequence[View | None] | None]] = {}
# PyTorch rewrites these in terms of the others.
DECOMPOSED = """
    addcdiv addcmul celu dot elu glu hardshrink lerp linalg_vector_norm log_sigmoid_forward masked_fill mish mv
    nan_to_num _prelu_kernel rsub _safe_softmax softplus threshold
    channel_shuffle pixel_shuffle pixel_unshuffle roll stack unbind
    cudnn_batch_norm _fused_rms_norm native_batch_norm _native_batch_norm_legit_functional _weight_norm_interface
    upsample_bilinear2d upsample_nearest1d upsample_nearest2d
    binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss

    elu_backward gelu_backward glu_backward hardsigmoid_backward hardswish_backward hardtanh_backward
    leaky_relu_backward log_sigmoid_backward mish_backward _prelu_kernel_backward sigmoid_backward silu_backward
    softplus_backward tanh_backward threshold_backward
    _log_softmax_backward_data _softmax_backward_data native_dropout_backward select_backward slice_backward
    _fused_rms_norm_backward native_batch_norm_backward native_group_norm_backward native_layer_norm_backward
    huber_loss_backward mse_loss_backward smooth_l1_loss_backward
"""


class Declined(Exception):
    pass


@dataclass(frozen=True)
class AtenCall:
    """The type and shape are those of the first result, as traced."""

    g: Builder
    dtype: DType
    shape: tuple[int, ...]
    on_host: bool
    has_narrow_products: bool = True

    def map(self, function: Callable[..., Expr], *operands: Operand, common: DType | None = None) -> View:
        """The operands are first converted to a `common` type, which by default is the result's."""
        return map_as(self.g, function, operands, [common or self.dtype] * len(operands), self.dtype)

    def arithmetic(self, function: Callable[..., Expr], *operands: Operand) -> View:
        """Beside 16-bit tensors, a scalar keeps the precision of f32. On the host, one that comes first does not."""
        scalar = accumulator(self.dtype) if self.dtype in FLOATS else self.dtype
        types = [self.dtype if isinstance(x, View) and x.rank else scalar for x in operands]
        if self.on_host and isinstance(operands[0], View):
            types[0] = self.dtype
        return map_as(self.g, function, operands, types, self.dtype)


def _category(dtype: DType) -> int:
    return 2 if dtype in FLOATS else int(dtype is not DType.bool)


def _typed(x: Operand) -> tuple[DType, int]:
    """Its type, and its priority: tensors with axes have the highest, and numbers the lowest."""
    if isinstance(x, View):
        return x.dtype, 2 if x.rank else 1
    if isinstance(x, float):
        return parse_dtype(torch.get_default_dtype()) if (torch := sys.modules.get("torch")) else DType.f32, 0
    return DType.bool if isinstance(x, bool) else DType.i64, 0


def common_type(x: Operand, y: Operand) -> DType:
    """The type in which PyTorch compares two operands. i32 stands in for the int16 of u8 with i8."""
    (first, own), (second, other) = sorted(map(_typed, (x, y)), key=lambda typed: (_category(typed[0]), typed[1]))
    if _category(first) != _category(second) or own != other or first is second:
        return second
    if first in FLOATS:
        return promote(first, second)
    return DType.i32 if first.itemsize == second.itemsize else max(first, second, key=lambda dtype: dtype.itemsize)


def operator(names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def require(condition: object) -> None:
    if not condition:
        raise Declined
