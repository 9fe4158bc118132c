"""Parses a model's initializers one at a time. Protobuf would hold the weights twice: as the file, and as parsed."""

from collections.abc import Iterator
from io import SEEK_END
from typing import Any, BinaryIO

import onnx
from google.protobuf.message import DecodeError

_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | _DELIMITED
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER << 3 | _DELIMITED


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError


def _contents(file: BinaryIO, end: int, wanted: int, message: Any) -> Iterator[int]:
    """Stops at the start of each field with the `wanted` tag, and gives its end. The others go into `message`."""
    while (start := file.tell()) < end:
        tag = _varint(file)
        number = _varint(file) if tag & 7 in (_VARINT, _DELIMITED) else 0
        stop = file.tell() + (number if tag & 7 == _DELIMITED else _FIXED_BYTES.get(tag & 7, 0))
        if stop > end:
            raise DecodeError
        if tag == wanted:
            yield stop
        else:
            file.seek(start)
            message.MergeFromString(file.read(stop - start))


def initializers(file: BinaryIO, model: Any) -> Iterator[Any]:
    """All else in the file is in `model` once the last has been taken."""
    size = file.seek(0, SEEK_END)
    file.seek(0)
    for graph_end in _contents(file, size, _GRAPH, model):
        for end in _contents(file, graph_end, _INITIALIZER, model.graph):
            yield onnx.TensorProto.FromString(file.read(end - file.tell()))
