import msgspec
import pytest
from support import check_matmul

from tilewright.hardware.catalog import machine_file
from tilewright.hardware.host import host_cpu


@pytest.mark.parametrize(("vector_bytes", "registers"), [(16, 32), (32, 16), (64, 32)], ids=["NEON", "AVX2", "AVX-512"])
@pytest.mark.parametrize("dtype", ["f32", "f64", "bf16"])
def test_every_vector_width_on_any_host(tmp_path, vector_bytes, registers, dtype):
    machine = msgspec.structs.replace(host_cpu(), vector_bytes=vector_bytes, vector_registers=registers)
    path = tmp_path / "machine.toml"
    path.write_text(machine_file(machine))
    check_matmul((50, 70), (70, 150), dtypes=(dtype,) * 3, machine=path, bias=(150,), prepack=dtype == "f64")


@pytest.mark.parametrize("storages", [("dense", "dense", "dense"), ("transposed", "transposed", "strided")])
def test_many_blocks_along_every_axis(storages):
    overrides = {"mr": 6, "mc": 12, "nc": 64, "kc": 24}
    check_matmul((2, 131, 100), (2, 100, 150), storages=storages, residual="dense", overrides=overrides)
