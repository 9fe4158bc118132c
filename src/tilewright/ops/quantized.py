"""Quantised weights on the host: making their codes, packing them, and what they mean."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast, get_args

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import DType
from tilewright.errors import InputError, unknown
from tilewright.ops.coding import LEAST_SCALE, PANEL, Coding, Format
from tilewright.ops.tensor import Tensor, ceil_div, round_up
from tilewright.scalar.expr import Expr, apply, const
from tilewright.scalar.functions import clamp

DYNAMIC = "-dynamic"
SCHEMES = *get_args(Format), f"int8{DYNAMIC}", f"fp8{DYNAMIC}"
_FLOAT_TYPES = {"fp8": "float8_e4m3fn", "mxfp4": "float4_e2m1fn"}
_USUAL_GROUPS = {"int4": 128, "mxfp4": 32}
LARGEST_CODES = {"int8": 127, "fp8": 448, "mxfp4": 6}
LARGEST_ACTIVATIONS = {DType.i8: LARGEST_CODES["int8"], DType.e4m3: LARGEST_CODES["fp8"]}
_LARGEST_SCALE = 2.0**113  # kernels multiply it by up to 2¹⁴


def _code_type(format: Format) -> np.dtype[Any]:
    import ml_dtypes  # some releases take over a second to import

    return np.dtype(getattr(ml_dtypes, _FLOAT_TYPES[format]) if format in _FLOAT_TYPES else np.int8)


def _in_groups(values: NDArray[Any], group: int) -> NDArray[Any]:
    """(K, N) as (groups, group, N), filled up with zeros."""
    (k, n), spare = values.shape, -len(values) % group
    whole = np.concatenate([values, np.zeros((spare, n), values.dtype)]) if spare else values
    return whole.reshape(ceil_div(k, group), group, n)


def _checked_group(group: object, format: Format, k: int) -> int:
    if not isinstance(group, int | np.integer) or group < 1:
        raise InputError(f"group={group!r} must be a positive integer, such as 128")
    if group < k and group % Coding(format, 1).steps_in_byte:
        raise InputError(f"group={group} must be even for {format}, whose bytes hold two steps; {group + 1} would work")
    return min(int(group), max(k, 1))


def coding_with(format: Format, group: int, zeros: NDArray[Any]) -> Coding:
    has_zeros = bool((zeros != Coding(format, group).usual_zero).any())
    return Coding(format, group, has_zeros, has_whole_zeros=bool((zeros == np.rint(zeros).clip(-128, 127)).all()))


@dataclass(frozen=True, eq=False)
class Codes:
    """`codes` are (K, N). `scales` and `zeros` are f32, and have a row for each group."""

    coding: Coding
    codes: NDArray[Any]
    scales: NDArray[np.float32]
    zeros: NDArray[np.float32]

    @staticmethod
    def can_hold(scales: NDArray[Any], zeros: NDArray[Any]) -> bool:
        return bool((abs(scales) < _LARGEST_SCALE).all() and np.isfinite(zeros).all())

    @staticmethod
    def of(format: Format, group: int, codes: NDArray[Any], scales: NDArray[Any], zeros: NDArray[Any]) -> Codes:
        if not Codes.can_hold(scales, zeros):
            raise InputError(f"weights and zero points must be finite, and scales under {_LARGEST_SCALE:.0e}")
        return Codes(coding_with(format, group, zeros), codes, scales.astype("f4"), zeros.astype("f4"))

    @property
    def tensor(self) -> Tensor:
        return coded_tensor(self.coding, self.codes.shape[1], self.codes.shape[0]).permuted(1, 0)

    def values(self) -> NDArray[np.float32]:
        groups = np.arange(len(self.codes)) // self.coding.group
        return cast(NDArray[np.float32], (self.codes.astype("f4") - self.zeros[groups]) * self.scales[groups])

    def pack(self, memory: NDArray[np.uint8]) -> None:
        coding, (k, n) = self.coding, self.codes.shape
        spare = 0, -n % PANEL
        rows = _in_groups(self.codes.view(np.uint8), coding.group)
        rows = np.pad(rows, [(0, 0), (0, coding.group % coding.steps_in_byte), spare])
        if coding.steps_in_byte == 2:
            rows = rows[:, ::2] & 15 | rows[:, 1::2] << 4
        header = np.pad(np.stack([self.scales, self.zeros][: 1 + coding.has_zeros], 1), [(0, 0), (0, 0), spare])
        for part, place in zip((header, rows), _parts(memory, coding, k, n), strict=True):
            place[:] = part.reshape(place.shape)

    @staticmethod
    def unpacked(memory: NDArray[np.uint8], tensor: Tensor) -> Codes:
        assert tensor.coding
        coding, (k, n) = tensor.coding, tensor.shape
        header, rows = (part.reshape(*part.shape[:2], round_up(n, PANEL)) for part in _parts(memory, coding, k, n))
        if coding.steps_in_byte == 2:
            rows = np.stack([rows & 15, rows >> 4], 2).reshape(len(rows), 2 * rows.shape[1], rows.shape[2])
        codes = rows[:, : coding.group, :n].reshape(len(rows) * coding.group, n)[:k].view(_code_type(coding.format))
        scales = header[:, 0, :n]
        return Codes(coding, codes, scales, header[:, 1, :n] if coding.has_zeros else 0 * scales + coding.usual_zero)


def with_one_coding(matrices: Sequence[Codes]) -> list[Codes]:
    """If any expert has zero points, all store them."""
    coding = max((each.coding for each in matrices), key=lambda coding: (not coding.has_whole_zeros, coding.has_zeros))
    return [replace(each, coding=coding) for each in matrices]


def packed_in_turn(matrices: Sequence[Codes]) -> NDArray[np.uint8]:
    """Of one coding and shape. It starts on a cache line."""
    size = matrices[0].coding.nbytes(*matrices[0].codes.shape[::-1])
    memory = np.empty(len(matrices) * size + PANEL, np.uint8)
    memory = memory[-memory.ctypes.data % PANEL :][: len(matrices) * size]
    for index, codes in enumerate(matrices):
        codes.pack(memory[index * size : (index + 1) * size])
    return memory


def _parts(memory: NDArray[np.uint8], coding: Coding, k: int, n: int) -> list[NDArray[Any]]:
    """Views of the headers and of the codes, each as (groups, rows, panels, columns)."""
    counts = ceil_div(n, PANEL), ceil_div(k, coding.group)
    groups = memory.reshape(*counts, coding.group_bytes)
    parts = groups[..., : coding.header_bytes].view("f4"), groups[..., coding.header_bytes :]
    return [part.reshape(*counts, part.shape[2] // PANEL, PANEL).transpose(1, 2, 0, 3) for part in parts]


def checked_format(name: object) -> Format:
    if name not in get_args(Format):
        raise unknown("format", str(name), get_args(Format))
    return cast(Format, name)


def checked_scheme(name: object) -> str:
    """What a whole model is quantised to: a format of weights, or one of activations too."""
    if name not in SCHEMES:
        raise unknown("format", str(name), SCHEMES)
    return str(name)


def coding_for(format: Format, k: int, group: int | None = None) -> Coding:
    """Only int4 is so coarse that zero points pay."""
    group = _USUAL_GROUPS.get(format, max(k, 1)) if group is None else group
    return Coding(format, _checked_group(group, format, k), has_zeros=format == "int4")


def coded_tensor(coding: Coding, n: int, k: int, dtype: DType = DType.f32) -> Tensor:
    return Tensor(dtype, (n, k), (1, PANEL), panel=PANEL, coding=coding)


def _rounded(weights: NDArray[Any], format: Format, group: int) -> tuple[NDArray[Any], ...]:
    """Codes, scales and zero points."""
    (k, n), grouped = weights.shape, _in_groups(np.ascontiguousarray(weights).astype("f4", copy=False), group)
    least, most = grouped.min(1, initial=0), grouped.max(1, initial=0)
    with np.errstate(all="ignore"):  # weights that are not finite are refused by their scales
        scales = most / 15 - least / 15 if format == "int4" else np.maximum(most, -least) / LARGEST_CODES[format]
        if format == "mxfp4":  # the standard's power of two, under which the largest weights may saturate
            scales = np.exp2(np.floor(np.log2(np.maximum(most, -least))) - 2)
        divisors = np.where(scales > 0, scales, 1)
        zeros = np.rint(-least / divisors) if format == "int4" else np.zeros_like(scales)
        steps = grouped / divisors[:, None]
        if format not in _FLOAT_TYPES:
            steps = np.rint(steps) + zeros[:, None]
        limits = (0, 15) if format == "int4" else (-LARGEST_CODES[format], LARGEST_CODES[format])
        codes = steps.clip(*limits).astype(_code_type(format)).reshape(len(steps) * group, n)[:k]
    return codes, scales, zeros


def quantized(weights: NDArray[Any], format: Format, group: int | None = None) -> Codes:
    """Rounds (K, N) weights to the nearest code: on all cores, in strips that stay in their caches."""
    k, n = weights.shape
    group = coding_for(format, k, group).group
    strips = (weights[:, first : first + PANEL] for first in range(0, max(n, 1), PANEL))
    with ThreadPoolExecutor() as threads:
        parts = zip(*threads.map(partial(_rounded, format=format, group=group), strips), strict=True)
    return Codes.of(format, group, *(np.concatenate(part, 1) for part in parts))


def _for_each_group(name: str, given: NDArray[Any], group: int, k: int, n: int) -> NDArray[Any]:
    """One value may serve a whole axis, or a square block."""
    rows, groups = np.atleast_2d(given).astype("f8"), ceil_div(k, group)
    if rows.ndim > 2 or len(rows) not in (1, groups) or rows.shape[1] not in (1, n, ceil_div(n, group)):
        raise InputError(f"{name} has shape {given.shape}; ({k}, {n}) values in groups of {group} need {(groups, n)}")
    return np.broadcast_to(rows if rows.shape[1] in (1, n) else rows[:, np.arange(n) // group], (groups, n))


def adopted(values: NDArray[Any], scales: NDArray[Any], zeros: NDArray[Any], bits: object, group: int | None) -> Codes:
    """(K, N) values that were quantised elsewhere: integers of either signedness, or floats that the format holds."""
    if bits not in (4, 8):
        raise InputError(f"bits={bits!r} must be 4 or 8")
    (k, n), is_integer, half = values.shape, values.dtype.kind in "iu", 8 if bits == 4 else 128
    format = checked_format(f"int{bits}" if is_integer else "mxfp4" if bits == 4 else "fp8")
    if group is None:
        groups = max(len(np.atleast_2d(scales)), 1)
        if k % groups:
            raise InputError(f"scales has {groups} rows, which do not divide the {k} of the values; give group=")
        group = max(k // groups, 1)
    group = _checked_group(group, format, k)
    scales, zeros = (_for_each_group(*named, group, k, n) for named in (("scales", scales), ("zeros", zeros)))
    if not is_integer:
        codes = values.astype(_code_type(format))
        if (codes.astype("f4") != values).any() or zeros.any():
            raise InputError(f"floats of {bits} bits must be finite {_FLOAT_TYPES[format]} values, with no zeros given")
        return Codes.of(format, group, codes, scales, zeros)
    least, most = int(values.min(initial=0)), int(values.max(initial=0))
    if least < -half or most >= (half if least < 0 else 2 * half):
        ranges = f"{-half} to {half - 1}, or 0 to {2 * half - 1}"
        raise InputError(f"with bits={bits}, values must be {ranges}; unpack them, one to an element")
    shift = half * (least < 0) if bits == 4 else -half * (most >= half)  # into the range of our codes
    return Codes.of(format, group, (values.astype(np.int16) + shift).astype(np.int8), scales, zeros + shift)


def activation_scale(largest_size: Expr, dtype: DType) -> Expr:
    return apply("max", largest_size / float(LARGEST_ACTIVATIONS[dtype]), LEAST_SCALE)


def activation_code(value: Expr, scale: Expr, dtype: DType) -> Expr:
    """As a real, which a store as `dtype` makes the code."""
    steps = value * (const(1) / scale)  # one division a row, whose last bit cannot round past the largest code
    largest = float(LARGEST_ACTIVATIONS[dtype])
    # The clamp changes no code, but a CPU converts several times faster when it knows that 32 bits will do.
    return clamp(apply("round", steps), -largest, largest) if dtype is DType.i8 else steps
