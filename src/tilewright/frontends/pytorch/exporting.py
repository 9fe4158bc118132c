"""From a torch.export program, or its .pt2 file, to our records of it."""

import operator
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.frontends.pytorch.aten.table import OPERATORS
from tilewright.frontends.pytorch.exported import Call, ExportedSource, Program, Result
from tilewright.frontends.pytorch.formulas import Formula, formula_of, symbols_in
from tilewright.frontends.pytorch.traced import DTYPES, is_fp8, is_ours, name_of, results_of
from tilewright.graph.constants import constant
from tilewright.graph.views import View
from tilewright.runtime.arrays import library_of


def _refusal(what: str) -> InputError:
    return InputError(f"{what}, which is not supported in an exported program; use torch.compile(backend='tilewright')")


def _loaded(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # its errors share no other base
        raise InputError(f"{path} is truncated, or is not from torch.export.save: {error}") from None


def _decomposed(program: Any) -> Any:
    """To core ATen, but for what we translate whole."""
    table = torch.export.default_decompositions()
    for overload in [each for each in table if each.name().removeprefix("aten::") in OPERATORS]:
        del table[overload]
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


def _output_names(program: Any, count: int) -> list[str]:
    """A dict's keys, or else `output`, or `output_0` and so on."""
    paths = [
        path
        for path, _ in pytree.tree_flatten_with_path(pytree.tree_unflatten(range(count), program.call_spec.out_spec))[0]
    ]
    words = [
        [str(getattr(key, "key", getattr(key, "name", getattr(key, "idx", key)))) for key in path] for path in paths
    ]
    return ["_".join(each if each and not each[0].isdecimal() else ["output", *each]) for each in words]


def read(model: Any) -> ExportedSource:
    title = model.name if isinstance(model, Path) else "the exported program"
    program, recorder = _decomposed(_loaded(model) if isinstance(model, Path) else model), _Recorder()
    signature, stored = program.graph_signature, program.state_dict | program.constants
    for spec in (spec for spec in signature.output_specs if spec.kind is not OutputKind.USER_OUTPUT):
        raise _refusal(f"the program writes to {spec.target}")
    inputs, constants = [], dict[str, View]()
    for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        if spec.kind is not InputKind.USER_INPUT:
            recorder.result(node.name, stored.get(spec.target))
            constants[node.name] = constant(library_of(torch.Tensor).to_host(stored[spec.target]).copy(), node.name)
        elif torch.is_tensor(node.meta["val"]):
            inputs.append(recorder.result(node.name, node.meta["val"]))
    recorder.symbols = {extent for each in inputs for extent in each.shape if isinstance(extent, str)}
    for node in (node for node in program.graph.find_nodes(op="placeholder") if torch.is_tensor(node.meta["val"])):
        recorder.result(node.name, node.meta["val"])  # now that the symbols are known
    computing = (
        node for node in program.graph.nodes if node.op == "call_function" and node.target is not operator.getitem
    )
    calls = [recorder.call(node) for node in computing if any(map(torch.is_tensor, results_of(node)))]
    returned = program.graph.output_node().args[0]
    named = zip(_output_names(program, len(returned)), returned, strict=True)
    outputs = {
        name: recorder.result(node.name, node.meta["val"]) for name, node in named if isinstance(node, torch.fx.Node)
    }
    limits = {
        str(symbol): int(own.upper)
        for symbol, own in program.range_constraints.items()
        if own.upper.is_Integer and symbol.is_Symbol and own.upper < 2**62
    }
    source = ExportedSource(title, Program(tuple(inputs), outputs, tuple(calls), limits), constants)
    source.announce([call.operator for call in calls if call.operator not in OPERATORS])
    return source
