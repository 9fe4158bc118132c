"""A matmul whose rows are shared among experts, or whose operands or result are scaled block by block."""

from msgspec.structs import replace

from tilewright.hardware.machine import Record
from tilewright.ops.coding import SCALE_BLOCK
from tilewright.ops.contraction import OUT_SLOT
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import Tensor, ceil_div


def scale_with_rows(scale: Tensor | None, rows: int) -> Tensor | None:
    return scale and replace(scale, shape=(*scale.shape[:2], rows, scale.shape[3]))


class ExtendedMatmul(Record, frozen=True, omit_defaults=True, tag_field="kind", tag="extended matmul"):
    """With `offsets`, the inner batch axis counts experts, who all see the same a and out.

    Expert e computes the rows from offsets[e − 1] up to offsets[e], clamped to those that exist. Later rows are zero.

    The scales have the axes of their operands, with one element for each block of depth. That of b has a row for each
    of b's, or for each block of them. With `out_scale`, the result is quantised for the next product: each
    block of a row is divided by its largest size over the largest code, and that scale is an output too. On the CPU,
    the block is the whole row.
    """

    matmul: Matmul
    a_scale: Tensor | None = None
    b_scale: Tensor | None = None
    offsets: Tensor | None = None
    out_scale: Tensor | None = None

    @property
    def extras(self) -> dict[str, Tensor]:
        named = {"a_scale": self.a_scale, "b_scale": self.b_scale, "offsets": self.offsets, "out_scale": self.out_scale}
        return {name: tensor for name, tensor in named.items() if tensor}

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.matmul.tensors, *self.extras.values())

    @property
    def output_slots(self) -> tuple[int, ...]:
        return (OUT_SLOT, len(self.tensors) - 1) if self.out_scale else (OUT_SLOT,)

    @property
    def scalars(self) -> int:
        return self.matmul.scalars

    @property
    def is_scaled(self) -> bool:
        return bool(self.a_scale or self.b_scale)

    @property
    def columns_in_a_block(self) -> int:
        """Those of the product that share one of b's scales."""
        return SCALE_BLOCK if self.b_scale and self.b_scale.shape[2] != self.matmul.b.shape[2] else 1

    @property
    def extents(self) -> tuple[int, int, int, int]:
        return self.matmul.extents

    @property
    def flops(self) -> int:
        batch, m, n, k = self.matmul.extents
        return 2 * (min(batch, 1) if self.offsets else batch) * m * n * k

    @property
    def least_bytes(self) -> int:
        return sum(tensor.distinct_bytes for tensor in self.tensors)

    @property
    def pin_key(self) -> tuple[object, ...]:
        return *self.matmul.pin_key, *self.extras

    def one_expert(self, rows: int, columns: int) -> "ExtendedMatmul":
        """A corner of the first expert's product."""

        def corner(tensor: Tensor, height: int, width: int) -> Tensor:
            return tensor.with_axes([(1, 0), (1, 0), (height, tensor.strides[2]), (width, tensor.strides[3])])

        a, b, *results = self.matmul.tensors
        out, *sides = (corner(tensor, rows, columns) for tensor in results)
        operands = {"a": corner(a, rows, a.shape[3]), "b": corner(b, columns, b.shape[3]), "out": out}
        matmul = replace(self.matmul, **operands, epilogue=replace(self.matmul.epilogue, tensors=tuple(sides)))
        blocks, scale_rows = ceil_div(a.shape[3], SCALE_BLOCK), ceil_div(columns, self.columns_in_a_block)
        a_scale = self.a_scale and corner(self.a_scale, rows, blocks)
        return ExtendedMatmul(matmul, a_scale, self.b_scale and corner(self.b_scale, scale_rows, blocks))

    def with_rows(self, rows: int) -> "ExtendedMatmul":
        a_scale, out_scale = (scale_with_rows(scale, rows) for scale in (self.a_scale, self.out_scale))
        return replace(self, matmul=self.matmul.with_rows(rows), a_scale=a_scale, out_scale=out_scale)

    def __str__(self) -> str:
        batch, m, n, k = self.matmul.extents
        title = f"matmul {m}x{n}x{k} among {batch} experts, {self.matmul.types}" if self.offsets else str(self.matmul)
        title = f"{title}, scaled in blocks" if self.is_scaled else title
        return f"{title}, which quantises its result" if self.out_scale else title
