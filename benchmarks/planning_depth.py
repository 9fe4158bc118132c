"""How the time to plan an ONNX model grows with its depth. No kernel is compiled."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import tilewright as tw
from tilewright.runtime.timing import host_stopwatch, interleaved_medians

LAYER = """
    q{i} = MatMul(x{i}, w)  k{i} = MatMul(x{i}, w)  t{i} = Transpose(k{i})  s{i} = MatMul(q{i}, t{i})
    m{i} = Add(s{i}, mask)  p{i} = Softmax(m{i})  a{i} = MatMul(p{i}, x{i})  r{i} = Add(a{i}, x{i})
    n{i} = LayerNormalization(r{i}, v, v)  h{i} = Gemm(n{i}, w, v)  g{i} = Gelu(h{i})  x{next} = Add(g{i}, n{i})
"""


def save(folder, layers):
    body = "".join(LAYER.format(i=i, next=i + 1) for i in range(layers))
    ports = f"(float[128,64] x0, float[128] mask) => (float[128,64] x{layers})"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> deep {ports} {{ {body} }}')
    for name, shape in {"w": (64, 64), "v": (64,)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, np.float32), name))
    onnx.save(model, path := Path(folder) / f"{layers}.onnx")
    return path


with tempfile.TemporaryDirectory() as folder:
    plans = [partial(tw.plan, save(folder, layers), machine="cpu") for layers in (24, 240)]
    shallow, deep = interleaved_medians([host_stopwatch(plan) for plan in plans], rounds=5)
print(f"Planning 240 transformer layers takes {deep:.2f} s, which is {deep / shallow:.1f}× the time for 24.")
