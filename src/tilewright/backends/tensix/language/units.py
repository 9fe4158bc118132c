"""The instructions with which a compute kernel works on single tiles in DEST, all in f32.

Between statements values wait in scratch buffers, whose pointers never move. A page pushed and popped through another
buffer is the fence after which the unpacker may read what the packer wrote.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.backends.tensix.device.matrix import Compute
from tilewright.backends.tensix.formats import TILE, Floats, tilize, untilize
from tilewright.backends.tensix.language.stores import InexactIntegerError
from tilewright.errors import SimulationError
from tilewright.tile.meaning import ELEMENTWISE
from tilewright.tile.passes.expand import EXACT_INTEGERS
from tilewright.tile.values import Instruction, instruction

VALUES, NARROW_FACTORS, WIDE_FACTORS = SCRATCH = range(3)  # the numbers of their buffers


class TileCompute(Compute):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.unfenced: set[int] = set()

    def tile(self, buffer: int, index: int) -> Floats | None:
        ring = self.core.buffers[buffer]
        address = ring.start + index * ring.page_bytes if buffer in SCRATCH else ring.tiles(index, 1)
        if address in self.unfenced:
            raise SimulationError(f"tile {index} of {ring.buffer} is unpacked with no fence since it was packed")
        return self.unpack(ring, address, 1)[0] if self.chip.with_data else None


def _function(name: str, headers: str, parameters: str, body: str) -> str:
    """Out of line, since the SFPU's routines are long and a kernel's text is limited."""
    includes = "".join(f'#include "api/compute/{header}.h"\n' for header in headers.split())
    listed = ", ".join(each if " " in each else f"uint32_t {each}" for each in parameters.split(", "))
    statements = "".join(f"    {statement};\n" for statement in body.split("; "))
    return f"{includes}\n[[gnu::noinline]] static void {name}({listed}) {{\n{statements}}}"


def _defined(name: str, headers: str, parameters: str, body: str) -> Callable[[Callable[..., Any]], Instruction]:
    fields = ", ".join(f"{{{index}}}" for index in range(parameters.count(",") + 1))
    return instruction(f"{name}({fields})", _function(name, headers, parameters, body))


def _matrix(tile: Floats) -> Floats:
    return untilize(tile.reshape(1, 1, -1))


def _unpacked(compute: TileCompute, buffer: int, index: int) -> Floats | None:
    compute.work(compute.arithmetic.unpack_cycles(compute.core.buffers[buffer].format, 1), "unpack")
    compute.shape = ()
    return compute.tile(buffer, index)


@_defined(
    "load", "", "buffer, tile, to", "reconfig_data_format_srca(buffer); copy_init(buffer); copy_tile(buffer, tile, to)"
)
def load(compute: TileCompute, buffer: int, index: int, register: int) -> None:
    if (tile := _unpacked(compute, buffer, index)) is not None:
        compute.dest[register] = tile


@_defined(
    "load_transposed",
    "transpose",
    "buffer, tile, to",
    "reconfig_data_format_srca(buffer); transpose_init(buffer); transpose_tile(buffer, tile, to)",
)
def load_transposed(compute: TileCompute, buffer: int, index: int, register: int) -> None:
    if (tile := _unpacked(compute, buffer, index)) is not None:
        compute.dest[register] = tilize(_matrix(tile).T).ravel()


@instruction("pack_tile<true>({0}, {1}, {2})")
def pack(compute: TileCompute, register: int, buffer: int, index: int) -> None:
    ring = compute.core.buffers[buffer]
    if buffer in SCRATCH:
        ring.reserved_end = ring.end
        compute.unfenced.add(ring.start + index * ring.page_bytes)
    compute.pack(buffer, index, slice(register, register + 1))


@instruction("cb_reserve_back({0}, 1);\ncb_push_back({0}, 1);\ncb_wait_front({0}, 1);\ncb_pop_front({0}, 1)")
def fence(compute: TileCompute, buffer: int) -> None:
    compute.idle_until(compute.producer.now, "wait for the packer")
    compute.unfenced.clear()


@_defined(
    "prepare_products",
    "",
    "left, right, transposes",
    "reconfig_data_format(right, left); matmul_init(left, right, transposes)",
)
def prepare_products(compute: TileCompute, left: int, right: int, transposes: int) -> None:
    compute.shape = left, right, transposes


@instruction("reconfig_data_format({1}, {0})")
def unpack_factors(compute: TileCompute, left: int, right: int) -> None:
    compute.shape = ()


@instruction("for (uint32_t k = 0; k < {5}; ++k) matmul_tiles({0}, {1}, {2} + k, {3} + k * {4}, {6})")
def multiply(compute: TileCompute, left: int, right: int, *fields: int) -> None:
    """DEST += a row of tiles times a column, whose tiles are `step` apart."""
    (first, other, step, depth, register), buffers = fields, compute.core.buffers
    if compute.shape[:2] != (left, right):
        raise SimulationError("the matrix unit is not set up for these operands")
    compute.work(
        compute.arithmetic.multiply_cycles(buffers[left].format, buffers[right].format, 1, 1, depth), "multiply"
    )
    pairs = [(compute.tile(left, first + k), compute.tile(right, other + k * step)) for k in range(depth)]
    if compute.chip.with_data:
        lefts, rights = (np.stack(side) for side in zip(*pairs, strict=True))
        column = untilize(rights[None]).T if compute.shape[2] else untilize(rights[:, None])
        compute.dest[register] += tilize(
            compute.arithmetic.product(untilize(lefts[None]), np.ascontiguousarray(column))
        ).ravel()


@instruction("int32_t(read_tile_value({0}, 0, 0))")
def read_word(compute: TileCompute, buffer: int) -> int:
    return int(compute.core.l1.read(compute.core.buffers[buffer].tiles(0, 1), 4).view(np.int32)[0])


def _vector(name: str, headers: str, parameters: str, body: str, meaning: Callable[..., Any]) -> Instruction:
    """It works on registers, and the last is the result's. One that is `float` is a number."""
    kinds = parameters.split(", ")

    def effect(compute: TileCompute, *operands: Any) -> None:
        compute.work(compute.machine.matrix.function_cycles, name)
        compute.shape = ()
        if compute.chip.with_data:
            values = [
                np.float32(each) if "float" in kind else compute.dest[each]
                for kind, each in zip(kinds, operands, strict=True)
            ]
            with np.errstate(all="ignore"):
                compute.dest[operands[-1]] = meaning(*values)

    return _defined(name, headers, parameters, body)(effect)


