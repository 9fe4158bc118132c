"""A file of blocks of bytes, which are mapped and never copied.

It starts with `MAGIC` and a `_HEADER`. Each block lies on a boundary of `_ALIGNMENT`, and a table of where they lie
comes last, in MessagePack. One CRC-32 for each `_PIECE` covers everything between the header and the table.
"""

import mmap
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct, msgpack

from tilewright.errors import InputError
from tilewright.runtime.files import atomic_file

MAGIC = b"\x89Tilewright model\r\n\x1a\n"  # like PNG's, it shows a transfer as text
VERSION = 1
_HEADER = struct.Struct("<IQQI")  # the version; the table's offset, its length and its CRC-32
_START = len(MAGIC) + _HEADER.size
_ALIGNMENT, _PIECE = 64, 1 << 24


class _Table(Struct):
    blocks: dict[str, tuple[int, int]]  # offsets and lengths
    checksums: list[int]


def is_container(path: Path) -> bool:
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(MAGIC))[1:17] == MAGIC[1:17]
    return False


def _pieces(file: BinaryIO, end: int) -> Iterator[bytes]:
    file.seek(_START)
    while piece := file.read(min(_PIECE, end - file.tell())):
        yield piece


def write(path: Path, blocks: Iterable[tuple[str, bytes | memoryview]]) -> None:
    try:
        with atomic_file(path) as file:
            file.write(bytes(_START))
            places = {}
            for name, content in blocks:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                places[name] = file.tell(), file.write(content)
            end = file.tell()
            table = msgpack.encode(_Table(places, [*map(zlib.crc32, _pieces(file, end))]))
            file.write(table)
            file.seek(0)
            file.write(MAGIC + _HEADER.pack(VERSION, end, len(table), zlib.crc32(table)))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose a file in a writable folder") from None


def read(path: Path) -> tuple[dict[str, memoryview], Callable[[], None]]:
    """The blocks by name, and what waits for their check. That runs on other threads, and must pass before any use."""
    damaged = InputError(f"{path} is damaged or cut short; save or copy it again")
    try:
        with path.open("rb") as file:
            if (start := file.read(_START))[1:17] != MAGIC[1:17]:
                is_cut = MAGIC.startswith(start)
                raise damaged if is_cut else InputError(f"{path} is not a saved model; use tilewright.compile on it")
            whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(start) < _START or not start.startswith(MAGIC):
        raise damaged
    version, end, length, checksum = _HEADER.unpack(start[len(MAGIC) :])
    if version != VERSION:
        raise InputError(f"{path} has version {version}, and this release reads {VERSION}; upgrade Tilewright")
    if end + length != len(whole) or zlib.crc32(whole[end:]) != checksum:
        raise damaged
    table, threads = msgpack.decode(whole[end:], type=_Table), ThreadPoolExecutor()
    found = threads.map(zlib.crc32, [whole[at : min(at + _PIECE, end)] for at in range(_START, end, _PIECE)])
    threads.shutdown(wait=False)

    def wait() -> None:
        if list(found) != table.checksums:
            raise damaged

    return {name: whole[offset : offset + size] for name, (offset, size) in table.blocks.items()}, wait
