"""The definitions and arguments that the variants of kernels/hopper.cuh read."""

from msgspec.structs import replace

from tilewright.backends.cuda import codegen, params
from tilewright.backends.cuda.hopper import tensor_map
from tilewright.backends.cuda.hopper.tiles import WIDEST_ROW_BYTES
from tilewright.backends.cuda.hopper.tiling import HopperTiling
from tilewright.backends.cuda.hopper.variant import groups_in_stage
from tilewright.backends.cuda.params import Address, Field
from tilewright.dtypes import DType
from tilewright.ops.coding import LEAST_SCALE, PANEL, SCALE_BLOCK, Coding
from tilewright.ops.extended_matmul import ExtendedMatmul
from tilewright.ops.quantized import LARGEST_ACTIVATIONS
from tilewright.ops.tensor import Tensor, ceil_div

_CODE_EXPONENT_BITS = {"int8": 0, "int4": 0, "fp8": 4, "mxfp4": 2}
_BAND_TOKENS = 2048


def _steps_in_line(coding: Coding) -> int:
    return WIDEST_ROW_BYTES // PANEL * coding.steps_in_byte


def _tile_sides(schedule: HopperTiling) -> tuple[int, int]:
    """The tokens and the outputs of a cluster's tile."""
    grid = schedule.grid
    return (grid.columns, grid.rows) if schedule.choices.swap else (grid.rows, grid.columns)


def definitions(schedule: HopperTiling) -> list[str]:
    c, block, variant, whole = schedule.choices, schedule.block, schedule.variant, schedule.whole
    flags = {"PROMOTED": variant.is_promoted, "SCALED": variant.is_scaled}
    flags |= {"CODED": bool(variant.coding), "EXPERTS": variant.experts > 0, "QUANTIZES": variant.quantizes}
    lines = [
        *(f"#define {name}" for name, is_set in flags.items() if is_set),
        codegen.constants(
            SWAP=c.swap,
            HALVES=variant.products,
            AMONG_EXPERTS=variant.experts > 0,
            ADJACENT_ROWS=bool(variant.coding),
            SCALE_WARPS=int(variant.is_scaled),
        ),
    ]
    if variant.is_promoted:
        lines.append(codegen.constants(SCALES_OFFSET=block.scales_offset))
    if coding := variant.coding:
        facts = codegen.constants(
            CODE_BITS=8 // coding.steps_in_byte,
            CODE_EXPONENT_BITS=_CODE_EXPONENT_BITS[coding.format],
            HAS_ZEROS=coding.has_zeros,
            USUAL_ZERO=coding.usual_zero,
            GROUPS=groups_in_stage(coding),
            STEPS_IN_LINE=_steps_in_line(coding),
            HEADERS_BYTES=block.scales[0].nbytes // variant.products,
        )
        lines += [facts, codegen.byte_offset("code_offset", block.a.tile, "row", "byte_row")]
        if schedule.has_few_tokens:
            lines += ["#define FEW_TOKENS", codegen.byte_offset("token_offset", block.b.tile, "token", "k")]
    elif variant.is_promoted:
        (row_grain, column_grain), (row_run, column_run) = variant.grains, variant.runs(c.block_m, c.block_n)
        lines.append(
            codegen.constants(ROW_GRAIN=row_grain, ROW_RUN=row_run, COLUMN_GRAIN=column_grain, COLUMN_RUN=column_run)
        )
    if variant.quantizes:
        largest = LARGEST_ACTIVATIONS[schedule.problem.out.dtype]
        lines.append(f"constexpr f32 LARGEST_CODE = {largest}, LEAST_SCALE = {LEAST_SCALE};")
    if whole and whole.offsets:
        facts = codegen.constants(
            EXPERT_COUNT=variant.experts,
            SEARCH_STRIDE=1 << variant.experts.bit_length() - 1,
            BAND_RUNS=ceil_div(_BAND_TOKENS, _tile_sides(schedule)[0]),
            ROUTING_OFFSET=block.routing_offset,
        )
        lines += [facts, codegen.aliases(Offset=whole.offsets.dtype)]
    return lines


def code_fields(schedule: HopperTiling, coding: Coding) -> dict[str, Field]:
    """Experts follow each other in memory, so their panels are counted through."""
    (_, experts, n, k), size = schedule.problem.b.shape, coding.group_bytes
    experts = experts if schedule.problem.b.strides[1] else 1
    groups, panels, in_line = ceil_div(k, coding.group), ceil_div(n, PANEL), _steps_in_line(coding)
    outer, outer_box = (groups, experts * panels), (groups_in_stage(coding), schedule.choices.block_m // PANEL)
    lines = WIDEST_ROW_BYTES, coding.group // in_line
    codes = Tensor(DType.u8, (*lines, *outer), (1, WIDEST_ROW_BYTES, size, groups * size))
    headers = Tensor(DType.f32, (PANEL, 1 + coding.has_zeros, *outer), (1, PANEL, size // 4, groups * size // 4))
    code_box = WIDEST_ROW_BYTES, SCALE_BLOCK // groups_in_stage(coding) // in_line, *outer_box
    maps = []
    for slot in schedule.weight_slots:
        maps.append(tensor_map.tiled(Address(slot, coding.header_bytes), codes, code_box))
        maps.append(tensor_map.tiled(Address(slot), headers, (*headers.shape[:2], *outer_box), False, False))
    return {
        "a": params.array(maps),
        "group": params.divisor(coding.group),
        "panels": params.int32(panels if experts > 1 else 0),
    }


def fields(schedule: HopperTiling) -> dict[str, Field]:
    whole, found = schedule.whole, dict[str, Field]()
    if not whole:
        return found
    slots = {name: Address(slot) for slot, name in enumerate(whole.extras, len(whole.matmul.tensors))}
    if whole.out_scale:
        found["out_scales"] = params.view(slots["out_scale"], whole.out_scale)
    if isinstance(whole, ExtendedMatmul) and whole.is_scaled:
        unused = params.view(Address(0), replace(whole.matmul.a, strides=(0, 0, 0, 0)))
        scales = {"a_scale": whole.a_scale, "b_scale": whole.b_scale}
        views = [params.view(slots[name], scale) if scale else unused for name, scale in scales.items()]
        found["a_scales"], found["b_scales"] = views[::-1] if schedule.choices.swap else views
    if whole.offsets:
        found["offsets"] = params.pointer(slots["offsets"])
        found["offsets_stride"] = params.int64(whole.offsets.strides[0])
        found["tiles_in_run"] = params.divisor(ceil_div(whole.matmul.extents[2], _tile_sides(schedule)[1]))
    return found
