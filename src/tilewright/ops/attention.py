"""Attention, and its gradients. Tensors are (batch, heads, length, width)."""

from msgspec.structs import astuple

from tilewright.dtypes import DType
from tilewright.hardware.machine import Record
from tilewright.ops.tensor import Tensor
from tilewright.sizes import maximum

DTYPES = (DType.bf16, DType.f16, DType.f32)
WIDEST = 512


class Visibility(Record, frozen=True, omit_defaults=True):
    """Which keys a query sees. Its own key is on a diagonal that ends at the last key, or starts at the first.

    It sees at most `left` keys before its own, and `right` after. `mask` is boolean or additive, and has the
    shape of the scores. With `pages`, keys and values are (pages, heads, page length, width).
    """

    left: int | None = None
    right: int | None = None
    top_left: bool = False
    mask: Tensor | None = None
    lengths: Tensor | None = None
    pages: Tensor | None = None
    bounds: Tensor | None = None  # the mask's, if known: see `kernels.masks.mask_bounds`

    @property
    def is_additive(self) -> bool:
        return self.mask is not None and self.mask.dtype is not DType.bool

    @property
    def tensors(self) -> dict[str, Tensor]:
        named = {"mask": self.mask, "lengths": self.lengths, "pages": self.pages, "bounds": self.bounds}
        return {name: tensor for name, tensor in named.items() if tensor is not None}


class Attention(Record, frozen=True, omit_defaults=True, tag_field="kind", tag="attention"):
    """softmax(softcap · tanh(scale · q kᵀ / softcap) + mask) v. Gradients need each row's `logsumexp`.

    Under an additive mask, `logsumexp` has twice the heads: the rows' maxima, and then the reciprocals of their sums.
    With `out_scale`, the result is quantised for the next product, and each row of each head has that scale. On the
    CPU, the heads share it.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    scale: float
    softcap: float | None = None
    visibility: Visibility = Visibility()
    logsumexp: Tensor | None = None
    out_scale: Tensor | None = None

    scalars = 0

    @property
    def named(self) -> dict[str, Tensor]:
        return {"q": self.q, "k": self.k, "v": self.v} | self._results | self.visibility.tensors

    @property
    def _results(self) -> dict[str, Tensor]:
        named = {"out": self.out, "logsumexp": self.logsumexp, "out_scale": self.out_scale}
        return {name: tensor for name, tensor in named.items() if tensor is not None}

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(self.named.values())

    @property
    def output_slots(self) -> tuple[int, ...]:
        return tuple(range(3, 3 + len(self._results)))

    @property
    def keys(self) -> int:
        """The most that a sequence can have."""
        pages = self.visibility.pages
        return self.k.shape[2] * (1 if pages is None else pages.shape[1])

    @property
    def scores(self) -> int:
        """Those inside the window, in all heads."""
        (batch, heads, queries, _), keys, (left, right, top_left, *_) = (
            self.q.shape,
            self.keys,
            astuple(self.visibility),
        )

        def before(shift: int) -> int:
            """Σ clip(query + shift, 0, keys), over the queries."""
            ramps = (maximum(end, 0) for end in (shift + queries, shift, shift + queries - keys, shift - keys))
            return sum(sign * end * (end - 1) // 2 for sign, end in zip((1, -1, -1, 1), ramps, strict=True))

        diagonal = 0 if top_left else keys - queries
        seen = queries * keys if right is None else before(diagonal + right + 1)
        return batch * heads * (seen - (0 if left is None else before(diagonal - left)))

    @property
    def flops(self) -> int:
        return 2 * self.scores * (self.q.shape[3] + self.v.shape[3])

    @property
    def least_bytes(self) -> int:
        return sum(tensor.distinct_bytes for tensor in self.tensors)

    @property
    def pin_key(self) -> tuple[object, ...]:
        return self.q.dtype, self.q.shape[3], self.v.shape[3]

    def __str__(self) -> str:
        (batch, heads, queries, width), seen = self.q.shape, self.visibility
        window = "causal" if (seen.left, seen.right) == (None, 0) else f"window ({seen.left}, {seen.right})"
        notes = [*seen.tensors] if (seen.left, seen.right) == (None, None) else [window, *seen.tensors]
        sizes = f"{batch} × {heads} ({self.k.shape[1]}) heads, {queries} × {self.keys} × {width}"
        return ", ".join(
            [f"attention {sizes} {self.q.dtype}", *notes, *(["which quantises its result"] if self.out_scale else [])]
        )


class AttentionGradients(Record, frozen=True):
    """Those of q, k and v, from that of the output."""

    forward: Attention
    d_out: Tensor
    d_q: Tensor
    d_k: Tensor
    d_v: Tensor

    scalars = 0
    output_slots = (6, 7, 8)

    @property
    def named(self) -> dict[str, Tensor]:
        optional = self.forward.visibility.tensors
        required = {name: tensor for name, tensor in self.forward.named.items() if name not in optional}
        return required | {"d_out": self.d_out, "d_q": self.d_q, "d_k": self.d_k, "d_v": self.d_v} | optional

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(self.named.values())

    @property
    def flops(self) -> int:
        return self.forward.flops * 5 // 2

    @property
    def least_bytes(self) -> int:
        return sum(tensor.distinct_bytes for tensor in self.tensors)

    @property
    def pin_key(self) -> tuple[object, ...]:
        return self.forward.pin_key

    def __str__(self) -> str:
        return f"the gradients of {self.forward}"
