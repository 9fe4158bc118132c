"""The definitions and arguments that kernels/output.cuh reads."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from tilewright.backends.cuda import codegen, params
from tilewright.backends.cuda.params import Address, Field
from tilewright.dtypes import accumulator
from tilewright.tiling.problem import Matmul
from tilewright.tiling.tensor import Tensor

Access: TypeAlias = Literal["gathered", "per_row", "per_column", "staged"]
OUT_SLOT, FIRST_SIDE_SLOT = 2, 3


def access(side: Tensor) -> Access:
    *_, rows, columns = side.strides
    return "per_column" if rows == 0 else "per_row" if columns == 0 else "gathered"


def definitions(problem: Matmul, accesses: Sequence[Access]) -> list[str]:
    out, sides = problem.out, problem.epilogue.tensors
    pairs_aligned = out.strides[3] == 1 and out.shape[3] % 2 == 0 and out.row_alignment(3) >= 2 * out.dtype.itemsize
    return [
        codegen.aliases(Input=problem.dtype, Sum=accumulator(problem.dtype), Output=out.dtype),
        codegen.constants(SIDES=len(sides), PAIRS_ALIGNED=pairs_aligned),
        *(
            f"template <> struct Side<{index}> {{ using Element = {side.dtype}; "
            f"static constexpr Access access = Access::{how}; }};"
            for index, (side, how) in enumerate(zip(sides, accesses, strict=True))
        ),
        codegen.math_namespace(out.dtype),
        codegen.finish_function(problem.epilogue.expr),
    ]


def fields(problem: Matmul) -> dict[str, Field]:
    out = params.view(Address(OUT_SLOT), problem.out)
    sides = [params.view(Address(slot), side) for slot, side in enumerate(problem.epilogue.tensors, FIRST_SIDE_SLOT)]
    return {
        "out": out,
        "sides": params.array(sides or [out]),  # C++ has no empty arrays
        "scalars": params.scalars(problem.epilogue.scalars),
        "m": params.int32(problem.out.shape[2]),
        "n": params.int32(problem.out.shape[3]),
    }
