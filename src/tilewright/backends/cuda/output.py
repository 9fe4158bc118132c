"""The output and the epilogue's tensors as kernels/output.cuh sees them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Literal, TypeAlias

from tilewright.backends.cuda import codegen, params
from tilewright.backends.cuda.params import Address, Field
from tilewright.dtypes import BYTES, DType, accumulator
from tilewright.ops.contraction import FIRST_SIDE_SLOT, OUT_SLOT, Contraction
from tilewright.ops.conv import Conv
from tilewright.ops.tensor import MAX_ALIGNMENT, Tensor, merge_axes
from tilewright.sizes import gcd

Access: TypeAlias = Literal["gathered", "per_row", "per_column", "staged", "gate"]
_OUT = Address(OUT_SLOT)


@dataclass(frozen=True, eq=False)
class Output:
    """Tensors are (outer, inner, rows, columns), the output first.

    A convolution's rows are its pixels. Where those do not lie evenly apart, the tensors are `scattered`:
    (images, groups, lines, pixels of a line, columns).
    """

    problem: Contraction
    tensors: tuple[Tensor, ...]
    address: Address = _OUT

    @staticmethod
    def of(problem: Contraction, by_group: bool = True, scattered: bool = False) -> Output:
        """A convolution's groups are its inner batch, or else just runs of columns."""
        tensors = problem.tensors[OUT_SLOT:]
        if not isinstance(problem, Conv):
            return Output(problem, tensors)
        images, filters, p, q = problem.out.shape
        groups = problem.groups if by_group else 1
        pixels = merge_axes((images, p, q), [(t.strides[0], *t.strides[2:]) for t in tensors])

        def as_matrices(slot: int, tensor: Tensor) -> Tensor:
            image, (_, step), *lines = tensor.axes
            if not scattered and len(pixels) <= 1:
                image, lines = (1, 0), [(images * p * q, pixels[0][1][slot] if pixels else 0)]
            return tensor.with_axes([image, (groups, filters // groups * step), *lines, (filters // groups, step)])

        return Output(problem, tuple(as_matrices(slot, tensor) for slot, tensor in enumerate(tensors)))

    def transposed(self) -> Output:
        return Output(self.problem, tuple(tensor.permuted(0, 1, 3, 2) for tensor in self.tensors))

    @property
    def out(self) -> Tensor:
        return self.tensors[0]

    @property
    def sides(self) -> tuple[Tensor, ...]:
        return self.tensors[1:]

    @property
    def scattered(self) -> bool:
        return len(self.out.shape) == 5

    @cached_property
    def extents(self) -> tuple[int, int, int]:
        """Batch, rows and columns."""
        outer, inner, *rows, columns = self.out.shape
        return (inner, outer * prod(rows), columns) if self.scattered else (outer * inner, rows[0], columns)

    @cached_property
    def accesses(self) -> list[Access]:
        def access(side: Tensor) -> Access:
            along_rows = (side.strides[0], *side.strides[2:4]) if self.scattered else side.strides[2:3]
            return "per_column" if not any(along_rows) else "per_row" if side.strides[-1] == 0 else "gathered"

        return [access(side) for side in self.sides]

    @cached_property
    def run(self) -> int:
        """How many adjacent columns can always be stored at once."""
        out, size = self.out, self.out.dtype.itemsize
        if out.strides[-1] != 1:
            return 1
        return max(1, gcd(out.row_alignment(-1), MAX_ALIGNMENT, out.shape[-1] * size) // size)

    def definitions(self, run: int, accesses: list[Access] | None = None, is_quantized: bool = False) -> list[str]:
        """`run` is how many adjacent columns the kernel would like to store at once."""
        dtype = self.problem.dtype
        is_scaled_integer = dtype in BYTES and self.out.dtype is not DType.i32
        return [
            codegen.aliases(
                Input=dtype, Sum=DType.f32 if is_scaled_integer else accumulator(dtype), Output=self.out.dtype
            ),
            codegen.constants(SIDES=len(self.sides), SCATTERED=self.scattered, STORE_RUN=gcd(run, self.run)),
            *(
                f"template <> struct Side<{index}> {{ using Element = {side.dtype}; "
                f"static constexpr Access access = Access::{how}; }};"
                for index, (side, how) in enumerate(zip(self.sides, accesses or self.accesses, strict=True))
            ),
            codegen.math_namespace(dtype if dtype is DType.f64 else self.out.dtype, is_quantized),
            codegen.finish_function(self.problem.epilogue.expr),
        ]

    def fields(self) -> dict[str, Field]:
        out = params.view(self.address, self.out)
        sides = [params.view(Address(slot), side) for slot, side in enumerate(self.sides, FIRST_SIDE_SLOT)]
        lines, pixels = self.problem.out.shape[2:] if isinstance(self.problem, Conv) else (1, 1)
        return {
            "out": out,
            "sides": params.array(sides or [out]),  # C++ has no empty arrays
            "scalars": params.scalars(self.problem.epilogue.scalars),
            "m": params.int32(self.extents[1]),
            "n": params.int32(self.extents[2]),
            "inner_batch": params.divisor(self.out.shape[1]),
            "lines_in_image": params.divisor(lines),
            "pixels_in_line": params.divisor(pixels),
        }
