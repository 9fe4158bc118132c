import os
import re
import shutil
import subprocess
from html import unescape

import numpy as np
import onnx
import pytest
from models import save
from typer.testing import CliRunner

from tilewright.cli import app

HOSTILE = '</pre></svg><script>document.title="run"</script>"><img src=x> {{ 7 * 7 }} */ [red]'
CLICK = """<script>
document.querySelector("rect[data-detail]").dispatchEvent(new MouseEvent("click", {bubbles: true}));
</script></body>"""


def report(tmp_path, *arguments):
    result = CliRunner().invoke(app, ["explain", *map(str, arguments), "--html", str(tmp_path / "report.html")])
    assert result.exit_code == 0, result.exception
    return (tmp_path / "report.html").read_text()


@pytest.fixture
def hostile_model(tmp_path):
    text = "(float[8, 16] x) => (float[8, 16] y) { h = MatMul(x, w)  s = Softmax(h)  y = MatMul(s, w) }"
    model = onnx.load(path := save(tmp_path, text, {"w": np.ones((16, 16), np.float32)}, 21))
    model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.node[1].input[0] = HOSTILE
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("machine", ["cpu", "h100", "a100"])
@pytest.mark.parametrize("workload", ["1000x520x768", "conv:n=2,c=64,h=28,w=28,k=64,r=3,s=3"])
def test_one_offline_file_with_every_view(tmp_path, workload, machine):
    html = report(tmp_path, workload, "--machine", machine)
    assert {"Tiling", "Buffers", "Roofline", "Limits", "Candidates", "Source"} <= set(re.findall("<h2>(.*)</h2>", html))
    assert not re.search(r"<[^>]*\b(src|href)=|@import|url\(", html)


@pytest.mark.parametrize("workload", ["0x64x64", "1x1x1", "1000000x1000000x64"])
def test_any_size_makes_a_small_page(tmp_path, workload):
    assert len(report(tmp_path, workload, "--machine", "h100")) < 1_000_000


def test_a_models_names_stay_out_of_source_and_file_names(tmp_path, hostile_model):
    CliRunner().invoke(app, ["emit", str(hostile_model), "--machine", "h100", "-o", str(tmp_path / "out")])
    sources = [path for path in (tmp_path / "out").iterdir() if path.name != "plan.txt"]
    assert sources
    assert all(re.fullmatch(r"[\w.]+", path.name) and "<script>" not in path.read_text() for path in sources)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the path")
def test_in_a_browser_a_click_shows_a_name_as_text(tmp_path, hostile_model):
    (page := tmp_path / "clicked.html").write_text(report(tmp_path, hostile_model).replace("</body>", CLICK))
    quiet = ["--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags = ["--headless", "--disable-gpu", "--disable-quic", f"--user-data-dir={tmp_path / 'profile'}", *quiet]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.run(
        ["chromium", *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    assert re.search("<title>(.*)</title>", dom)[1].startswith("model of")
    assert unescape(re.search('<pre id="detail">(.*?)</pre>', dom, re.S)[1]).startswith(HOSTILE)
