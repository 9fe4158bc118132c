"""Small models, ONNX Runtime's answers for them, and a way to run a bare graph."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tilewright as tw
from tilewright.graph.program import GraphLayout, Target
from tilewright.runtime.arrays import HOST, library_of
from tilewright.runtime.executable import Executable, Kernels
from tilewright.runtime.launch_list import Lowering
from tilewright.runtime.machines import backend_of, device_of, find_machine
from tilewright.runtime.memory import Constants, GpuMemory, HostMemory
from tilewright.runtime.runners import Interface, runner

RNG = np.random.default_rng(0)
WEIGHTS = {
    name: RNG.standard_normal(shape).astype(np.float32) / 2
    for name, shape in {"table": (50, 16), "w": (16, 16)}.items()
}
ENCODER = """(int64[batch, length] ids, int64[batch, length] mask) => (float[batch, length, 16] y)
    <int64[1] zero = {0}, int64[1] two = {2}, int64[2] heads = {2, 8}, float one = {1}, float least = {-3.4028235e38}> {
    x = Gather(table, ids)  projected = MatMul(x, w)
    shape = Shape(x)  rows = Slice(shape, zero, two)
    split = Concat<axis=0>(rows, heads)  parts = Reshape(projected, split)
    q = Transpose<perm=[0,2,1,3]>(parts)  k = Transpose<perm=[0,2,3,1]>(parts)  scores = MatMul(q, k)
    wide = Unsqueeze<axes=[1,2]>(mask)  real = Cast<to=1>(wide)  hidden = Sub(one, real)  penalty = Mul(hidden, least)
    masked = Add(scores, penalty)  weights = Softmax<axis=3>(masked)  mixed = MatMul(weights, q)
    joined = Transpose<perm=[0,2,1,3]>(mixed)  y = Reshape(joined, shape)
}"""


def tokens(batch, length):
    return {"ids": RNG.integers(0, 50, (batch, length)), "mask": np.tril(np.ones((batch, length), np.int64), 2)}


def save(folder, text, weights=None, opset=17, **options):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1]> model {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in (weights or {}).items())
    path = folder / "model.onnx"
    onnx.save(model, path, **options)
    return path


def reference(path, inputs):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, inputs)


def run_graph(graph, device, arrays):
    machine = find_machine(device)
    lowering = Lowering(GraphLayout.of(graph, Target(machine, backend_of(machine)), {}))
    constants = Constants((HostMemory if device == "cpu" else GpuMemory)(device_of(machine)))
    run = Executable(Kernels.of(lowering), constants).at(())
    return runner(run, Interface.of(graph), library_of(np.ndarray), HOST)([x.ctypes.data for x in arrays])


def one_node(device, operator, inputs, outputs=1, constants=(), tolerance=1e-4, **attributes):
    """The inputs at the positions in `constants` are initializers, and one that is None is absent."""
    domain, _, kind = operator.rpartition(".")
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results = [f"y{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    feeds = {name: x for i, (name, x) in enumerate(zip(names, inputs, strict=True)) if name and i not in constants}
    ports = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
        for n, x in feeds.items()
    ]
    node = helper.make_node(kind, names, results, domain=domain, **attributes)
    weights = [numpy_helper.from_array(inputs[i], names[i]) for i in constants if i < len(names) and names[i]]
    graph = helper.make_graph(
        [node], "one", ports, [helper.make_empty_tensor_value_info(y) for y in results if y], weights
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    proto = helper.make_model(graph, ir_version=9, opset_imports=opsets)
    expected = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)
    for actual, right in zip(tw.compile(proto, machine=device).run(None, feeds), expected, strict=True):
        assert (actual.dtype, actual.shape) == (right.dtype, right.shape)
        np.testing.assert_allclose(actual, right, rtol=tolerance, atol=tolerance)
