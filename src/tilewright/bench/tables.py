"""Lists of workloads: the built-in suites, and users' own tables."""

import csv
import re
from pathlib import Path

from tilewright.errors import InputError, unknown

_SUITES = Path(__file__).parent / "suites"


def _workload(row: dict[str, str]) -> str:
    if "shape" in row:
        return row["shape"]
    if "c" in row:
        return "conv:" + ",".join(f"{key}={value}" for key, value in row.items() if key != "suite")
    return f"{row['m']}x{row['n']}x{row['k']}"


def _rows(path: Path) -> list[dict[str, str]]:
    try:
        return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(f"cannot read {path} as a UTF-8 table: {error}") from None


def workloads_of(source: str, batch: int | None = None) -> list[str]:
    """The workload strings of a suite's name or a table's path, with `batch` images in each convolution."""
    return [re.sub(r"\bn\s*=\s*\d+", f"n={batch}", text) if batch else text for text in _listed(source)]


def _listed(source: str) -> list[str]:
    rows = [row for path in sorted(_SUITES.glob("*.csv")) for row in _rows(path)]
    if suite := [_workload(row) for row in rows if row["suite"] == source.lower()]:
        return suite
    if not Path(source).is_file():
        raise unknown("suite or file", source, dict.fromkeys(row["suite"] for row in rows))
    try:
        return [_workload(row) for row in _rows(Path(source))]
    except KeyError as error:
        raise InputError(f"{source} has no column {error}; it needs m, n and k, or shape") from None
