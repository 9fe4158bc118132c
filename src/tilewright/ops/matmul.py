"""Batched matrix multiplication."""

from __future__ import annotations

from msgspec.structs import replace

from tilewright.dtypes import BYTES, FLOATS, DType
from tilewright.ops.contraction import EXACT_SUM, Contraction, Epilogue
from tilewright.scalar.expr import ACC, nodes

_REALS = DType.bf16, DType.f16, DType.f32
_INTEGER_OPERATIONS = "int", "to_int", "to_real", "as_i8", "as_u8", "as_i32"


class Matmul(Contraction, frozen=True, tag="matmul"):
    """out[i, j, m, n] = Σ a[i, j, m, k] · b[i, j, n, k]. There are always two batch axes."""

    def __post_init__(self) -> None:
        (outer, inner, m, k), (_, _, n, _) = self.a.shape, self.b.shape
        self._check_shapes((outer, inner, n, k), (outer, inner, m, n))

    @property
    def extents(self) -> tuple[int, int, int, int]:
        outer, inner, m, n = self.out.shape
        return outer * inner, m, n, self.a.shape[3]

    @property
    def is_quantized(self) -> bool:
        return bool(self.b.coding) or any(tensor.dtype.itemsize == 1 for tensor in self.tensors)

    @property
    def has_real_epilogue(self) -> bool:
        """Whether it is all in 16- and 32-bit floats, or else leaves exact sums as they are."""
        if self.out.dtype is DType.i32:
            return self.dtype in BYTES and self.epilogue == Epilogue()
        are_real = all(tensor.dtype in _REALS for tensor in self.tensors[2:])
        return are_real and not any(node.op in _INTEGER_OPERATIONS for node in nodes(self.epilogue.expr))

    def why_not_typed(self) -> str | None:
        """Floats give floats. Bytes give their exact sums, or floats, or whatever a model makes of those sums."""
        a, b, out, *sides = (tensor.dtype for tensor in self.tensors)
        if not any(a in kind and b in kind for kind in (FLOATS, BYTES)):
            return f"operands are both floats or both bytes, not {a} and {b}"
        if all(dtype in FLOATS for dtype in (out, *sides)):
            return None
        if a in FLOATS:
            return "a product of floats takes floats, and gives them"
        is_exact = (out is DType.i32 and self.epilogue.expr == ACC) or EXACT_SUM in nodes(self.epilogue.expr)
        return None if is_exact else "a product of integers is i32 as it stands; for more, give floats and out_dtype"

    def before_quantizing(self) -> Matmul:
        """With the floats of which `out` holds the codes."""
        return replace(self, out=replace(self.out, dtype=DType.f32))

    def transposed(self) -> Matmul:
        """The same bytes computed as outᵀ = b · aᵀ."""
        out, *tensors = (tensor.permuted(0, 1, 3, 2) for tensor in self.tensors[2:])
        return replace(self, a=self.b, b=self.a, out=out, epilogue=replace(self.epilogue, tensors=tuple(tensors)))

    def with_rows(self, m: int) -> Matmul:
        a, out, *tensors = (
            replace(tensor, shape=(*tensor.shape[:2], m, tensor.shape[3])) for tensor in (self.a, *self.tensors[2:])
        )
        return replace(self, a=a, out=out, epilogue=replace(self.epilogue, tensors=tuple(tensors)))

    def __str__(self) -> str:
        batch, m, n, k = self.extents
        return f"matmul {f'{batch} of ' if batch != 1 else ''}{m}x{n}x{k}, {self.types}"
