"""Small models, ONNX Runtime's answers for them, and a way to run a bare graph."""

import numpy as np
import onnx
import onnxruntime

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
