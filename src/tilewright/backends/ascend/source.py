"""A routine as a PTO kernel in C++, and the names in it."""

from collections.abc import Iterator, Sequence

from tilewright.backends.ascend.operands import Argument, Declaration
from tilewright.backends.ascend.rules import CPP_TYPES
from tilewright.backends.ascend.steps import View
from tilewright.errors import InputError
from tilewright.program import cpp
from tilewright.program.routine import Routine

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
        if not (isinstance(wish, str) and wish.isascii() and wish.isidentifier()) or wish.startswith("_"):
            raise InputError(f"{wish!r} cannot be a name in C++; use a letter, then letters, digits and _")
        name, count = wish, 1
        while self._taken & {name, f"{name}_t"}:
            count += 1
            name = f"{wish}{count}"
        self._taken |= {name, f"{name}_t"}
        return name

    def of_view(self, argument: Argument, cpp_type: str) -> str:
        if (argument, cpp_type) not in self._views:
            self._views[argument, cpp_type] = f"{self.claim(f'{argument.name}_part')}_t"
        return self._views[argument, cpp_type]


def _variables(declarations: Sequence[Declaration]) -> Iterator[str]:
    for each in declarations:
        kind, arguments = f"{each.name}_t", ", ".join(each.tile._cpp(each.is_resized)[1])
        if each.stages == 1:
            yield f"{kind} {each.name}{f'({arguments})' * bool(arguments)};"
        else:
            values = f" = {{{', '.join([f'{kind}({arguments})'] * each.stages)}}}" * bool(arguments)
            yield f"{kind} {each.name}[{each.stages}]{values};"


def kernel_source(
    routine: Routine, arguments: Sequence[Argument], declarations: Sequence[Declaration], heading: str
) -> str:
    types = {f"{each.name}_t": each.tile._cpp(each.is_resized)[0] for each in declarations}
    types |= {value.alias: value.cpp for value in routine.values() if isinstance(value, View)}
    pointers = ", ".join(f"__gm__ {CPP_TYPES[each.tensor.dtype]}* {each.name}" for each in arguments)
    prologue = [f"using {alias} = {meaning};" for alias, meaning in types.items()]
    prologue += ["", *_variables(declarations), *["const int64_t core = get_block_idx();"] * bool(routine.parameters)]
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
