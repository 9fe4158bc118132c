"""Layouts, TiledMMAs and TiledCopies as C++ to paste."""

from tilewright.layout.atoms import UNIVERSAL_FMA
from tilewright.layout.core import IntTuple, Layout
from tilewright.layout.mma import TiledMMA
from tilewright.layout.swizzle import SwizzledLayout
from tilewright.layout.tiled_copy import TiledCopy


def _tree(kind: str, tree: IntTuple) -> str:
    if isinstance(tree, tuple):
        return f"{kind}<{','.join(_tree(kind, branch) for branch in tree)}>"
    has_alias = 0 <= tree <= 10 or (0 < tree <= 4096 and tree.bit_count() == 1)
    return f"_{tree}" if has_alias else f"Int<{tree}>"


def layout_type(layout: Layout | SwizzledLayout) -> str:
    if isinstance(layout, Layout):
        return f"Layout<{_tree('Shape', layout.shape)}, {_tree('Stride', layout.stride)}>"
    swizzle = str(layout.swizzle).replace("Sw", "Swizzle")
    return f"ComposedLayout<{swizzle}, {_tree('', layout.offset)}, {layout_type(layout.layout)}>"


def _entry(entry: Layout | None) -> str:
    if entry is None:
        return "Underscore"
    return _tree("", entry.shape) if entry.stride == 1 else layout_type(entry)


def tiled_mma_call(mma: TiledMMA) -> str:
    atom = mma.atom.name + ("<GMMA::Major::K, GMMA::Major::K>" if mma.atom.name.endswith(("_SS", "_RS")) else "")
    if mma.atom.name.startswith("SM90_64") and "_TN" in atom and "_S32" not in atom:
        atom += "<>"  # these take their scales as template arguments
    if mma.atom is UNIVERSAL_FMA:
        atom += "<float>"
    tile = f"Tile<{', '.join(map(_entry, mma.permutation))}>"
    return f"make_tiled_mma({atom}{{}},\n{' ' * 15}{layout_type(mma.atom_layout)}{{}},\n{' ' * 15}{tile}{{}})"


def tiled_copy_call(copy: TiledCopy) -> str:
    if copy._origin:
        mma, operand = copy._origin
        name, arguments = f"make_tiled_copy_{operand}", [tiled_mma_call(mma)]
    else:
        name = "make_tiled_copy_impl"
        arguments = [layout_type(copy.layout_TV) + "{}", _tree("Shape", copy.tiler) + "{}"]
    return ",\n".join([f"{name}({copy.atom}{{}}", *arguments]).replace("\n", "\n" + " " * (len(name) + 1)) + ")"
