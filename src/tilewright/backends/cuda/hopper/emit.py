"""The definitions and arguments that kernels/hopper.cuh reads."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd

from tilewright.backends.cuda import codegen, params, wgmma
from tilewright.backends.cuda.hopper import tensor_map, variant_emit
from tilewright.backends.cuda.hopper.block import ATOM_ROWS
from tilewright.backends.cuda.hopper.patches import SQUARE, squares
from tilewright.backends.cuda.hopper.tiles import OperandTile
from tilewright.backends.cuda.hopper.tiling import HopperTiling
from tilewright.backends.cuda.index_maps import coordinate_maps
from tilewright.backends.cuda.instructions import MmaInstruction
from tilewright.backends.cuda.launch import Launch
from tilewright.backends.cuda.operands import GemmOperand
from tilewright.backends.cuda.params import Address, Field
from tilewright.dtypes import DType, accumulator
from tilewright.layout import Layout, composition
from tilewright.layout.atoms import wgmma_accumulator
from tilewright.layout.core import padded
from tilewright.ops.contraction import FIRST_SIDE_SLOT
from tilewright.ops.tensor import Tensor

_EVICT_NORMAL, _EVICT_FIRST = 0x1000 << 48, 0x12F0 << 48  # what `createpolicy` gives for all of a load's lines


def _operand_struct(name: str, operand: OperandTile, halves: int) -> str:
    tile = replace(operand.tile, layout=padded(operand.tile.layout, 3))  # a matrix has one tap
    facts = codegen.constants(
        "  static ",
        K_MAJOR=operand.k_major,
        ROWS=tile.shape[0],
        BOX_ROWS=operand.box_rows,
        SHARERS=operand.sharers,
        BYTES=tile.nbytes,
        HALVES=halves,
    )
    return (
        f"// {tile}\nstruct {name} {{\n{facts}\n"
        f"  static constexpr u64 DESCRIPTOR = {operand.descriptor:#x};\n"
        f"  static {codegen.byte_offset('offset', tile, 'row', 'k', 'tap', swizzled=False)}\n}};"
    )


def _mma(schedule: HopperTiling) -> list[str]:
    block, variant, values = schedule.block, schedule.variant, schedule.choices.block_n // 2
    a_dtype, b_dtype = (operand.tensor.dtype for operand in schedule.operands)
    product = accumulator(schedule.problem.dtype)
    types = codegen.aliases(Product=product, Accumulator=DType.f32 if variant.is_promoted else product)
    a, a_k_major = ("const u32 (&a)[4]", None) if variant.coding else ("u64 a", block.a.k_major)

    def function(name: str, arrays: Sequence[str], used: int, parameter: str, accumulate: str | None) -> str:
        sums = [f"{array}[{value}]" for array in arrays[:used] for value in range(values)]
        body = wgmma.statement(a_dtype, sums, a_k_major, block.b.k_major, accumulate, b_dtype)
        outputs = ", ".join(f"Product (&{array})[{values}]" for array in arrays)
        return f"DEVICE void {name}({outputs}, {a}, u64 b{parameter}) {{\n{body}\n}}"

    if schedule.has_few_tokens:
        return [types, MmaInstruction(schedule.problem.dtype).multiply_source()]
    if variant.is_promoted:
        return [types, function("mma", ["d"], 1, ", bool accumulate", "accumulate")]
    return [types, function("mma", ["d", "gate"], variant.halves[1], ", bool accumulate", "accumulate")]


def _accumulator_layout(schedule: HopperTiling) -> Layout:
    """Quantised weights come in pairs of adjacent rows, where wgmma counts rows eight apart."""
    width = schedule.choices.block_n
    paired = Layout((8, 2, 4 * width), (2, 1, 16))
    return composition(paired, wgmma_accumulator(width)) if schedule.variant.coding else wgmma_accumulator(width)


def _definitions(schedule: HopperTiling) -> list[str]:
    c, block, patches = schedule.choices, schedule.block, schedule.patches
    return [
        codegen.constants(BLOCK_M=c.block_m, BLOCK_N=c.block_n, BLOCK_K=c.block_k),
        codegen.constants(GROUP_M=block.group.m, GROUP_N=block.group.n, SPLIT_K=block.group.k, SHARDED=c.shards > 1),
        f"#define {'PATCHES' if c.patches else 'IM2COL' if schedule.product.gather else 'MATRICES'}",
        *(["#define STREAM_K"] if schedule.last_wave else []),
        codegen.constants(
            THREADS=block.warps.threads,
            BLOCKS_PER_SM=schedule.blocks_per_sm,
            CONSUMERS=block.warps.consumers,
            PINGPONG=c.pingpong,
            ATOMS=block.warps.atoms,
            VALUES=c.block_n // 2,
            PRODUCER_REGISTERS=block.warps.registers[0],
            CONSUMER_REGISTERS=block.warps.registers[1],
        ),
        codegen.constants(
            STAGES=block.ring.stages,
            STAGE_PITCH=block.stage_pitch,
            PATCH_BYTES=patches.nbytes if patches else 0,
            RESIDENT=block.weights is not None,
            WEIGHTS_OFFSET=block.weights_offset,
            TAPS=block.a.tile.shape[2] if patches else 1,
            RING_OFFSET=block.ring_offset,
            BARRIERS=block.barriers,
            BARRIERS_OFFSET=block.barriers_offset,
        ),
        _operand_struct("A", block.a, schedule.variant.halves[0]),
        _operand_struct("B", block.b, schedule.variant.halves[1]),
        *variant_emit.definitions(schedule),
        *_mma(schedule),
        *coordinate_maps(("sum_row", "sum_column"), _accumulator_layout(schedule), (ATOM_ROWS, c.block_n)),
        codegen.constants(
            SLOTS=c.slots,
            COLUMN_SLOTS=schedule.column_slots,
            SLOT_COLUMNS=block.slot.shape[1],
            SLOT_BYTES=block.slot.nbytes,
            TMA_STORE=schedule.tma_store,
            STAGED="staged" in schedule.accesses,
        ),
        f"// {block.slot}\n" + codegen.byte_offset("slot_offset", block.slot, "row", "column"),
        *schedule.product.output.definitions(
            run=2, accesses=schedule.accesses, is_quantized=schedule.variant.quantizes
        ),
    ]


def _boxes(tile: OperandTile, rows: int) -> list[tuple[int, int]]:
    """The box of a whole part of the tile, and that of the operand's last part."""
    return [tile.box, (tile.box[0], (rows - 1) % tile.box_rows + 1) if tile.k_major else tile.box]


