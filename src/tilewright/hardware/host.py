"""Describes the processor that we are running on."""

import os
from functools import cache
from typing import Any

from tilewright.errors import InputError
from tilewright.hardware import system
from tilewright.hardware.machine import Cache, Cpu

# The system does not report these, so they are what virtual machines of each kind were measured to give.
_EPYC: dict[str, Any] = {"clock_hz": 3.6e9, "memory_bandwidth": 100e9, "core_bandwidth": 22e9, "l3_bandwidth": 60e9}
_XEON: dict[str, Any] = {"clock_hz": 2.3e9, "memory_bandwidth": 190e9, "core_bandwidth": 12e9, "l3_bandwidth": 30e9}


def _thread_limit() -> int:
    cores = system.usable_cores()
    if ours := os.environ.get("TILEWRIGHT_NUM_THREADS", "").strip():
        if not ours.isdecimal() or int(ours) == 0:
            raise InputError(f"TILEWRIGHT_NUM_THREADS is {ours!r}; it must be a positive integer, such as {cores}")
        return min(cores, int(ours))
    # OpenMP allows a list, with one count for each level of nesting.
    theirs = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(theirs) or cores) if theirs.isdecimal() else cores


@cache
def host_cpu() -> Cpu:
    facts = system.cpu_facts()
    flags = facts.get("flags", "").split()  # empty on Arm
    vector_bytes = 64 if "avx512f" in flags else 32 if "avx2" in flags else 16
    # Zen 4 (family 25) runs a 512-bit vector through its 256-bit units twice.
    half_width = vector_bytes == 64 and facts.get("cpu family") == "25"
    return Cpu(
        version=1,
        name=facts.get("model name", "cpu"),
        cores=_thread_limit(),
        vector_bytes=vector_bytes,  # type: ignore[arg-type]
        vector_registers=32 if vector_bytes == 64 or not flags else 16,
        fma_bytes_per_cycle=vector_bytes if half_width else 2 * vector_bytes,
        bf16_pairs="avx512_bf16" in flags and facts.get("vendor_id") == "AuthenticAMD",  # Intel's gain nothing
        amx={"amx_bf16", "amx_int8"} <= set(flags) and system.permits_amx(),
        vnni=("avx512_vnni" if vector_bytes == 64 else "avx_vnni") in flags,
        l1=system.data_cache(1) or Cache(64, 64, 8),
        l2=system.data_cache(2) or Cache(64, 1024, 8),
        l3_bytes=l3.nbytes if (l3 := system.data_cache(3)) else 0,
        call_seconds=6e-6,
        wake_seconds=3e-6,
        **(_XEON if vector_bytes == 64 and facts.get("vendor_id") == "GenuineIntel" else _EPYC),
    )
