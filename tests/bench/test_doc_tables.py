"""The command that writes measurements into the docs."""

import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = """Before.

<!-- cpu: table.py 0.5; table.py 2 -->
old
<!-- end -->

<!-- cpu: broken.py -->
kept, as its script fails
<!-- end -->

<!-- gpu: table.py 3 -->
kept, as it is another machine's
<!-- end -->
"""
SCRIPT = r"""
import sys
from tilewright.bench.markdown import heading, ratio, row
heading("Case", "Ratio")
row(r"a\1", ratio(float(sys.argv[1])))
"""


@pytest.fixture
def tables():
    spec = importlib.util.spec_from_file_location("tables", ROOT / "benchmarks" / "tables.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_each_block_is_closed_and_names_scripts(tables):
    for page in (ROOT / "docs").glob("*.md"):
        lines = page.read_text(encoding="utf-8").splitlines()
        blocks = tables.BLOCK.findall("\n".join(lines))
        assert 2 * len(blocks) == sum(line.startswith("<!--") for line in lines), page.name
        for command in (each for _, commands in blocks for each in commands.split("; ")):
            assert (tables.BENCHMARKS / command.split()[0]).is_file()


def test_only_what_was_measured_is_rewritten(tables, tmp_path, capsys):
    tables.BENCHMARKS, page = tmp_path, tmp_path / "docs" / "speed.md"
    page.parent.mkdir()
    page.write_text(PAGE)
    (tmp_path / "table.py").write_text(SCRIPT)
    (tmp_path / "broken.py").write_text("print('half a table'); raise SystemExit(1)")
    (tmp_path / "README.md").write_text("| [new](docs/speed.md) | 2.00× |\n| [old](docs/speed.md) | 1.50× |", "utf-8")

    assert tables.measure(tmp_path, "cpu") == ["broken.py"]
    text = page.read_text(encoding="utf-8")
    assert text.startswith(PAGE.partition("old")[0]) and text.endswith(PAGE.partition("old")[2]) and "old" not in text
    assert all(words in text for words in (r"| a\1 | **0.50×** |", "| 2.00× |", tables.hardware("cpu")))
    assert "[old]" in (printed := capsys.readouterr().out) and "[new]" not in printed
