"""Launches a group's kernels on a card, through the user's own ttnn."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from tilewright.backends.tensix.device.chip import CircularBufferConfig
from tilewright.backends.tensix.device.dataflow import WORD_BYTES, Status
from tilewright.backends.tensix.device.metalium import argument_words
from tilewright.backends.tensix.device.noc import NOCS
from tilewright.backends.tensix.device.vector import float_bits
from tilewright.backends.tensix.formats import FP32
from tilewright.backends.tensix.group.blocking import CONTROL, CONTROL_BYTES
from tilewright.backends.tensix.group.kernels import PREFIXES
from tilewright.backends.tensix.group.program import GroupProgram
from tilewright.errors import DeviceError, InputError
from tilewright.hardware.catalog import load_machine
from tilewright.hardware.tensix import Tensix

TTNN_DTYPES = {"bf16": "bfloat16", "fp32": "float32", "bfp8_b": "bfloat8_b", "bfp4_b": "bfloat4_b"}
_CIRCULAR_BUFFERS = 64  # ttnn wants an unpack mode for as many as any chip has


def machine_of(device: Any) -> Tensix:
    """The built-in machine that is most like the device, cut down to the grid that it offers."""
    grid, banks, name = device.compute_with_storage_grid_size(), device.dram_grid_size().x, device.arch().name.lower()
    alike = {"wormhole_b0": "n150" if grid.y >= 8 else "n300", "blackhole": "p150" if banks >= 8 else "p100"}
    if name not in alike or device.get_num_devices() != 1:
        raise InputError(f"the tensors are on {device.get_num_devices()} of {name}; use one Wormhole or Blackhole chip")
    machine = load_machine(alike[name])
    assert isinstance(machine, Tensix)
    return replace(machine, grid=(min(grid.y, len(machine.worker_rows)), min(grid.x, len(machine.worker_columns))))


def ascending_corners(arguments: Mapping[str, Any]) -> dict[str, int]:
    """Only translated coordinates have their multicast corners swapped on NoC 1."""
    pairs = [(name, name.replace("_start_", "_end_")) for name in arguments if "_start_" in name]
    return {name: at for pair in pairs for name, at in zip(pair, sorted(map(arguments.__getitem__, pair)), strict=True)}


class TtnnLaunch:
    """The program's operands must be interleaved or block-sharded, as the tensors are.

    The device has the last word on addresses, on coordinates, which harvesting shifts, and on the number of banks.
    """

    def __init__(self, program: GroupProgram, device: Any) -> None:
        self.ttnn = ttnn = sys.modules["ttnn"]
        self.program, self.device, self.blocking = program, device, program.blocking
        machine = self.blocking.team.machine
        self.cores = [
            ttnn.CoreCoord(machine.worker_columns.index(x), machine.worker_rows.index(y))
            for x, y in self.blocking.team.cores
        ]
        self.ranges = ttnn.CoreRangeSet([]).merge(
            ttnn.CoreRangeSet([ttnn.CoreRange(core, core) for core in self.cores])
        )
        self.translated: dict[str, dict[int, int]] = {"_x": {}, "_y": {}}
        for (x, y), core in zip(self.blocking.team.cores, self.cores, strict=True):
            actual = device.worker_core_from_logical_core(core)
            self.translated["_x"][x], self.translated["_y"][y] = actual.x, actual.y
        # Translated coordinates lie beyond the torus: those of workers on Wormhole, and of DRAM on Blackhole.
        dram = device.dram_core_from_logical_core(ttnn.CoreCoord(0, 0))
        self.translates = max(dram.x, *self.translated["_x"].values()) >= machine.noc.width

    def __call__(self, a: Any, b: Any, out: Any, *addends: Any, alpha: float = 1, stopped: bool = False) -> None:
        """Returns when the kernels have ended, since it reads their status. `stopped` sets the stop flag first."""
        ttnn, words = self.ttnn, np.zeros((len(self.cores), CONTROL_BYTES // WORD_BYTES), np.uint32)
        words[:, CONTROL["stop flag"] // WORD_BYTES] = stopped
        shards = ttnn.ShardSpec(self.ranges, [1, words.shape[1]], ttnn.ShardOrientation.ROW_MAJOR)
        in_l1 = ttnn.MemoryConfig(ttnn.TensorMemoryLayout.HEIGHT_SHARDED, ttnn.BufferType.L1, shards)
        try:
            control = ttnn.to_device(ttnn.Tensor(words, ttnn.uint32), self.device, memory_config=in_l1)
            tensors = zip(self.blocking.sides, (a, b, out, *addends), strict=True)
            addresses = {f"{PREFIXES[side]}_address": tensor.buffer_address() for side, tensor in tensors}
            given = {**addresses, "control": control.buffer_address(), "alpha": float_bits(alpha)}
            ttnn.generic_op([a, b, *addends, control, out], self._descriptor(given))
            self._check(np.reshape(control.cpu().to_list(), words.shape))
        except RuntimeError as error:
            raise DeviceError(
                f"ttnn could not run the kernels: {str(error).partition('backtrace')[0].strip()}"
            ) from error

    def _check(self, words: Any) -> None:
        by_rows = sorted(self.blocking.team.cores, key=lambda core: core[::-1])  # as the shards lie
        faults = [
            f"{kernel} of core {core}: {Status(status).name.lower().replace('_', ' ')}"
            for core, own in zip(by_rows, words, strict=True)
            for kernel in NOCS
            if (status := own[CONTROL[f"{kernel} status"] // WORD_BYTES])
        ]
        if faults:
            raise DeviceError(f"{len(faults)} kernels gave up, so the result is void; {'; '.join(faults[:4])}")

    def _descriptor(self, given: Mapping[str, int]) -> Any:
        kernels = [self._kernel(name, given) for name in self.program.routines]
        return self.ttnn.ProgramDescriptor(kernels=kernels, cbs=list(map(self._buffer, self.blocking.buffers)))

    def _buffer(self, buffer: CircularBufferConfig) -> Any:
        ttnn, dtype = self.ttnn, getattr(self.ttnn, TTNN_DTYPES[buffer.format.name])
        page = ttnn.CBFormatDescriptor(buffer.number, dtype, buffer.format.tile_bytes)
        return ttnn.CBDescriptor(buffer.nbytes, self.ranges, [page])

    def _kernel(self, name: str, given: Mapping[str, int]) -> Any:
        """`given` are the arguments that only the launch knows."""
        ttnn, arguments = self.ttnn, self.ttnn.RuntimeArgs()
        for member, core in zip(self.program.members, self.cores, strict=True):
            own = {key: self._on_device(key, value) for key, value in getattr(member, name).items()}
            if not self.translates:
                own |= ascending_corners(own)
            arguments[core.x][core.y] = argument_words(self.program.routines[name], {**own, **given})
        return ttnn.KernelDescriptor(
            kernel_source=self.program.sources[f"{name}.cpp"],
            source_type=ttnn.KernelDescriptor.SourceType.SOURCE_CODE,
            core_ranges=self.ranges,
            runtime_args=arguments,
            config=self._mover(NOCS[name]) if name in NOCS else self._compute(),
        )

    def _on_device(self, name: str, value: Any) -> Any:
        """The arguments that are coordinates end in _x or _y."""
        if isinstance(value, list):
            return [self._on_device(name, each) for each in value]
        return self.translated[name[-2:]][value] if name[-2:] in self.translated else value

    def _mover(self, noc: int) -> Any:
        ttnn = self.ttnn
        processor = getattr(ttnn.DataMovementProcessor, f"RISCV_{1 - noc}")
        return ttnn.DataMovementConfigDescriptor(processor, getattr(ttnn.NOC, f"NOC_{noc}"))

    def _compute(self) -> Any:
        ttnn, arithmetic = self.ttnn, self.blocking.arithmetic
        config = ttnn.ComputeConfigDescriptor(
            math_fidelity=getattr(ttnn.MathFidelity, arithmetic.fidelity),
            fp32_dest_acc_en=arithmetic.sums is FP32,
        )
        if exact := self.blocking.exact_buffers:
            modes = ttnn.UnpackToDestMode
            config.unpack_to_dest_mode = [
                modes.UnpackToDestFp32 if n in exact else modes.Default for n in range(_CIRCULAR_BUFFERS)
            ]
        return config
