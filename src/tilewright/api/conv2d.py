"""Two-dimensional convolution, by PyTorch's rules."""

from typing import Any, TypeAlias

from tilewright.api.plan import Plan, pin_of
from tilewright.frontends.eager.call import call
from tilewright.frontends.eager.conv2d import CONV2D
from tilewright.frontends.eager.tracking import is_tracked
from tilewright.runtime.machines import MachineName

PerAxis: TypeAlias = int | tuple[int, ...] | list[int]


def conv2d(
    x: Any,
    w: Any,
    *,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    bias: Any = None,
    residual: Any = None,
    activation: str | None = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    machine: MachineName = None,
    plan: Plan | None = None,
) -> Any:
    """Computes `activation(conv(x, w) + bias + residual)`, with no im2col matrix.

    `x` is (N, C, H, W) and `w` is (K, C / groups, R, S), with any strides; the result takes `x`'s memory
    format, and channels-last is the fast one. `padding` is an integer, a pair, (top, bottom, left, right),
    "same" or "valid". `bias` has one value for each filter. `w` may come from `prepack`.
    """
    sizes = [tuple(value) if isinstance(value, list) else value for value in (stride, padding, dilation)]
    if is_tracked(x, w, bias, residual):
        from tilewright.frontends.pytorch import ops

        window: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        pins = {"out_dtype": out_dtype, "precision": precision, "machine": machine, "plan": plan}
        return ops.conv2d(conv2d, x, w, out=out, bias=bias, residual=residual, activation=activation, **window, **pins)
    options = (*sizes, groups, activation, out_dtype, precision)
    return call(CONV2D, (x, w, out, bias, residual), options, (), machine, pin_of(plan))
