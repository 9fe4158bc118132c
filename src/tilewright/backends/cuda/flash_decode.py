"""The attention kernel for a few rows of queries. It splits the keys among blocks, and merges them in one launch."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from tilewright.backends.cuda import codegen, params
from tilewright.backends.cuda.choices import LaunchChoices
from tilewright.backends.cuda.instructions import MmaInstruction
from tilewright.backends.cuda.launch import Launch, LaunchSchedule, launch_seconds, resident_blocks
from tilewright.backends.cuda.linking import PORTABLE_CLUSTER
from tilewright.backends.cuda.params import Address, Field
from tilewright.backends.cuda.pricing import longest
from tilewright.dtypes import DType
from tilewright.hardware.calibration import small_kernel_costs
from tilewright.hardware.machine import Count, Gpu
from tilewright.layout import Layout
from tilewright.ops.attention import Attention
from tilewright.ops.tensor import MAX_ALIGNMENT, Tensor, ceil_div, round_up
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import Price, require
from tilewright.tile.parts import Group, Ring, Tile

_WARP, _STEP, _TILE_ROWS = 32, 16, 8  # threads; and the keys and queries of one mma.sync
_MOST_ROWS, _WIDEST, _MOST_WARPS, _MOST_SPLITS = 16, 256, 16, 16
_NO_LIMIT = 2**29  # past every key, with room for sums in 32 bits
_LONGEST_SHARE = 1 << 19  # bytes of one block's keys and values, while most SMs are idle
_BRIEF_SECONDS = 12e-6
_OTHER_REGISTERS = 64  # of a thread, beside its queries and sums
_OPTIONAL = {"mask": "Mask", "lengths": "Length", "pages": "Page"}  # and the C++ type of each one's elements


class DecodeChoices(LaunchChoices, frozen=True, kw_only=True):
    warps: Count  # of a block
    stages: Count  # of each warp's ring
    splits: Count  # the blocks that share one head of keys


def _rows(op: Attention) -> int:
    return op.q.shape[1] // op.k.shape[1] * op.q.shape[2]


def _has_aligned_rows(tensor: Tensor) -> bool:
    return tensor.strides[3] == 1 and tensor.row_alignment(3) >= MAX_ALIGNMENT


def _is_aligned(tensor: Tensor) -> bool:
    width = tensor.shape[3]
    return width % 8 == 0 and width <= _WIDEST and _has_aligned_rows(tensor)


def _suits(op: Attention) -> bool:
    return (
        op.q.dtype is not DType.f32
        and op.logsumexp is None
        and op.out_scale is None
        and (op.q.shape[2] == 1 or op.q.shape[1] > op.k.shape[1])
        and 0 < _rows(op) <= _MOST_ROWS
        and 0 < op.keys < _NO_LIMIT - _MOST_ROWS
        and 0 < op.q.shape[0] * op.k.shape[1] < 2**31 // _MOST_SPLITS
        and all(map(_is_aligned, (op.q, op.k, op.v)))
        and (op.visibility.pages is None or (op.k.shape[2] % _STEP == 0 and op.k.shape[0] < 2**31))
    )


def _steps(op: Attention) -> int:
    left = op.visibility.left
    return ceil_div(op.keys if left is None else min(op.keys, left + op.q.shape[2] + _STEP), _STEP)


def _task_bytes(op: Attention) -> int:
    """Of the keys and values that one head of one sequence reads."""
    return _steps(op) * _STEP * (op.k.shape[3] + op.v.shape[3]) * op.k.dtype.itemsize


def _candidates(op: Attention, machine: Gpu) -> Iterator[DecodeChoices]:
    """A dependent launch takes places on the SMs as they fall free. A long kernel loses more to that than it gains."""
    is_brief = op.q.shape[0] * op.k.shape[1] * _task_bytes(op) < _BRIEF_SECONDS * machine.memory_bandwidth
    sizes, depths = (8, 4) if _steps(op) > 4 else (4, 2, 1), (3, 2) if is_brief else (2,)
    for warps, stages, splits in product(sizes, depths, (1, 2, 3, 4, 6, PORTABLE_CLUSTER, _MOST_SPLITS)):
        yield DecodeChoices(warps=warps, stages=stages, splits=splits, dependent_launch=is_brief)


@dataclass(frozen=True)
class DecodeSchedule(LaunchSchedule[Attention, DecodeChoices]):
    def __post_init__(self) -> None:
        c, limit = self.choices, self.machine.shared_bytes
        require(_suits(self.problem), f"flash_decode takes up to {_MOST_ROWS} aligned 16-bit rows for a head of keys")
        require(self.machine.capability == 90, "flash_decode needs compute capability 9.0")
        require(c.warps <= _MOST_WARPS, f"warps={c.warps} is over the limit of {_MOST_WARPS}")
        require(c.splits <= _MOST_SPLITS, f"splits={c.splits} is over the limit of {_MOST_SPLITS}")
        require(c.splits <= PORTABLE_CLUSTER or self.resident > 1, "over 8 splits need two blocks to fit on an SM")
        require(self.shared_bytes <= limit, f"it needs {self.shared_bytes:,} bytes of shared memory, of {limit:,}")

    @property
    def row_tiles(self) -> int:
        return 1 if _rows(self.problem) <= _TILE_ROWS else 2

    @property
    def blocks(self) -> int:
        return self.problem.q.shape[0] * self.problem.k.shape[1] * self.choices.splits

    @cached_property
    def widths(self) -> tuple[int, int]:
        """Of the keys and of the values."""
        return int(self.problem.k.shape[3]), int(self.problem.v.shape[3])

    def _tile(self, name: str, dtype: DType, rows: int, width: int) -> Tile:
        """Rows of whole instructions, and 16 bytes more, which spreads them over the banks."""
        pitch = round_up(width, _STEP) + MAX_ALIGNMENT // dtype.itemsize
        return Tile(name, "shared memory", dtype, Layout((rows, pitch), (pitch, 1)))

    @cached_property
    def ring(self) -> Ring:
        dtype, (key_width, value_width) = self.problem.q.dtype, self.widths
        tiles = self._tile("k", dtype, _STEP, key_width), self._tile("v", dtype, _STEP, value_width)
        return Ring("each warp's ring of k and v", tiles, self.choices.stages)

    @cached_property
    def partial(self) -> Tile:
        """It takes the ring's place at the end."""
        return self._tile("each warp's partial result", DType.f32, self.row_tiles * _TILE_ROWS, self.widths[1])

    @property
    def warp_bytes(self) -> int:
        return max(self.ring.stages * sum(tile.nbytes for tile in self.ring.tiles), self.partial.nbytes)

    @property
    def shared_bytes(self) -> int:
        """The inbox has its barrier, and 16 bytes from each block for each pair of columns in its slice."""
        splits = self.choices.splits
        inbox = 1 + self.row_tiles * _TILE_ROWS * round_up(self.widths[1] // 2, splits) if splits > 1 else 0
        return self.choices.warps * self.warp_bytes + 16 * inbox

    @property
    def resident(self) -> int:
        """Blocks on an SM."""
        return resident_blocks(self.machine, _WARP * self.choices.warps, self.registers, self.shared_bytes)

    @property
    def registers(self) -> int:
        return _OTHER_REGISTERS + self.row_tiles * sum(self.widths) // 4

    @property
    def parts(self) -> list[Tile | Ring | Group]:
        return [*self.ring.tiles, self.partial, self.ring, Group("warps of a block", k=self.choices.warps)]

    @property
    def steps(self) -> list[str]:
        c = self.choices
        return [f"flash_decode: {self.blocks} blocks of {c.warps} warps, {c.splits} for each head of keys"]

    @property
    def peak_flops(self) -> float:
        return self.machine.mma_sync_flops_per_cycle * self.machine.sms * self.machine.clock_hz

    @cached_property
    def price(self) -> Price:
        op, c, machine, costs = self.problem, self.choices, self.machine, small_kernel_costs()
        tasks, size = self.blocks // c.splits, min(c.splits, PORTABLE_CLUSTER)
        on_an_sm = ceil_div(tasks, max(machine.resident_clusters[size - 1] * size // c.splits, 1))
        waves, turns = ceil_div(on_an_sm, self.resident), ceil_div(_steps(op), c.splits * c.warps)
        block_bytes = _task_bytes(op) / c.splits
        # Blocks that run far ahead of their neighbours, or behind them, no longer share their pages of DRAM.
        abreast = min(on_an_sm, self.resident)
        in_flight = abreast * self.shared_bytes * min(self.blocks / machine.sms, 1) / machine.shared_bytes
        straggling = 1 - self.blocks / (machine.sms * abreast * waves) if on_an_sm > 1 else 0
        scatter = 1 + costs.decode_scatter * in_flight + costs.decode_straggling * straggling
        limits = {
            "memory": self.blocks * block_bytes * scatter / machine.memory_bandwidth / costs.decode_bandwidth,
            "L2": on_an_sm * block_bytes / costs.decode_bytes_per_cycle / machine.clock_hz,
            "latency": waves * turns * costs.decode_latency / c.stages,
        }
        # With room on its SM, the next block or the next launch sets up while this one works.
        starts = waves - (not c.dependent_launch) if self.resident == 1 else 0
        serial = {
            "setting up": starts * costs.decode_start,
            "merging": (on_an_sm * c.warps + c.splits) * costs.decode_part,
            "launch": costs.decode_launch * launch_seconds(machine),
        }
        return Price(longest(costs.decode_overlap, *limits.values()) + sum(serial.values()), limits | serial)

    def _definitions(self) -> list[str]:
        op, c, seen = self.problem, self.choices, self.problem.visibility
        types = {"Input": op.q.dtype, "Output": op.out.dtype}
        for name, alias in _OPTIONAL.items():
            dtype = seen.tensors[name].dtype if name in seen.tensors else DType.i32
            types[alias] = DType.u8 if dtype is DType.bool else dtype
        key_pitch, value_pitch = (tile.nbytes // _STEP for tile in self.ring.tiles)
        return [
            codegen.aliases(**types),
            codegen.constants(
                WARPS=c.warps,
                RESIDENT=1 if c.splits <= PORTABLE_CLUSTER else 2,
                STAGES=c.stages,
                SPLITS=c.splits,
                GROUP=op.q.shape[1] // op.k.shape[1],
                ROW_TILES=self.row_tiles,
                KEY_WIDTH=self.widths[0],
                VALUE_WIDTH=self.widths[1],
                KEY_PITCH=key_pitch,
                VALUE_PITCH=value_pitch,
                PARTIAL_PITCH=self.partial.shape[1],
                WARP_BYTES=self.warp_bytes,
                TOP_LEFT=seen.top_left,
                HAS_SOFTCAP=op.softcap is not None,
                MASK_IS_ALIGNED=seen.mask is not None and _has_aligned_rows(seen.mask),
                MASK_HAS_ROWS=seen.mask is not None and seen.mask.unbroadcast.shape[1:3] != (1, 1),
                **{f"HAS_{name.upper()}": name in seen.tensors for name in _OPTIONAL},
            ),
            MmaInstruction(op.q.dtype).multiply_source(),
        ]

    def _fields(self) -> dict[str, Field]:
        """A tensor that is not given is never read."""
        op, seen, fields = self.problem, self.problem.visibility, {}
        slots = {name: slot for slot, name in enumerate(op.named)}
        for name, tensor in (dict.fromkeys(_OPTIONAL, op.q) | op.named).items():
            fields[name] = params.pointer(Address(slots.get(name, 0)))
            fields[f"{name}_strides"] = params.array([params.int64(stride) for stride in tensor.strides])
        left, right = (_NO_LIMIT if side is None else side for side in (seen.left, seen.right))
        numbers = {"queries": op.q.shape[2], "keys": op.keys, "left": left, "right": right}
        divisors = {"key_heads": op.k.shape[1], "page_length": op.k.shape[2]}
        return {
            **fields,
            **{name: params.int32(number) for name, number in numbers.items()},
            **{name: params.divisor(number) for name, number in divisors.items()},
            "page_count": params.int64(op.k.shape[0]),
            "scale": params.float_bits(op.scale),
            "softcap": params.float_bits(op.softcap or 1),
        }

    def launches(self) -> list[Launch]:
        c = self.choices
        shape = self.blocks, _WARP * c.warps, self.shared_bytes, c.splits, c.dependent_launch
        return [Launch("flash_decode", "flash_decode.cuh", self._definitions(), self._fields(), *shape)]


_PLANNER = Planner(_candidates, DecodeSchedule)


def planner_for(op: Attention, machine: Gpu) -> Planner | None:
    """A few very long sequences are left to the tile program, whose splits are not limited to a cluster."""
    if machine.capability != 90 or not _suits(op):
        return None
    has_blocks = 2 * op.q.shape[0] * op.k.shape[1] * _MOST_SPLITS >= machine.sms - PORTABLE_CLUSTER
    is_short = _task_bytes(op) <= _MOST_SPLITS * _LONGEST_SHARE
    return _PLANNER if has_blocks or is_short else None
