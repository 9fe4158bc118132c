"""LSTM, GRU and RNN, on the CPU's kernels. One product takes all the inputs, and then a small graph each step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import DType
from tilewright.errors import InputError, unknown
from tilewright.graph.builder import Builder
from tilewright.graph.constants import constant
from tilewright.graph.program import GraphLayout, Target
from tilewright.graph.views import View
from tilewright.hardware.host import host_cpu
from tilewright.ops.tensor import Tensor
from tilewright.runtime.arrays import HOST
from tilewright.runtime.executable import Executable, Kernels
from tilewright.runtime.launch_list import Lowering
from tilewright.runtime.machines import backend_of
from tilewright.runtime.memory import Constants, HostMemory
from tilewright.runtime.regions import Regions
from tilewright.scalar import functions
from tilewright.scalar.expr import Expr, apply
from tilewright.scalar.functions import FUNCTIONS, clamp, less, select
from tilewright.sizes import Trace

_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_USUAL = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
# Each activation, and the defaults of the alpha and the beta that it takes
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    **{name: (FUNCTIONS[name], ()) for name in ("relu", "tanh", "sigmoid", "softplus")},
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1, 0)),
    "leakyrelu": (functions.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: select(less(alpha, x), x, 0), (1,)),
    "scaledtanh": (lambda x, alpha, beta: apply("tanh", x * beta) * alpha, (1, 1)),
    "hardsigmoid": (functions.hard_sigmoid, (0.2, 0.5)),
    "elu": (lambda x, alpha: select(less(x, 0), functions.expm1(x) * alpha, x), (1,)),
    "softsign": (lambda x: x / (apply("abs", x) + 1), ()),
}
Build = Callable[..., Sequence[View]]


class _RowFunction:
    """A graph over dense matrices of some `widths`, and any number of rows."""

    def __init__(self, build: Build, dtype: DType, widths: Sequence[int], constants: Constants) -> None:
        self._build, self._dtype, self._widths, self._constants = build, dtype, widths, constants
        self._regions = Regions[Lowering](8)
        self._executables: dict[Lowering, Executable] = {}

    def _lowered(self, trace: Trace) -> Lowering:
        g, rows = Builder(), trace.symbol(0)
        layouts = (Tensor(self._dtype, (rows, width), (width, 1), self._dtype.itemsize) for width in self._widths)
        results = self._build(g, *(g.input(str(i), layout) for i, layout in enumerate(layouts)))
        outputs = {str(i): g.output(x, Tensor.dense(x.dtype, x.shape)) for i, x in enumerate(results)}
        return Lowering(GraphLayout.of(g.graph(outputs), Target(host_cpu(), backend_of(host_cpu())), {}))

    def over(self, rows: int) -> Callable[..., object]:
        """What takes the addresses of the inputs and then of the outputs."""
        region = self._regions.get((rows,), self._lowered)
        if (lowering := region.value) not in self._executables:
            self._executables[lowering] = Executable(Kernels.of(lowering, region.guards), self._constants)
        run = self._executables[lowering].at((rows,))
        arena = self._constants.memory.allocate(run.arena_bytes)
        return lambda *addresses: run((*addresses, arena.address), 0)


class Recurrence:
    """`constants` says which of the node's inputs never change."""

    def __init__(
        self,
        kind: str,
        constants: Sequence[bool],
        hidden_size: int = 0,
        direction: str = "forward",
        layout: int = 0,
        activations: Sequence[str] = (),
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        clip: float | None = None,
        input_forget: int = 0,
        linear_before_reset: int = 0,
        output_sequence: int = 0,
    ) -> None:
        self.kind, self.is_batch_first, self.clip = kind, bool(layout), clip
        self.couples_gates, self.resets_last = bool(input_forget), bool(linear_before_reset)
        self.steps = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[direction]
        self._keeps_weights = all(constants[position] for position in (1, 2, 3, 7) if position < len(constants))
        self._functions: list[tuple[_RowFunction, _RowFunction]] = []
        self.activations, given = [], (iter(activation_alpha), iter(activation_beta))
        for name in [name.lower() for name in activations] or _USUAL[kind] * len(self.steps):
            if name not in _ACTIVATIONS:
                raise unknown("activation", name, _ACTIVATIONS)
            function, defaults = _ACTIVATIONS[name]
            self.activations.append(partial(self._activated, function, [*map(next, given, defaults)]))

    def _activated(
        self, function: Callable[..., Expr], parameters: Sequence[float], x: Expr, clips: bool = True
    ) -> Expr:
        return function(clamp(x, -self.clip, self.clip) if self.clip and clips else x, *parameters)

    def _lstm(
        self, own: Sequence[Any], r: View, peepholes: NDArray[Any] | None, g: Builder, *given: View
    ) -> list[View]:
        (gate, candidate, output), (projected, h, c) = own, given
        gates = g.map(Expr.__add__, g.matmul(h, r.swap()), projected)
        i, o, f, new = (gates.slice(1, at * h.shape[1], (at + 1) * h.shape[1]) for at in range(4))

        def peeping(x: View, position: int, cell: View) -> View:
            if peepholes is None:
                return x
            return g.map(lambda x, p, cell: x + p * cell, x, constant(peepholes.reshape(3, -1)[position]), cell)

        def next_cell(i: Expr, f: Expr, new: Expr, c: Expr) -> Expr:
            kept: Expr = apply("sub", 1, gate(i)) if self.couples_gates else gate(f)
            return kept * c + apply("mul", gate(i), candidate(new))

        c = g.map(next_cell, peeping(i, 0, c), peeping(f, 2, c), new, c)
        return [g.map(lambda o, c: gate(o) * output(c, clips=False), peeping(o, 1, c), c), c]

    def _gru(self, own: Sequence[Any], r: View, inner_bias: NDArray[Any], g: Builder, *given: View) -> list[View]:
        (gate, candidate), (projected, h), width = own, given, r.shape[1]
        sums = g.matmul(h, (r if self.resets_last else r.slice(0, 0, 2 * width)).swap())
        (z, reset, new), (own_z, own_reset, inner) = (
            [x.slice(1, at * width, (at + 1) * width) for at in range(3)] for x in (projected, sums)
        )
        z, reset = (g.map(lambda x, y: gate(x + y), *pair) for pair in ((z, own_z), (reset, own_reset)))
        if self.resets_last:
            inner = g.map(lambda reset, x, bias: reset * (x + bias), reset, inner, constant(inner_bias))
        else:
            inner = g.matmul(g.map(Expr.__mul__, reset, h), r.slice(0, 2 * width, None).swap())
        return [g.map(lambda z, new, inner, h: apply("sub", 1, z) * candidate(new + inner) + z * h, z, new, inner, h)]

    def _rnn(self, own: Sequence[Any], r: View, _: None, g: Builder, projected: View, h: View) -> list[View]:
        return [g.map(lambda x, y: own[0](x + y), g.matmul(h, r.swap()), projected)]

    def _compiled(
        self, side: int, w: Any, r: Any, b: Any, peepholes: Any, dtype: DType, constants: Constants
    ) -> tuple[_RowFunction, _RowFunction]:
        (gates, features), width, count = w.shape[1:], r.shape[2], len(_USUAL[self.kind])
        w, r, b = (x[side].astype(dtype.numpy) for x in (w, r, np.zeros((2, 2 * gates)) if b is None else b))
        bias, extra = b[:gates] + b[gates:], None if peepholes is None else peepholes[side].astype(dtype.numpy)
        if self.kind == "GRU" and self.resets_last:
            bias[2 * width :], extra = b[2 * width : gates], b[-width:]

        def project(g: Builder, x: View) -> list[View]:
            return [g.map(Expr.__add__, g.matmul(x, weights.swap()), constant(bias))]

        weights, own = constant(w), self.activations[side * count : (side + 1) * count]
        step = partial(getattr(self, f"_{self.kind.lower()}"), own, constant(r), extra)
        widths = [gates, *[width] * (2 if self.kind == "LSTM" else 1)]
        return _RowFunction(project, dtype, [features], constants), _RowFunction(step, dtype, widths, constants)

    def __call__(self, x: Any, w: Any, r: Any, *optional: Any) -> list[NDArray[Any]]:
        b, lengths, h, c, peepholes = (*optional, *[None] * 5)[:5]
        dtype, sides, width = DType.f64 if x.dtype == np.float64 else DType.f32, len(self.steps), r.shape[-1]
        firsts = [h, c] if self.kind == "LSTM" else [h]
        if self.is_batch_first:
            x, *firsts = (each if each is None else each.swapaxes(0, 1) for each in (x, *firsts))
        (count, batch, features), gates = x.shape, _GATES[self.kind] * width
        wanted = [(sides, gates, features), (sides, gates, width), (sides, 2 * gates), (batch,), (sides, 3 * width)]
        pairs = zip((w, r, b, lengths, peepholes, *firsts), [*wanted, *[(sides, batch, width)] * 2], strict=False)
        for given, shape in pairs:
            if given is not None and given.shape != shape:
                raise InputError(f"an input has shape {given.shape}, where the others call for {shape}")
        if not (functions := self._functions):
            constants = Constants(HostMemory(HOST))
            functions = [self._compiled(side, w, r, b, peepholes, dtype, constants) for side in range(sides)]
            self._functions = functions if self._keeps_weights else []
        dense, y = np.ascontiguousarray(x, dtype.numpy), np.zeros((count, sides, batch, width), dtype.numpy)
        lasts = np.zeros((len(firsts), sides, batch, width), dtype.numpy)
        for last, first in zip(lasts, firsts, strict=True):
            last[...] = 0 if first is None else first
        for side, (project, step) in enumerate(functions if y.size else ()):
            projected = np.empty((count, batch, gates), dtype.numpy)
            project.over(count * batch)(dense.ctypes.data, projected.ctypes.data)
            _walk(step.over(batch), projected, range(count)[:: self.steps[side]], lengths, lasts[:, side], y[:, side])
        results = [y.transpose(2, 0, 1, 3), *lasts.swapaxes(1, 2)] if self.is_batch_first else [y, *lasts]
        return [result.astype(x.dtype, copy=False) for result in results]


