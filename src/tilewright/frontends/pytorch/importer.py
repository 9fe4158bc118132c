"""From a graph of ATen operators, and the sizes of one call, to a graph of ours."""

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from tilewright.dtypes import DType
from tilewright.frontends.pytorch.aten.quantized import FP8_OPERATORS
from tilewright.frontends.pytorch.aten.table import OPERATORS, AtenCall, Declined
from tilewright.frontends.pytorch.attention import ATTENTION, attend, attend_at_any_size
from tilewright.frontends.pytorch.foreign import (
    TracedArgument,
    caller,
    in_place_form,
    is_attention,
    is_plain,
    is_pure,
    may_alias,
    repeatable_form,
)
from tilewright.frontends.pytorch.memory import host_tensor
from tilewright.frontends.pytorch.precision import precisions
from tilewright.frontends.pytorch.reals import Values
from tilewright.frontends.pytorch.symbols import Symbols
from tilewright.frontends.pytorch.traced import (
    Untranslatable,
    constant_view,
    describe,
    differs,
    has_narrow_products,
    is_fp8,
    is_ours,
    name_of,
    results_of,
    runs_our_kernels,
    storage_of,
    used_results,
)
from tilewright.graph.attention import fits, hides_only, is_quick
from tilewright.graph.builder import Builder, Precisions
from tilewright.graph.nodes import AttentionNode, Foreign, Graph
from tilewright.graph.views import Constant, View
from tilewright.ops.attention import DTYPES
from tilewright.ops.tensor import Tensor
from tilewright.runtime.log import CHOICES, log
from tilewright.sizes import Trace, is_open

_MOST_FOLDED = 1 << 20  # elements of a constant that PyTorch works on while we plan
UPDATES, UPDATED_ALIASES = "tilewright_updates", "tilewright_updated_aliases"  # keys of a traced graph's `meta`
_NO_BYTES = Tensor.dense(DType.u8, [0])


@dataclass(frozen=True)
class Opaque:
    """A value that only PyTorch handles. Its empty view orders the nodes that use it."""

    view: View


@dataclass(frozen=True, eq=False)
class TracedOutput:
    view: View
    layout: Tensor

    @property
    def is_whole(self) -> bool:
        """With no gaps, for PyTorch takes the tensor that others are views of to cover them."""
        return self.layout.span_bytes == self.layout.distinct_bytes == self.view.buffer.nbytes and not self.view.repeats


class Alias(NamedTuple):
    """An output that is a view of an argument."""

    argument: int
    layout: Tensor | None = None  # None for the argument itself
    offset: int = 0


class Imported(NamedTuple):
    """Inputs are named by their arguments' positions. Each result is an Output, an Alias, Opaque, or plain."""

    graph: Graph
    results: Sequence[Any]
    opaque_arguments: set[int]
    updates: Mapping[int, int]  # for each result that may be written over an argument, that argument


