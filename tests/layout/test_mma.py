import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tilewright.layout import Layout, TiledMMA, contiguous_permutation, size
from tilewright.layout.atoms import atom_names, find_atom
from tilewright.layout.core import LayoutWarning

F64, F16 = "SM80_8x8x4_F64F64F64F64_TN", "SM80_16x8x16_F32F16F16F32_TN"
FAMILIES = [F64, F16, "SM70_8x8x4_F32F16F16F32_NT", "SM90_64x24x16_F32F16F16_RS", "v_mfma_f32_32x32x8f16"]


def test_every_atom_holds_each_element_once():
    for atom in map(find_atom, atom_names()):
        m, n, k = atom.shape
        for layout, count in ((atom.a, m * k), (atom.b, n * k), (atom.c, m * n)):
            held = layout[1] if layout[0].stride == 0 else layout
            assert sorted(held.offsets().tolist()) == list(range(count)), atom.name


@pytest.mark.parametrize("shape", [(16, 16, 16), (32, 32, 8)])
def test_mfma_follows_amds_lane_rules(shape):
    side, _, k = shape
    mma = TiledMMA("MFMA_F32_{}x{}x{}_F16".format(*shape))
    for lane in range(64):
        group, at = divmod(lane, side)
        assert mma.partition_A((side, k), lane) == [(at, 4 * group + v) for v in range(4)]
        assert mma.partition_B((side, k), lane) == [(at, 4 * group + v) for v in range(4)]
        rows = [4 * group + v % 4 + 8 * (v // 4) for v in range(side * side // 64)]
        assert mma.partition_C((side, side), lane) == [(row, at) for row in rows]


@given(
    st.sampled_from(FAMILIES),
    st.sampled_from([(1, 1), (2, 2), (4, 1), (1, 3), (2, 1, 2)]),
    st.integers(0, 1),
    st.integers(1, 4),
)
def test_the_solver_gives_every_thread_one_run(atom, atoms, axis, repeats):
    plain = TiledMMA(atom, atoms)
    permutation = [None, None]
    permutation[axis] = contiguous_permutation(plain, "MN"[axis], plain.footprint[axis] * repeats)
    mma = TiledMMA(atom, atoms, permutation)
    for thread in list(mma.thread_slots)[::5]:
        run = list(dict.fromkeys(at[axis] for at in mma.partition_C(mma.tile_size[:2], thread)))
        assert run == list(range(run[0], run[0] + len(run)))
        assert run[0] % len(run) == 0


def test_scatter_gather_and_value_layouts():
    scatter = contiguous_permutation(TiledMMA(F64), "N", 16)
    assert str(scatter) == "(2,4,2):(1,4,2)"
    mma = TiledMMA(F64, None, [None, scatter])
    assert str(mma.gather[1]) == "(2,2,4):(1,8,2)"
    assert TiledMMA.from_gather(F64, None, mma.gather) == mma
    assert TiledMMA.from_val_layout(F16, (2, 2, 1), (1, 2, 1)) == TiledMMA(F16, (2, 2, 1), (32, 32, 16))
    assert size(mma.layout_C) == 8 * 16


def test_warnings():
    for entry, message in (("(2,8):(1,2)", "identity"), (4, "smaller"), (12, "not a multiple")):
        with pytest.warns(LayoutWarning, match=message):
            TiledMMA(F16, None, [None, entry])
    with pytest.warns(LayoutWarning, match="part of a tile"):
        TiledMMA(F16).partition_C((16, 12), 0)
    with warnings.catch_warnings(action="error"):
        TiledMMA(F16, (2, 2), (32, "(2,8,2):(1,4,2)", 16))


@pytest.mark.parametrize(
    "call",
    [
        lambda: TiledMMA("SM80_16x8x17_F32F16F16F32_TN"),
        lambda: TiledMMA(F16, "(2,2):(1,1)"),
        lambda: TiledMMA(F16, (2**40, 1)),
        lambda: TiledMMA(F16, None, [Layout(16, 2)]),
        lambda: TiledMMA(F16, None, [0]),
        lambda: TiledMMA(F16).partition_C((16, 8), 32),
        lambda: TiledMMA(F16).partition_C((16, 8, 16), 0),
        lambda: TiledMMA(F16).partition_C((2**30, 2**30), 0),
        lambda: TiledMMA(F16).thread_value_layout("C", (24, 8)),
        lambda: contiguous_permutation(TiledMMA(F16), "K", 16),
        lambda: contiguous_permutation(TiledMMA(F16), "N", 12),
    ],
)
def test_refusals(call):
    with pytest.raises(tw.InputError):
        call()


def test_b_follows_the_fragment_that_ptx_documents():
    mma = TiledMMA(F16)
    for lane in range(32):
        n, pair = divmod(lane, 4)
        held = [(n, 2 * pair + k) for k in (0, 1, 8, 9)]
        assert mma.partition_B((8, 16), lane) == held
        assert [mma.layout_B(lane, value) for value in range(4)] == [n + 8 * k for n, k in held]
    with pytest.raises(tw.InputError, match=r"shape of B, such as \(8,16\)"):
        mma.partition_B(None, 0)