class QuantizedLstm(Recurrence):
    """ONNX Runtime's DynamicQuantizeLSTM. Its weights are expanded once, and its activations stay floats."""

    def __init__(self, constants: Sequence[bool], **attributes: Any) -> None:
        super().__init__("LSTM", constants, **attributes)
        self._keeps_weights &= all(constants[8:])
        self._weights: list[NDArray[Any]] = []

    def __call__(self, x: Any, w: Any, r: Any, *optional: Any) -> list[NDArray[Any]]:
        def expanded(codes: Any, scale: Any, zero: Any) -> Any:
            scale, zero = (each.reshape(len(codes), -1, 1) for each in (scale, zero))
            return (codes.swapaxes(1, 2).astype(np.float32) - zero) * scale

        if not (self._weights and self._keeps_weights):
            self._weights = [expanded(w, *optional[5:7]), expanded(r, *optional[7:])]
        return super().__call__(x, *self._weights, *optional[:5])


def _walk(step: Callable[..., object], projected: Any, times: range, lengths: Any, states: Any, y: Any) -> None:
    """Updates the `states`. A sequence that is shorter than a step's time sits that step out."""
    turns = [np.array(state) for state in states], [np.empty_like(state) for state in states]
    addresses = [[state.ctypes.data for state in turn] for turn in turns]
    first, pitch, shortest = projected.ctypes.data, projected.strides[0], len(y) if lengths is None else lengths.min()
    for number, time in enumerate(times):
        old, new = number % 2, 1 - number % 2
        step(first + time * pitch, *addresses[old], *addresses[new])
        y[time] = turns[new][0]
        if time >= shortest:
            y[time, lengths <= time] = 0
            for before, after in zip(turns[old], turns[new], strict=True):
                after[lengths <= time] = before[lengths <= time]
    states[...] = turns[len(times) % 2]