def _matrix_fields(name: str, operand: GemmOperand, tile: OperandTile, slots: Sequence[int]) -> dict[str, Field]:
    """`slots` are those of the weights and of their gate."""
    tensor = operand.tensor.permuted(*((3, 2) if operand.k_major else (2, 3)), 1, 0)
    addresses = map(Address, slots) if operand.address.slot in slots else [operand.address]
    boxes = _boxes(tile, operand.tensor.shape[2])
    maps = [tensor_map.tiled(address, tensor, box) for address in addresses for box in boxes]
    batched = [params.int32(stride != 0) for stride in operand.tensor.strides[:2]]
    return {name: params.array(maps), f"{name}_batched": params.array(batched)}


def _a_fields(schedule: HopperTiling) -> dict[str, Field]:
    product, tile = schedule.product, schedule.block.a
    if schedule.variant.coding:
        return variant_emit.code_fields(schedule, schedule.variant.coding)
    if not product.gather:
        return _matrix_fields("a", product.a, tile, schedule.weight_slots)
    address, images = product.a.address, product.a.tensor.permuted(3, 2, 1, 0)
    fields = product.gather.fields(schedule.choices.block_k)
    if schedule.patches:
        maps = [tensor_map.tiled(address, images, schedule.patches.box)] * 2
        _, down, across = map(params.divisor, squares(schedule.problem))
        fields |= {"squares_down": down, "squares_across": across, "m": params.int32(schedule.rows)}
    else:
        maps = [
            tensor_map.im2col(address, images, box, product.gather) for box in _boxes(tile, product.output.extents[1])
        ]
    return fields | {"a": params.array(maps)}


def _slot_maps(schedule: HopperTiling) -> dict[str, Field]:
    def slot_map(address: Address, tensor: Tensor) -> Field:
        rows, columns = schedule.block.slot.shape
        if schedule.column_slots:
            box = rows, gcd(schedule.choices.block_n, 16)
            return tensor_map.tiled(address, tensor.permuted(2, 3, 1, 0), box, is_operand=False)
        if schedule.patches:
            images = schedule.problem.tensors[address.slot].permuted(1, 3, 2, 0)
            return tensor_map.tiled(address, images, (columns, SQUARE, rows // SQUARE), is_operand=False)
        return tensor_map.tiled(address, tensor.permuted(3, 2, 1, 0), (columns, rows), is_operand=False)

    maps, tensors = dict.fromkeys(["out_map", "staged_map"], tensor_map.UNUSED), schedule.product.output
    if schedule.tma_store:
        maps["out_map"] = slot_map(tensors.address, tensors.out)
    if "staged" in schedule.accesses:
        index = schedule.accesses.index("staged")
        maps["staged_map"] = slot_map(Address(FIRST_SIDE_SLOT + index), tensors.sides[index])
    return maps


def launch(schedule: HopperTiling) -> Launch:
    block, product = schedule.block, schedule.product
    fields = product.output.fields() | _a_fields(schedule) | variant_emit.fields(schedule)
    fields |= _matrix_fields("b", product.b, block.b, schedule.weight_slots)
    fields |= _slot_maps(schedule) | schedule.grid.fields(schedule.places)
    steps = {
        "steps": schedule.k_steps,
        "steps_in_shard": schedule.steps_in_shard,
        "prefetch_steps": schedule.prefetch_steps,
    }
    fields |= {name: params.int32(count) for name, count in steps.items()}
    for name, is_streamed in zip("ab", schedule.streamed, strict=True):
        fields[f"{name}_policy"] = params.int64(_EVICT_FIRST if is_streamed else _EVICT_NORMAL)
    if schedule.last_wave:
        fields |= schedule.last_wave.fields(product.workspace_bytes, schedule.cluster_warps)
    return Launch(
        "contraction",
        "hopper.cuh",
        _definitions(schedule),
        fields,
        blocks=schedule.clusters * block.group.size,
        threads=block.warps.threads,
        shared_bytes=block.shared_bytes,
        cluster=block.group.size,
        dependent=schedule.choices.dependent_launch,
    )
