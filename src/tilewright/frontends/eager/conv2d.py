"""From conv2d's arguments, by PyTorch's rules, to the op."""

from collections.abc import Sequence
from numbers import Integral

from tilewright.errors import InputError
from tilewright.frontends.eager.call import EagerCall
from tilewright.frontends.eager.lowering import Lowered, addend, result_tensor
from tilewright.ops.contraction import Epilogue
from tilewright.ops.conv import CHANNELS_LAST, Conv, Window
from tilewright.ops.tensor import Tensor

CHANNELS_FIRST = (0, 1, 2, 3)


def _integers(name: str, value: object, least: int, lengths: tuple[int, ...] = (2,)) -> tuple[int, ...]:
    items = tuple(value) if isinstance(value, tuple | list) else (value,)
    items *= 2 if len(items) == 1 else 1
    if len(items) not in lengths or not all(
        isinstance(item, Integral) and least <= int(item) < 2**31 for item in items
    ):
        counts = " or ".join(map(str, lengths))
        raise InputError(f"{name}={value!r} must be an integer from {least} to 2³¹ − 1, or {counts} of them")
    return tuple(map(int, items))


def windows_of(taps: tuple[int, ...], stride: object, padding: object, dilation: object) -> list[Window]:
    strides, dilations = _integers("stride", stride, 1), _integers("dilation", dilation, 1)
    if padding == "same":
        if strides != (1, 1):
            raise InputError(f"padding='same' needs stride=1, not {stride!r}; give the padding in numbers")
        reaches = [(count - 1) * gap for count, gap in zip(taps, dilations, strict=True)]
        sides = [(reach // 2, reach - reach // 2) for reach in reaches]
    elif isinstance(padding, str) and padding != "valid":
        raise InputError(f"padding={padding!r} must be 'same', 'valid' or integers")
    else:
        pads = _integers("padding", 0 if padding == "valid" else padding, 0, lengths=(2, 4))
        sides = [(pad, pad) for pad in pads] if len(pads) == 2 else [(pads[0], pads[1]), (pads[2], pads[3])]
    return [Window(step, gap, *side) for step, gap, side in zip(strides, dilations, sides, strict=True)]


def is_channels_last(strides: Sequence[int]) -> bool:
    """Where both formats would give the same addresses, the strides of the axes of one element decide."""
    channel, row, column = map(abs, strides)
    return 0 < channel <= column and channel < max(row, column)


def lower_conv2d(
    x: Tensor,
    w: Tensor,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    stride: object = 1,
    padding: object = 0,
    dilation: object = 1,
    groups: int = 1,
    activation: str | None = None,
    out_dtype: object = None,
    precision: str | None = None,
) -> Lowered:
    if len(x.shape) not in (3, 4) or len(w.shape) != 4 or 0 in w.shape[2:]:
        raise InputError(f"x of shape {x.shape} must be (N, C, H, W), and w of shape {w.shape} must be (K, C, R, S)")
    lone = len(x.shape) == 3  # one image, with no batch axis

    def batched(tensor: Tensor) -> Tensor:
        return tensor.with_axes([(1, 0), *tensor.axes]) if lone else tensor

    (images, channels, *extents), (filters, group_channels, *taps) = batched(x).shape, w.shape
    if not isinstance(groups, Integral) or groups < 1 or filters % groups or channels != group_channels * groups:
        fitting = channels // group_channels if group_channels and channels % group_channels == 0 else 0
        fix = f"groups={fitting}" if fitting and filters % fitting == 0 else f"w with {channels} channels and groups=1"
        raise InputError(
            f"groups={groups!r} does not fit x's {channels} channels and w's {filters} filters "
            f"of {group_channels} channels; {fix} would work"
        )
    windows = windows_of(tuple(taps), stride, padding, dilation)
    positions = []
    for side, window, extent, count in zip(("tall", "wide"), windows, extents, taps, strict=True):
        reach, padded = window.reach(1, count), extent + window.before + window.after
        if reach > padded:
            raise InputError(
                f"the filter is {reach} {side} with its dilation, but the image only {padded} with its padding; "
                f"pad it by {reach - padded} more"
            )
        positions.append(window.positions(extent, count))

    shape = (images, filters, *positions)[lone:]
    order = CHANNELS_LAST if is_channels_last(x.strides[-3:]) else CHANNELS_FIRST
    result = result_tensor(x, w, out, out_dtype, shape, [axis - lone for axis in order[lone:]])
    if bias and len(bias.shape) == 1:
        bias = addend("bias", bias, (filters,)).with_axes([*bias.axes, (1, 0), (1, 0)])
    addends = tuple(batched(addend(name, t, shape)) for name, t in (("bias", bias), ("residual", residual)) if t)
    epilogue = Epilogue.standard(addends, activation)
    problem = Conv(batched(x), w, batched(result), epilogue, precision, windows[0], windows[1], int(groups))
    return Lowered(problem, (result,))


CONV2D = EagerCall("conv2d", ("x", "w", "out", "bias", "residual"), lower_conv2d)
