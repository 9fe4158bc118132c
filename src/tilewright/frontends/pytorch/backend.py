"""`torch.compile(module, backend="tilewright")`, and the graphs that it would run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils.checkpoint import CheckpointPolicy

from tilewright.errors import InputError, unknown
from tilewright.frontends.pytorch.attention import defer_attention
from tilewright.frontends.pytorch.compiled import IS_FORWARD, Compiled, graph_device
from tilewright.frontends.pytorch.cross_entropy import fuse_cross_entropy
from tilewright.frontends.pytorch.decompositions import decompositions
from tilewright.frontends.pytorch.dropout import share_seeds
from tilewright.frontends.pytorch.foreign import is_pure
from tilewright.frontends.pytorch.frozen import forget_weights
from tilewright.frontends.pytorch.importer import UPDATED_ALIASES, UPDATES, import_graph, left_whole
from tilewright.frontends.pytorch.traced import Untranslatable, is_ours, known, runs_our_kernels, storage_of
from tilewright.graph.nodes import Graph
from tilewright.hardware.machine import Cpu, Machine
from tilewright.ops.quantized import checked_scheme
from tilewright.runtime.arrays import library_of
from tilewright.runtime.log import CHOICES, log
from tilewright.runtime.machines import MachineName, find_machine

_OPTIONS = "freeze", "quantize"
_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def _weights() -> list[int]:
    """The positions of the parameters and buffers that the graph being compiled leaves unchanged."""
    facts = torch._guards.TracingContext.get().fw_metadata
    inputs = facts.input_info
    return [at for at in facts.static_input_indices if at < len(inputs) and not inputs[at].mutates_data]


def _updated_aliases() -> dict[int, tuple[int, int]]:
    """For each result that is a view of a mutated argument: that argument, and the result that is its new value."""
    facts = torch._guards.TracingContext.get().fw_metadata
    first, mutated = len(facts.tokens), list(facts.mutated_inp_runtime_indices)
    return {
        first + len(mutated) + at: (first + output.base_idx, first + mutated.index(output.base_idx))
        for at, output in enumerate(facts.output_info)
        if output.output_type.name in ("alias_of_input", "is_input") and output.base_idx in mutated
    }


def _updates() -> dict[int, int]:
    """For each result that is a mutated argument's new elements, that argument."""
    facts = torch._guards.TracingContext.get().fw_metadata
    first, inputs = len(facts.tokens), facts.input_info
    return {
        first + result: first + argument
        for result, argument in enumerate(facts.mutated_inp_runtime_indices)
        if not (inputs[argument].mutates_metadata or inputs[argument].mutates_storage_metadata)
    }


def _unseen_by_gradients(graph: Any, updates: Mapping[int, int]) -> dict[int, int]:
    """Those of arguments that have no gradient and are not saved for one, such as a batch norm's running mean."""
    facts = torch._guards.TracingContext.get().fw_metadata
    arguments, results = graph.graph.find_nodes(op="placeholder"), graph.graph.output_node().all_input_nodes
    kept = {storage_of(value) for node in results if is_ours(value := node.meta.get("val"))}
    return {
        result: at
        for result, at in updates.items()
        if is_ours(value := arguments[at].meta.get("val")) and storage_of(value) not in kept
        if not facts.input_info[at - len(facts.tokens)].requires_grad
    }


def _keep_reads_of_updated_arguments(joint: Any) -> None:
    """Their old values are gone by the backward pass, so what was computed from them cannot be computed again."""
    results = joint.graph.output_node().meta.get("desc", ())  # PyTorch describes them from 2.9 on
    updated = [result.mutated_input for result in results if hasattr(result, "mutated_input")]
    arguments = (node for node in joint.graph.find_nodes(op="placeholder") if node.meta.get("desc") in updated)
    storages = {storage_of(value) for node in arguments if is_ours(value := node.meta.get("val"))}
    for node in joint.graph.nodes:
        if is_ours(value := node.meta.get("val")) and storage_of(value) in storages:
            for user in node.users:
                user.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _partition(joint: Any, *inputs: Any, **options: Any) -> Any:
    """What depends on no input is computed in both passes, where it folds, and is not handed from one to the other."""
    share_seeds(joint)
    constants = set[Any]()
    for node in joint.graph.nodes:
        if node.target is torch.ops.aten.detach.default:  # the cut would take it for an operator that cannot fuse
            node.target = torch.ops.aten.alias.default
        if is_pure(node.target) and constants.issuperset(node.all_input_nodes):
            constants.add(node)
            node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}
    _keep_reads_of_updated_arguments(joint)
    return min_cut_rematerialization_partition(joint, *inputs, **options)


