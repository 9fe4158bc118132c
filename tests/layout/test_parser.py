import random
import re

import pytest

import tilewright as tw
from tilewright.layout import Layout, TiledMMA, cpp
from tilewright.layout.parser import evaluate
from tilewright.layout.vocabulary import FUNCTIONS

pytestmark = pytest.mark.filterwarnings("ignore::tilewright.layout.core.LayoutWarning")

LAYOUTS = {
    "(2,4,2):(1,4,2)": "(2,4,2):(1,4,2)",
    "\ufeff (_2, _4)\u00a0: (_1,_-2)\r\n": "(2,4):(1,-2)",
    "(4):(2)": "(4):(2)",
    "cute::Layout<Shape <_2,Shape<_4, Int<2*3>>>, /* C */ Stride<_1,Stride<_m4,_2>>>{};": "(2,(4,6)):(1,(-4,2))",
    "Layout<Shape<_2,_1,_4>>": "(2,1,4):(1,0,2)",
    "make_layout(make_shape(_4{}, Int<8>{}), LayoutRight{})": "(4,8):(8,1)",
    "Sw<3,3,3>o_0o(_8,_64):(_64,_1)": "Sw<3,3,3> o 0 o (8,64):(64,1)",
    "Sw<1,4,3> o smem_ptr[16b](unset) o (_8,_16):(_16,_1)": "Sw<1,3,3> o 0 o (8,16):(16,1)",
    "GMMA::Layout_K_SW32_Atom<cutlass::half_t>{}": "Sw<1,3,3> o 0 o (8,16):(16,1)",
    "constexpr int kM = 16; using A = decltype(composition(Swizzle<2,0,3>{}, Layout<Shape<_8,_4>>{}));"
    "tile_to_shape(A{}, Shape<Int<kM>,_4>{})": "Sw<2,0,3> o 0 o ((8,2),(4,1)):((1,32),(8,0))",
    "zipped_divide((12,32):(1,12), [4, 8:1])": "((4,8),(3,4)):((1,12),(4,96))",
    "(4,3):(3,1) ∘ 2:3": "2:9",
    "a = left_inverse(4:2); b = logical_product(right_inverse(a), complement(2:2, 8)); b(_, 1)": "(4):(2)",
}
CALL = """TiledMMA mma = make_tiled_mma(SM80_8x8x4_F64F64F64F64_TN{},
    Layout<Shape<_1,_1,_1>>{},   // AtomLayout (one warp)
    Tile<_8,                     // Permutation on M
         Layout<Shape <_2,_4,_2>,
                Stride<_1,_4,_2>>, /* on N */
         _8>{});"""


@pytest.mark.parametrize(("text", "expected"), LAYOUTS.items())
def test_pasted_layouts(text, expected):
    layout = Layout.parse(text)
    assert str(layout) == expected
    assert Layout.parse(expected) == Layout.parse(cpp.layout_type(layout)) == layout


def test_pasted_tiled_mmas():
    mma = TiledMMA.parse(CALL)
    assert mma == TiledMMA("SM80_8x8x4_F64F64F64F64_TN", None, [8, "(2,4,2):(1,4,2)", 8])
    assert TiledMMA.parse(cpp.tiled_mma_call(mma)) == mma
    hopper = "TiledMMA<MMA_Atom<SM90_64x24x16_F32BF16BF16_SS<GMMA::Major::K,GMMA::Major::MN>>, Layout<Shape<_2,_1>>>"
    assert TiledMMA.parse(hopper).tile_size == (128, 24, 16)
    bare = "make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN{}, Layout<_1>{}, Layout<Shape<_2,_2,_2>>{})"
    assert TiledMMA.parse(bare).tile_size == (8, 8, 16)


@pytest.mark.parametrize(
    "marked",
    [
        "(2,4):(1,2|",
        "(2,|$):(1,2)",
        "(2,4):|(1,2,3)",
        "(2 |4)",
        "4:1 |/* x",
        "(4,\n  |Shap<_2>)",
        "|",
        "4|/0",
        "4:1 |4:1",
    ],
)
def test_errors_point_at_the_character(marked):
    with pytest.raises(tw.InputError) as error:
        Layout.parse(marked.replace("|", ""))
    assert str(error.value).splitlines()[-1] == "  " + " " * marked.splitlines()[-1].index("|") + "^"


@pytest.mark.parametrize(
    "text",
    [
        "(" * 5000,
        "-" * 5000,
        "9" * 10_000,
        "1," * 10**6,
        "a=(2,2);" + "a=(a,a);" * 60,
        "a=2;" + "a=(a);" * 2000,
        "a=9;" + "a=a*a;" * 60,
        "__import__('os')",
    ],
    ids=lambda text: text[:12],
)
def test_limits(text):
    with pytest.raises(tw.InputError):
        Layout.parse(text)


def test_mangled_input_raises_only_our_errors():
    generator = random.Random(0)
    seeds = [re.findall(r"\w+|.", text, re.DOTALL) for text in (*LAYOUTS, CALL)]
    pieces = [piece for seed in seeds for piece in seed]
    words = [piece for piece in pieces if piece.isalnum() or "_" in piece] + ["0", "-1", "cosize", "raked_product"]
    accepted = 0
    for _ in range(6000):
        tokens = list(generator.choice(seeds))
        for _ in range(generator.randint(1, 2)):
            at = generator.randrange(len(tokens))
            tokens[at : at + generator.choice((0, 1, 1, 1, 2))] = [generator.choice(generator.choice((pieces, words)))]
        try:
            accepted += bool(str(evaluate("".join(tokens))))
        except tw.Error:
            continue
    assert accepted > 100


