"""The instructions of the vector unit, which finish the sums in DEST: alpha, addends and activations."""

import numpy as np

from tilewright.backends.tensix.device.matrix import Compute
from tilewright.errors import SimulationError
from tilewright.scalar.activations import ACTIVATIONS
from tilewright.scalar.expr import ACC
from tilewright.scalar.meaning import evaluate
from tilewright.tile.values import Instruction, instruction


def float_bits(value: float) -> int:
    """A real as a kernel's argument."""
    with np.errstate(over="ignore"):
        return int(np.float32(value).view(np.uint32))


@instruction(
    "scale({0}, {1})",
    """
    #include "api/compute/eltwise_unary/binop_with_scalar.h"

    // `factor` is the bits of a float.
    inline void scale(uint32_t tiles, uint32_t factor) {
        binop_with_scalar_tile_init();
        for (uint32_t tile = 0; tile < tiles; ++tile) mul_unary_tile(tile, factor);
    }
    """,
)
def scale(compute: Compute, tiles: int, factor: int) -> None:
    compute.work(tiles * compute.machine.matrix.function_cycles, "scale")
    compute.shape = ()
    if compute.chip.with_data:
        compute.dest[:tiles] = compute.arithmetic.rounded(compute.dest[:tiles] * np.uint32(factor).view(np.float32))


@instruction(
    "add_block({0}, {1}, {2}, {3}, {4}, {5})",
    """
    #include "api/compute/eltwise_binary_sfpu.h"

    // DEST += tiles of a block whose rows are `pitch` apart. Each passes through the tile after the sums.
    // It borrows the unpacker of the right operand.
    inline void add_block(uint32_t buffer, uint32_t first, uint32_t pitch, uint32_t rows, uint32_t columns,
                          uint32_t right) {
        const uint32_t spare = rows * columns;
        reconfig_data_format_srca(right, buffer);
        for (uint32_t tile = 0; tile < spare; ++tile) {
            copy_init(buffer);
            copy_tile(buffer, first + tile / columns * pitch + tile % columns, spare);
            add_binary_tile_init();
            add_binary_tile(tile, spare, tile);
        }
        reconfig_data_format_srca(buffer, right);
    }
    """,
)
def add_block(compute: Compute, buffer: int, first: int, pitch: int, rows: int, columns: int, right: int) -> None:
    ring, tiles, arithmetic = compute.core.buffers[buffer], rows * columns, compute.arithmetic
    if tiles >= len(compute.dest):
        raise SimulationError(f"a sub-block of {rows} × {columns} tiles leaves DEST none for what is added")
    addresses = [ring.tiles(first + row * pitch, columns) for row in range(rows)]
    compute.work(arithmetic.add_cycles(ring.format, tiles), "add")
    compute.shape = ()
    if compute.chip.with_data:
        added = arithmetic.rounded(np.concatenate([compute.unpack(ring, address, columns) for address in addresses]))
        compute.dest[:tiles] = arithmetic.rounded(compute.dest[:tiles] + added)


def _function(name: str, header: str, template: str = "") -> Instruction:
    def effect(compute: Compute, tiles: int) -> None:
        compute.work(tiles * compute.machine.matrix.function_cycles, name)
        compute.shape = ()
        if compute.chip.with_data:
            values = evaluate(ACTIVATIONS[name](ACC), compute.dest[:tiles])
            compute.dest[:tiles] = compute.arithmetic.rounded(values.astype(np.float32))

    definition = f"""
    #include "api/compute/{header}.h"

    inline void apply_{name}(uint32_t tiles) {{
        {name}_tile_init{template}();
        for (uint32_t tile = 0; tile < tiles; ++tile) {name}_tile{template}(tile);
    }}
    """
    return Instruction(f"apply_{name}({{0}})", effect, definition)


FUNCTIONS = {
    "relu": _function("relu", "eltwise_unary/relu"),
    "gelu": _function("gelu", "eltwise_unary/gelu", "<false>"),  # not its coarse approximation
    "gelu_tanh": _function("gelu_tanh", "eltwise_unary/gelu"),
    **{name: _function(name, "compute_kernel_api") for name in ("silu", "sigmoid", "tanh")},
}