def _binary(op: str, header: str, stem: str) -> Instruction:
    body = f"{stem}_tile_init(); {stem}_tile(a, b, to)"
    return _vector(f"tile_{op}", header, "a, b, to", body, lambda a, b, _: ELEMENTWISE[op](a, b))


def _unary(op: str, header: str, template: str = "") -> Instruction:
    return _vector(f"tile_{op}", header, "x", f"{op}_tile_init{template}(); {op}_tile{template}(x)", ELEMENTWISE[op])


def _with_number(op: str) -> Instruction:
    header, init, name = "eltwise_unary/binop_with_scalar", "binop_with_scalar_tile", f"{op}_unary_tile"
    if op in ("max", "min"):
        header, init, name = "compute_kernel_api", f"unary_{op}_tile", f"unary_{op}_tile"
    body = f"{init}_init(); {name}(x, __builtin_bit_cast(uint32_t, number))"
    return _vector(f"{op}_number", header, "float number, x", body, ELEMENTWISE[op])


_STEMS = {"add": "add", "sub": "sub", "mul": "mul", "div": "div", "less": "lt", "at_most": "le", "equal": "eq"}
BINARY = {op: _binary(op, "eltwise_binary_sfpu", f"{stem}_binary") for op, stem in _STEMS.items()}
BINARY |= {op: _binary(op, "binary_max_min", f"binary_{op}") for op in ("max", "min")}
UNARY = {op: _unary(op, "compute_kernel_api") for op in ("abs", "log", "tanh", "sigmoid")}
UNARY |= {op: _unary(op, f"eltwise_unary/{op}") for op in ("exp", "sqrt")}
UNARY["erf"] = _unary("erf", "eltwise_unary/erf_erfc", "<false>")
WITH_NUMBER = {op: _with_number(op) for op in ("add", "mul", "max", "min")}
fill = _vector(
    "tile_fill",
    "eltwise_unary/fill",
    "float number, to",
    "fill_tile_init(); fill_tile(to, number)",
    lambda number, _: number,
)
select = _vector(
    "tile_select",
    "eltwise_unary/where",
    "condition, a, b, to",
    "where_tile_init(); where_tile<DataFormat::Float32>(condition, a, b, to)",
    lambda condition, a, b, _: np.where(condition, a, b),
)