class _Importer:
    def __init__(self, module: Any, device: Any, for_cpu: bool, precisions: Precisions, sizes: Symbols) -> None:
        self.module, self.device, self.for_cpu, self.g = module, device, for_cpu, Builder(precisions)
        self.values = Values(self.g)
        self.sizes = sizes
        self.size, self.layout = self.sizes.size, self.sizes.layout
        self.storages: dict[int, tuple[int, int]] = {}  # the argument in each traced storage, and its offset
        self.opaque_arguments: set[int] = set()
        self._hides_only = cache(hides_only)  # layers share their mask

    def opaque_argument(self, position: int) -> Opaque:
        self.opaque_arguments.add(position)
        return Opaque(self.g.input(str(position), _NO_BYTES))

    def argument(self, node: Any, position: int, given: Any, frozen: Constant | None) -> Any:
        traced = node.meta.get("val")
        if isinstance(given, int | float):
            return self.sizes.integer(traced, position, given) if type(given) is int else given
        if not isinstance(given, torch.Tensor) or given.layout is not torch.strided:
            return self.opaque_argument(position)
        if differs(traced, given):
            self.sizes.hold_fixed(traced, position, given.dim())
            return self.opaque_argument(position)
        if not is_ours(given, self.device):
            self.sizes.tensor(
                traced, position, Tensor(DType.u8, tuple(given.shape), given.stride()), given.storage_offset()
            )
            return self.opaque_argument(position)
        return self.tensor_argument(traced, position, describe(given), given.storage_offset(), frozen)

    def tensor_argument(self, traced: Any, position: int, given: Tensor, offset: int, frozen: Constant | None) -> View:
        layout = self.sizes.tensor(traced, position, given, offset)
        self.storages.setdefault(storage_of(traced), (position, self.size(traced.storage_offset())))
        return self.g.input(str(position), layout, frozen)

    def translate(self, node: Any) -> None:
        self.g.name = name_of(node)
        if not self.values.defer(node):
            self.values[node] = self.attribute(node) if node.op == "get_attr" else self.call(node)

    def attribute(self, node: Any) -> Any:
        value = operator.attrgetter(node.target)(self.module)
        return constant_view(node.name, value) if is_ours(value) else value

    def call(self, node: Any) -> Any:
        traced, target = node.meta.get("val"), node.target
        if node.meta.get("unbacked_bindings"):
            raise Untranslatable("a size depends on the data")
        if isinstance(target, torch._ops.HigherOrderOperator) and "val" not in node.meta:
            raise Untranslatable(f"{target} was added after tracing")  # as for random numbers in a checkpoint
        if isinstance(traced, torch.SymInt | int):
            return self.size(traced)
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), partial(self.values.operand, node))
        inputs = [self.values.operand(node, each) for each in node.all_input_nodes]
        if target is operator.getitem:
            return args[0][args[1]]
        if target is torch.ops.aten.as_strided.default:
            return self._restrided(node, *args, **kwargs)
        if target is torch.ops.aten.as_strided_scatter.default:
            return self._scattered(node, *args, **kwargs)
        if target is ATTENTION:
            return self._attention(node)
        if isinstance(target, torch._ops.OpOverload):
            if target._schema.is_mutable or "as_strided" in target.name():
                raise Untranslatable(f"{target} works on raw storage")
        elif not isinstance(traced, torch.Tensor | list | tuple) and not any(
            isinstance(each, View | Opaque) for each in inputs
        ):
            return target(*args, **kwargs)  # arithmetic on sizes
        try:
            return self._translated(node, args, kwargs, inputs)
        except Declined:
            return self._foreign(node, repeatable_form(target), node.args)

    def _translated(self, node: Any, args: Sequence[Any], kwargs: Mapping[str, Any], inputs: Sequence[Any]) -> Any:
        name = node.target.name().removeprefix("aten::") if isinstance(node.target, torch._ops.OpOverload) else ""
        translate, traced = OPERATORS.get(name), node.meta.get("val")
        outputs = results_of(node)
        # Constants belong to no device, so PyTorch's scalars on the host fold too.
        device = (
            None
            if all(each.buffer.constant or each.buffer.sizes for each in inputs if isinstance(each, View))
            else self.device
        )
        has_opaque_input = any(isinstance(each, Opaque | torch.Tensor) for each in inputs)
        if not translate or has_opaque_input or not all(is_ours(each, device) for each in outputs):
            raise Declined
        if name not in FP8_OPERATORS and any(map(is_fp8, (*inputs, *outputs))):
            raise Declined
        layouts = [self.layout(each) for each in outputs] or [_NO_BYTES]
        where = self.device.type == "cpu", has_narrow_products(self.device)
        results = translate(AtenCall(self.g, layouts[0].dtype, layouts[0].shape, *where), *args, **kwargs)
        if results is None:
            return None
        views: list[View | None] = [results] if isinstance(results, View) else list(results)
        if any(not (view := views[index]) or view.shape != layouts[index].shape for index in used_results(node)):
            raise Declined
        views = [view and self.g.cast(view, layout.dtype) for view, layout in zip(views, layouts, strict=True)]
        return views if isinstance(traced, list | tuple) else views[0]

    def _as_traced(self, view: View, layout: Tensor) -> View:
        """PyTorch chose its kernel, and the layout of the results, for the strides that it traced."""
        wanted = View.allocate(self.g.name, layout)
        return view if view.strides == wanted.strides else self.g.copy_into(wanted, view)

    def _restrided(
        self, node: Any, x: Any, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
    ) -> View:
        """as_strided indexes the storage that was traced, which `x` stands for only as far as its own elements go."""
        traced = node.args[0].meta["val"]
        if isinstance(x, View):
            start, stored = self.size(traced.storage_offset()), self._stored(traced)
            wanted = stored.with_axes(list(zip(shape, strides, strict=True)), 0 if offset is None else offset - start)
            if view := wanted.through(stored, x) or wanted.through(stored, self._as_traced(x, self.layout(traced))):
                return view
        raise Untranslatable("as_strided reaches past its tensor")

    def _scattered(
        self, node: Any, x: Any, part: Any, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
    ) -> Any:
        """as_strided_scatter writes into a copy of the storage, which `x` stands for only if it is all of it."""
        stored = self._stored(node.args[0].meta["val"]) if isinstance(x, View) and isinstance(part, View) else None
        if not stored or stored.offset or stored.repeats or stored.size != stored.buffer.size:
            raise Untranslatable("as_strided_scatter reaches past its tensor")
        written = stored.with_axes(list(zip(shape, strides, strict=True)), offset or 0)
        if written.is_rearrangement_of(stored):
            stored.buffer.name = self.g.name
            self.g.copy_into(written, part)
            return stored
        if written.offset + written.tensor.span_bytes // x.dtype.itemsize > stored.size:
            raise Untranslatable("as_strided_scatter reaches past its tensor")
        return self._foreign(node, lambda x, *rest, **named: node.target(x.clone(), *rest, **named), node.args)

    def _attention(self, node: Any) -> Any:
        q, k, v, mask, is_causal, *options = node.args
        if mask is not None and isinstance(view := self.values[mask], View):
            lengths = (self.size(each.meta["val"].shape[2]) for each in (q, k))
            if hidden := self._hides_only(view, *lengths):
                mask, is_causal = None, hidden == "causal" or is_causal
        if ours := self._own_attention(node, [self.values[each] for each in (q, k, v, mask) if each], is_causal):
            return ours
        varies = any(isinstance(view := self.values[each], View) and view.is_open for each in (q, k))
        return self._foreign(node, attend_at_any_size if varies else attend, (q, k, v, mask, is_causal, *options))

    def _own_attention(self, node: Any, views: Sequence[Any], is_causal: bool) -> View | None:
        if not all(isinstance(view, View) for view in views) or not is_ours(node.meta["val"], self.device):
            return None
        (q, k, v, *masks), scale, layout = views, node.args[5], self.layout(node.meta["val"])
        is_plain = isinstance(scale, float | None) and all(mask.dtype in (DType.bool, *DTYPES) for mask in masks)
        if not (is_plain and fits(q, k, v) and is_quick(q.dtype, self.for_cpu) and k.shape[0] == q.shape[0]):
            return None
        mask, out = (
            masks[0].broadcast((*q.shape[:3], k.shape[2])) if masks else None,
            View.allocate(self.g.name, layout),
        )
        scale = int(q.shape[3]) ** -0.5 if scale is None else scale
        self.g.append(AttentionNode(self.g.name, q, k, v, out, mask, scale, is_causal))
        return out

    def _foreign(self, node: Any, function: Any, args: Sequence[Any]) -> Any:
        reads: list[View] = []
        stays_on_device = True

        def argument(source: Any) -> Any:
            nonlocal stays_on_device
            value, traced = self.values[source], source.meta.get("val")
            if isinstance(value, View):
                layout = self.layout(traced)
                reads.append(self._as_traced(value, layout))
                stays_on_device &= traced.device == self.device
                return TracedArgument(layout.strides, traced.device)
            if isinstance(value, Opaque):
                reads.append(value.view)
                stays_on_device = False
                return TracedArgument(None, None)
            return value

        arguments, traced = torch.fx.map_arg((args, node.kwargs), argument), node.meta.get("val")
        used = used_results(node) & {0} if is_attention(node.target) else used_results(node)
        if node.target is torch.ops.higher_order.with_effects:
            used -= {0}  # its token stays opaque: an empty tensor of ours would need no writer
        layouts = [
            self.layout(each) if index in used and is_ours(each, self.device) else None
            for index, each in enumerate(results_of(node))
        ]
        if must_copy := may_alias(node):
            layouts = [layout and Tensor.dense(layout.dtype, layout.shape) for layout in layouts]
        call = caller(function, arguments, layouts, must_copy)
        is_known = not is_open(pytree.tree_leaves(arguments), [(each.shape, each.strides) for each in layouts if each])
        is_known &= all(view.is_constant and not view.is_open and view.size <= _MOST_FOLDED for view in reads)
        results: Sequence[View | Opaque | None]
        if is_known and is_pure(node.target) and all(layouts[index] for index in used):
            folded = zip(layouts, call((), *map(host_tensor, reads)), strict=True)
            results = [constant_view(self.g.name, value) if layout else None for layout, value in folded]
        else:
            name = str(node.target).removeprefix("tilewright.")
            mutating = in_place_form(function)
            in_place = caller(mutating, arguments, []) if mutating and all(layouts) else None
            results = self.add_foreign(name, call, reads, layouts, is_plain(node.target) and stays_on_device, in_place)
        return results if isinstance(traced, list | tuple) else next(iter(results), None)

    def add_foreign(
        self,
        name: str,
        call: Any,
        reads: Sequence[View],
        layouts: Sequence[Tensor | None],
        plain: bool,
        in_place: Any = None,
    ) -> list[View | Opaque]:
        writes = tuple(View.allocate(self.g.name, layout or _NO_BYTES) for layout in layouts)
        self.g.append(Foreign(self.g.name, tuple(reads), writes, name, call, plain, in_place))
        return [view if layout else Opaque(view) for view, layout in zip(writes, layouts, strict=True)]

    def result(self, node: Any) -> Any:
        value, traced, self.g.name = self.values[node], node.meta.get("val"), name_of(node)
        if node.op == "placeholder":
            return Alias(list(self.values).index(node))
        if not isinstance(value, View):
            return value
        storage, layout, offset = storage_of(traced), self.layout(traced), self.size(traced.storage_offset())
        if storage in self.storages:
            position, start = self.storages[storage]
            if layout.dtype is not self.g.inputs[str(position)].dtype:
                raise Untranslatable("a result is a view of an argument as another type")
            return Alias(position, layout, offset - start)
        if traced.device != self.device:
            call = caller(torch.clone, ((TracedArgument(layout.strides, traced.device),), {}), [None])
            reads = [self._as_traced(value, layout)]
            return self.add_foreign(f"copy to {traced.device}", call, reads, [None], plain=False)[0]
        return TracedOutput(self.g.output(value, layout, storage, offset), layout)

    def results(self, nodes: Sequence[Any]) -> list[Any]:
        """Those that would share storage in eager mode are views of one buffer."""
        updated, sharing = self.module.meta.get(UPDATED_ALIASES, {}), defaultdict(set)
        for position, node in enumerate(nodes):
            traced: Any = node.meta.get("val") if isinstance(node, torch.fx.Node) and position not in updated else None
            if torch.is_tensor(traced) and traced.layout is torch.strided:
                sharing[storage_of(traced)].add(node)
        known: dict[Any, Any] = {}
        for storage, members in sharing.items():
            if storage not in self.storages and len(members) > 1:
                known |= self._views_of(storage, members)
        results = []
        for position, node in enumerate(nodes):
            if position in updated:
                argument, new_value = updated[position]
                results.append(self._updated_alias(node, argument, nodes[new_value]))
            elif isinstance(node, torch.fx.Node):
                results.append(known[node] if node in known else known.setdefault(node, self.result(node)))
            else:
                results.append(node)
        return results

    def _stored(self, traced: Any) -> View:
        """Where a traced tensor lies in its storage."""
        return View.allocate("", self.layout(traced), offset=self.size(traced.storage_offset()))

    def _views_of(self, storage: int, members: set[Any]) -> dict[Any, Any]:
        """The tensor that the storage was made for is written whole, and every member is a view of it."""
        first = next(
            node
            for node in self.values
            if torch.is_tensor(traced := node.meta.get("val"))
            and traced.layout is torch.strided
            and storage_of(traced) == storage
        )
        dtype = first.meta["val"].dtype
        if not all(is_ours(node.meta["val"], self.device) and node.meta["val"].dtype is dtype for node in members):
            raise Untranslatable("results of a type that we lack, or of several, share storage")
        if not isinstance(self.values[first], View):
            raise Untranslatable("results share storage that is not ours")
        base, views = self.result(first).view, {}
        for node in members:
            stored = self._stored(node.meta["val"])
            if stored.size and stored.buffer.size > base.buffer.size:
                raise Untranslatable("a result reaches past the tensor that it is a view of")
            views[node] = TracedOutput(stored._replace(buffer=base.buffer), self.layout(node.meta["val"]))
        return views

    def _updated_alias(self, node: Any, argument: int, new_value: Any) -> Any:
        """PyTorch reads only its place, for a view of the argument. That as traced is in the new value's storage."""
        traced, given = node.meta["val"], self.g.inputs[str(argument)]
        if (
            argument in self.opaque_arguments
            or not is_ours(traced)
            or storage_of(traced) != storage_of(new_value.meta["val"])
        ):
            return self.result(node)
        whole = self._stored(new_value.meta["val"])
        part = self._stored(traced)._replace(buffer=whole.buffer)
        if not part.size or part.dtype is not self.layout(traced).dtype:
            return self.result(node)
        if (moved := part.through(whole, given)) is None:
            raise Untranslatable("a view of a mutated argument has no even strides")
        strides = [
            own if extent > 1 else kept
            for (extent, own), kept in zip(moved.axes, self.layout(traced).strides, strict=True)
        ]
        return Alias(argument, Tensor(moved.dtype, moved.shape, tuple(strides)), moved.offset - given.offset)

    def imported(self, results: Sequence[Any]) -> Imported:
        outputs = {
            f"result {i}": each.view for i, each in enumerate(results) if isinstance(each, TracedOutput | Opaque)
        }
        updates = {
            result: argument
            for result, argument in self.module.meta.get(UPDATES, {}).items()
            if isinstance(results[result], TracedOutput) and argument not in self.opaque_arguments
        }
        graph = replace(self.g.graph(outputs), updates={f"result {i}": str(at) for i, at in updates.items()})
        return Imported(graph, results, self.opaque_arguments, updates)


