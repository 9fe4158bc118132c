"""Benchmarks print Markdown, a row at a time, which `benchmarks/tables.py` copies into the docs."""

from collections.abc import Collection
from statistics import geometric_mean


def heading(*columns: str, words: int = 1) -> None:
    """Starts a table whose first `words` columns hold text, and the rest numbers."""
    print()
    row(*columns)
    print("|---" * words + "|--:" * (len(columns) - words) + "|", flush=True)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def ratio(value: float) -> str:
    """The peer's time over ours, in bold if we lose."""
    return f"**{value:.2f}×**" if round(value, 2) < 1 else f"{value:.2f}×"


def mean_and_lowest(ratios: Collection[float]) -> tuple[str, str]:
    return ratio(geometric_mean(ratios)), ratio(min(ratios))
