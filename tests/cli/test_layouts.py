import json
from xml.etree import ElementTree

import pytest
from support import run_python
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app
from tilewright.layout import Layout, TiledMMA

F64 = "SM80_8x8x4_F64F64F64F64_TN"


def printed(*arguments, stdin=None):
    return CliRunner().invoke(app, list(map(str, arguments)), input=stdin, catch_exceptions=False).output


def test_layout_draws_rows_and_columns():
    assert printed("layout", "(2,3):(3,1)").splitlines()[-2:] == ["0 | 0 1 2", "1 | 3 4 5"]
    assert printed("layout", "cosize(4:2)") == "7\n"


def test_layout_reports_conflicts_and_remedies():
    report = json.loads(printed("layout", "(64,64):(64,1)", "--access", "ldmatrix", "--json"))
    assert (report["conflict_ways"], report["swizzle"], report["padded"]) == (8, "Sw<3,3,3>", "(64,64):(72,1)")


def test_the_three_ways_to_give_a_permutation_agree():
    solved = printed("mma", F64, "--contiguous", "N=16")
    assert "Layout<Shape<_2,_4,_2>, Stride<_1,_4,_2>>" in solved
    assert "T0V0 T0V1 T0V2 T0V3" in " ".join(solved.partition("After")[2].split())
    assert printed("mma", F64, "--permutation", "(_, (2,4,2):(1,4,2), _)") == solved
    assert printed("mma", F64, "--gather", "N=(2,2,4):(1,8,2)") == solved
    call = json.loads(printed("mma", F64, "--contiguous", "N=16", "--json"))["cpp"]
    assert printed("mma", "-", stdin=call) == solved


def test_pictures_in_files_and_notebooks(tmp_path):
    svg, latex = tmp_path / "a.svg", tmp_path / "a.tex"
    printed("mma", F64, "--svg", svg, "--latex", latex)
    cells = 8 * 4 + 8 * 4 + 8 * 8
    assert len(ElementTree.parse(svg).findall("{*}rect")) == 1 + cells
    assert latex.read_text().count("[cell, fill") == cells
    assert TiledMMA(F64)._repr_svg_() == svg.read_text()
    assert Layout((2**20, 2**20))._repr_svg_() is None


def test_an_unreadable_picture_is_refused(tmp_path):
    with pytest.raises(tw.InputError, match="cells"):
        printed("layout", "(1048576,1048576)", "--svg", tmp_path / "a.svg")
    assert not list(tmp_path.iterdir())


def test_bad_input_exits_with_2_and_a_caret():
    result = run_python("-m", "tilewright", "layout", "(2,4):(1;2)")
    assert result.returncode == 2
    assert result.stderr.endswith("  (2,4):(1;2)\n          ^\n")


@pytest.mark.parametrize("offsets", ["[0, 1, 8, 9]", "0 1 8 9\n", "0,1,8,9"])
def test_layout_takes_a_list_of_offsets(offsets):
    assert json.loads(printed("layout", offsets, "--json"))["layout"] == "(2,2):(1,8)"


def test_copy_reports_on_a_tile_that_the_text_names():
    text = """auto copy = make_tiled_copy_A(Copy_Atom<SM75_U32x4_LDSM_N, half_t>{},
                                            make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN{}));
              using Smem = Layout<Shape<_16,_64>, Stride<_64,_1>>;"""
    report = json.loads(printed("copy", text, "--tile", "Smem", "--json"))
    assert (report["vector_bytes"], report["conflict_ways"], report["swizzle"]) == (16, 8, "Sw<3,3,3>")
    assert "Destination" in printed("copy", report["cpp"])


def test_copy_shows_what_a_permutation_gains():
    call = json.loads(printed("mma", "SM80_16x8x16_F32F16F16F32_TN", "--contiguous", "N=32", "--json"))["cpp"]
    report = json.loads(printed("copy", call, "--operand", "C", "--memory", "global", "--json"))
    assert (report["unpermuted"]["vector_bytes"], report["vector_bytes"]) == (4, 16)
