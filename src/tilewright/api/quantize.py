"""Weights in 8 or 4 bits."""

from typing import Any

from tilewright.frontends.eager.packed import Quantized, host_matrices, packed_codes
from tilewright.ops.quantized import checked_format, quantized


def quantize(weights: Any, format: str, *, group: int | None = None) -> Quantized:
    """Rounds (K, N) or (experts, K, N) weights to "int8", "int4", "fp8" or "mxfp4". The result stands in for `b`.

    Each `group` steps of a column share a scale: by default 128 in int4, 32 in mxfp4, and otherwise all K.
    """
    matrices = host_matrices("weights", weights)
    return packed_codes(weights, [quantized(matrix, checked_format(format), group) for matrix in matrices])
