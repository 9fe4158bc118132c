"""Compiled kernels on disk. An entry is a checksum and the binary, under the hash of what made it."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from tilewright.runtime.files import write_atomically
from tilewright.runtime.log import SOURCE, TIMINGS, log

_CHECKSUM_BYTES = 32
_in_memory: dict[str, bytes] = {}  # what this process was given, or could not store


def _digest(content: bytes) -> bytes:
    from hashlib import sha256  # planning compiles nothing, and this takes longer to load than a plan to make

    return sha256(content).digest()


def _path(key: str) -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("TILEWRIGHT_CACHE_DIR") or user_cache_path("tilewright")) / key


def key_of(source: str, target: str) -> str:
    """`target` names all else that a binary depends on: compiler, flags, processor."""
    return _digest(f"{target}\0{source}".encode()).hex()


def provide(binaries: Mapping[str, bytes]) -> None:
    """By their keys, for this process alone."""
    _in_memory.update(binaries)


def find(source: str, target: str) -> bytes | None:
    if binary := _in_memory.get(key := key_of(source, target)):
        return binary
    with suppress(OSError):
        entry = _path(key).read_bytes()
        if entry[:_CHECKSUM_BYTES] == _digest(bytes.fromhex(key) + entry[_CHECKSUM_BYTES:]):
            return entry[_CHECKSUM_BYTES:]
    return None


def compiled(source: str, target: str, compile_source: Callable[[], bytes]) -> bytes:
    log(SOURCE, source)
    if (binary := find(source, target)) is not None:
        return binary
    key, start = key_of(source, target), time.perf_counter()
    binary, path = compile_source(), _path(key)
    log(TIMINGS, f"compiled {key[:12]} in {time.perf_counter() - start:.2f} s")
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        write_atomically(path, _digest(bytes.fromhex(key) + binary) + binary)
    except OSError:  # a read-only or full folder costs time, never a result
        _in_memory[key] = binary
    return binary
