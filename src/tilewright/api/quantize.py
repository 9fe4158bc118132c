"""Weights in 8 or 4 bits."""

from typing import Any

from tilewright.frontends.eager.packed import Quantized, host_matrix, packed_codes
from tilewright.ops.quantized import checked_format, quantized
from tilewright.runtime.arrays import library_of


def quantize(weights: Any, format: str, *, group: int | None = None) -> Quantized:
    """Rounds a (K, N) matrix to "int8", "int4", "fp8" or "mxfp4". The result stands in for `b` in `matmul`.

    Each `group` steps of a column share a scale: by default 128 in int4, 32 in mxfp4, and otherwise all K.
    """
    codes = quantized(host_matrix("weights", weights), checked_format(format), group)
    return packed_codes(codes, library_of(type(weights)))
