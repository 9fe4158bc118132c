"""wgmma as a C++ function. PTX wants each of its registers spelt out."""

from collections.abc import Sequence

from tilewright.backends.cuda.instructions import STEP_BYTES, operand_type
from tilewright.dtypes import DType


def _listed(items: Sequence[str], joint: str) -> str:
    return joint.join(", ".join(items[first : first + 8]) for first in range(0, len(items), 8))


def statement(
    dtype: DType, sums: Sequence[str], a_k_major: bool | None, b_k_major: bool, accumulate: str | None = "accumulate"
) -> str:
    """It reads the descriptors `a` and `b` or, where `a_k_major` is None, the four registers `a`.

    `accumulate` is the condition under which it adds to `sums`. With None it overwrites them.
    """
    count, element = len(sums), operand_type(dtype)
    inputs = [f'"r"(a[{i}])' for i in range(4)] if a_k_major is None else ['"l"(a)']
    a = ", ".join(f"%{count + i}" for i in range(len(inputs)))
    a, b = f"{{{a}}}" if a_k_major is None else a, count + len(inputs)
    majors = [k_major for k_major in (a_k_major, b_k_major) if k_major is not None and dtype.itemsize == 2]
    transposes = "".join(f", {int(not k_major)}" for k_major in majors)
    registers = _listed([f"%{value}" for value in range(count)], ', "\n      "')
    outputs = _listed([f'"{"+" if accumulate else "="}f"({each})' for each in sums], ",\n        ")
    return f"""  asm volatile(
      "{{\\n\\t.reg .pred accumulate;\\n\\tsetp.ne.b32 accumulate, %{b + 1}, 0;\\n\\t"
      "wgmma.mma_async.sync.aligned.m64n{2 * count}k{STEP_BYTES // dtype.itemsize}.f32.{element}.{element} {{"
      "{registers}}}, "
      "{a}, %{b}, accumulate, 1, 1{transposes};\\n\\t}}"
      : {outputs}
      : {", ".join(inputs)}, "l"(b), "{"r" if accumulate else "n"}"(int({accumulate or "false"})));"""
