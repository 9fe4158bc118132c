"""What one Tensix core takes for an operator: linear models, fitted by benchmarks/mesh_cycles.py."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from tilewright.hardware.catalog import read_toml

FILE = Path(__file__).parent / "calibrations" / "tensix.toml"


def matmul_terms(ublocks: int, a: int, b: int, m_k: int, u_kt: int, phases: int) -> tuple[int, ...]:
    """For an mblock of `ublocks` of a × b tiles: tile products, reloads of sums, ublocks, unpacks and spills."""
    steps = m_k * ublocks
    return steps * u_kt * a * b * phases, (m_k - 1) * ublocks * a * b, steps, steps * u_kt * a * (1 + b), m_k - 1


def elementwise_terms(ublocks: int, a: int, b: int) -> tuple[int, ...]:
    return ublocks, ublocks * a * b


def cycles(weights: Sequence[float], terms: Sequence[int]) -> float:
    return sum(weight * term for weight, term in zip(weights, terms, strict=True))


@cache
def operator_weights(architecture: str) -> Mapping[str, Sequence[float]]:
    """Wormhole's stand in for what was not measured, which is all of Blackhole."""
    fits = read_toml(FILE)
    return {**fits["wormhole"], **fits.get(architecture, {})}
