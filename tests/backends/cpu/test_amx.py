"""On a processor without AMX, the kernel runs with its instructions written out in plain IR."""

import struct

import llvmlite.binding as llvm
import ml_dtypes
import msgspec
import numpy as np
import pytest
from support import check_conv2d, check_matmul

import tilewright as tw
from tilewright import lang as tl
from tilewright.backends.cpu import jit
from tilewright.backends.cpu.amx import loops, schedule, tiles
from tilewright.backends.cpu.blocked.loops import source
from tilewright.backends.cpu.integer import kernel as integer_kernel
from tilewright.backends.cpu.integer import schedule as integer_schedule
from tilewright.backends.cpu.integer.words import Words
from tilewright.backends.cpu.ir import F32, I8, I16, I32, vector
from tilewright.backends.cpu.memory import Pointer, as_stored
from tilewright.backends.cpu.tiles import emit
from tilewright.dtypes import DType
from tilewright.hardware.catalog import machine_file
from tilewright.hardware.host import host_cpu

XEON = msgspec.structs.replace(host_cpu(), amx=True, vnni=True, bf16_pairs=False, vector_bytes=64, vector_registers=32)
RNG = np.random.default_rng(0)
BLOCKS = {"amx": True, "dot": False, "winograd": False, "mr": 32, "nr": 32, "mc": 70, "nc": 64, "kc": 64, "swap": False}


def add_byte_products(total, a, b):
    x, y = (word.function.emit("bitcast", word, vector(I8, 64)) for word in (a, b))
    products = x.convert("zext", I32) * y.convert("sext", I32)
    return sum((products.shuffle(products, range(first, 64, 4)) for first in range(4)), total)


class EmulatedTiles(tiles.Tiles):
    def configure(self):
        self.memory = Pointer(self.f.stack(vector(I32, 16), 8 * 16), DType.i32)

    def row(self, register, index):
        return self.memory + register * 256 + index * 16

    def release(self):
        pass

    def zero(self, register):
        with self.f.loop(0, 16) as i:
            self.row(register, i).store(self.f.constant(0, I32, 16))

    def load(self, register, start, pitch, is_reused=True):
        with self.f.loop(0, 16) as i:
            self.row(register, i).store((start + i * pitch).to(DType.i32).load(DType.i32, 16))

    def store(self, register, start, pitch):
        with self.f.loop(0, 16) as i:
            (start + i * pitch).to(DType.i32).store(self.row(register, i).load(DType.i32, 16))

    def narrowed(self, values):
        return (as_stored(values, DType.bf16, DType.f32).convert("bitcast", I32) >> 16).convert("trunc", I16)

    def multiply(self, sums, a, b, dtype):
        with self.f.loop(0, 16) as i, self.f.loop(0, 16) as pair:
            words = (self.row(a, i) + pair).load(DType.i32).splat(16), self.row(b, pair).load(DType.i32, 16)
            if dtype is not DType.bf16:
                self.row(sums, i).store(add_byte_products(self.row(sums, i).load(DType.i32, 16), *words))
                return
            total = self.row(sums, i).to(DType.f32)
            for halves in [word << 16 for word in words], [word >> 16 << 16 for word in words]:
                x, y = (half.convert("bitcast", F32) for half in halves)
                total.store(x.fma(y, total.load(DType.f32, 16)))


@pytest.fixture
def described(tmp_path):
    (tmp_path / "xeon.toml").write_text(machine_file(XEON))
    return tmp_path / "xeon.toml"


def forget_sources():
    for each in source, emit._pattern_source, integer_kernel.source, integer_kernel.prepacking_source:
        each.cache_clear()


@pytest.fixture
def xeon(described, monkeypatch):
    if not host_cpu().amx:
        for module in loops, emit, integer_kernel:
            monkeypatch.setattr(module, "Tiles", EmulatedTiles)
        for module in schedule, integer_schedule:
            monkeypatch.setattr(module, "host_cpu", lambda: XEON)
        monkeypatch.setattr(Words, "add_products", staticmethod(add_byte_products))
    forget_sources()
    yield described
    forget_sources()


@pytest.mark.parametrize(
    ("storages", "out", "overrides"),
    [
        (("dense", "transposed", "dense"), "bf16", {"pack_a": False}),
        (("dense", "transposed", "dense"), "bf16", {"swap": True, "pack_a": True, "nr": 16}),
        (("offset", "dense", "transposed"), "f32", {"mr": 16, "kc": 45}),
        (("transposed", "strided", "strided"), "f32", {"kc": 256}),
        (("reversed", "reversed", "reversed"), "bf16", {"pack_a": False}),
    ],
    ids=str,
)
def test_many_blocks_along_every_axis(xeon, storages, out, overrides):
    options = {"dtypes": ("bf16", "bf16", out), "storages": storages, "machine": xeon, "overrides": BLOCKS | overrides}
    check_matmul((2, 131, 151), (2, 151, 150), bias=(150,), residual="dense", activation="relu", **options)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 200, 96), (33, 1, 31), (40, 70, 0)])
def test_prepacked_weights_and_tiny_extents(xeon, m, n, k):
    options = {"dtypes": ("bf16",) * 3, "machine": xeon, "overrides": BLOCKS}
    check_matmul((m, k), (k, n), prepack=n > 1, **options)


