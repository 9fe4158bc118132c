"""PTO programs for Ascend: write one, simulate it with every rule checked, and print it as C++."""

from tilewright.backends.ascend.operands import GlobalTensor
from tilewright.backends.ascend.program import Program
from tilewright.backends.ascend.tiles import DYNAMIC, ConvTile, ConvTileShape, MatrixTile

__all__ = ["DYNAMIC", "ConvTile", "ConvTileShape", "GlobalTensor", "MatrixTile", "Program"]
