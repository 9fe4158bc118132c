"""The mma.sync instructions, which every GPU from compute capability 8.0 on has."""

from typing import NamedTuple

from tilewright.dtypes import DType, accumulator


class Instruction(NamedTuple):
    """`registers` are one lane's, for a, b and the sums."""

    atom: str
    shape: str
    ptx_type: str
    registers: tuple[int, int, int]


INSTRUCTIONS = {
    DType.bf16: Instruction("SM80_16x8x16_F32BF16BF16F32_TN", "m16n8k16", "bf16", (4, 2, 4)),
    DType.f16: Instruction("SM80_16x8x16_F32F16F16F32_TN", "m16n8k16", "f16", (4, 2, 4)),
    DType.f32: Instruction("SM80_16x8x8_F32TF32TF32F32_TN", "m16n8k8", "tf32", (4, 2, 4)),
    DType.f64: Instruction("SM80_8x8x4_F64F64F64F64_TN", "m8n8k4", "f64", (1, 1, 2)),
}


def definition(dtype: DType) -> str:
    """`mma(d, a, b)` adds one instruction's product to `d`. `Register` is what holds a and b."""
    instruction, sums = INSTRUCTIONS[dtype], accumulator(dtype)
    a, b, d = instruction.registers
    register, operand, total = ("f64", "d", "d") if dtype is DType.f64 else ("u32", "r", "f")
    places = [range(d), range(d, d + a), range(d + a, d + a + b), range(d)]
    lists = ", ".join("{" + ", ".join(f"%{place}" for place in group) + "}" for group in places)
    outputs = ", ".join(f'"+{total}"(d[{i}])' for i in range(d))
    inputs = ", ".join(f'"{operand}"({name}[{i}])' for name, count in (("a", a), ("b", b)) for i in range(count))
    return f"""using Register = {register};
DEVICE void mma({sums}* d, const Register* a, const Register* b) {{
  asm("mma.sync.aligned.{instruction.shape}.row.col.{sums}.{instruction.ptx_type}.{instruction.ptx_type}.{sums} "
      "{lists};"
      : {outputs}
      : {inputs});
}}"""
