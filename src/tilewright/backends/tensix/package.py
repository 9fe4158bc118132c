"""A folder that runs on a card by itself: the kernels, their description, the data, and the script `run.py`."""

import io
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tilewright.backends.tensix.device.chip import CircularBufferConfig
from tilewright.backends.tensix.device.dataflow import WORD_BYTES
from tilewright.backends.tensix.device.metalium import argument_names
from tilewright.backends.tensix.device.noc import NOCS
from tilewright.backends.tensix.formats import FIDELITIES, FP32, Format
from tilewright.backends.tensix.language import units
from tilewright.backends.tensix.language.dataflow import Control
from tilewright.backends.tensix.language.pages import Interleaved
from tilewright.backends.tensix.language.programs import Program
from tilewright.backends.tensix.language.stores import Store, Stored, arena_of
from tilewright.errors import InputError
from tilewright.hardware.tensix import Tensix

ARCHITECTURES = {"wormhole": "wormhole_b0", "blackhole": "blackhole"}


def describe_buffers(buffers: Sequence[CircularBufferConfig], heap: int = 0) -> list[tuple[Any, ...]]:
    """One that lies in the heap comes with its offset there."""
    offsets = (each.address - heap if 0 < heap <= each.address else None for each in buffers)
    return [
        (each.number, each.format.name, each.pages, each.format.tile_bytes, offset)
        for each, offset in zip(buffers, offsets, strict=True)
    ]


def _describe_axes(axes: Sequence[tuple[int, int]], offset: int) -> dict[str, Any]:
    shape = [extent for extent, _ in axes]
    return {"shape": shape, "strides": [stride for _, stride in axes], "offset": offset * all(shape)}


def describe_port(stored: Stored, arena: str = "") -> dict[str, Any]:
    """A tensor that the host gives or takes. All its stores are in arenas."""
    stores = []
    for store in stored.stores:
        assert isinstance(store.pages, Interleaved)
        place = {
            "arena": arena or arena_of(store.format),
            "first_page": store.pages.first_page,
            "slots": store.pages.slots,
        }
        stores.append(
            {**place, "format": store.format.name, "matrices": store.shape, **_describe_axes(store.axes, store.offset)}
        )
    layout = _describe_axes(stored.tensor.axes, stored.offset)
    return {**layout, "dtype": stored.tensor.dtype.numpy.name, "size": stored.size, "stores": stores}


def describe_program(program: Program, prefixes: Sequence[str]) -> dict[str, Any]:
    """`prefixes` start the names of each operator's files."""
    operators, words = [], {f"scalar{number}": word for number, word in enumerate(program.scalars)}
    for operator, prefix in zip(program.operators, prefixes, strict=True):
        cores, kernels = operator.seating.cores.each, []
        exact = [each.number for each in operator.buffers if each.format is FP32 and each.number != units.WIDE_FACTORS]
        compute = {"fidelity": FIDELITIES[operator.arithmetic.phases - 1], "fp32": True, "exact": exact}
        for name, routine in operator.routines.items():
            keys = argument_names(routine)
            arguments = [[{**words, "worker": worker}.get(key, key) for key in keys] for worker in range(len(cores))]
            kernels.append(
                {
                    "source": f"{prefix}{name}.cpp",
                    **({"noc": NOCS[name]} if name in NOCS else compute),
                    "arguments": arguments,
                }
            )
        operators.append(
            {"cores": cores, "buffers": describe_buffers(operator.buffers, program.heap), "kernels": kernels}
        )
    statuses = [offset // WORD_BYTES for offset in (Control.reader, Control.writer)]
    return {"control_bytes": program.control.nbytes, "status_words": statuses, "operators": operators}


def script_files(
    machine: Tensix,
    programs: Sequence[Mapping[str, Any]],
    arenas: Mapping[str, tuple[int, int]],
    constants: Mapping[str, tuple[str, int | None]],
    ports: tuple[Mapping[str, Any], Mapping[str, Any]],
    panels: Mapping[str, Sequence[tuple[int, int, int]]] = {},
    **figures: float,
) -> dict[str, str]:
    """`arenas` have their pages and the bytes of one. `constants` are files, each with its arena and first page there.

    One that has no first page is repeated over all of its arena.
    `panels` are files too, cut into pieces that each have a bank, an offset among the queues, and a length.
    The `figures` are `microbatch`, `predicted_seconds`, `tolerance`, and perhaps `queue_bytes` and `heap_bytes`.
    """
    if machine.architecture not in ARCHITECTURES:
        raise InputError(f"ttnn runs Wormhole and Blackhole, not {machine.name}; emit for n150 or p150")
    cores = [core for program in programs for operator in program["operators"] for core in operator["cores"]]
    description = {
        "version": 1,
        "machine": machine.name,
        "architecture": ARCHITECTURES[machine.architecture],
        "banks": len(machine.dram.banks),
        "noc_width": machine.noc.width,
        "grid": [1 + max((core[axis] for core in cores), default=0) for axis in (1, 0)],
        **figures,
        "arenas": arenas,
        "constants": constants,
        "panels": panels,
        "inputs": ports[0],
        "outputs": ports[1],
        "programs": programs,
    }
    script = (files(__package__) / "run.py").read_text(encoding="utf-8")
    return {"program.json": msgspec.json.encode(description).decode() + "\n", "run.py": script}


def describe_arenas(pages: Mapping[Format, int]) -> dict[str, tuple[int, int]]:
    return {arena_of(format): (count, format.tile_bytes) for format, count in pages.items()}


def place_of(store: Store) -> tuple[str, int]:
    assert isinstance(store.pages, Interleaved)
    return arena_of(store.format), store.pages.first_page


def npz(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    np.savez(buffer := io.BytesIO(), allow_pickle=False, **arrays)
    return buffer.getvalue()
