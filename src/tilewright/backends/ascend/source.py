"""A routine as a PTO kernel in C++, and the names in it."""

from tilewright.backends.ascend.assembly import Assembled
from tilewright.backends.ascend.operands import Argument, Declaration
from tilewright.backends.ascend.rules import CPP_TYPES, L0
from tilewright.backends.ascend.steps import GlobalView
from tilewright.backends.ascend.tiles import DYNAMIC, ConvTile
from tilewright.tile import cpp
from tilewright.tile.names import free_name

_CPP_ORDERS = {"NZ": ("ColMajor", "RowMajor"), "ZN": ("RowMajor", "ColMajor"), "ND": ("RowMajor", "NoneBox")}
# The words of C++, and those of PTO that a kernel uses.
_RESERVED = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept const consteval
    constexpr constinit const_cast continue co_await co_return co_yield decltype default delete do double dynamic_cast
    else enum explicit export extern false float for friend goto if inline int long mutable namespace new noexcept not
    not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid
    typename union unsigned using virtual void volatile while xor xor_eq assert errno main std pto half int8 uint8 int32
    int64 bfloat16 event_t core lvalue set_window set_flag wait_flag pipe_barrier get_block_idx AICORE Tile ConvTile
    GlobalTensor Shape Stride Layout TASSIGN TLOAD TSTORE TTRANS TIMG2COL TEXTRACT TMOV TMATMUL TMATMUL_ACC TMATMUL_BIAS
"""


class Names:
    """No two things in a kernel share a name. Each name keeps `name_t` free for its type."""

    def __init__(self) -> None:
        self._taken = {*_RESERVED.split(), *CPP_TYPES.values(), "int64_t"}
        self._views: dict[tuple[Argument, str], str] = {}

    def claim(self, wish: str) -> str:
        name = free_name(wish, lambda each: each in self._taken or f"{each}_t" in self._taken)
        self._taken |= {name, f"{name}_t"}
        return name

    def of_view(self, argument: Argument, cpp_type: str) -> str:
        if (argument, cpp_type) not in self._views:
            self._views[argument, cpp_type] = f"{self.claim(f'{argument.name}_part')}_t"
        return self._views[argument, cpp_type]


def _type_of(declared: Declaration) -> str:
    tile, element = declared.tile, CPP_TYPES[declared.tile.dtype]
    if isinstance(tile, ConvTile):
        shape = f"ConvTileShape<{', '.join(map(str, tile.shape.declared))}>"
        return f"ConvTile<TileType::{tile.location}, {element}, {tile.buffer_size}, Layout::{tile.layout}, {shape}>"
    sides = ", ".join(map(str, tile.dims))
    valid = f"{DYNAMIC}, {DYNAMIC}" if declared.is_resized else sides
    if tile.location not in L0:
        outer, inner = _CPP_ORDERS[tile.layout]
        return f"Tile<TileType::{tile.location}, {element}, {sides}, BLayout::{outer}, {valid}, SLayout::{inner}>"
    if declared.is_resized:
        return f"Tile{tile.location}Compact<{element}, {sides}, {valid}>"
    return f"Tile{tile.location}<{element}, {sides}>"


def _constructor_arguments(declared: Declaration) -> str:
    """The extents that its type leaves dynamic, where they are known from the start."""
    tile = declared.tile
    if isinstance(tile, ConvTile):
        bound = (dim for dim, was in zip(tile.dims, tile.shape.declared, strict=True) if dim != was)
        return ", ".join(f"int64_t{{{dim}}}" for dim in bound)
    return ", ".join(map(str, tile.dims)) if declared.is_resized else ""


def _variable(declared: Declaration) -> str:
    name, kind, arguments = declared.name, f"{declared.name}_t", _constructor_arguments(declared)
    if declared.stages == 1:
        return f"{kind} {name}({arguments});" if arguments else f"{kind} {name};"
    array, values = f"{kind} {name}[{declared.stages}]", ", ".join([f"{kind}({arguments})"] * declared.stages)
    return f"{array} = {{{values}}};" if arguments else f"{array};"


def kernel_source(kernel: Assembled) -> str:
    routine, arguments, declarations = kernel.routine, kernel.arguments, kernel.declarations
    heading = f"For {kernel.machine.name}. Launch it on {kernel.cores} {'cores' if kernel.cores > 1 else 'core'}."
    types = {f"{each.name}_t": _type_of(each) for each in declarations}
    types |= {value.alias: value.cpp for value in routine.values() if isinstance(value, GlobalView)}
    pointers = ", ".join(f"__gm__ {CPP_TYPES[each.tensor.dtype]}* {each.name}" for each in arguments)
    prologue = [f"using {alias} = {meaning};" for alias, meaning in types.items()]
    prologue += ["", *map(_variable, declarations)]
    if routine.parameters:
        prologue.append("const int64_t core = get_block_idx();")
    comments = [heading] + [
        f"{each.name}: {each.tensor.dtype} {each.tensor.shape} in {each.tensor.layout}, strides {each.tensor.strides}"
        for each in arguments
    ]
    sections = [
        "\n".join(f"// {line}" for comment in comments for line in comment.replace("\\", "/").splitlines()),
        "#include <algorithm>\n#include <cstdint>\n\n#include <pto/pto-inst.hpp>\n\nusing namespace pto;",
        *cpp.definitions(routine),
        cpp.function(routine, f"__global__ AICORE void {routine.name}({pointers})", prologue),
    ]
    return "\n\n".join(sections) + "\n"
