"""From CUDA C++ to a cubin. It takes neither a toolkit nor a GPU."""

import re
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from tilewright.errors import DeviceError
from tilewright.runtime.cache import compiled
from tilewright.runtime.cuda.driver import INSTALL_HINT, bindings

_KERNELS = Path(__file__).parent / "kernels"
_included = lru_cache(256)(re.compile(r'^#include "(.+)"', re.MULTILINE).findall)


@cache
def _header(name: str) -> str:
    return (_KERNELS / name).read_text(encoding="utf-8")


def headers(source: str) -> dict[str, str]:
    """Our headers that `source` includes, directly or not."""
    found: dict[str, str] = {}
    for name in _included(source):
        found |= {name: _header(name), **headers(_header(name))}
    return found


@cache
def _nvrtc() -> tuple[Any, tuple[int, int]]:
    nvrtc = bindings("nvrtc")
    try:
        return nvrtc, nvrtc.nvrtcVersion()[1:]
    except RuntimeError:
        raise DeviceError(f"NVRTC could not be loaded; {INSTALL_HINT}") from None


def major_version() -> int:
    return _nvrtc()[1][0]


def _options(capability: int) -> list[str]:
    target = f"sm_{capability}{'a' * (capability == 90)}"  # wgmma exists only on 90a
    unused_constants = "--diag-suppress=177"
    return [
        unused_constants,
        f"--gpu-architecture={target}",
        "--std=c++20",
        "--ptxas-options=-v",
        "-default-device",
        "--minimal",
    ]


def compile_cubin(source: str, capability: int) -> tuple[bytes, str]:
    """The cubin and the assembler's report on it."""
    nvrtc, included, options = _nvrtc()[0], headers(source), _options(capability)
    texts, names = ([text.encode() for text in part] for part in (included.values(), included))
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.rstrip(b"\0").decode()
        if status:
            raise DeviceError(f"NVRTC failed with {status.name}:\n{report}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def target(source: str, capability: int) -> str:
    """All that a cubin depends on beside its source."""
    return "\0".join([f"nvrtc {_nvrtc()[1]}", *_options(capability), *headers(source).values()])


def cubin(source: str, capability: int) -> bytes:
    return compiled(source, target(source, capability), lambda: compile_cubin(source, capability)[0])
