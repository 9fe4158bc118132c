"""NVIDIA's answers to the Backend protocol."""

from dataclasses import replace

from tilewright.backends.cuda import contractions, flash_decode, launch, products, sweep, vector_product
from tilewright.backends.cuda.gemm import filter_copy
from tilewright.backends.cuda.linking import link
from tilewright.backends.cuda.operands import aligned_copy
from tilewright.backends.cuda.params import Address
from tilewright.backends.cuda.tiles import planner as tile_programs
from tilewright.dtypes import BYTES, FLOATS
from tilewright.hardware.machine import Gpu
from tilewright.kernels import attention_stages, product_stages
from tilewright.ops.attention import Attention
from tilewright.ops.conv import Conv
from tilewright.ops.extended_matmul import ExtendedMatmul
from tilewright.ops.gated_matmul import GatedMatmul
from tilewright.ops.matmul import Matmul
from tilewright.ops.op import Op
from tilewright.ops.sweep import Sweep, SweepGroup
from tilewright.ops.tensor import Tensor
from tilewright.ops.vector_product import VectorProduct
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import Kernel, require
from tilewright.tile.program import TileProgram

_TILED_PRODUCTS = product_stages.planner(tile_programs.PLANNER, link)


def _products(op: Matmul | ExtendedMatmul, machine: Gpu) -> Planner | None:
    if isinstance(op, Matmul) and not op.is_quantized:
        return None
    return products.PLANNER if products.runs(op, machine) else _TILED_PRODUCTS


PLANNERS: dict[type[Op], Planner] = {
    Matmul: replace(contractions.PLANNER, delegate=_products),
    ExtendedMatmul: replace(_TILED_PRODUCTS, delegate=_products),
    GatedMatmul: products.PLANNER,
    Conv: contractions.PLANNER,
    Sweep: sweep.PLANNER,
    SweepGroup: sweep.PLANNER,
    VectorProduct: vector_product.PLANNER,
    TileProgram: tile_programs.PLANNER,
}
PLANNERS |= attention_stages.planners(tile_programs.PLANNER, attention_stages.Abilities(skips_holes=True), link)
PLANNERS[Attention] = replace(PLANNERS[Attention], delegate=flash_decode.planner_for)
CHOICES = contractions.GpuSettings


def prepack(weights: Tensor, groups: int, machine: Gpu, device: int) -> tuple[Tensor, int, Kernel]:
    require(weights.dtype in (*FLOATS, *BYTES), f"the GPU multiplies floats and bytes, not {weights.dtype}")
    if len(weights.shape) == 4:
        copy = filter_copy("it is prepacked", weights, weights.dtype)
        strides = copy.target.permuted(0, 3, 1, 2).strides
    else:
        batched = weights.with_axes([(1, 0), (1, 0), *weights.axes])
        copy = aligned_copy("w", "it is prepacked", batched, weights.dtype, k_major=True)
        strides = copy.target.strides[2:]
    launches = [copy.launch(Address(0), Address(1), dependent=False)] if weights.size else []
    packed = Tensor(weights.dtype, weights.shape, strides)
    return packed, copy.nbytes, lambda *call: launch.kernel(launches, device)(*call)  # planning needs no driver
