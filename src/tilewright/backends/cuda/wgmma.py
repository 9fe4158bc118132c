"""wgmma as a C++ function. PTX wants each of its registers spelt out."""

from collections.abc import Sequence

from tilewright.backends.cuda.instructions import STEP_BYTES, operand_type
from tilewright.dtypes import BYTES, DType


def _listed(items: Sequence[str], joint: str) -> str:
    return joint.join(", ".join(items[first : first + 8]) for first in range(0, len(items), 8))


def statement(
    dtype: DType,
    sums: Sequence[str],
    a_k_major: bool | None,
    b_k_major: bool,
    accumulate: str | None = "accumulate",
    b_dtype: DType | None = None,
) -> str:
    """It reads the descriptors `a` and `b` or, where `a_k_major` is None, the four registers `a`.

    `accumulate` is the condition under which it adds to `sums`. With None it overwrites them. Only bytes may have
    a `b_dtype` of their own.
    """
    count, elements = len(sums), f"{operand_type(dtype)}.{operand_type(b_dtype or dtype)}"
    total, register, signs = ("s32", "r", "") if dtype in BYTES else ("f32", "f", ", 1, 1")
    inputs = [f'"r"(a[{i}])' for i in range(4)] if a_k_major is None else ['"l"(a)']
    a = ", ".join(f"%{count + i}" for i in range(len(inputs)))
    a, b = f"{{{a}}}" if a_k_major is None else a, count + len(inputs)
    majors = [k_major for k_major in (a_k_major, b_k_major) if k_major is not None and dtype.itemsize == 2]
    transposes = "".join(f", {int(not k_major)}" for k_major in majors)
    registers = _listed([f"%{value}" for value in range(count)], ', "\n      "')
    outputs = _listed([f'"{"+" if accumulate else "="}{register}"({each})' for each in sums], ",\n        ")
    return f"""  asm volatile(
      "{{\\n\\t.reg .pred accumulate;\\n\\tsetp.ne.b32 accumulate, %{b + 1}, 0;\\n\\t"
      "wgmma.mma_async.sync.aligned.m64n{2 * count}k{STEP_BYTES // dtype.itemsize}.{total}.{elements} {{"
      "{registers}}}, "
      "{a}, %{b}, accumulate{signs}{transposes};\\n\\t}}"
      : {outputs}
      : {", ".join(inputs)}, "l"(b), "{"r" if accumulate else "n"}"(int({accumulate or "false"})));"""
