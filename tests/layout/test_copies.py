import pytest

import tilewright as tw
from tilewright.layout import (
    Layout,
    Swizzle,
    TiledMMA,
    bank_conflicts,
    composition,
    contiguous_permutation,
    find_copy,
    find_swizzle,
    local_partition,
    local_tile,
    make_tiled_copy,
    make_tiled_copy_A,
    make_tiled_copy_B,
    make_tiled_copy_C,
)

ATOM = "SM80_16x8x16_F32F16F16F32_TN"
MMA = TiledMMA(ATOM, (2, 2, 1))
CP_ASYNC = "Copy_Atom<SM80_CP_ASYNC_CACHEGLOBAL<uint128_t>, half_t>"
LDMATRIX = "Copy_Atom<SM75_U32x4_LDSM_N, half_t>"
TILE = Layout((64, 64), (64, 1))


def test_threads_along_rows_coalesce_and_threads_down_columns_do_not():
    assert make_tiled_copy(CP_ASYNC, "(16,8):(8,1)", (1, 8)).report(TILE) == (16, 16, 4, 1.0, 1)
    assert make_tiled_copy(CP_ASYNC, (32, 4), (1, 8)).report(TILE) == (16, 16, 4, 0.5, 8)


def test_ldmatrix_conflicts_until_it_is_swizzled():
    copy = make_tiled_copy_A(LDMATRIX, MMA)
    assert copy.report(TILE).conflict_ways == 8
    assert copy.report(composition(find_swizzle(TILE, 2, copy), TILE)).conflict_ways == 1


def test_auto_vectorising_takes_what_the_pitch_allows():
    copy = make_tiled_copy("Copy_Atom<AutoVectorizingCopy, half_t>", "(16,8):(8,1)", (1, 8))
    assert [copy.report(Layout((64, 64), (pitch, 1))).vector_bytes for pitch in (64, 68, 66, 65)] == [16, 8, 4, 2]


def test_a_permutation_widens_the_stores():
    permuted = TiledMMA(ATOM, (2, 2, 1), [None, contiguous_permutation(MMA, "N", 64)])
    before, after = (find_copy(TILE, "half_t", mma, "C", memory="global").copy.report(TILE) for mma in (MMA, permuted))
    assert (before.vector_bytes, before.coalescing, after.vector_bytes, after.coalescing) == (4, 0.5, 16, 1.0)
    assert make_tiled_copy_C("Copy_Atom<UniversalCopy<int>, half_t>", permuted).report(TILE).widest_bytes == 16


@pytest.mark.parametrize(
    ("atom", "element", "operand", "tile", "capability", "instruction"),
    [
        (ATOM, "half_t", "A", "(128,64):(64,1)", 80, "SM75_U32x4_LDSM_N"),
        (ATOM, "half_t", "B", "(128,32):(32,1)", 80, "SM75_U32x4_LDSM_N"),
        (ATOM, "half_t", "B", "(128,32,3):(1,128,4096)", 80, "SM75_U16x8_LDSM_T"),
        (ATOM, "half_t", "C", "(64,64):(64,1)", 90, "SM90_U32x4_STSM_N"),
        (ATOM, "float", "C", "(64,64):(64,1)", 80, "UniversalCopy<uint64_t>"),
        ("SM80_16x8x8_F32TF32TF32F32_TN", "float", "A", "(64,32):(1,64)", 80, "UniversalCopy<uint32_t>"),
        ("SM80_16x8x32_S32S8S8S32_TN", "int8_t", "A", "(64,128):(128,1)", 80, "SM75_U32x4_LDSM_N"),
    ],
)
def test_the_copy_found_fills_the_fragments_without_conflicts(atom, element, operand, tile, capability, instruction):
    mma, tile = TiledMMA(atom, (2, 2, 1)), Layout.parse(tile)
    copy, global_copy, swizzle = find_copy(tile, element, mma, operand, capability=capability)
    assert copy.atom.operation.name == instruction
    assert [each.report(composition(swizzle, tile)).conflict_ways for each in (copy, global_copy)] == [1, 1]
    assert global_copy.report(tile).vector_bytes == 16
    rows, columns = tile.shape[:2]
    registers, start = (copy.partition_S if operand == "C" else copy.partition_D)((rows, columns), 37)
    held = mma.partition(operand, (rows, columns), 37)
    assert sorted(registers.offsets() + start) == sorted(row + rows * column for row, column in held)


def test_bank_conflicts_take_a_tiled_mmas_own_layouts():
    held = MMA.thread_value_layout("A", (64, 64))
    assert bank_conflicts(TILE, 2, held) == 8
    assert bank_conflicts(Layout((64, 64), (72, 1)), 2, held) == 1
    assert bank_conflicts(Layout((32, 16), (16, 1)), 2, MMA.layout_A) == 2
    with pytest.raises(tw.InputError, match="another shape"):
        bank_conflicts(TILE, 2, MMA.layout_A)


def test_slices_nest_and_keep_a_swizzle():
    swizzled = composition(Swizzle(3, 3, 3), TILE)
    layout, start = local_partition(local_tile(swizzled, [32, 32], (1, 1)), (8, 4), 9)
    assert start + layout(2, 3) == swizzled(32 + 1 + 16, 32 + 1 + 12)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: make_tiled_copy_B(LDMATRIX, MMA), "takes 8 values at a time, but this copy has 4"),
        (lambda: make_tiled_copy(CP_ASYNC, "(16,8):(4,1)", (1, 8)), "must give each of 0 to 127 once"),
        (lambda: make_tiled_copy(CP_ASYNC, (16, 8), (8, 1)).report(Layout((128, 8), (8, 1))), "adjacent and aligned"),
        (lambda: make_tiled_copy(CP_ASYNC, (16, 8), (1, 8)).report((8, 64)), "whole tiles"),
        (lambda: make_tiled_copy(CP_ASYNC.replace("128", "64"), (16, 8), (1, 8)), "moves 128 bits"),
        (lambda: make_tiled_copy("Copy_Atom<SM75_U16x8_LDSM_T, float>", 32, 4), "cannot hold a float"),
        (lambda: make_tiled_copy_A(LDMATRIX, MMA).partition_S(TILE, 128), "0 to 127"),
        (lambda: find_copy(TILE, "half_t", TiledMMA("SM90_64x64x16_F32F16F16_SS"), "B"), "shared memory itself"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(tw.InputError, match=message):
        attempt()
