"""Matrix multiplication, by NumPy's rules."""

import sys
from typing import Any

from tilewright.api.plan import Plan, pin_of
from tilewright.frontends.eager.call import call, plain_call
from tilewright.frontends.eager.extended_matmul import EXTENDED_MATMUL, with_numbers_as_alpha
from tilewright.frontends.eager.matmul import MATMUL, scalars_of
from tilewright.frontends.eager.tracking import is_tracked
from tilewright.runtime.machines import MachineName

_NO_OPTIONS = None, None, None, False
_plain_matmul = plain_call(MATMUL, _NO_OPTIONS)


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    residual: Any = None,
    activation: str | None = None,
    alpha: float = 1.0,
    a_scale: Any = None,
    b_scale: Any = None,
    offsets: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    machine: MachineName = None,
    plan: Plan | None = None,
) -> Any:
    """Computes `activation(alpha · a @ b + bias + residual)` in one kernel.

    Arrays are NumPy's, PyTorch's or CuPy's, with any strides, and the result is of `a`'s kind. Batches,
    broadcasting and 1-D operands follow `numpy.matmul`; `bias` and `residual` broadcast to the result.
    `b` may come from `prepack`. `plan` pins the choices of an earlier plan.

    fp8 and int8 operands may have a scale: one value, one for each row of `a` or column of `b`, or one for each block.
    With `offsets`, `b` is (experts, K, N), and expert e takes the rows of `a` up to `offsets[e]`.
    """
    if a_scale is not None or b_scale is not None or offsets is not None:
        arrays = a, b, out, bias, residual, a_scale, b_scale, offsets
        return _extended(arrays, alpha, activation, out_dtype, precision, machine, plan)
    scalars = () if type(alpha) is float and alpha == 1 else scalars_of(alpha)
    if is_tracked(a, b, bias, residual):
        from tilewright.frontends.pytorch import ops

        pins = {"out_dtype": out_dtype, "precision": precision, "machine": machine, "plan": plan}
        return ops.matmul(
            matmul, a, b, out=out, bias=bias, residual=residual, activation=activation, alpha=alpha, **pins
        )
    if "ttnn" in sys.modules and isinstance(a, sys.modules["ttnn"].Tensor):
        from tilewright.frontends.eager.ttnn import ttnn_matmul

        addends = {name: side for name, side in (("bias", bias), ("residual", residual)) if side is not None}
        return ttnn_matmul(a, b, out, addends, scalars, activation, out_dtype, precision, machine, pin_of(plan))
    options = (activation, out_dtype, precision, bool(scalars))
    if bias is residual is out is None and machine is None and plan is None and options == _NO_OPTIONS:
        return _plain_matmul(a, b)
    return call(MATMUL, (a, b, out, bias, residual), options, scalars, machine, pin_of(plan))


def _extended(
    arrays: tuple[Any, ...],
    alpha: float,
    activation: str | None,
    out_dtype: Any,
    precision: str | None,
    machine: MachineName,
    plan: Plan | None,
) -> Any:
    if is_tracked(*arrays):
        from tilewright.frontends.pytorch import ops

        return ops.eagerly(_extended, arrays, alpha, activation, out_dtype, precision, machine, plan)
    arrays, scalars, has_scales = with_numbers_as_alpha(arrays, alpha)
    options = activation, out_dtype, precision, bool(scalars), has_scales
    return call(EXTENDED_MATMUL, arrays, options, scalars, machine, pin_of(plan))
