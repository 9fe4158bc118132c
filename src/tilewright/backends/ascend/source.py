"""A routine as a PTO kernel in C++, and the names in it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.backends.ascend.assembly import Assembled
from tilewright.backends.ascend.operands import Argument, Declaration
from tilewright.backends.ascend.rules import CPP_TYPES, GENERATIONS, L0
from tilewright.backends.ascend.steps import Assignment, GlobalView, expect
from tilewright.backends.ascend.tiles import DYNAMIC, ConvTile
from tilewright.backends.ascend.vector import VECTOR_OPS
from tilewright.tile import cpp
from tilewright.tile.names import free_name
from tilewright.tile.tree import walk

_CPP_ORDERS = {
    "NZ": ("ColMajor", "RowMajor"),
    "ZN": ("RowMajor", "ColMajor"),
    "ND": ("RowMajor", "NoneBox"),
    "DN": ("ColMajor", "NoneBox"),
}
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
    get_subblockid workspace ffts TPipe TPUSH TPOP TFREE TSUBVIEW Box matrix load_box store_box clear modulo
    floor_divide
"""


class Names:
    """No two things in a kernel share a name. Each name keeps `name_t` free for its type."""

    def __init__(self) -> None:
        self._taken = {*_RESERVED.split(), *CPP_TYPES.values(), *VECTOR_OPS}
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


def parameters(kernel: Assembled) -> list[tuple[str, str]]:
    """The C++ type and the name of each. Mixed kernels also take their FIFOs' slots, and the address of their flags."""
    found = [(f"__gm__ {CPP_TYPES[each.tensor.dtype]}*", each.name) for each in kernel.arguments]
    found += [("float" if each.is_real else "int64_t", each.name) for each in kernel.scalars]
    return [*found, ("__gm__ uint8_t*", "workspace"), ("uint64_t", "ffts")] if kernel.partner else found


def _fifos(kernel: Assembled) -> Iterator[str]:
    """Both ends are told where the tiles land."""
    assert kernel.partner is not None
    assignments = (each for side in (kernel, kernel.partner) for each in walk(side.routine.body))
    addresses = {each.stage.declaration: each.address for each in assignments if isinstance(each, Assignment)}
    offset = 0
    for fifo in kernel.fifos:
        address = addresses.get(fifo.landing.declaration)
        expect(isinstance(address, int), f"the tile in which {fifo.name} lands needs a fixed address; call tassign")
        slots = (
            "nullptr" if fifo.is_on_chip else f"workspace + core * {kernel.workspace_bytes // kernel.cores} + {offset}"
        )
        landings = f"{address:#x}, 0" if fifo.to_vector else f"0, {address:#x}"
        yield from (f"using {fifo.name}_t = {fifo.cpp_type};", f"{fifo.name}_t {fifo.name}({slots}, {landings});")
        offset += fifo.workspace_bytes


def _function(side: Assembled, signature: str, more: Sequence[str] = ()) -> str:
    types = {f"{each.name}_t": _type_of(each) for each in side.declarations}
    types |= {value.alias: value.cpp for value in side.routine.values() if isinstance(value, GlobalView)}
    prologue = [f"using {alias} = {meaning};" for alias, meaning in types.items()]
    prologue += ["", *map(_variable, side.declarations)]
    if side.routine.parameters or more:
        prologue.append("const int64_t core = get_block_idx();")
    # On the chip TPOP gives the tile its address. PTO-ISA's simulator copies there from the slot, so they must differ.
    popped = {fifo.landing.declaration for fifo in side.fifos if fifo.is_on_chip}
    body = (
        each for each in side.routine.body if not (isinstance(each, Assignment) and each.stage.declaration in popped)
    )
    return cpp.function(replace(side.routine, body=tuple(body)), signature, [*prologue, *more])


def _functions(kernel: Assembled) -> list[str]:
    name, listed = kernel.routine.name, ", ".join(map(" ".join, parameters(kernel)))
    entry = f"__global__ AICORE void {name}({listed})"
    if kernel.partner is None:
        return [_function(kernel, entry)]
    fifos, passed = list(_fifos(kernel)), ", ".join(name for _, name in parameters(kernel))
    is_alone = not kernel.is_split and GENERATIONS[kernel.machine.generation].hands_over_on_chip
    guards = {"cube": "CUBE", "vector": "VEC"}
    sides = {
        "cube": (kernel, fifos),
        "vector": (kernel.partner, ["if (get_subblockid() != 0) return;", *fifos] if is_alone else fifos),
    }
    functions = [
        f"#ifdef __DAV_{guards[unit]}__\n{_function(side, f'AICORE inline void {name}_{unit}({listed})', more)}\n#endif"
        for unit, (side, more) in sides.items()
    ]
    calls = [
        f"#ifdef __DAV_{guard}__\n    set_ffts_base_addr(ffts);\n    {name}_{unit}({passed});\n#endif"
        for unit, guard in guards.items()
    ]
    return [*functions, "\n".join(["#ifndef __CPU_SIM", f"{entry} {{", *calls, "}", "#endif"])]


def _heading(kernel: Assembled) -> Iterator[str]:
    unit = f"{'vector ' if kernel.is_vector else ''}{'cores' if kernel.cores > 1 else 'core'}"
    partners = (
        f", each with its vector cores, and {kernel.workspace_bytes:,} bytes of workspace" if kernel.partner else ""
    )
    yield f"For {kernel.machine.name}. Launch it on {kernel.cores} {unit}{partners}."
    for each in kernel.arguments:
        shape, strides = (", ".join(map(cpp.expression, values)) for values in (each.extents, each.strides))
        yield f"{each.name}: {each.tensor.dtype} ({shape}) in {each.tensor.layout}, strides ({strides})"


def kernel_source(kernel: Assembled) -> str:
    routines = [kernel.routine, *([kernel.partner.routine] if kernel.partner else [])]
    definitions = dict.fromkeys(each for routine in routines for each in cpp.definitions(routine))
    sections = [
        "\n".join(f"// {line}" for comment in _heading(kernel) for line in comment.replace("\\", "/").splitlines()),
        "#include <algorithm>\n#include <cstdint>\n\n#include <pto/pto-inst.hpp>\n\nusing namespace pto;",
        *definitions,
        *_functions(kernel),
    ]
    return "\n\n".join(sections) + "\n"
