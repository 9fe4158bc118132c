"""From a torch.export program, or its .pt2 file, to our records of it."""

import operator
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.frontends.pytorch.aten.table import OPERATORS
from tilewright.frontends.pytorch.exported import Call, ExportedSource, Program, Result
from tilewright.frontends.pytorch.formulas import Formula, formula_of, symbols_in
from tilewright.frontends.pytorch.guards import translated
from tilewright.frontends.pytorch.traced import DTYPES, is_fp8, is_ours, name_of, results_of
from tilewright.graph.constants import constant
from tilewright.graph.views import View
from tilewright.runtime.arrays import library_of


def _refusal(what: str) -> InputError:
    return InputError(f"{what}, which is not supported in an exported program; use torch.compile(backend='tilewright')")


def _loaded(path: Path) -> Any:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    try:
        with file:
            return torch.export.load(file)
    except Exception as error:  # its errors share no other base
        raise InputError(f"{path} is truncated, or is not from torch.export.save: {error}") from None


def _decomposed(program: Any) -> Any:
    """To core ATen, but for what we translate whole."""
    table = torch.export.default_decompositions()
    for overload in [each for each in table if each.name().removeprefix("aten::") in OPERATORS]:
        del table[overload]
    table.update(get_decompositions([torch.ops.aten.elu, torch.ops.aten.linalg_vector_norm]))  # core ATen keeps them
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch's own, at itself
        return program.run_decompositions(table)


class _Recorder:
    def __init__(self) -> None:
        self.symbols: set[str] | None = None  # those that the inputs give, once all have been seen

    def size(self, traced: Any) -> Formula:
        formula = traced if isinstance(traced, int) else formula_of(traced.node.expr)
        if formula is None or (self.symbols is not None and not self.symbols.issuperset(symbols_in(formula))):
            raise _refusal(f"the size {traced} depends on the data, or is no whole function of the inputs' extents")
        return formula

    def result(self, name: str, traced: Any) -> Result:
        if not is_ours(traced) or is_fp8(traced):
            raise _refusal(
                f"{name} is not a dense tensor of {', '.join(dtype for dtype in DType if dtype is not DType.e4m3)}"
            )
        return Result(name, DTYPES[traced.dtype], tuple(map(self.size, traced.shape)))

    def argument(self, given: Any) -> Any:
        if isinstance(given, torch.fx.Node):
            traced = given.meta.get("val")
            if isinstance(traced, torch.SymInt):
                return {"size": self.size(traced)}
            return {"value": given.name} if torch.is_tensor(traced) else self.argument(traced)
        if isinstance(given, list | tuple):
            return [self.argument(each) for each in given]
        if isinstance(given, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(given).removeprefix("torch.")}
        if not isinstance(given, int | float | str | torch.device | None):
            raise _refusal(f"an operator takes a {type(given).__name__}")
        return "cpu" if isinstance(given, torch.device) else given

    def call(self, node: Any) -> Call:
        if not isinstance(node.target, torch._ops.OpOverload) or "as_strided" in node.target.name():
            raise _refusal(f"{node.name} calls {node.target}")
        traced = results_of(node)
        if torch.is_tensor(node.meta["val"]):
            names = {0: node.name}
        else:
            names = {user.args[1]: user.name for user in node.users if user.users}
        results = (self.result(names[i], x) if i in names else self.result("", x) for i, x in enumerate(traced))
        kwargs = {key: self.argument(value) for key, value in node.kwargs.items()}
        return Call(
            name_of(node), node.target.name().removeprefix("aten::"), self.argument(node.args), kwargs, tuple(results)
        )


def _paths(spec: Any) -> list[list[str]]:
    """The keys that lead to each leaf of a nest."""
    leaves, _ = pytree.tree_flatten_with_path(pytree.tree_unflatten(range(spec.num_leaves), spec))
    return [
        [str(getattr(key, "key", getattr(key, "name", getattr(key, "idx", key)))) for key in path] for path, _ in leaves
    ]


def _output_names(program: Any) -> list[str]:
    """A dict's keys, or else `output`, or `output_0` and so on."""
    paths = _paths(program.call_spec.out_spec)
    return ["_".join(each if each and not each[0].isdecimal() else ["output", *each]) for each in paths]


def _guards(program: Any) -> Iterator[str]:
    """Those that the program's own module checks. As there, an extent that is open from 2 on may be 0 or 1."""
    specs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    inputs = [node for spec, node in specs if spec.kind is InputKind.USER_INPUT]
    positional, names = program.module_call_graph[0].signature.forward_arg_names, dict[str, str]()
    for position, (node, (group, key, *keys)) in enumerate(zip(inputs, _paths(program.call_spec.in_spec), strict=True)):
        if not torch.is_tensor(node.meta["val"]):
            continue
        argument = positional[int(key)] if group == "0" and positional else key
        names |= dict.fromkeys(("_".join([argument, *keys]), f"flat_args_{position}"), node.name)
        for axis, extent in enumerate(node.meta["val"].shape):
            limits = isinstance(extent, torch.SymInt) and program.range_constraints.get(extent.node.expr)
            if limits and limits.lower > 2:
                yield f"{node.name}.shape[{axis}] >= {limits.lower}"
    yield from translated(getattr(program, "_guards_code", ()), names)


def read(model: Any) -> ExportedSource:
    title = model.name if isinstance(model, Path) else "the exported program"
    original = _loaded(model) if isinstance(model, Path) else model
    program, recorder = _decomposed(original), _Recorder()
    signature, stored = program.graph_signature, program.state_dict | program.constants
    for spec in (spec for spec in signature.output_specs if spec.kind is not OutputKind.USER_OUTPUT):
        effect = (
            f"writes to {spec.target}" if spec.target else "has a side effect, such as linalg's check of its result"
        )
        raise _refusal(f"the program {effect}")
    inputs, constants = [], dict[str, View]()
    for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        if spec.kind is not InputKind.USER_INPUT:
            recorder.result(node.name, stored.get(spec.target))
            constants[node.name] = constant(library_of(torch.Tensor).to_host(stored[spec.target]).copy(), node.name)
        elif torch.is_tensor(node.meta["val"]):
            inputs.append(recorder.result(node.name, node.meta["val"]))
    recorder.symbols = {own[0] for each in inputs for own in map(symbols_in, each.shape) if len(own) == 1}
    for node in (node for node in program.graph.find_nodes(op="placeholder") if torch.is_tensor(node.meta["val"])):
        recorder.result(node.name, node.meta["val"])  # now that the symbols are known
    computing = (
        node for node in program.graph.nodes if node.op == "call_function" and node.target is not operator.getitem
    )
    calls = [recorder.call(node) for node in computing if any(map(torch.is_tensor, results_of(node)))]
    returned = program.graph.output_node().args[0]
    named = zip(_output_names(program), returned, strict=True)
    outputs = {
        name: recorder.result(node.name, node.meta["val"]) for name, node in named if isinstance(node, torch.fx.Node)
    }
    limits = {
        str(symbol): int(own.upper)
        for symbol, own in program.range_constraints.items()
        if own.upper.is_Integer and symbol.is_Symbol and own.upper < 2**62
    }
    guards = tuple(dict.fromkeys(_guards(original)))  # decomposing a loaded program drops them
    source = ExportedSource(title, Program(tuple(inputs), outputs, tuple(calls), limits, guards), constants)
    source.announce([call.operator for call in calls if call.operator not in OPERATORS])
    return source
