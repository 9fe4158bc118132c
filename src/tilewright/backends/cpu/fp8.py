"""Conversions between f32 and the bits of e4m3, which has NaN but no infinity."""

from tilewright.backends.cpu.ir import F16, F32, I8, I16, I32, Value

_EXTRA_BITS = 20  # of f32's mantissa
_REBIAS = (127 - 7) << 23
_LEAST_NORMAL, _NAN = _REBIAS + (1 << 23), 0x7F


def widened(byte: Value) -> Value:
    """The bits move into an f16's, subnormals and all. Only a NaN carries into the top bit of the exponent."""
    half = byte.convert("sext", I16) << 7 & 0xBF80
    return (half | half + 0x80 & 0x4000).convert("bitcast", F16).convert("fpext", F32) * 2.0**8


def narrowed(single: Value) -> Value:
    """Rounds to nearest even. What is too large becomes NaN."""
    bits = single.convert("bitcast", I32)
    size = bits & 0x7FFFFFFF
    # The last place of 2¹⁴ is that of a subnormal, so the addition does the rounding.
    subnormal = (size.convert("bitcast", F32) + 2.0**14).convert("bitcast", I32) & 0xF
    normal = (size - _REBIAS + 0x7FFFF + (size >> _EXTRA_BITS & 1)) >> _EXTRA_BITS
    return ((size < _LEAST_NORMAL).select(subnormal, normal.at_most(_NAN)) | bits >> 24 & 0x80).convert("trunc", I8)
