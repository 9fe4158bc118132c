import json
import os
from importlib.metadata import version

import pytest
from support import run_python
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app


def command(*arguments):
    return run_python("-m", "tilewright", *map(str, arguments))


def hurried(*arguments):
    """With no pauses between contenders, which matter only to the times."""
    script = "from tilewright.bench import contest; contest.PAUSE_SECONDS = 0; import tilewright.__main__"
    return run_python("-c", script, *map(str, arguments))


def test_run_checks_and_times_beside_a_peer(device):
    result = command("run", "96x128x64", "--machine", device, "--bias", "--activation", "gelu", "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["error"] < 0.01
    assert len(report["seconds"]) == 2


def test_bench_checks_and_times_narrow_types():
    peers = {"f32xint4xf32": "PyTorch, unquantised", "i8xi8xi32": "PyTorch", "fp8xfp8xbf16": "PyTorch"}
    result = hurried("bench", *(f"3x80x160_{types}" for types in peers), "--machine", "cpu", "--json")
    assert result.returncode == 0, result.stderr
    for row, peer in zip(json.loads(result.stdout)["rows"], peers.values(), strict=True):
        assert row["error"] < 0.01 and peer in row["seconds"]


def test_bench_reads_a_table_and_names_the_rows_it_leaves_out(tmp_path):
    (table := tmp_path / "shapes.csv").write_text("m,n,k\n8,16,32\n4096,4096,4096\n")
    printed = hurried("bench", table, "2048x2048x2048", "--machine", "cpu", "--max-gflop", 1).stdout
    assert "8x16x32" in printed
    assert "Left out, over 1 GFLOP: 4096x4096x4096, 2048x2048x2048" in printed


def test_emit_writes_source_and_a_plan_that_loads(tmp_path):
    command("emit", "mmt_512x512x512_f16xf16xf32", "--machine", "H100", "--set", "block_n=64", "-o", tmp_path)
    assert "BLOCK_N = 64" in (tmp_path / "1_contraction.cu").read_text()
    assert "f16×f16→f32" in tw.Plan.from_json((tmp_path / "plan.json").read_text()).explain()


def test_a_printed_machine_is_a_machine_file(tmp_path):
    (path := tmp_path / "mine.toml").write_text(command("machines", "h100").stdout.replace('"h100"', '"mine"'))
    assert "on mine" in command("explain", "64×64×64", "--machine", path).stdout
    path.write_text(path.read_text().replace("sms", "smss"))
    assert "unknown field `smss`" in command("explain", "64x64x64", "--machine", path).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", "64x64"], "write MxNxK"),
        (["explain", "64x64x64", "--dtype", "f17"], "unknown dtype"),
        (["explain", "64x64x64", "--set", "stages"], "KEY=VALUE"),
        (["run", "1000000000000x64x64", "--machine", "cpu"], "memory"),
        (["run", "conv:n=1,c=4,h=0,w=1,k=4,r=1,s=1,padding=5", "--machine", "cpu"], "is empty"),
        (["run", "16384x16384x16384", "--machine", "n150"], "--timing-only"),
        (["bench", "sdlx"], "did you mean 'sdxl'"),
        (["bench", "long" * 100], "unknown suite or file"),
        (["explain", "64x64x64", "--machine", "cpu", "--html", "."], "cannot write ."),
    ],
)
def test_bad_input_exits_with_one_line(arguments, message):
    result = command(*arguments)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr


def test_a_missing_gpu_says_what_would_work():
    result = run_python("-m", "tilewright", "run", "64x64x64", "--machine", "cuda", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1
    assert "use machine 'cpu'" in result.stderr


def test_a_tuned_plan_is_saved_and_can_be_pinned(tmp_path, device):
    path, common = tmp_path / "tuned.json", ["--machine", device, "--json"]
    tuned = json.loads(hurried("run", "96x128x64", "--tune", "--save", path, *common).stdout)
    pinned = json.loads(hurried("run", "50x128x64", "--plan", path, *common).stdout)
    assert pinned["choices"] == tuned["choices"]


def invoke(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_a_link_or_a_pipe_is_written_through_and_not_replaced(tmp_path):
    link, pipe, target = (tmp_path / name for name in ("link.svg", "pipe.tex", "target.svg"))
    link.symlink_to(target)
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    invoke("layout", "(2,2)", "--svg", link, "--latex", pipe)
    assert link.is_symlink() and target.read_text().startswith("<svg")
    assert pipe.is_fifo() and os.read(reader, 14) == b"\\documentclass"
    os.close(reader)


def test_a_terminal_without_unicode_still_gets_the_plan():
    result = run_python("-m", "tilewright", "explain", "64x64x64", "--machine", "h100", PYTHONIOENCODING="ascii")
    assert result.stdout.startswith("matmul 64x64x64, bf16?bf16")


def test_names_in_any_case_and_a_trailing_comma():
    typed = "explain CONV:n=1,c=8,h=8,w=8,k=8,r=3,s=3, --machine A100 --dtype F32 --precision TF32 --activation ReLU"
    clean = "explain conv:n=1,c=8,h=8,w=8,k=8,r=3,s=3 --machine a100 --dtype f32 --precision tf32 --activation relu"
    assert invoke(*typed.split()) == invoke(*clean.split())


def test_the_version():
    assert invoke("--version") == f"tilewright {version('tilewright')}\n"


def test_a_run_past_the_cap_on_memory_is_refused_before_it_allocates():
    script = "import resource; resource.setrlimit(resource.RLIMIT_AS, (2**31,) * 2); import tilewright.__main__"
    result = run_python("-c", script, "run", "16384x16384x16384", "--machine", "cpu", OMP_NUM_THREADS="1")
    assert (result.returncode, "over half of the memory" in result.stderr) == (2, True)
