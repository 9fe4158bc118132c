"""The manual's Python blocks run as they stand, each page's in order, and its links lead somewhere."""

import re
import runpy
from pathlib import Path
from unittest.mock import patch

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from tilewright.frontends.onnx.table import OPERATORS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_python_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    try:
        with patch.dict(OPERATORS):  # a guide adds to it
            for block in blocks(page):
                exec(compile(block, str(page), "exec"), namespace)
    except LocalEntryNotFoundError:
        pytest.skip("it downloads a model, and Hugging Face cannot be reached")


def test_the_models_example(tmp_path, monkeypatch, capsys):
    """The other examples run beside the tests of what they show."""
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "compile_models.py"), run_name="__main__")
    assert "launches" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"`[^`]*`", "", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
