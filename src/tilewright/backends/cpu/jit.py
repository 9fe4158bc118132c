"""From LLVM IR to the address of machine code."""

import ctypes
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from itertools import count
from typing import Any

from tilewright.backends.cpu import half
from tilewright.hardware import system
from tilewright.runtime.cache import compiled

# A kernel that has no tasks may compile to no bytes at all, on which the linker aborts.
_NEVER_EMPTY = '\nmodule asm "nop"'


def _llvm() -> Any:
    """Loaded on first use, as planning needs none of it."""
    return import_module("llvmlite.binding")


@cache
def _host() -> tuple[Any, Any, str]:
    """The target machine, the JIT, and the words that tell their output from another's."""
    llvm = _llvm()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    triple = llvm.Target.from_default_triple()
    machine = triple.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")
    # The other linker maps code and constants apart, and aborts the process if they land over 2 GiB from each other.
    jit = llvm.create_lljit_compiler(use_jit_link=True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(jit))  # workers may run its code while Python exits
    return machine, jit, f"llvm {llvm.llvm_version_info} jitlink {cpu} {features}"


def _compile(source: str, machine: Any) -> bytes:
    llvm = _llvm()
    module = llvm.parse_assembly(source + _NEVER_EMPTY)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = False  # the generator has done both
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def joined(source: str, symbol: str, others: Mapping[str, str]) -> str:
    """One module, in which the function `symbol` of each of the `others` goes by that one's key."""
    with system.compiling:
        module = _llvm().parse_assembly(source)
        for name, text in others.items():
            other = _llvm().parse_assembly(text)
            for function in other.functions:  # it may have been joined with others itself
                if not function.is_declaration:
                    function.name = name if function.name == symbol else f"{name}.{function.name}"
            module.link_in(other)
        return str(module)


def target() -> str:
    with system.compiling:
        return _host()[2]


def binary(source: str) -> bytes:
    with system.compiling:
        return compiled(source, target(), lambda: _compile(source, _host()[0]))


_libraries: dict[str, Any] = {}
_numbers = count()  # a link that was interrupted keeps its name


def _linked(symbol: str, source: str) -> int:
    key = f"{symbol}\0{source}"
    if key not in _libraries:
        _, jit, processor = _host()
        builder = _llvm().JITLibraryBuilder().add_object_img(binary(source)).add_current_process()
        if "-f16c" in processor and symbol not in half.SYMBOLS:
            for name in half.SYMBOLS:
                builder.import_symbol(name, _linked(name, half.source()))
        _libraries[key] = builder.export_symbol(symbol).link(jit, f"library{next(_numbers)}")
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_libraries[key]))
    return int(_libraries[key][symbol])


def address_of(symbol: str, source: str) -> int:
    """Compiles `source`, or finds it in the cache. The code stays loaded for good."""
    with system.compiling:
        return _linked(symbol, source)
