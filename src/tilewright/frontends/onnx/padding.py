"""Tensor padding in a model file: K grows by zeros, so that any runtime gets the wider pitch.

A product's weights gain zeros along K, and its activations must widen to match. Where those come from other
products through operators that keep columns apart, the producers' weights gain zero columns and nothing is copied.
The added columns then hold finite constants, which the zeros cancel.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx

from tilewright.dtypes import DType
from tilewright.frontends.onnx.editing import EditableModel, attribute, operator
from tilewright.hardware.machine import AmdGpu
from tilewright.planning.padding import MEASURED_CHANGE, preferred_pitch

_GAIN = -MEASURED_CHANGE[128]  # of a product's time
_COPY_COLUMNS = 128  # assumed: copying an activation costs what this many more columns of a product would
_OPEN_EXTENT = 128  # taken for a batch or a length that the file leaves open
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE)
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Sum", "Max", "Min", "Clip", "Neg", "Abs", "Identity", "Relu", "LeakyRelu"),
    *("Gelu", "Erf", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish", "Elu", "Softplus", "Mish"),
}
_PER_CHANNEL = {"BatchNormalization", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"}
_FOLLOWS = ("follows", "its input is widened for another product")


class Product(NamedTuple):
    """A MatMul, Gemm or Conv with constant weights. Axes count from the end."""

    axis: int  # of K in the activations, and of N in the result
    k_axis: int  # in the weights
    n_axis: int
    weights: Any
    rows: int

    @property
    def k(self) -> int:
        return int(self.weights.dims[self.k_axis])

    @property
    def n(self) -> int:
        return int(self.weights.dims[self.n_axis])

    @property
    def work(self) -> int:
        return self.rows * int(prod(self.weights.dims))


@dataclass
class Widening:
    """Tensors that grow together along `axis`, and the positions of the nodes that change."""

    axis: int
    k: int
    padded_k: int
    tensors: list[str] = field(default_factory=list)
    consumers: set[int] = field(default_factory=set)
    producers: set[int] = field(default_factory=set)
    between: set[int] = field(default_factory=set)
    pads: list[str] = field(default_factory=list)  # tensors that are copied to the new width
    slices: list[str] = field(default_factory=list)  # and those that are copied back, for other readers


class Verdict(NamedTuple):
    """For one product. `predicted_change` is in the time of the products that gain, with all costs counted."""

    node: str
    k: int
    padded_k: int
    rule: str
    reason: str
    predicted_change: float | None = None
    producers: tuple[str, ...] = ()
    copies: int = 0


def _name(node: Any) -> str:
    return str(node.name or node.output[0])


class _Padder:
    def __init__(self, model: EditableModel, machine: AmdGpu) -> None:
        self.model, self.machine = model, machine
        self.products: dict[int, Product] = {}
        rows = _OPEN_EXTENT**2
        for at, node in enumerate(model.nodes):
            if found := self._product(node, rows):
                self.products[at], rows = found, found.rows
        self.pitches = {
            at: preferred_pitch(
                machine, DType.u8, each.k * self._itemsize(each), each.rows, each.n, max(each.rows, each.n)
            )
            for at, each in self.products.items()
        }
        self._grown: dict[tuple[str, int, int, int], str] = {}

    @staticmethod
    def _itemsize(product: Product) -> int:
        return int(onnx.helper.tensor_dtype_to_np_dtype(product.weights.data_type).itemsize)

    def _rows(self, tensor: str, axis: int, otherwise: int) -> int:
        """Shape inference often loses track after a reshape, and a neighbour's count must then do."""
        extents = list(self.model.shapes.get(tensor, ()))
        if len(extents) < -axis:
            return otherwise
        del extents[axis]
        return prod(extent or _OPEN_EXTENT for extent in extents) if any(extents) or not extents else otherwise

    def _width(self, tensor: str, axis: int) -> int | None:
        shape = self.model.shapes.get(tensor)
        return None if shape is None else shape[axis] if len(shape) >= -axis else 1

    def _product(self, node: Any, rows_before: int) -> Product | None:
        kind, constants = operator(node), self.model.constants
        if kind not in ("MatMul", "Gemm", "Conv") or len(node.input) < 2 or node.input[0] in constants:
            return None
        if (weights := constants.get(node.input[1])) is None or weights.data_type not in _FLOATS:
            return None
        if kind == "Conv":
            rank = len(weights.dims)
            axes = (1 - rank, 1 - rank, -rank) if attribute(node, "group", 1) == 1 and rank > 2 else None
        elif len(weights.dims) != 2 or attribute(node, "transA", 0):
            axes = None
        else:
            axes = (-1, -1, -2) if attribute(node, "transB", 0) else (-1, -2, -1)
        return Product(*axes, weights, self._rows(node.output[0], axes[0], rows_before)) if axes else None

    def _keeps_columns_apart(self, node: Any, axis: int, k: int) -> bool:
        """And makes finite values of finite ones."""
        kind, constants, shapes = operator(node), self.model.constants, self.model.shapes
        varying = [name for name in node.input if name and name not in constants]
        if len(node.output) != 1 or not varying:
            return False
        if kind in _PER_CHANNEL:
            return varying == node.input[:1] and len(shapes.get(varying[0], ())) == 1 - axis
        if kind in ("Div", "Pow") and varying != node.input[:1]:
            return False
        if kind == "Pow" and not np.isin(onnx.numpy_helper.to_array(constants[node.input[1]]), (2, 3)).all():
            return False
        return kind in _ELEMENTWISE and all(self._width(name, axis) in (k, None) for name in varying)

    def _can_produce(self, at: int, axis: int) -> bool:
        if (product := self.products.get(at)) is None or product.axis != axis:
            return False
        return all(name in self.model.constants for name in self.model.nodes[at].input[2:] if name)

    def _consumes(self, at: int, tensor: str, axis: int) -> bool:
        inputs = self.model.nodes[at].input
        return at in self.products and self.products[at].axis == axis and inputs[0] == tensor not in inputs[1:]

    def _flooded(self, start: str, axis: int, k: int, padded_k: int) -> Widening:
        """Everything that can widen with `start`."""
        model, found = self.model, Widening(axis, k, padded_k, [start])

        def spread(at: int) -> bool:
            if not self._keeps_columns_apart(node := model.nodes[at], axis, k):
                return False
            found.between.add(at)
            for name in (*node.input, *node.output):
                if name and name not in model.constants and name not in found.tensors:
                    found.tensors.append(name)
            return True

        for tensor in found.tensors:  # which grows
            maker = model.makers.get(tensor)
            if maker is not None and self._can_produce(maker, axis):
                found.producers.add(maker)
            elif maker is None or not spread(maker):
                found.pads.append(tensor)
            consumers = {at for at in model.readers[tensor] if self._consumes(at, tensor, axis)}
            found.consumers |= consumers
            others = [at for at in model.readers[tensor] if at not in consumers and not spread(at)]
            if (others or tensor in model.outputs) and tensor not in found.pads:
                found.slices.append(tensor)
        return found

    def _copied(self, tensor: str, axis: int, k: int, padded_k: int) -> Widening:
        """One copy, for just the products that gain."""
        readers = self.model.readers[tensor]
        consumers = {at for at in readers if self._consumes(at, tensor, axis) and self.pitches[at].pad_bytes}
        return Widening(axis, k, padded_k, [tensor], consumers, pads=[tensor])

    def _change(self, widening: Widening) -> float:
        """In time, as a share of that of the products that gain. It is negative if the widening pays."""
        gaining = [self.products[at] for at in widening.consumers if self.pitches[at].pad_bytes]
        growing = sum(self.products[at].work for at in (*widening.consumers, *widening.producers))
        copied_rows = sum(self._rows(name, widening.axis, gaining[0].rows) for name in widening.pads + widening.slices)
        added = growing * (widening.padded_k / widening.k - 1) + copied_rows * widening.k * _COPY_COLUMNS
        return added / max(1, sum(product.work for product in gaining)) - _GAIN

    def _is_possible(self, widening: Widening) -> bool:
        """Every source must be known to be K wide, and not broadcast. A Pad also needs a rank."""
        if (widening.pads or widening.slices) and self.model.opset < 11:
            return False
        multiplied = {self.model.nodes[at].input[0] for at in widening.consumers}
        for name in widening.pads:
            if name not in self.model.shapes or not (
                name in multiplied or self._width(name, widening.axis) == widening.k
            ):
                return False
        return all(self.products[at].n == widening.k for at in widening.producers)

    def _padded(self, at: int, widening: Widening) -> Verdict:
        nodes, pitch = self.model.nodes, self.pitches[at]
        why = (pitch.rule, pitch.reason) if pitch.pad_bytes else _FOLLOWS
        producers = tuple(_name(nodes[each]) for each in sorted(widening.producers))
        copies = len(widening.pads + widening.slices)
        return Verdict(_name(nodes[at]), widening.k, widening.padded_k, *why, self._change(widening), producers, copies)

    def decide(self) -> tuple[list[Widening], list[Verdict]]:
        nodes, chosen = self.model.nodes, list[Widening]()
        verdicts: dict[int, Verdict] = {}
        widened: set[str] = set()
        for at, product in self.products.items():
            if at in verdicts:
                continue
            pitch, tensor, k = self.pitches[at], nodes[at].input[0], product.k
            if not pitch.pad_bytes:
                verdicts[at] = Verdict(_name(nodes[at]), k, k, pitch.rule, pitch.reason)
                continue
            sizes = product.axis, k, pitch.elements // self._itemsize(product)
            options = [self._flooded(tensor, *sizes), self._copied(tensor, *sizes)]
            options = [each for each in options if at in each.consumers and widened.isdisjoint(each.tensors)]
            paying = [each for each in options if self._change(each) < 0]
            if best := min(filter(self._is_possible, paying), key=self._change, default=None):
                chosen.append(best)
                widened.update(best.tensors)
                verdicts |= {each: self._padded(each, best) for each in best.consumers}
            elif paying or not options:
                reason = "its input could be widened only by a copy, which needs opset 11, a known rank and one use"
                verdicts[at] = Verdict(_name(nodes[at]), k, k, "cannot_widen", reason)
            else:
                reason = f"K = {sizes[2]} would cost more in arithmetic and copies than the cache would give back"
                verdicts[at] = Verdict(_name(nodes[at]), k, k, "costs_more", reason, min(map(self._change, options)))
        return chosen, [verdicts[at] for at in sorted(verdicts)]

    def _grow(self, node: Any, slot: int, axis: int, widening: Widening, fill: int = 0) -> None:
        """Pads a constant input, unless it is broadcast along `axis`. Its other readers keep the original."""
        name = node.input[slot] if slot < len(node.input) else ""
        if not name or len(dims := self.model.constants[name].dims) < -axis or dims[axis] != widening.k:
            return
        if (key := (name, axis, widening.padded_k, fill)) not in self._grown:
            array = onnx.numpy_helper.to_array(self.model.constants[name])
            widths = [(0, 0)] * array.ndim
            widths[axis] = (0, widening.padded_k - widening.k)
            self._grown[key] = self.model.add_constant(f"{name}_padded", np.pad(array, widths, constant_values=fill))
        node.input[slot] = self._grown[key]

    def _rewire(self, widening: Widening, wide: dict[str, str]) -> None:
        nodes, constants = self.model.nodes, self.model.constants
        for at in widening.consumers:
            nodes[at].input[0] = wide[nodes[at].input[0]]
            self._grow(nodes[at], 1, self.products[at].k_axis, widening)
        for at in widening.producers:
            self._grow(nodes[at], 1, self.products[at].n_axis, widening)
            self._grow(nodes[at], 2, -1, widening)
        for at in widening.between:
            node = nodes[at]
            for slot, name in enumerate(node.input):
                if name in constants:
                    is_divisor = (node.op_type, slot) in (("Div", 1), ("BatchNormalization", 4))
                    self._grow(
                        node, slot, -1 if node.op_type in _PER_CHANNEL else widening.axis, widening, int(is_divisor)
                    )
                elif name:
                    node.input[slot] = wide[name]
        for at in widening.producers | widening.between:
            nodes[at].output[0] = wide[nodes[at].output[0]]

    def _copies(self, widening: Widening, wide: dict[str, str]) -> Iterator[tuple[str, Any]]:
        """Each Pad or Slice, after the tensor whose maker it follows."""
        model = self.model

        def copy(kind: str, source: str, result: str, **lists: list[int]) -> Any:
            inputs = [model.add_constant(f"{result}_{key}", np.array(each, np.int64)) for key, each in lists.items()]
            return onnx.helper.make_node(kind, [source, *inputs], [result], model.fresh_name(f"{result}_{kind}"))

        for name in widening.pads:
            pads = [0] * 2 * len(model.shapes[name])
            pads[widening.axis] = widening.padded_k - widening.k
            yield name, copy("Pad", name, wide[name], pads=pads)
        for name in widening.slices:
            yield name, copy("Slice", wide[name], name, starts=[0], ends=[widening.k], axes=[widening.axis])

    def apply(self, widenings: list[Widening]) -> None:
        model = self.model
        ordered = [(float(at), node) for at, node in enumerate(model.nodes)]
        for widening in widenings:
            wide = {name: model.fresh_name(f"{name}_padded") for name in widening.tensors}
            self._rewire(widening, wide)
            ordered += [(model.makers.get(name, -1) + 0.5, node) for name, node in self._copies(widening, wide)]
        model.replace_nodes([node for _, node in sorted(ordered, key=lambda pair: pair[0])])


def pad_products(model: EditableModel, machine: AmdGpu) -> list[Verdict]:
    """Edits `model`, and says what was decided for each product that has constant weights."""
    padder = _Padder(model, machine)
    widenings, verdicts = padder.decide()
    if widenings:
        padder.apply(widenings)
    return verdicts
