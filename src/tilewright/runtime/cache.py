"""Compiled kernels on disk. An entry is a checksum and the binary, under the hash of what made it."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tilewright.runtime.files import write_atomically
from tilewright.runtime.log import SOURCE, TIMINGS, log

_CHECKSUM_BYTES = 32


def compiled(source: str, target: str, compile_source: Callable[[], bytes]) -> bytes:
    """The binary of `source`. `target` names all else that it depends on: compiler, flags, processor."""
    # Planning imports this module but compiles nothing, and these take longer to load than a plan to make.
    from hashlib import sha256

    from platformdirs import user_cache_path

    key = sha256(f"{target}\0{source}".encode())
    folder = Path(os.environ.get("TILEWRIGHT_CACHE_DIR") or user_cache_path("tilewright"))
    path = folder / key.hexdigest()
    log(SOURCE, source)
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:_CHECKSUM_BYTES] == sha256(key.digest() + entry[_CHECKSUM_BYTES:]).digest():
            return entry[_CHECKSUM_BYTES:]
    start = time.perf_counter()
    binary = compile_source()
    log(TIMINGS, f"compiled {path.name[:12]} in {time.perf_counter() - start:.2f} s")
    with suppress(OSError):  # a read-only or full folder costs time, never a result
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        write_atomically(path, sha256(key.digest() + binary).digest() + binary)
    return binary
