"""The files that run a list of launches: the kernels, a host program and a Makefile."""

from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from string import Template
from typing import NamedTuple

from tilewright.backends.ascend.assembly import Assembled
from tilewright.backends.ascend.launches import Launch
from tilewright.backends.ascend.rules import CPP_TYPES, VECTOR_CORES
from tilewright.backends.ascend.source import kernel_source, parameters
from tilewright.tile.cpp import expression
from tilewright.tile.pipeline.scalars import real

_ARCHITECTURES = {"a2a3": "dav-c220", "a5": "dav-c310"}


class Transfer(NamedTuple):
    """A file of raw bytes, and where they lie in the block."""

    address: int
    nbytes: int
    about: str = ""


def _template(name: str, **fields: object) -> str:
    return Template((files(__package__) / "templates" / name).read_text(encoding="utf-8")).safe_substitute(fields)


def _signature(kernel: Assembled) -> str:
    listed = (f"{kind.removeprefix('__gm__ ')} {name}" for kind, name in parameters(kernel))
    return f"void launch_{kernel.routine.name}({', '.join([*listed, 'void* stream'])})"


def _launcher(kernel: Assembled) -> Iterator[str]:
    """PTO-ISA's simulator has no launch of its own, so there each core is a call, and each vector core a thread."""
    name, passed = kernel.routine.name, ", ".join(name for _, name in parameters(kernel))
    yield from (f"{_signature(kernel)} {{", "#ifdef __CPU_SIM")
    if kernel.partner:
        cube, vector = (f"[=] {{ {name}_{unit}({passed}); }}" for unit in ("cube", "vector"))
        yield from (f"    {fifo.cpp_type}::reset_for_cpu_sim();" for fifo in kernel.fifos)
        yield f"    simulate({kernel.cores}, {cube}, {VECTOR_CORES if kernel.is_split else 1}, {vector});"
    else:
        yield f"    simulate({kernel.cores}, [=] {{ {name}({passed}); }}, 0, [] {{}});"
    yield from ("#else", f"    {name}<<<{kernel.cores}, nullptr, stream>>>({passed});", "#endif", "}")


def _call(launch: Launch) -> str:
    kernel = launch.kernel
    pairs = zip(kernel.arguments, launch.addresses, strict=True)
    values = [f"at<{CPP_TYPES[argument.tensor.dtype]}>({address:#x})" for argument, address in pairs]
    for each in kernel.scalars:
        value = launch.scalars[each.key]
        values.append(expression(real(value)) if each.is_real else str(int(value)))
    values += ["workspace", "ffts"] if kernel.partner else []
    return f"launch_{kernel.routine.name}({', '.join([*values, 'stream'])});"


def _transfers(transfers: Mapping[str, Transfer], function: str) -> str:
    return "\n    ".join(
        f'{function}("{name}", {each.address:#x}, {each.nbytes});' + (f"  // {each.about}" if each.about else "")
        for name, each in transfers.items()
    )


def host_files(
    launches: Sequence[Launch], nbytes: int, inputs: Mapping[str, Transfer], outputs: Mapping[str, Transfer]
) -> dict[str, str]:
    """The kernels must have distinct names. The block starts as zeros."""
    kernels = {launch.kernel.routine.name: launch.kernel for launch in launches}
    sources = {
        f"{name}.cpp": "\n".join([kernel_source(kernel), *_launcher(kernel), ""]) for name, kernel in kernels.items()
    }
    units = {
        name: "" if kernel.partner else "-vec" if kernel.is_vector else "-cube" for name, kernel in kernels.items()
    }
    main = _template(
        "main.cpp",
        includes="\n".join(
            f'namespace in_{name} {{\n#include "{name}.cpp"\n}}\nusing in_{name}::launch_{name};' for name in kernels
        ),
        declarations="\n".join(f"{_signature(kernel)};" for kernel in kernels.values()),
        block_bytes=nbytes,
        workspace_bytes=max([1, *(kernel.workspace_bytes for kernel in kernels.values())]),
        inputs=_transfers(inputs, "load"),
        launches="\n    ".join(map(_call, launches)),
        outputs=_transfers(outputs, "save"),
    )
    targets = (
        f"{name}.o: ARCH = {_ARCHITECTURES[kernel.machine.generation]}{units[name]}" for name, kernel in kernels.items()
    )
    makefile = _template("Makefile", objects=" ".join(f"{name}.o" for name in kernels), targets="\n".join(targets))
    return {**sources, "main.cpp": main, "Makefile": makefile}
