"""Runs the tutorial, and puts what each Python block prints into the text block that follows it."""

import io
import re
import tempfile
from contextlib import chdir, redirect_stdout
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "tutorial.md"
STEP = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n.*?^```\n)?", re.M | re.S)
namespace = {"__name__": "__main__"}


def with_output(step):
    with redirect_stdout(io.StringIO()) as printed:
        exec(compile(step[1], str(PAGE), "exec"), namespace)
    output = printed.getvalue()
    return f"```python\n{step[1]}```\n" + (f"\n```text\n{output}```\n" if output else "")


with tempfile.TemporaryDirectory() as folder, chdir(folder):
    PAGE.write_text(STEP.sub(with_output, PAGE.read_text(encoding="utf-8")), encoding="utf-8")
