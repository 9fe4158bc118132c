"""Names for a kernel's tiles in shared memory, and the C++ that says where their elements lie."""

from tilewright.backends.cuda import codegen
from tilewright.backends.cuda.tiles import transfers
from tilewright.backends.cuda.tiles.block import TileBlock
from tilewright.tile.parts import Tile


class SharedTiles:
    def __init__(self, block: TileBlock) -> None:
        self.block, self.plan, self.structs = block, block.plan, dict[str, str]()

    def struct(self, tile: Tile) -> str:
        """Tiles that are laid out alike share one."""
        offsets = (
            codegen.byte_offset(name, tile, "slow", "dense", swizzled=name == "offset") for name in ("offset", "plain")
        )
        members = [f"  // {tile.layout}", f"  using Element = {tile.dtype};", *(f"  static {each}" for each in offsets)]
        return self.structs.setdefault("\n".join(members), f"Tile{len(self.structs)}")

    @property
    def definitions(self) -> list[str]:
        return [f"struct {name} {{\n{members}\n}};" for members, name in self.structs.items()]

    def base(self, reader: int, side: int) -> str:
        operand = self.plan.shared[reader, side]
        if operand.ring is None:
            return f"smem + {self.plan.regions[reader, side].address}"
        return f"ring{operand.ring}.address() + {operand.offset}"

    def element(self, reader: int, side: int, slow: str, dense: str) -> str:
        tile = self.plan.shared[reader, side].tile
        return f"shared_at<{tile.dtype}>({self.base(reader, side)} + {self.struct(tile)}::offset({slow}, {dense}))"

    def factor(self, dot: int, side: int) -> str:
        tile, dense_side, *_ = self.plan.shared[dot, side]
        k_major = dense_side != side
        descriptor = transfers.descriptor(tile, k_major) if self.block.uses_wgmma(dot) else 0
        return f"Factor<{self.struct(tile)}, {str(k_major).lower()}, {descriptor:#x}>{{{self.base(dot, side)}}}"
