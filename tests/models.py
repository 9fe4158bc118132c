"""Small ONNX models from text, and ONNX Runtime's answers for them."""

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


def save(folder, text, weights=None, opset=17, **options):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> model {text}')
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
    run = Executable(Kernels(lowering.launches, machine, lowering.variant), constants).at(())
    return runner(run, Interface.of(graph), library_of(np.ndarray), HOST)([x.ctypes.data for x in arrays])
