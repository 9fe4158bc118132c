"""On a processor without AMX, the kernel runs with its six instructions written out in plain IR."""

import struct

import llvmlite.binding as llvm
import msgspec
import pytest
from support import check_conv2d, check_matmul

import tilewright as tw
from tilewright.backends.cpu import jit
from tilewright.backends.cpu.amx import loops, schedule, tiles
from tilewright.backends.cpu.blocked.loops import source
from tilewright.backends.cpu.ir import F32, I32, vector
from tilewright.backends.cpu.memory import Pointer
from tilewright.dtypes import DType
from tilewright.hardware.catalog import machine_file
from tilewright.hardware.host import host_cpu

XEON = msgspec.structs.replace(host_cpu(), amx=True, bf16_pairs=False, vector_bytes=64, vector_registers=32)
BLOCKS = {"amx": True, "dot": False, "winograd": False, "mr": 32, "nr": 32, "mc": 70, "nc": 64, "kc": 64, "swap": False}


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

    def multiply(self, sums, a, b):
        with self.f.loop(0, 16) as i, self.f.loop(0, 16) as pair:
            words = (self.row(a, i) + pair).load(DType.i32).splat(16), self.row(b, pair).load(DType.i32, 16)
            total = self.row(sums, i).to(DType.f32)
            for halves in [word << 16 for word in words], [word >> 16 << 16 for word in words]:
                x, y = (half.convert("bitcast", F32) for half in halves)
                total.store(x.fma(y, total.load(DType.f32, 16)))


@pytest.fixture
def described(tmp_path):
    (tmp_path / "xeon.toml").write_text(machine_file(XEON))
    return tmp_path / "xeon.toml"


@pytest.fixture
def xeon(described, monkeypatch):
    if not host_cpu().amx:
        monkeypatch.setattr(loops, "Tiles", EmulatedTiles)
        monkeypatch.setattr(schedule, "host_cpu", lambda: XEON)
    source.cache_clear()
    yield described
    source.cache_clear()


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


def test_the_real_instructions_compile_for_sapphire_rapids(described):
    plan = tw.plan("1024x1024x1024", dtype="bf16", machine=described)
    assert "amx=true" in plan.explain()
    if "x86" not in jit._host()[0].triple:
        pytest.skip("this LLVM is set up for another architecture")
    target = llvm.Target.from_default_triple().create_target_machine("sapphirerapids", opt=2, reloc="pic")
    binary = jit._compile(plan._sources()["matmul.ll"], target)
    assert binary.count(struct.pack("4B", 0xC4, 0xE2, 0x4A, 0x5C)) == 2  # tdpbf16ps, with tmm6 as b


@pytest.mark.skipif(host_cpu().amx, reason="this processor has AMX")
def test_a_system_without_it_refuses_the_machine(described):
    with pytest.raises(tw.PlanError, match="lacks or refuses"):
        check_matmul((64, 64), (64, 64), dtypes=("bf16",) * 3, machine=described, overrides=BLOCKS)
