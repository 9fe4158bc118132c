"""Quantities in the units that suit their size."""


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.2f} {unit}"
    return f"{seconds * 1e6:.1f} µs"


def flop_rate(flops: int, seconds: float) -> str:
    rate = flops / seconds if seconds else 0.0
    return f"{rate / 1e12:.1f} TFLOP/s" if rate >= 1e12 else f"{rate / 1e9:.1f} GFLOP/s"


def time_tick(seconds: float) -> str:
    """A round time, with no trailing zeros."""
    unit, scale = next((each for each in (("s", 1.0), ("ms", 1e-3)) if seconds >= each[1]), ("µs", 1e-6))
    return f"{seconds / scale:g} {unit}"