def left_whole(module: Any, count: int, reason: Untranslatable) -> Imported:
    """As one foreign node, of so many arguments."""
    log(CHOICES, f"a whole graph is left to PyTorch: {reason}")
    importer = _Importer(module, None, False, Precisions(), Symbols(Trace(()), {}))
    reads = [importer.opaque_argument(position).view for position in range(count)]
    layouts = [None] * len(pytree.arg_tree_leaves(*module.graph.output_node().args))
    call = caller(module, ([TracedArgument(None, None)] * count, {}), layouts)
    return importer.imported(importer.add_foreign(f"whole graph, as {reason}", call, reads, layouts, False))


def import_graph(
    module: Any,
    arguments: Sequence[Any],
    frozen: Mapping[int, Constant],
    device: Any,
    for_cpu: bool,
    sizes: Symbols | None = None,
) -> Imported:
    """A plan for a GPU may have arguments on another `device`. Without `sizes`, it is for theirs alone."""
    if not runs_our_kernels(device):
        raise Untranslatable(f"it runs on {device}")
    importer = _Importer(
        module,
        device,
        for_cpu,
        precisions() if device.type == "cuda" else Precisions(),
        sizes or Symbols(Trace(()), {}),
    )
    for position, node in enumerate(module.graph.nodes):
        if node.op == "placeholder":
            importer.values[node] = importer.argument(node, position, arguments[position], frozen.get(position))
        elif node.op != "output":
            importer.translate(node)
    return importer.imported(importer.results(module.graph.output_node().args[0]))