@pytest.mark.parametrize(
    ("x", "w", "channels_last", "prepack"),
    [
        ((2, 82, 8, 10), (140, 41, 3, 2), True, False),
        ((2, 70, 8, 10), (50, 70, 3, 3), False, False),
        ((1, 3, 20, 21), (40, 3, 5, 5), True, True),
    ],
)
def test_convolution(xeon, x, w, channels_last, prepack):
    options = {"dtypes": ("bf16",) * 3, "machine": xeon, "overrides": BLOCKS | {"kc": 32, "pack_b": True}}
    geometry = {"padding": (2, 1, 0, 3), "stride": (2, 1), "channels_last": [channels_last] * 3}
    check_conv2d(x, w, prepack=prepack, bias=True, residual=True, **geometry, **options)


@pytest.mark.parametrize(("a", "b", "prepack"), [("i1", "u1", False), ("u1", "i1", True)])
def test_products_of_bytes_are_exact(xeon, a, b, prepack):
    for m, n, k in (37, 150, 333), (40, 33, 64), (20, 19, 0):
        x, w = (RNG.integers(0, 256, shape).astype(dtype) for shape, dtype in (((m, k), a), ((k, n), b)))
        weights = tw.prepack(w, machine=xeon) if prepack else w
        plan = tw.plan(tw.matmul, (x, weights), machine=xeon, overrides={"amx": True, "mr": 32, "nr": 32, "nc": 64})
        assert "multiply on AMX" in plan.explain()
        assert np.array_equal(tw.matmul(x, weights, plan=plan, machine=xeon), x.astype(int) @ w.astype(int))


@tl.kernel
def shifted_product(a, b, out, shift):
    for rows, columns in tl.parallel(tl.tiles(a.shape[0]), tl.tiles(b.shape[1])):
        acc = tl.zeros((rows, columns))
        for depth in tl.tiles(a.shape[1] - 3):
            acc += a[rows + shift, depth] @ b[depth, columns + shift]
        out[rows, columns] = acc


@pytest.fixture(params=["amx", "avx512"])
def paired(request):
    """The two share their packing."""
    if request.param == "avx512" and not host_cpu().bf16_pairs:
        pytest.skip("this processor does not multiply bf16 in pairs")
    return request.getfixturevalue("xeon") if request.param == "amx" else "cpu"


@pytest.mark.parametrize(("order", "blocks"), [("C", (40, 48, 64)), ("F", (16, 16, 50)), ("C", (7, 101, 33))])
def test_a_tile_program_hides_what_lies_past_its_edges(paired, order, blocks):
    a, b = (RNG.integers(-8, 9, shape).astype(ml_dtypes.bfloat16, order) for shape in ((90, 134), (134, 101)))
    a[:, -3:] = b[-3:] = np.nan
    out, overrides = (
        np.empty((90, 101), "f4"),
        dict(zip(("block_rows", "block_columns", "block_depth"), blocks, strict=True)),
    )
    plan = tw.plan(shifted_product, (a, b, out, 2), machine=paired, overrides=overrides)
    assert plan._schedule.homes.paired and ("AMX" in plan.explain()) == (paired != "cpu")
    shifted_product(a, b, out, 2, plan=plan, machine=paired)
    assert np.array_equal(out, np.pad(a[2:, :-3].astype("f4") @ b[:-3, 2:].astype("f4"), (0, 2)))


def test_attention(paired):
    q, k, v = (RNG.standard_normal((1, 2, 77, 40)).astype(ml_dtypes.bfloat16) for _ in "qkv")
    scores = np.where(np.tri(77), q.astype("f8") @ k.astype("f8").mT / 40**0.5, -np.inf)
    expected = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True) @ v.astype("f8")
    np.testing.assert_allclose(tw.attention(q, k, v, causal=True, machine=paired).astype("f8"), expected, atol=2e-2)


def test_the_real_instructions_compile_for_sapphire_rapids(described):
    plan = tw.plan("1024x1024x1024", dtype="bf16", machine=described)
    assert "amx=true" in plan.explain()
    if "x86" not in jit._host()[0].triple:
        pytest.skip("this LLVM is set up for another architecture")
    target = llvm.Target.from_default_triple().create_target_machine("sapphirerapids", opt=2, reloc="pic")
    binary = jit._compile(plan._sources()["matmul.ll"], target)
    assert binary.count(struct.pack("4B", 0xC4, 0xE2, 0x4A, 0x5C)) == 2  # tdpbf16ps, with tmm6 as b


def test_a_processor_without_pairs_refuses_a_tile_program_that_takes_them(tmp_path, monkeypatch):
    monkeypatch.setattr("tilewright.backends.cpu.schedule.host_cpu", lambda: XEON)
    (zen := tmp_path / "zen.toml").write_text(machine_file(msgspec.structs.replace(XEON, amx=False, bf16_pairs=True)))
    q = np.ones((1, 1, 64, 64), ml_dtypes.bfloat16)
    with pytest.raises(tw.PlanError, match="has bf16_pairs"):
        tw.attention(q, q, q, machine=zen)


@pytest.mark.skipif(host_cpu().amx, reason="this processor has AMX")
def test_a_system_without_it_refuses_the_machine(described):
    with pytest.raises(tw.PlanError, match="lacks or refuses"):
        check_matmul((64, 64), (64, 64), dtypes=("bf16",) * 3, machine=described, overrides=BLOCKS)
