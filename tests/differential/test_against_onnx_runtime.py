"""Random ONNX graphs over all types, with casts, extreme values and open sizes, against ONNX Runtime."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

sys.path.insert(0, str(Path(__file__).parents[1]))
from fuzzing import Accuracy, draw, main, pick

import tilewright as tw

EXACT, UNROUNDED, CLOSE = Accuracy
FLOATS = [np.float16, np.float32, np.float32, np.float64]
DTYPES = [*FLOATS, np.int8, np.uint8, np.int32, np.int64, np.bool_]
EXTENTS = [1, 2, 3, 4, 5, 8, 10, 19, 40]
OPTIONS = onnxruntime.SessionOptions()
OPTIONS.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
OPTIONS.intra_op_num_threads, OPTIONS.log_severity_level = 1, 4


class Refused(Exception):
    """ONNX Runtime lacks an operator for some type, or the operands do not fit."""


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def model_of(nodes, inputs, outputs, constants=()):
    graph = helper.make_graph(nodes, "random", inputs, outputs, constants)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)]).SerializeToString()


def reference(model, feeds):
    try:
        return onnxruntime.InferenceSession(model, OPTIONS, providers=["CPUExecutionProvider"]).run(None, feeds)
    except Exception as error:  # its errors share no other base
        raise Refused from error


class Graph:
    """Each node runs alone in ONNX Runtime as it is added, so every value is rounded to its own type."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.rank, self.dtypes = rng.integers(1, 5), [pick(rng, DTYPES + FLOATS) for _ in range(rng.integers(1, 3))]
        self.values, self.nodes, self.constants, self.accuracies = self.feeds(), [], {}, {}
        self.inputs, self.made = list(self.values), list(self.values)
        for _ in range(40):
            if len(self.made) < len(self.inputs) + 2 + seed % 6:
                self.grow()
        self.outputs = list(dict.fromkeys([self.made[-1], pick(rng, self.made), pick(rng, self.made)]))

    def array(self, shape, dtype):
        return np.asarray(draw(self.rng, shape, dtype in FLOATS)).astype(dtype)

    def feeds(self):
        shape = [pick(self.rng, EXTENTS[: 11 - self.rank - self.rank // 2]) for _ in range(self.rank)]
        return {f"x{i}": self.array(shape, dtype) for i, dtype in enumerate(self.dtypes)}

    def constant(self, value, dtype=np.int64):
        name = f"c{len(self.constants)}"
        self.values[name] = self.constants[name] = np.asarray(value, dtype)
        return name

    @staticmethod
    def run(node, values):
        feeds = {name: values[name] for name in node.input if name}
        inputs = [helper.make_tensor_value_info(name, code(x.dtype), x.shape) for name, x in feeds.items()]
        result = reference(model_of([node], inputs, [helper.make_empty_tensor_value_info(node.output[0])]), feeds)[0]
        if not 0 < result.size < 50_000:
            raise Refused
        # ONNX Runtime's Where loses the sign of a zero.
        values[node.output[0]] = np.where(*map(values.get, node.input)) if node.op_type == "Where" else result

    def node(self, op, *inputs, **attributes):
        node = helper.make_node(op, inputs, [f"v{len(self.nodes)}"], **attributes)
        self.run(node, self.values)
        self.nodes.append(node)
        return node.output[0]

    def grow(self):
        kind = pick(self.rng, [self.arithmetic, self.step, self.move, self.move, self.inexact, self.shaped])
        worst = UNROUNDED if kind in (self.step, self.move) else EXACT
        usable = [name for name in self.made if self.accuracies.get(name, EXACT) <= worst]
        a, count = pick(self.rng, usable[-2:]), len(self.nodes)
        x = self.values[a]
        b = pick(self.rng, [name for name in usable if self.values[name].dtype == x.dtype])
        if self.rng.random() < 0.4:
            b = self.constant(self.array(pick(self.rng, [(), (), x.shape[-1:]]), x.dtype), x.dtype)
        try:
            result = pick(self.rng, kind(a, b, x, int(self.rng.integers(max(x.ndim, 1)))))()
        except (Refused, IndexError):
            del self.nodes[count:]
            return
        if kind == self.inexact:
            self.accuracies[result] = CLOSE
        elif kind == self.move:
            self.accuracies[result] = max(self.accuracies.get(name, EXACT) for name in (a, b))
        elif kind != self.step and self.values[result].dtype == np.float16:
            self.accuracies[result] = UNROUNDED
        self.made.append(result)

    def clipped(self, a, low, high):
        """With no NaN either."""
        dtype = self.values[a].dtype
        if dtype in FLOATS:
            a = self.node("Where", self.node("IsNaN", a), self.constant(1, dtype), a)
        return self.node(
            "Clip", a, self.constant(max(low, 0) if dtype == np.uint8 else low, dtype), self.constant(high, dtype)
        )

    def arithmetic(self, a, b, x, axis):
        node, is_real = self.node, x.dtype in FLOATS

        def unsigned_zero(name):
            return node("Add", name, self.constant(0, x.dtype))

        def divisor():
            return b if is_real else self.clipped(b, 2, 100)

        def sign():
            """ONNX Runtime's sign of NaN is NaN, as in the standard, but 0 in f16."""
            return node("Sign", self.clipped(a, -99, 99) if x.dtype == np.float16 else a)

        reals = [lambda: unsigned_zero(pick(self.rng, [lambda: node("Relu", a), sign])())]
        integers = [
            lambda: node("Mod", a, divisor()),
            lambda: node(pick(self.rng, ["BitwiseAnd", "BitwiseXor"]), a, b),
            lambda: node("CumSum", a, self.constant(axis), exclusive=axis % 2, reverse=int(self.rng.integers(2))),
            lambda: node("ReduceSum", self.clipped(a, -100, 100), self.constant([axis])),
            lambda: node("Pow", self.clipped(a, -5, 5), self.clipped(b, 0, 11)),
        ]
        return [
            *[lambda: node(pick(self.rng, ["Add", "Sub", "Mul"]), a, b)] * 3,
            lambda: node("Div", a, divisor()),
            lambda: unsigned_zero(node(pick(self.rng, ["Max", "Min"]), a, b)),
            lambda: unsigned_zero(node("ReduceMax", self.clipped(a, -100, 100), self.constant([axis]))),
            *(reals if is_real else integers),
        ]

    def step(self, a, b, x, axis):
        node, rng = self.node, self.rng
        return [
            lambda: node(pick(rng, ["Equal", "Less", "GreaterOrEqual", "And", "Xor"]), a, b),
            lambda: node("Greater", node("Add", node("Mul", a, b), a), b),
            lambda: node(pick(rng, ["Floor", "Ceil", "Round", "IsNaN", "IsInf", "Not"]), a),
            lambda: node("Cast", a, to=code(pick(rng, [*FLOATS, np.bool_] if x.dtype in FLOATS else DTYPES))),
            lambda: node("Cast", node("Cast", a, to=code(pick(rng, FLOATS))), to=code(pick(rng, FLOATS))),
            lambda: node("Cast", self.clipped(a, 0, 100), to=code(pick(rng, DTYPES))),
            lambda: node(
                pick(rng, ["ArgMax", "ArgMin"]), self.clipped(a, -99, 99), axis=axis, select_last_index=axis % 2
            ),
        ]

    def move(self, a, b, x, axis):
        node, rng, constant = self.node, self.rng, self.constant
        scales = [1, 1, *(pick(rng, [0.6, 0.7, 0.8, 1, 1.5, 2, 2.3]) for _ in range(2))][-max(x.ndim, 1) :]
        nearest = {
            "coordinate_transformation_mode": pick(rng, ["asymmetric", "half_pixel", "align_corners"]),
            "nearest_mode": pick(rng, ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
        }
        bounds = [
            constant([pick(rng, each)]) for each in ([0, 1, -1, -2], [-1, 2, 2**62, -(2**62)], [axis], [1, 2, -1])
        ]
        return [
            lambda: node("Transpose", a, perm=rng.permutation(x.ndim).tolist()) if x.ndim else node("Identity", a),
            lambda: node("Reshape", a, constant(pick(rng, [[-1], [0, -1], [-1, 2], [0, 1, -1]]))),
            lambda: node("Slice", a, *bounds),
            lambda: node("Concat", a, b, axis=axis),
            lambda: node("Unsqueeze", a, constant([axis])),
            lambda: node("Gather", a, constant(rng.integers(-1, 1, pick(rng, [(), (3,)]))), axis=axis),
            lambda: node("GatherElements", a, node("ArgMax", self.clipped(a, -9, 9), axis=axis), axis=axis),
            lambda: node("Where", node("Less", a, b), b, a),
            lambda: node("Pad", a, constant(rng.integers(0, 2, 2 * x.ndim)), mode=pick(rng, ["constant", "edge"])),
            lambda: node("Tile", a, constant(rng.integers(1, 3, x.ndim))),
            lambda: node("Trilu", a, upper=axis % 2),
            lambda: node(pick(rng, ["Neg", "Abs"]), a),
            lambda: node("Resize", a, "", constant(scales, np.float32), **nearest),
        ]

    def shaped(self, a, b, x, axis):
        """Values that come from sizes."""
        node, constant = self.node, self.constant

        def extent():
            return node("Gather", node("Shape", a), constant(axis))

        def halves():
            half = node("Unsqueeze", node("Div", node("Add", extent(), constant(1)), constant(2)), constant([0]))
            return node("Slice", a, constant([0]), half, constant([axis]))

        return [
            lambda: node("Range", constant(0), extent(), constant(pick(self.rng, [1, 2]))),
            lambda: node("Mul", a, node("Cast", extent(), to=code(x.dtype))),
            lambda: node("Expand", b, node("Shape", a)),
            lambda: node("Reshape", node("Flatten", a, axis=axis), node("Shape", a)),
            lambda: node("Sub", node("Shape", a), node("Size", b)),
            lambda: node("Where", node("Equal", extent(), constant(4)), a, b),
            lambda: node("Slice", a, constant([0]), node("Shape", b, start=-1), constant([axis])),
            halves,
        ]

    def inexact(self, a, b, x, axis):
        node, rng = self.node, self.rng
        if x.dtype not in FLOATS:
            return [lambda: node("Identity", a)]

        def tame():
            return self.clipped(a, -6, 6)

        def weights(*shape):
            return self.constant(rng.standard_normal(shape) / 4, x.dtype)

        unary = ["Exp", "Tanh", "Sigmoid", "Erf", "Sin", "Softplus", "Elu", "Celu", "HardSwish", "Gelu", "Mish", "Selu"]
        scales = self.constant([1, 1, pick(rng, [0.7, 1.5]), pick(rng, [0.8, 2])][-max(x.ndim, 1) :], np.float32)
        window = {"kernel_shape": [2] * (x.ndim - 2), "pads": [1] * 2 * (x.ndim - 2)} if x.ndim > 2 else {}
        return [
            lambda: node(pick(rng, unary), tame()),
            lambda: node(pick(rng, ["Softmax", "LogSoftmax"]), tame(), axis=axis),
            lambda: node(pick(rng, ["ReduceSum", "ReduceMean", "ReduceL2"]), tame(), self.constant([axis])),
            lambda: node("CumSum", tame(), self.constant(axis)),
            lambda: node("MatMul", tame(), weights(x.shape[-1], 5)),
            lambda: node("Gemm", tame(), weights(x.shape[-1], 3), weights(3), alpha=0.5, beta=pick(rng, [0.0, 2.0])),
            lambda: node("Conv", tame(), weights(4, x.shape[1], *[2] * (x.ndim - 2)), weights(4), **window),
            lambda: node(pick(rng, ["MaxPool", "AveragePool"]), tame(), **window),
            lambda: node("Resize", tame(), "", scales, mode=pick(rng, ["linear", "cubic"])),
        ]

    def model(self):
        shape = [f"extent{axis}" for axis in range(self.rank)]
        inputs = [helper.make_tensor_value_info(name, code(self.values[name].dtype), shape) for name in self.inputs]
        outputs = [helper.make_tensor_value_info(name, code(self.values[name].dtype), None) for name in self.outputs]
        return model_of(self.nodes, inputs, outputs, [numpy_helper.from_array(x, n) for n, x in self.constants.items()])

    def cases(self):
        """Inputs and all values: those that it grew with, and then others of new sizes that it happens to take."""
        yield self.values
        for _ in range(3):
            values = self.constants | self.feeds()
            try:
                for node in self.nodes:
                    self.run(node, values)
            except Refused:
                continue
            yield values


def check(seed, device):
    with np.errstate(all="ignore"), tempfile.TemporaryDirectory() as folder:
        graph = Graph(seed)
        (path := Path(folder) / "random.onnx").write_bytes(graph.model())
        model = tw.compile(path, machine=device)
        for values in graph.cases():
            for name, actual in model(**{name: values[name] for name in graph.inputs}).items():
                expected = values[name]
                is_close = graph.accuracies.get(name) is CLOSE and expected.dtype in FLOATS
                # Some of ONNX Runtime's f64 kernels work in f32.
                tolerance = (4e-3 if expected.itemsize == 2 else 1e-5) if is_close else 0
                nodes = [f"{node.output[0]} = {node.op_type}{list(node.input)}" for node in graph.nodes]
                note = f"{name} of {nodes}, from {[(values[x].dtype, values[x].shape) for x in graph.inputs]}"
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), note
                if is_close:
                    np.testing.assert_allclose(actual, expected, tolerance, 8 * tolerance, err_msg=note)
                else:
                    np.testing.assert_array_equal(actual, expected, err_msg=note)


@pytest.mark.parametrize("first", range(0, 80, 20))
def test_random_graphs_agree_with_onnx_runtime(device, first):
    for seed in range(first, first + 20):
        check(seed, device)


if __name__ == "__main__":
    main(check)
