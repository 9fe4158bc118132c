"""Routines as the source of TT-Metalium kernels."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from textwrap import dedent
from typing import Any

from tilewright.tile import cpp
from tilewright.tile.routine import Routine
from tilewright.tile.values import IntOperation, IntVariable

INTEGER = "uint32_t"
_COMPUTE_HEADERS = ("compute_kernel_hw_startup", "matmul", "pack", "reconfig_data_format", "tile_move_copy")


@lru_cache(1024)  # each launch asks again, for every core
def _slots(routine: Routine) -> tuple[list[str], list[str]]:
    """The names of the numbers, in order, and of the table that may follow them."""
    indexed = [each.operands[0] for each in routine.values() if isinstance(each, IntOperation) and each.symbol == "[]"]
    tables = {each.name for each in indexed if isinstance(each, IntVariable)}
    assert len(tables) <= 1, "a table has no stated length, so only the last argument can be one"
    return [each.name for each in routine.parameters if each.name not in tables], list(tables)


def argument_names(routine: Routine) -> list[str]:
    numbers, tables = _slots(routine)
    return numbers + tables


def argument_words(routine: Routine, arguments: Mapping[str, Any]) -> list[int]:
    """The run-time arguments as the kernel reads them."""
    numbers, tables = _slots(routine)
    return [*(arguments[name] for name in numbers), *(word for name in tables for word in arguments[name])]


def source(routine: Routine, summary: str, computes: bool = False, declarations: Sequence[str] = ()) -> str:
    """`declarations` go before the definitions of the instructions, which may use them."""
    numbers, tables = _slots(routine)
    headers = [f"compute/{name}" for name in _COMPUTE_HEADERS] if computes else ["dataflow/dataflow_api"]
    word = INTEGER if routine.integer == INTEGER else "int32_t"
    prologue = [
        *(f"const {routine.integer} {name} = get_arg_val<{word}>({slot});" for slot, name in enumerate(numbers)),
        *(f"const auto* {name} = reinterpret_cast<const {INTEGER}*>(get_arg_addr({len(numbers)}));" for name in tables),
    ]
    sections = [
        "\n".join(f"// {line}" for line in summary.splitlines()),
        "#include <algorithm>\n#include <cstdint>",
        "\n".join(f'#include "api/{header}.h"' for header in headers),
        "\n".join(cpp.constants(routine)),
        *(dedent(text).strip() for text in declarations),
        *cpp.definitions(routine),
        cpp.function(routine, "void kernel_main()", prologue),
    ]
    return "\n\n".join(sections) + "\n"
