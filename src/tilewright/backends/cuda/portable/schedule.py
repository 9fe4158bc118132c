"""A tiling for the portable kernel, with its price and its launch."""

from dataclasses import dataclass
from functools import cached_property

from tilewright.backends.cuda import codegen, params
from tilewright.backends.cuda.launch import Launch
from tilewright.backends.cuda.operands import DEPTH, ROWS, GemmOperand
from tilewright.backends.cuda.portable import cost
from tilewright.backends.cuda.portable.tiling import PortableTiling
from tilewright.ops.tensor import MAX_ALIGNMENT
from tilewright.planning.schedule import Price


@dataclass(frozen=True)
class PortableSchedule(PortableTiling):
    @cached_property
    def price(self) -> Price:
        return cost.price(self)

    def launch(self) -> Launch:
        c, product = self.choices, self.product
        a_lines = product.b if product.gather else product.a  # a gathered row is as deep as one tap of b
        definitions = [
            *(["#define IM2COL"] if product.gather else []),
            *self.maps.definitions(),
            self.maps.a.struct(_has_whole_pieces(a_lines)),
            self.maps.b.struct(_has_whole_pieces(product.b)),
            codegen.constants(
                STAGES=c.stages, STAGE_BYTES=self.stage_bytes, BLOCKS_PER_SM=self.blocks_per_sm, SHARDED=c.shards > 1
            ),
            *product.output.definitions(self.maps.run),
        ]
        fields = product.view_fields() | product.output.fields() | self.grid.fields(self.machine.sms)
        fields["steps"] = params.int32(product.steps(c.block_k))
        fields["steps_in_shard"] = params.int32(product.steps_in_shard(c.block_k))
        if product.gather:
            height, width = map(params.int32, product.a.tensor.shape[1:3])
            fields |= product.gather.fields(c.block_k) | {"height": height, "width": width}
        shape = self.grid.tiles, self.threads, self.shared_bytes
        return Launch("contraction", "portable.cuh", definitions, fields, *shape, dependent=c.dependent_launch)


def _has_whole_pieces(operand: GemmOperand) -> bool:
    tensor = operand.tensor
    return tensor.shape[DEPTH if operand.k_major else ROWS] * tensor.dtype.itemsize % MAX_ALIGNMENT == 0
