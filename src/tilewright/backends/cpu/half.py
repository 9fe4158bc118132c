"""Conversions of f16 in integer arithmetic. On x86 without F16C, LLVM calls these two functions by name."""

from functools import cache

from tilewright.backends.cpu.ir import F16, F32, I16, I32, Function, Value, new_module

SYMBOLS = WIDEN, NARROW = "__extendhfsf2", "__truncsfhf2"
_EXTRA_BITS = 13  # of f32's mantissa
_REBIAS = (127 - 15) << 23
_INFINITY, _HALF_INFINITY, _HALF_NAN = 0x7F800000, 0x7C00, 0x7E00
_LEAST_NORMAL, _OVERFLOWS = _REBIAS + (1 << 23), _REBIAS + (31 << 23)  # 2⁻¹⁴ and 2¹⁶, as bits of an f32


def _widened(half: Value) -> Value:
    bits = half.convert("bitcast", I16).convert("zext", I32)
    size = bits & 0x7FFF
    subnormal = (size.convert("sitofp", F32) * 2.0**-24).convert("bitcast", I32)
    normal = (size >= _HALF_INFINITY).select(size << _EXTRA_BITS | _INFINITY, (size << _EXTRA_BITS) + _REBIAS)
    return ((size < 1 << 10).select(subnormal, normal) | (bits & 0x8000) << 16).convert("bitcast", F32)


def _narrowed(single: Value) -> Value:
    bits = single.convert("bitcast", I32)
    size = bits & 0x7FFFFFFF
    # The last place of 0.5 is that of a subnormal f16, so the addition does the rounding.
    subnormal = (size.convert("bitcast", F32) + 0.5).convert("bitcast", I32) & 0x7FF
    normal = (size - _REBIAS + 0xFFF + (size >> _EXTRA_BITS & 1)) >> _EXTRA_BITS
    beyond = (size > _INFINITY).select(size.like(_HALF_NAN), _HALF_INFINITY)
    result = (size >= _OVERFLOWS).select(beyond, (size < _LEAST_NORMAL).select(subnormal, normal))
    return (result | bits >> 16 & 0x8000).convert("trunc", I16).convert("bitcast", F16)


@cache
def source() -> str:
    module = new_module("half")
    with Function(module, WIDEN, [F16], F32) as f:
        f.emit("ret", _widened(f.arguments[0]))
    with Function(module, NARROW, [F32], F16) as f:
        f.emit("ret", _narrowed(f.arguments[0]))
    return str(module)