_FOLD = """
    #include "api/compute/compute_kernel_api.h"

    #ifdef TRISC_MATH
    namespace ckernel::sfpu {
    template <int ORDER> sfpi_inline sfpi::vFloat combined(sfpi::vFloat a, sfpi::vFloat b) {
        if constexpr (ORDER == 0) return a + b;
        v_if (ORDER > 0 ? b > a : b < a) { a = b; } v_endif;
        return a;
    }

    // Every element becomes the sum (ORDER 0), maximum (1) or minimum (-1) of its row, or else of its column.
    // A vector is four rows of a face's even columns, and the next is the odd ones. A face has eight vectors.
    template <int ORDER, bool ACROSS> inline void fold_tile() {
        constexpr int LINES = ACROSS ? 8 : 4, PARTS = 32 / LINES;
        for (int line = 0; line < LINES; ++line) {
            const int first = ACROSS ? line / 4 * 16 + line % 4 * 2 : line / 2 * 8 + line % 2;
            const auto at = [=](int i) { return first + (ACROSS ? i / 2 * 8 + i % 2 : i / 4 * 16 + i % 4 * 2); };
            sfpi::vFloat total = sfpi::dst_reg[first];
            for (int part = 1; part < PARTS; ++part) total = combined<ORDER>(total, sfpi::dst_reg[at(part)]);
            sfpi::vFloat b = total, c = total, d = total;
            if constexpr (ACROSS) {
                for (int lane = 1; lane < 8; ++lane) total = combined<ORDER>(total, b = sfpi::subvec_shflror1(b));
            } else {
                sfpi::subvec_transp(total, b, c, d);
                total = combined<ORDER>(combined<ORDER>(total, b), combined<ORDER>(c, d));
            }
            for (int part = 0; part < PARTS; ++part) sfpi::dst_reg[at(part)] = total;
        }
    }
    }  // namespace ckernel::sfpu
    #endif

    template <int ORDER, bool ACROSS> [[gnu::noinline]] static void fold(uint32_t x) {
        abs_tile_init();  // which sets up nothing of its own
        MATH(SFPU_UNARY_CALL(DST_SYNC_MODE, DST_ACCUM_MODE, fold_tile, (ORDER, ACROSS), x, VectorMode::RC_custom));
    }
"""


def _fold(op: str, side: int) -> Instruction:
    """Metalium's own reductions leave one row or column, and its broadcasts turn an infinity into NaN."""

    def effect(compute: TileCompute, register: int) -> None:
        compute.work(compute.machine.matrix.function_cycles, op)
        if compute.chip.with_data:
            combine: Any = ELEMENTWISE[op]
            folded = combine.reduce(_matrix(compute.dest[register]), side, keepdims=True)
            compute.dest[register] = tilize(np.broadcast_to(folded, (TILE, TILE))).ravel()

    order = {"add": 0, "max": 1, "min": -1}[op]
    return Instruction(f"fold<{order}, {str(bool(side)).lower()}>({{0}})", effect, _FOLD)


FOLD = {(op, side): _fold(op, side) for op in ("add", "max", "min") for side in (0, 1)}


@instruction(lambda _: "")
def check_exact(compute: TileCompute, register: int) -> None:
    """Prints nothing. Only the simulator can tell that an integer has outgrown its f32."""
    if compute.chip.with_data and (largest := np.abs(compute.dest[register]).max()) >= EXACT_INTEGERS:
        raise InexactIntegerError(
            f"an integer tile holds {largest:.0f}, but the vector unit's are exact only below 2^24"
        )
