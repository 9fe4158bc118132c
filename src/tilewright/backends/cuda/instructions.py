"""The multiply instructions that every GPU from compute capability 8.0 on has, and how each is fed."""

from dataclasses import dataclass

from tilewright.dtypes import DType, accumulator
from tilewright.layout import Layout, size
from tilewright.layout.atoms import Atom, find_atom
from tilewright.ops.contraction import Contraction

STEP_BYTES = 32  # the depth of one tensor-core instruction
_MMA_SYNC = {
    DType.bf16: "SM80_16x8x16_F32BF16BF16F32_TN",
    DType.f16: "SM80_16x8x16_F32F16F16F32_TN",
    DType.f32: "SM80_16x8x8_F32TF32TF32F32_TN",
    DType.f64: "SM80_8x8x4_F64F64F64F64_TN",
}
_FOUR_DEEP = Layout((1, 4), (0, 1))
_FMA = Atom("FMA", (1, 1, 4), Layout(1), _FOUR_DEEP, _FOUR_DEEP, Layout((1, 1), (0, 0)))

_FMA_SOURCE = """using Register = f32;
using Total = f32;
DEVICE void mma(f32* d, const f32* a, const f32* b) {
#pragma unroll
  for (int k = 0; k < 4; ++k) *d = fmaf(a[k], b[k], *d);
}"""


def operand_type(dtype: DType) -> str:
    """As PTX's tensor-core instructions spell it."""
    return {DType.f32: "tf32", DType.i8: "s8"}.get(dtype, dtype)


def is_strict_f32(problem: Contraction) -> bool:
    return problem.dtype is DType.f32 and problem.precision is None


def suits_wgmma(problem: Contraction) -> bool:
    return problem.dtype is not DType.f64 and not is_strict_f32(problem)


@dataclass(frozen=True)
class MmaInstruction:
    """`mma.sync` on `dtype`, or else one thread's FMAs over 16 bytes of k."""

    dtype: DType
    tensor_core: bool = True
    capability: int = 80

    @property
    def atom(self) -> Atom:
        if self.dtype is DType.f64 and self.capability == 90:
            return find_atom("SM90_16x8x4_F64F64F64F64_TN")  # the older shape runs at half the rate there
        return find_atom(_MMA_SYNC[self.dtype]) if self.tensor_core else _FMA

    @property
    def register_elements(self) -> int:
        return max(1, 4 // self.dtype.itemsize)

    def suits_ldmatrix(self, k_major: bool) -> bool:
        """It transposes only 16-bit elements."""
        return self.tensor_core and self.dtype.itemsize <= (4 if k_major else 2)

    def fetch_registers(self, k_major: bool) -> int:
        """What one read of shared memory fills."""
        return 4 if self.suits_ldmatrix(k_major) or not self.tensor_core else 1

    def registers(self, operand: Layout) -> int:
        return size(operand[1]) // self.register_elements

    def multiply_source(self) -> str:
        """`mma(d, a, b)` adds one instruction's product to `d`. `Register` is what holds a and b, and `Total` d."""
        if not self.tensor_core:
            return _FMA_SOURCE
        atom, sums = self.atom, accumulator(self.dtype)
        a, b, d = self.registers(atom.a), self.registers(atom.b), size(atom.c[1])
        register, operand, total = ("f64", "d", "d") if self.dtype is DType.f64 else ("u32", "r", "f")
        places = [range(d), range(d, d + a), range(d + a, d + a + b), range(d)]
        lists = ", ".join("{" + ", ".join(f"%{place}" for place in group) + "}" for group in places)
        outputs = ", ".join(f'"+{total}"(d[{i}])' for i in range(d))
        inputs = ", ".join(f'"{operand}"({name}[{i}])' for name, count in (("a", a), ("b", b)) for i in range(count))
        shape, inputs_type = "m{}n{}k{}".format(*atom.shape), operand_type(self.dtype)
        return f"""using Register = {register};
using Total = {sums};
DEVICE void mma(Total* d, const Register* a, const Register* b) {{
  asm("mma.sync.aligned.{shape}.row.col.{sums}.{inputs_type}.{inputs_type}.{sums} "
      "{lists};"
      : {outputs}
      : {inputs});
}}"""
