"""From the arguments of `attention` to its op."""

from numbers import Integral, Real
from typing import Any

from msgspec.structs import replace

from tilewright.dtypes import FLOATS, DType
from tilewright.errors import InputError
from tilewright.frontends.eager.call import EagerCall
from tilewright.frontends.eager.lowering import Lowered, result_tensor
from tilewright.ops.attention import DTYPES, WIDEST, Attention, AttentionGradients, Visibility
from tilewright.ops.tensor import Tensor

_SHORTEST_PAGE = 16
_LARGEST = 2.0**127
TOP_LEFT = "top-left"  # as `causal`, for the front ends whose diagonal starts at the first key


def _check_operands(q: Tensor, k: Tensor, v: Tensor, is_paged: bool) -> None:
    for name, tensor in ("q", q), ("k", k), ("v", v):
        if len(tensor.shape) != 4:
            raise InputError(f"{name} has shape {tensor.shape}, but must be (batch, heads, length, width)")
        if tensor.dtype not in DTYPES or tensor.dtype != q.dtype:
            raise InputError(f"{name} is {tensor.dtype}, but q, k and v must all be one of {', '.join(DTYPES)}")
        if not 0 < tensor.shape[3] <= WIDEST:
            raise InputError(f"{name} is {tensor.shape[3]} wide, but the width must be from 1 to {WIDEST}")
    if k.shape[:3] != v.shape[:3] or k.shape[3] != q.shape[3] or not (is_paged or k.shape[0] == q.shape[0]):
        raise InputError(
            f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}; k needs q's batch and width, "
            "and v needs k's batch, heads and length"
        )
    if not k.shape[1] or q.shape[1] % k.shape[1]:
        raise InputError(f"q has {q.shape[1]} heads, which must be a multiple of the {k.shape[1]} of k")
    if is_paged and k.shape[2] < _SHORTEST_PAGE:
        raise InputError(f"k has pages of {k.shape[2]} keys, but needs {_SHORTEST_PAGE} or more")


def _integers(name: str, tensor: Tensor | None, batch: int, rank: int, meaning: str) -> Tensor | None:
    if tensor and (tensor.dtype not in (DType.i32, DType.i64) or len(tensor.shape) != rank or tensor.shape[0] != batch):
        raise InputError(f"{name} is {tensor.dtype} of shape {tensor.shape}, but must be int32 or int64, {meaning}")
    return tensor


def _mask(mask: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    if mask is None:
        return None
    if mask.dtype not in (DType.bool, *DTYPES):
        kinds = "boolean, where true means seen, or a float to add" if mask.dtype not in FLOATS else "f32 or narrower"
        raise InputError(f"mask is {mask.dtype}, but must be {kinds}")
    if (stretched := mask.broadcast(shape)) is None:
        raise InputError(f"mask has shape {mask.shape}, which does not broadcast to the scores' {shape}")
    return stretched


def _window(window: Any, causal: Any, reach: int) -> tuple[int | None, int | None]:
    """A side that reaches past every key is no limit."""
    sides = (None, None) if window is None else window
    is_pair = isinstance(sides, tuple) and len(sides) == 2
    if not is_pair or not all(side is None or (isinstance(side, Integral) and int(side) >= 0) for side in sides):
        raise InputError(f"window={window!r} must be (left, right), each a count of keys or None, such as (1023, 0)")
    if causal not in (True, False, TOP_LEFT):
        raise InputError(f"causal={causal!r} must be True or False")
    left, right = (None if side is None or side >= reach else int(side) for side in sides)
    return left, 0 if causal else right


def _number(name: str, value: Any, least: float) -> float:
    is_number = isinstance(value, Real)
    if not (is_number and least < value < _LARGEST):
        raise InputError(f"{name}={value!r} must be a finite{' positive' * (least == 0)} number, or None")
    return float(value)


def order_of(tensor: Tensor) -> list[int]:
    """Its axes from slowest to fastest. Results lie as their operands do, with their width last."""
    return [*sorted(range(3), key=lambda axis: -abs(tensor.strides[axis])), 3]


def lower(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None = None,
    mask: Tensor | None = None,
    lengths: Tensor | None = None,
    pages: Tensor | None = None,
    causal: Any = False,
    window: Any = None,
    scale: Any = None,
    softcap: Any = None,
) -> Lowered:
    _check_operands(q, k, v, pages is not None)
    batch = q.shape[0]
    lengths = _integers("lengths", lengths, batch, 1, f"with a count for each of the {batch} sequences")
    pages = _integers("pages", pages, batch, 2, f"with a row of page numbers for each of the {batch} sequences")
    keys = k.shape[2] * (pages.shape[1] if pages else 1)
    left, right = _window(window, causal, keys + q.shape[2])
    seen = Visibility(left, right, causal == TOP_LEFT, _mask(mask, (*q.shape[:3], keys)), lengths, pages)
    if out and out.dtype not in DTYPES:
        raise InputError(f"out is {out.dtype}, but must be one of {', '.join(DTYPES)}")
    result = result_tensor(q, q, out, None, (*q.shape[:3], v.shape[3]), order_of(q))
    scale = q.shape[3] ** -0.5 if scale is None else _number("scale", scale, -_LARGEST)
    softcap = None if softcap is None else _number("softcap", softcap, 0)
    return Lowered(Attention(q, k, v, result, scale, softcap, seen), (result,))


def _lower_for_training(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, logsumexp: Tensor | None, *rest: Any
) -> Lowered:
    op: Any = lower(q, k, v, out, *rest).problem
    batch, heads, queries, _ = q.shape
    logsumexp = logsumexp or Tensor.dense(DType.f32, (batch, heads * (1 + op.visibility.is_additive), queries))
    return Lowered(replace(op, logsumexp=logsumexp), (op.out, logsumexp))


def _lower_gradients(*arguments: Any) -> Lowered:
    *saved, d_out, _, _, _ = arguments[:9]
    forward: Any = _lower_for_training(*saved, *arguments[9:]).problem
    results = tuple(Tensor.dense(tensor.dtype, tensor.shape, order_of(tensor)) for tensor in saved[:3])
    return Lowered(AttentionGradients(forward, d_out, *results), results)


_OPERANDS, _OPTIONAL = ("q", "k", "v", "out"), ("mask", "lengths", "pages")
ATTENTION = EagerCall("attention", (*_OPERANDS, *_OPTIONAL), lower, range(3, 4))
TRAINING = EagerCall("attention", (*_OPERANDS, "logsumexp", *_OPTIONAL), _lower_for_training, range(3, 5))
GRADIENTS = EagerCall(
    "attention", (*_OPERANDS, "logsumexp", "d_out", "d_q", "d_k", "d_v", *_OPTIONAL), _lower_gradients, range(6, 9)
)
