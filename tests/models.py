"""Small ONNX models from text, and ONNX Runtime's answers for them."""

import onnx
import onnxruntime


def save(folder, text, weights=None, opset=17, **options):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> model {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in (weights or {}).items())
    path = folder / "model.onnx"
    onnx.save(model, path, **options)
    return path


def reference(path, inputs):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, inputs)
