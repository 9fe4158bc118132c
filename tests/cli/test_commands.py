import json

import pytest
from support import run_python

import tilewright as tw


def command(*arguments):
    return run_python("-m", "tilewright", *map(str, arguments))


def test_run_checks_and_times_beside_a_peer(device):
    result = command("run", "96x128x64", "--machine", device, "--bias", "--activation", "gelu", "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["error"] < 0.01
    assert len(report["seconds"]) == 2


def test_bench_reads_a_table_and_names_the_rows_it_leaves_out(tmp_path):
    (table := tmp_path / "shapes.csv").write_text("m,n,k\n8,16,32\n4096,4096,4096\n")
    printed = command("bench", table, "--machine", "cpu", "--max-gflop", 1).stdout
    assert "8x16x32" in printed
    assert "Left out, over 1 GFLOP: 4096x4096x4096" in printed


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
    tuned = json.loads(command("run", "96x128x64", "--tune", "--save", path, *common).stdout)
    pinned = json.loads(command("run", "50x128x64", "--plan", path, *common).stdout)
    assert pinned["choices"] == tuned["choices"]
