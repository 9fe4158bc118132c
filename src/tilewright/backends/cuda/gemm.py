"""Any contraction as the tensor-core kernels see it: a batch of GEMMs, implicit ones for convolution."""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import gcd, prod

from tilewright.backends.cuda import params
from tilewright.backends.cuda.copy import Copy
from tilewright.backends.cuda.instructions import STEP_BYTES
from tilewright.backends.cuda.operands import DEPTH, GemmOperand, matrix_operand, why_unaddressable
from tilewright.backends.cuda.output import Output
from tilewright.backends.cuda.params import WORKSPACE, Address, Field
from tilewright.backends.cuda.shards import Shards, unfinished
from tilewright.dtypes import BYTES, DType
from tilewright.ops.contraction import Contraction, Epilogue
from tilewright.ops.conv import CHANNELS_LAST, Conv, Window
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import MAX_ALIGNMENT, Tensor, ceil_div, merge_axes, round_up
from tilewright.planning.schedule import require


@dataclass(frozen=True)
class Im2col:
    """Row i of `a` is output pixel i. Its depth runs over the channels of a group, then over the filter's taps.

    `a` is then (images, height, width, all channels), and `b` is (groups, taps, filters, channels).
    """

    vertical: Window
    horizontal: Window
    taps: tuple[int, int]
    channels: int

    def fields(self, block_k: int) -> dict[str, Field]:
        windows = self.vertical, self.horizontal
        return {
            "stride": params.array([params.int32(window.stride) for window in windows]),
            "dilation": params.array([params.int32(window.dilation) for window in windows]),
            "padding": params.array([params.int32(window.before) for window in windows]),
            "taps_across": params.divisor(self.taps[1]),
            "steps_in_tap": params.divisor(ceil_div(self.channels, block_k)),
            "channels": params.int32(self.channels),
        }


@dataclass(frozen=True, eq=False)
class Gemm:
    a: GemmOperand
    b: GemmOperand
    output: Output
    gather: Im2col | None = None
    shards: Shards | None = None

    @property
    def depth(self) -> int:
        """Of one tap."""
        return self.b.tensor.shape[DEPTH]

    def view_fields(self) -> dict[str, Field]:
        """The operands, for kernels that compute their addresses themselves."""
        a, b = (params.view(operand.address, operand.tensor) for operand in (self.a, self.b))
        return {"a": a, "b": b, "depth": params.int32(self.depth)}

    def steps(self, block_k: int) -> int:
        return ceil_div(self.depth, block_k) * (prod(self.gather.taps) if self.gather else 1)

    def steps_in_shard(self, block_k: int) -> int:
        return ceil_div(self.steps(block_k), self.shards.count if self.shards else 1)

    def check_shards(self, block_k: int) -> None:
        if self.shards:
            steps, count = self.steps(block_k), self.shards.count
            needed = ceil_div(steps, self.steps_in_shard(block_k))
            require(needed == count, f"shards={count} leaves one with none of the {steps} steps along k")

    @property
    def workspace_bytes(self) -> int:
        return max(self.a.workspace_end, self.b.workspace_end) + (self.shards.nbytes if self.shards else 0)


@lru_cache(256)
def product(
    problem: Contraction, swap: bool = False, k_major: tuple[bool, bool] = (False, False), shards: int = 1
) -> Gemm:
    """`k_major` says which of the kernel's two operands must be dense along k."""
    if shards > 1:
        whole = product(unfinished(problem), swap, k_major)
        return _sharded(whole, Shards(problem, shards, Address(WORKSPACE, whole.workspace_bytes)))
    if isinstance(problem, Conv):
        if pointwise := _as_matmul(problem):
            return product(pointwise, swap, k_major)
        require(not swap, "swap is for matmul and 1×1 filters")
        return _gathered(problem)
    a = matrix_operand("a", Address(0), problem.a, problem.dtype, k_major[swap])
    if problem.b.coding:
        b = GemmOperand(problem.b, Address(1))
    else:
        b_dtype = problem.b.dtype if problem.dtype in BYTES else problem.dtype
        b = matrix_operand("b", Address(1), problem.b, b_dtype, k_major[not swap]).after(a)
    return Gemm(b, a, Output.of(problem).transposed()) if swap else Gemm(a, b, Output.of(problem))


def _sharded(whole: Gemm, shards: Shards) -> Gemm:
    """The shards become the outer batch axis, along which the operands are broadcast."""
    out = whole.output.out
    require(out.shape[0] == 1, "shards need batch axes that lie evenly apart")

    def broadcast(operand: GemmOperand) -> GemmOperand:
        return replace(operand, tensor=operand.tensor.with_axes([(shards.count, 0), *operand.tensor.axes[1:]]))

    a, b = (whole.a, whole.b) if whole.gather else map(broadcast, (whole.a, whole.b))
    output = Output(whole.output.problem, (out.with_axes([shards.sums.axes[0], *out.axes[1:]]),), shards.address)
    return Gemm(a, b, output, whole.gather, shards)


