import random
from contextlib import suppress

import numpy as np
import pytest

import tilewright as tw
from tilewright.bench.tables import workloads_of
from tilewright.frontends.workload import parse_workload
from tilewright.hardware.catalog import load_machine


def listed(tmp_path, text):
    (path := tmp_path / "shapes.csv").write_bytes(text.encode())
    return workloads_of(str(path))


@pytest.mark.parametrize(
    "text",
    [
        "m,n,k\n2048,64,1280\n2,8,16\n",
        "\ufeffK;Name;M;N\r\n1280;a, b;2048;64\r\n;;;\r\n16;;2;8\r\n",
        "Shapes of the model\n\n M \tN\tK\t\n2 048\t64.0\t1.280E+03\t\n# a note\n2\t8\t16",
        'sep=;\nshape;note\n2048x64x1280;"two\nlines"\n2x8x16;\n',
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, text):
    assert listed(tmp_path, text) == ["2048x64x1280", "2x8x16"]


def test_a_convolutions_options_may_be_blank(tmp_path):
    text = "N,C,H,W,K,R,S,Stride,Padding,layer\n1,3,8,8,4,3,3,,same,stem\n"
    assert listed(tmp_path, text) == ["conv:n=1,c=3,h=8,w=8,k=4,r=3,s=3,padding=same"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m;n;k\n1;1;1\n4.096;1;1\n", r"line 3: m is '4.096'"),
        ("m,n,k\n4,096,64,64\n", "line 2: 4 cells under 3 columns"),
        ("m,n,k\n1.0E+04,1,1\n", "line 2: m is"),
        ("m,n,k,name\n1,1,1,a\n1,1,1,Total\n", "line 3: this row sums up"),
        ("m,n,k,M\n1,1,1,2\n", "two columns named m"),
        ("m,n\n1,1\n", "no header line"),
        ("m,n,k\n" + "1,1,1\n" * 200_000, "over the limit"),
    ],
    ids=range(7),
)
def test_an_ambiguous_table_names_the_line_and_the_cause(tmp_path, text, message):
    with pytest.raises(tw.InputError, match=message):
        listed(tmp_path, text)


@pytest.mark.parametrize("text", ["64X32X16", "64×32×16", " 64 x 32 x 16 ", "MMT_64x32x16_BF16xbfloat16xbf16"])
def test_workloads_as_people_type_them(text):
    h100 = load_machine("H100")
    assert parse_workload(text, h100).lower() == parse_workload("64x32x16", h100).lower()


def mutations(text, count):
    rng = random.Random(0)
    for _ in range(count):
        characters = list(text)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(characters))
            characters[at : at + rng.randint(0, 2)] = rng.choice(
                [*'09x,;=_-.:"{}[]\n\0²٣', "", "9" * 30, "null", "1e999"]
            )
        yield "".join(characters)


@pytest.mark.parametrize(
    "text", ["64x32x16_f16xf16xf32", "conv:n=2,c=8,h=9,w=7,k=4,r=3,s=1,stride=2x1,padding=1,groups=2"]
)
def test_fuzzed_workloads_raise_only_our_errors(text):
    planned = []
    for mutant in mutations(text, 400):
        with suppress(tw.Error):
            planned.append(tw.plan(mutant, machine="h100").explain())
    assert 0 < len(planned) < 400


@pytest.mark.parametrize("machine", ["cpu", "h100"])
def test_fuzzed_plans_raise_only_our_errors(machine):
    a = np.ones((64, 64), np.float16)
    text, loaded = tw.plan(tw.matmul, (a, a), {"bias": a[0], "activation": "silu"}, machine=machine).to_json(), []
    for mutant in mutations("".join(text.split()), 3000):
        with suppress(tw.Error):
            plan = tw.Plan.from_json(mutant)
            loaded.append((plan.explain(), plan.source()))
    assert 0 < len(loaded) < 3000


def test_fuzzed_tables_raise_only_our_errors(tmp_path):
    read = []
    for mutant in mutations("name;m;n;k\na;64;32.0;16\nb;1;2;3\n", 500):
        with suppress(tw.Error):
            read.append(listed(tmp_path, mutant))
    assert 0 < len(read) < 500


@pytest.mark.parametrize("cell", ["#DIV/0!", "#N/A", "#NAME?", "####"])
def test_a_spreadsheets_error_is_no_comment(tmp_path, cell):
    with pytest.raises(tw.InputError, match="line 4: m is '#"):
        listed(tmp_path, f"m,n,k\n####\n# 1,2,3\n{cell},64,64\n8,8,8\n")


def test_a_bad_shape_names_its_line(tmp_path):
    with pytest.raises(tw.InputError, match="line 3: workload '64x64'"):
        listed(tmp_path, "shape\n8x8x8\n64x64\n")


def test_scientific_notation_that_shows_every_digit(tmp_path):
    assert listed(tmp_path, "m,n,k\n1E+00,6.4E+01,2.048E+03\n") == ["1x64x2048"]


def test_drawn_rows_follow_their_seed_and_spread_over_m():
    rows = workloads_of("drawn", seed=5, rows=400)
    assert rows[:100] == workloads_of("drawn", seed=5) != workloads_of("drawn", seed=6)
    heights = sorted(int(row.partition("x")[0]) for row in rows)
    assert heights[0] == 1 and 64 < heights[200] < 256 and 8192 < heights[-1] <= 16384
