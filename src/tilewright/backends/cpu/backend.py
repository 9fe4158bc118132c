"""The CPU's answers to the Backend protocol."""

from tilewright.backends.cpu import contractions, extended, gated, sweep
from tilewright.backends.cpu.integer.schedule import prepacked_bytes
from tilewright.backends.cpu.launch import JobOperand, kernel
from tilewright.backends.cpu.linking import link
from tilewright.backends.cpu.prepack import packed_filters, packed_matrix, prepack_launch
from tilewright.backends.cpu.row_quantization import with_row_quantization
from tilewright.backends.cpu.tiles import planner as tile_programs
from tilewright.dtypes import BYTES
from tilewright.hardware.machine import Cpu
from tilewright.kernels import attention_stages
from tilewright.ops.attention import Attention
from tilewright.ops.conv import Conv
from tilewright.ops.extended_matmul import ExtendedMatmul
from tilewright.ops.gated_matmul import GatedMatmul
from tilewright.ops.matmul import Matmul
from tilewright.ops.op import Op
from tilewright.ops.sweep import Sweep, SweepGroup
from tilewright.ops.tensor import Tensor
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import Kernel
from tilewright.tile.program import TileProgram

PLANNERS: dict[type[Op], Planner] = {
    Matmul: contractions.PLANNER,
    ExtendedMatmul: with_row_quantization(extended.PLANNER),
    GatedMatmul: with_row_quantization(gated.PLANNER),
    Conv: contractions.PLANNER,
    Sweep: sweep.PLANNER,
    SweepGroup: sweep.GROUP_PLANNER,
    TileProgram: tile_programs.PLANNER,
}
_ABILITIES = attention_stages.Abilities(has_whole_tiles=False, skips_holes=True, has_wide_tiles=True)
PLANNERS |= attention_stages.planners(tile_programs.PLANNER, _ABILITIES, link)
PLANNERS[Attention] = with_row_quantization(PLANNERS[Attention], is_attention=True)
CHOICES = contractions.CpuSettings


def prepack(weights: Tensor, groups: int, machine: Cpu, device: int) -> tuple[Tensor, int, Kernel]:
    is_matrix = len(weights.shape) == 2
    if is_matrix and weights.dtype in BYTES:
        packed, nbytes, launch = prepacked_bytes(weights, machine)
    else:
        contractions.require_floats(weights)
        packed, nbytes = packed_matrix(weights, machine) if is_matrix else packed_filters(weights, groups, machine)
        launch = prepack_launch(JobOperand(weights, 0), JobOperand(packed, 1), groups, machine, machine.cores)
    return packed, nbytes, kernel([launch], 2)