def _trace(
    module: Any, example_inputs: Sequence[Any], training: Callable[..., Any], inference: Callable[..., Any]
) -> Any:
    """From Dynamo's graph to functional graphs of ATen operators, each of which goes to one of the two compilers."""

    def forward(compiler: Callable[..., Any], graph: Any, inputs: Sequence[Any]) -> Any:
        graph.meta[IS_FORWARD], graph.meta[UPDATED_ALIASES] = True, _updated_aliases()
        graph.meta[UPDATES] = _updates() if compiler is inference else _unseen_by_gradients(graph, _updates())
        return compiler(graph, inputs)

    def unpartitioned(graph: Any, inputs: Sequence[Any]) -> Any:
        share_seeds(graph)
        return forward(inference, graph, inputs)

    defer_attention(module)
    fuse_cross_entropy(module)
    compilers = {
        "fw_compiler": partial(forward, training),
        "bw_compiler": lambda *traced: training(*traced),
        "inference_compiler": unpartitioned,
    }
    return aot_autograd(**compilers, decompositions=decompositions(), partition_fn=_partition)(module, example_inputs)


def _in_eager_mode(module: Any, reason: object) -> Any:
    """Once a graph is decomposed, PyTorch would run it more slowly."""
    log(CHOICES, f"a whole graph is left to eager PyTorch: {reason}")
    return module.forward


def _why_not_ours(module: Any) -> str | None:
    """As far as Dynamo's graph shows, which saves tracing it again."""
    for value in (node.meta.get("example_value") for node in module.graph.nodes):
        if isinstance(value, torch.Tensor) and not runs_our_kernels(value.device):
            return f"it runs on {value.device}"
        if isinstance(value, torch.Tensor) and not value.is_nested and free_unbacked_symbols(value.shape):
            return "a size depends on the data"
    return None


def backend(
    module: Any, example_inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Any:
    if mode not in (None, *_MODES):
        raise unknown("mode", mode, _MODES)
    for key in (options or {}).keys() - set(_OPTIONS):
        raise unknown("option", key, _OPTIONS)
    freezes, may_capture = bool((options or {}).get("freeze")), "no-cudagraphs" not in (mode or "")
    overrides = {"quantize": checked_scheme(format)} if (format := (options or {}).get("quantize")) else {}
    if overrides and not freezes:
        raise InputError(f"quantize={format!r} rounds the weights once, so it needs the option freeze=True too")
    if reason := _why_not_ours(module):
        return _in_eager_mode(module, reason)

    def compile_graph(is_inference: bool, graph: Any, _: Sequence[Any]) -> Compiled:
        return Compiled(graph, _weights() if freezes and is_inference else (), is_inference, may_capture, overrides)

    function = _trace(module, example_inputs, partial(compile_graph, False), partial(compile_graph, True))

    def run(*arguments: Any) -> Any:
        nonlocal function
        try:
            return function(*arguments)
        except Untranslatable as refusal:
            function = _in_eager_mode(module, refusal)
        return function(*arguments)

    return run


backend.reset = forget_weights  # type: ignore[attr-defined]  # torch.compiler.reset calls it


def _call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return function(*args, **kwargs)


def graphs_of(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], name: MachineName, freeze: bool
) -> Iterator[tuple[Graph, Machine]]:
    """PyTorch runs the function once, without gradients: tracing needs real values wherever the graph breaks."""
    traced: list[tuple[Any, list[Any], Sequence[int]]] = []

    def record(graph: Any, _: Sequence[Any]) -> Any:
        frozen = _weights() if freeze else ()

        def run(*arguments: Any) -> Any:
            traced.append((graph, list(arguments), frozen))
            return graph(*arguments)

        return torch._functorch.aot_autograd.make_boxed_func(run)

    # Dynamo allows each code object only a few compilations, which planning must not use up.
    fresh = FunctionType(_call.__code__.replace(), globals())
    with torch.no_grad():
        torch.compile(fresh, backend=partial(_trace, training=record, inference=record), dynamic=False)(
            getattr(function, "_orig_mod", function), args, kwargs
        )
    for graph, arguments, frozen in traced:
        device = graph_device(graph)
        machine = find_machine(name, library_of(torch.Tensor).device(device))
        constants = {at: known(arguments[at]) for at in frozen if is_ours(arguments[at], device)}
        try:
            imported = import_graph(graph, arguments, constants, device, isinstance(machine, Cpu))
        except Untranslatable as reason:
            imported = left_whole(graph, len(arguments), reason)
        yield imported.graph, machine