def _as_matmul(conv: Conv) -> Matmul | None:
    """A 1×1 filter on every pixel is a plain product, if each image's pixels lie evenly apart."""
    groups, _, n, k = conv.extents
    if conv.b.shape[2:] != (1, 1) or {conv.vertical, conv.horizontal} != {Window()}:
        return None
    tensors = [conv.a, *conv.tensors[2:]]
    pixels = merge_axes(conv.out.shape[:1] + conv.out.shape[2:], [t.strides[:1] + t.strides[2:] for t in tensors])
    if len(pixels) > 2:
        return None
    outer, rows = [(1, (0,) * len(tensors))] * (2 - len(pixels)) + pixels

    def as_matrices(slot: int, tensor: Tensor) -> Tensor:
        columns, step = n if slot else k, tensor.strides[1]
        return tensor.with_axes(
            [(outer[0], outer[1][slot]), (groups, columns * step), (rows[0], rows[1][slot]), (columns, step)]
        )

    a, out, *sides = (as_matrices(slot, tensor) for slot, tensor in enumerate(tensors))
    b = conv.b.with_axes([(outer[0], 0), (groups, n * conv.b.strides[0]), (n, conv.b.strides[0]), conv.b.axes[1]])
    if groups == 1:  # the images become the inner batch, which leaves the outer one free for shards
        a, b, out, *sides = (tensor.permuted(1, 0, 2, 3) for tensor in (a, b, out, *sides))
    return Matmul(a, b, out, Epilogue(conv.epilogue.expr, tuple(sides), conv.epilogue.scalars), conv.precision)


def _gathered(conv: Conv) -> Gemm:
    size, (_, channels, r, s) = conv.dtype.itemsize, conv.b.shape
    is_shallow = conv.groups == 1 and 0 < channels * size < STEP_BYTES
    if is_shallow and s > 1 and conv.horizontal.dilation == 1:
        return _folded(conv)
    # A step along k must not run into the next group's channels.
    padded = round_up(max(channels, 1), STEP_BYTES // size) if conv.groups > 1 else max(channels, 1)
    images = conv.a.permuted(*CHANNELS_LAST)
    reason = _why_copied(images, conv.dtype) or ("its groups are padded to whole steps" if padded != channels else None)
    a = GemmOperand(images, Address(0))
    if reason:
        step = images.strides[3]
        source = images.with_axes([*images.axes[:3], (conv.groups, channels * step), (channels, step)])
        shape = (*(max(extent, 1) for extent in source.shape[:4]), padded)
        target = Tensor.dense(conv.dtype, shape, pitch_multiple=MAX_ALIGNMENT // size)
        seen = target.with_axes([*target.axes[:3], (conv.groups * padded, 1)])
        a = GemmOperand.copied(Copy("x", reason, source, target, vector_axis=4), Address(0), seen)

    weights = conv.b.permuted(*CHANNELS_LAST)
    reason = _why_copied(weights, conv.dtype)
    if len(merge_axes((r, s), [weights.strides[1:3]])) > 1:
        reason = "its taps do not lie evenly apart"
    copy = filter_copy(reason, conv.b, conv.dtype) if reason else None
    seen = _by_tap(copy.target if copy else weights, conv.groups)
    b = GemmOperand.copied(copy, Address(1), seen).after(a) if copy else GemmOperand(seen, Address(1))
    return Gemm(a, b, Output.of(conv), Im2col(conv.vertical, conv.horizontal, (r, s), padded))


def _why_copied(channels_last: Tensor, dtype: DType) -> str | None:
    if channels_last.dtype != dtype:
        return f"it is promoted to {dtype}"
    if not channels_last.is_contiguous_along(3):
        return "it is not channels-last"
    return why_unaddressable(channels_last, 3, distinct_from=0)


def filter_copy(reason: str, filters: Tensor, dtype: DType) -> Copy:
    """To (K, R, S, C), with each tap on a 16-byte boundary."""
    source = filters.permuted(*CHANNELS_LAST)
    shape = (*source.shape[:3], max(source.shape[3], 1))
    return Copy("w", reason, source, Tensor.dense(dtype, shape, pitch_multiple=MAX_ALIGNMENT // dtype.itemsize), 3)


def _by_tap(filters: Tensor, groups: int) -> Tensor:
    (count, step), (r, line), (s, tap), channels = filters.axes
    return filters.with_axes(
        [(groups, count // groups * step), (r * s, tap if s > 1 else line), (count // groups, step), channels]
    )


def _folded(conv: Conv) -> Gemm:
    """With few channels, a whole line of the filter becomes the depth of one tap.

    The copy of the images holds their left and right padding, and is read as overlapping "pixels" that
    each span a line of the filter.
    """
    (images, channels, height, _), (filters, _, r, s), q = conv.a.shape, conv.b.shape, conv.out.shape[3]
    dtype, window, piece = conv.dtype, conv.horizontal, MAX_ALIGNMENT // conv.dtype.itemsize
    padded = round_up(channels, max(piece // gcd(piece, window.stride), piece // 2))
    reason = f"its {channels} channels are padded to {padded} and read a filter line at a time"

    def copy(name: str, tensor: Tensor, shape: tuple[int, int, int], before: int) -> Copy:
        lines = Tensor.dense(dtype, (*shape[:2], shape[2] * padded), pitch_multiple=piece)
        target = lines.with_axes([*lines.axes[:2], (shape[2], padded), (padded, 1)])
        return Copy(name, reason, tensor.permuted(*CHANNELS_LAST), target, 3, (0, 0, before, 0))

    x = copy("x", conv.a, (images, max(height, 1), (q - 1) * window.stride + s), window.before)
    w = copy("w", conv.b, (filters, r, s), 0)
    depth = (s * padded, 1)
    a = GemmOperand.copied(x, Address(0), x.target.with_axes([*x.target.axes[:2], (q, window.stride * padded), depth]))
    b = GemmOperand.copied(w, Address(1), _by_tap(w.target.with_axes([*w.target.axes[:2], (1, 0), depth]), 1)).after(a)
    return Gemm(a, b, Output.of(conv), Im2col(conv.vertical, Window(), (r, 1), s * padded))