def test_any_name_takes_any_arguments_or_refuses():
    generator = random.Random(0)
    values = [
        "0",
        "1",
        "4",
        "-2",
        "_",
        "(2,2)",
        "(_,2)",
        "4:2",
        "0:1",
        "(2,0):(1,1)",
        "(2,3):(-1,2)",
        "[2:1,_]",
        "K",
        "Sw<1,1,1>",
        "Sw<1,0,-2> o 3 o (4,4)",
        "SM70_8x8x4_F32F16F16F32_NT",
        "smem_ptr[16b](unset)",
        "((2,2),3)",
        "half_t",
        "SM75_U32x4_LDSM_N",
        "Copy_Atom<DefaultCopy, float>",
        "make_tiled_copy(Copy_Atom<DefaultCopy, float>, (2,2))",
        "make_tiled_mma(SM75_16x8x8_F32F16F16F32_TN)",
    ]
    accepted = 0
    for _ in range(6000):
        arguments = ", ".join(generator.choices(values, k=generator.choice((1, 2, 2, 3))))
        try:
            accepted += bool(str(evaluate(f"{generator.choice(list(FUNCTIONS))}({arguments})")))
        except tw.Error:
            continue
    assert accepted > 100


TRAITS = """#include <cute/tensor.hpp>
#define WARPS 4
using namespace cute;
namespace demo {
template <typename T> struct Arch {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  using Atom = std::conditional_t<std::is_same_v<T, half_t>, SM80_16x8x16_F32F16F16F32_TN,
                                  SM80_16x8x16_F32BF16BF16F32_TN>;
#else
  using Atom = SM75_16x8x8_F32F16F16F32_TN;
#endif
};
template <int kHeadDim, typename T = cutlass::half_t, typename Base = Arch<T>>
struct Traits : public Base {
  static_assert(kHeadDim % 32 == 0, "whole pages");
  static constexpr int kPage = kHeadDim % 64 == 0 ? 64 : (kHeadDim > 0 ? 32 : 0);
  static constexpr int kVector = sizeof(uint128_t) / sizeof(T);
  using Mma = TiledMMA<typename Base::Atom, Layout<Shape<Int<WARPS>, _1, _1>>>;
  using Load = decltype(make_tiled_copy(Copy_Atom<SM80_CP_ASYNC_CACHEGLOBAL<uint128_t>, T>{},
      make_layout(Shape<Int<size(Mma{}) * kVector / kPage>, Int<kPage / kVector>>{}, GenRowMajor{}),
      Layout<Shape<_1, Int<kVector>>>{}));
};
}
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (TRAITS + "demo::Traits<96>::kPage", "32"),
        (TRAITS + "Traits<128>::Load::Tiler_MN", "(16, 64)"),
        (TRAITS + "Traits<64, bfloat16_t>::Atom", "SM80_16x8x16_F32BF16BF16F32_TN"),
        ("#define __CUDA_ARCH__ 750\n" + TRAITS + "Traits<64>::Atom", "SM75_16x8x8_F32F16F16F32_TN"),
        ('auto a = Layout<_4>{}; print(a); print("\\n"); printf("%d", n);', "4:1"),
        ("a = (2,4):(4,1); b = (4,2):(2,1); CUTE_STATIC_ASSERT_V(a == right_inverse(b));", "(4,2):(2,1)"),
        ("auto M = int(m); auto dA = make_stride(ldA, _1{}); size<1,0>(Layout<Shape<_2,Shape<_3,_5>>>{})", "3"),
        ("n = 3; (1 << n) + -7 % 4 + (n < 4) + !n", "6"),
        ("tile_to_shape((2,2), (4,4), Step<_2,_1>{})", "((2,2),(2,2)):((1,8),(2,4))"),
        ("size(make_tiled_mma(UniversalFMA<float>{}, Layout<Shape<_16,_8,_1>>{}))", "128"),
        ("from_offsets([0, 1, 8, 9])", "(2,2):(1,8)"),
    ],
    ids=lambda text: text[-30:],
)
def test_cpp_as_people_write_it(text, expected):
    assert str(evaluate(text)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "a = (2,4):(4,1); CUTE_STATIC_ASSERT_V(a == right_inverse(a));",
            r"== \(4,2\):\(2,1\) is false",
        ),
        (TRAITS + "Traits<40>::kPage", "whole pages"),
        (TRAITS, "name what you want"),
        (TRAITS + "Traits<>::kPage", "needs an argument for kHeadDim"),
        ("auto M = int(m); auto a = make_layout(M); a", "unknown name 'm'"),
        ("struct A { using B = A::B; }; A::B", "nested more than"),
        ("#if 0\n4", "#endif"),
    ],
    ids=lambda text: text[-30:],
)
def test_cpp_that_is_refused(text, message):
    with pytest.raises(tw.InputError, match=message):
        evaluate(text)


def test_a_closing_print_names_the_value():
    assert TiledMMA.parse(CALL + "\nprint_latex(mma);") == TiledMMA.parse(CALL)


def test_the_four_arguments_of_older_releases():
    old = """TiledMMA<MMA_Atom<SM80_8x8x4_F64F64F64F64_TN>, Layout<Shape<_2,_2,_1>>, Layout<Shape<_2,_4,_1>>,
                      Tile<Layout<Shape<_2,_16>, Stride<_16,_1>>, X, X>>"""
    mma = TiledMMA.parse(old)
    assert mma.tile_size == (32, 64, 4)
    assert str(mma.permutation[0]) == "(16,2):(2,1)"
