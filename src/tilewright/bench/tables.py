"""Lists of workloads: the built-in suites, and users' own tables as spreadsheets save them."""

import csv
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tilewright.bench.drawn import drawn_products
from tilewright.errors import InputError, unknown
from tilewright.frontends.workload import CONV_OPTIONS, CONV_SIZES, parse_workload
from tilewright.hardware.host import host_cpu

DRAWN = "drawn"
_SUITES = Path(__file__).parent / "suites"
_LARGEST_FILE = 1 << 20
_DELIMITERS = ",;\t|"
_FORMS = (("shape",), CONV_SIZES, ("m", "n", "k"))
# 4096, 4096.0 or 4096,00; or 4 096. In 4,096 or 4.096 the mark may set off either thousands or a fraction.
_WHOLE = re.compile(r"\+?(\d+|\d{1,3}(?:[\s_']\d{3})+)(?:[.,](?:0{1,2}|0{4,}))?")


def _is_file(source: str) -> bool:
    return os.path.isfile(source)  # noqa: PTH113, as Path.is_file raises on a name that is too long


def is_workload(source: str) -> bool:
    """Whether it is meant as one, well formed or not."""
    return bool(re.fullmatch(r"(?i)\s*(mmt_|conv:|attention:|-?\d)[^./]*", source)) and not _is_file(source)


def workloads_of(source: str, batch: int | None = None, seed: int = 0, rows: int = 100) -> list[str]:
    """Those of a suite's name, a table's path or a lone workload, with `batch` images in each convolution.

    `seed` and `rows` are for the suite that is drawn at random.
    """
    if source.lower() == DRAWN and not _is_file(source):
        return drawn_products(seed, rows)
    texts = [source] if is_workload(source) else _listed(source)
    return [re.sub(r"\bn\s*=\s*\d+", f"n={batch}", text) if batch else text for text in texts]


def _listed(source: str) -> list[str]:
    rows = [row for path in sorted(_SUITES.glob("*.csv")) for row in _rows(path)]
    if suite := [text for text, cells in rows if cells["suite"] == source.lower()]:
        return suite
    if not _is_file(source):
        raise unknown("suite or file", source, dict.fromkeys([*(cells["suite"] for _, cells in rows), DRAWN]))
    return [text for text, _ in _rows(Path(source))]


def _rows(path: Path) -> list[tuple[str, dict[str, str]]]:
    """Each row's workload and its cells. The header is the first line that names the columns of one form."""
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise InputError(f"{path} is over the limit of {_LARGEST_FILE:,} bytes for a table; split it")
        text = path.read_text(encoding="utf-8-sig")
        for delimiter in _DELIMITERS:
            lines = _lines(text, delimiter)
            for _, cells in lines:
                header = [cell.lower() for cell in cells]
                if form := next((form for form in _FORMS if set(form) <= set(header)), None):
                    return _body(path, header, form, lines)
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"cannot read {path}: {error}; save it as CSV in UTF-8") from None
    raise InputError(f"{path} has no header line with the columns m, n and k; or {', '.join(CONV_SIZES)}; or shape")


def _lines(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells) and not _is_comment(cells):
            yield reader.line_num, cells


def _is_comment(cells: list[str]) -> bool:
    """A spreadsheet's errors start with # too: #DIV/0!, #N/A, or #### in a narrow column."""
    is_error = re.fullmatch(r"#[A-Z][A-Z0-9/]*[!?]|#N/A", cells[0]) or (set(cells[0]) == {"#"} and any(cells[1:]))
    return cells[0].startswith("#") and not is_error


def _body(
    path: Path, header: list[str], form: tuple[str, ...], lines: Iterator[tuple[int, list[str]]]
) -> list[tuple[str, dict[str, str]]]:
    used = (*form, *CONV_OPTIONS) if form == CONV_SIZES else form
    if repeated := [name for name in used if header.count(name) > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]}; keep one")
    rows = []
    for number, cells in lines:
        if [cell.lower() for cell in cells] == header:
            continue
        if any(cells[len(header) :]):
            raise InputError(f"{path}, line {number}: {len(cells)} cells under {len(header)} columns; quote any commas")
        if any(re.fullmatch(r"(?i)(grand |sub)?totals?:?|sum|average|mean", cell) for cell in cells):
            raise InputError(f"{path}, line {number}: this row sums up the others, and is no workload; delete it")
        named = dict(zip(header, cells, strict=False))
        values = {
            name: _value(name, named.get(name, ""), f"{path}, line {number}")
            for name in used
            if name in form or named.get(name)
        }
        text = "conv:" + ",".join(map("=".join, values.items())) if form == CONV_SIZES else "x".join(values.values())
        rows.append((text, named))
    if not rows:
        raise InputError(f"{path} has a header but no rows; add one, such as 4096 for each of m, n and k")
    return rows


def _value(name: str, cell: str, where: str) -> str:
    if whole := _WHOLE.fullmatch(cell):
        return re.sub(r"\D", "", whole[1])
    # A spreadsheet's 1.0E+04 may have lost digits, but its 2.048E+03 shows them all.
    if (power := re.fullmatch(r"(?i)(\d)\.?(\d*)e\+?(\d\d?)", cell)) and len(power[2]) == int(power[3]):
        return power[1] + power[2]
    if name == "shape":
        try:
            parse_workload(cell, host_cpu())
        except InputError as reason:
            raise InputError(f"{where}: {reason}") from None
        return cell
    if name in CONV_OPTIONS and re.fullmatch(r"[\w×]+", cell):
        return cell
    raise InputError(f"{where}: {name} is {cell!r}; write a whole number in plain digits, such as 4096")
