"""A kernel's run-time arguments. One description gives both the C++ struct and its bytes."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tilewright.ops.tensor import Tensor

Encoder: TypeAlias = Callable[[tuple[int, ...], tuple[float, ...]], bytes]


class Address(NamedTuple):
    """So many bytes past one of the addresses that a kernel is called with."""

    slot: int
    offset: int = 0

    def resolve(self, addresses: Sequence[int]) -> int:
        return addresses[self.slot] + self.offset


WORKSPACE = -1


class Field(NamedTuple):
    """`content` is the bytes or, if they differ from call to call, their encoder."""

    c_type: str
    alignment: int
    content: bytes | Encoder
    length: int | None = None  # of an array


def _encoder(content: bytes | Encoder) -> Encoder:
    return content if callable(content) else lambda *_: content


def _join(contents: Sequence[bytes | Encoder]) -> bytes | Encoder:
    merged: list[bytes | Encoder] = [b""]
    for content in contents:
        if isinstance(content, bytes) and isinstance(merged[-1], bytes):
            merged[-1] += content
        else:
            merged.append(content)
    if len(merged) == 1:
        return merged[0]
    encoders = [_encoder(content) for content in merged if content]
    return lambda addresses, scalars: b"".join([encode(addresses, scalars) for encode in encoders])


def int32(value: int) -> Field:
    return Field("int", 4, struct.pack("i", value))


def int64(value: int) -> Field:
    return Field("i64", 8, struct.pack("q", value))


def divisor(value: int) -> Field:
    shift = (value - 1).bit_length()
    multiplier = (((1 << shift) - value) << 32) // value + 1
    return Field("Divisor", 4, struct.pack("3I", value, multiplier, shift))


def pointer(address: Address) -> Field:
    return Field("void*", 8, lambda addresses, _: struct.pack("Q", address.resolve(addresses)))


def view(address: Address, tensor: Tensor) -> Field:
    outer, inner, *line, row, column = tensor.strides
    return Field("View", 8, _join([pointer(address).content, struct.pack("5q", outer, inner, sum(line), row, column)]))


def scalars(count: int) -> Field:
    content: Encoder = lambda _, values: struct.pack(f"{count}d", *values)  # noqa: E731
    return Field("f64", 8, content if count else bytes(8), max(count, 1))


def array(fields: Sequence[Field]) -> Field:
    return fields[0]._replace(content=_join([field.content for field in fields]), length=len(fields))


def _in_order(fields: Mapping[str, Field]) -> list[tuple[str, Field]]:
    """The most aligned first, so that no field needs padding."""
    return sorted(fields.items(), key=lambda item: -item[1].alignment)


def declaration(fields: Mapping[str, Field]) -> str:
    members = [f"  {f.c_type} {name}{f'[{f.length}]' if f.length else ''};\n" for name, f in _in_order(fields)]
    return f"struct Params {{\n{''.join(members)}}};"


def encoder(fields: Mapping[str, Field]) -> Encoder:
    tail = bytes(max(field.alignment for field in fields.values()))  # covers the struct's own padding
    return _encoder(_join([*(field.content for _, field in _in_order(fields)), tail]))
