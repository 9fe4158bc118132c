"""A kernel's run-time arguments. One description gives both the C++ struct and its bytes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.ops.tensor import Tensor


class Address(NamedTuple):
    """So many bytes past one of the addresses that a kernel is called with."""

    slot: int
    offset: int = 0


WORKSPACE = -1


class Word(NamedTuple):
    """`kind` is a key of `linking.FORMATS`. `slot` is that of an address, or the position of a scalar."""

    kind: str
    value: Any = 0
    slot: int = 0


class Field(NamedTuple):
    c_type: str
    alignment: int
    words: tuple[Word, ...]
    length: int | None = None  # of an array


def int32(value: int) -> Field:
    return Field("int", 4, (Word("int32", value),))


def int64(value: int) -> Field:
    return Field("i64", 8, (Word("int64", value),))


def float_bits(value: float) -> Field:
    return int32(int(np.float32(value).view(np.int32)))


def divisor(value: int) -> Field:
    return Field("Divisor", 4, (Word("divisor", value),))


def pointer(address: Address) -> Field:
    return Field("void*", 8, (Word("pointer", address.offset, address.slot),))


def view(address: Address, tensor: Tensor) -> Field:
    outer, inner, *line, row, column = tensor.strides
    strides = (Word("int64", stride) for stride in (outer, inner, sum(line), row, column))
    return Field("View", 8, (*pointer(address).words, *strides))


def scalars(count: int) -> Field:
    return Field("f64", 8, tuple(Word("scalar", 0, each) for each in range(count)) or (Word("int64"),), max(count, 1))


def array(fields: Sequence[Field]) -> Field:
    return fields[0]._replace(words=tuple(word for field in fields for word in field.words), length=len(fields))


def _in_order(fields: Mapping[str, Field]) -> list[tuple[str, Field]]:
    """The most aligned first, so that no field needs padding."""
    return sorted(fields.items(), key=lambda item: -item[1].alignment)


def declaration(fields: Mapping[str, Field]) -> str:
    members = [f"  {f.c_type} {name}{f'[{f.length}]' if f.length else ''};\n" for name, f in _in_order(fields)]
    return f"struct Params {{\n{''.join(members)}}};"


def words(fields: Mapping[str, Field]) -> list[Word]:
    return [word for _, field in _in_order(fields) for word in field.words]
