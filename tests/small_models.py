"""Three small ONNX models, with random weights and inputs, for the simulated machines."""

import numpy as np
import onnxruntime
from models import save


def _weights(**shapes):
    random = np.random.default_rng(0)
    fan_in = {
        name: np.prod(shape[1:]) if len(shape) == 4 else shape[0] if len(shape) == 2 else 4
        for name, shape in shapes.items()
    }
    return {
        name: (random.standard_normal(shape) / fan_in[name] ** 0.5).astype(np.float32) for name, shape in shapes.items()
    }


def _normal(*shape):
    return np.random.default_rng(1).standard_normal(shape).astype(np.float32)


def mlp(folder):
    text = """(float[40, 96] x) => (float[40, 50] y) {
        a = Gemm(x, w1, b1)  r = Relu(a)  c = Gemm(r, w2, b2)  t = Tanh(c)  y = MatMul(t, w3) }"""
    weights = _weights(w1=(96, 128), b1=(128,), w2=(128, 64), b2=(64,), w3=(64, 50))
    return save(folder, text, weights, 21), {"x": _normal(40, 96)}


def encoder(folder, tokens=40, width=64, heads=2):
    layer = """
        q# = MatMul(x#, wq#)  k# = MatMul(x#, wk#)  v# = MatMul(x#, wv#)
        qh# = Reshape(q#, split)  kh# = Reshape(k#, split)  vh# = Reshape(v#, split)
        qt# = Transpose<perm=[1,0,2]>(qh#)  kt# = Transpose<perm=[1,2,0]>(kh#)  vt# = Transpose<perm=[1,0,2]>(vh#)
        s# = MatMul(qt#, kt#)  scaled# = Mul(s#, scale)  p# = Softmax(scaled#)  c# = MatMul(p#, vt#)
        ct# = Transpose<perm=[1,0,2]>(c#)  joined# = Reshape(ct#, join)  o# = Gemm(joined#, wo#, bo#)
        r# = Add(o#, x#)  n# = LayerNormalization(r#, g#, b#)
        h# = Gemm(n#, w1#, b1#)  a# = Gelu(h#)  f# = MatMul(a#, w2#)  t# = Add(f#, n#)
        x@ = LayerNormalization(t#, g#, b#)"""
    body = "".join(layer.replace("#", str(n)).replace("@", str(n + 1)) for n in range(2))
    shapes = dict.fromkeys(("wq", "wk", "wv", "wo"), (width, width)) | dict.fromkeys(("bo", "b", "g"), (width,))
    shapes |= {"w1": (width, 2 * width), "b1": (2 * width,), "w2": (2 * width, width)}
    weights = _weights(
        table=(4, 100 * width // 4), **{f"{name}{n}": shape for name, shape in shapes.items() for n in range(2)}
    )
    weights["table"] = weights["table"].reshape(100, width)
    weights |= {"split": np.array([tokens, heads, -1]), "join": np.array([tokens, -1]), "scale": np.float32(0.2)}
    text = f"(int64[{tokens}] ids) => (float[{tokens}, {width}] x2) {{ x0 = Gather(table, ids) {body} }}"
    return save(folder, text, weights, 21), {"ids": np.random.default_rng(1).integers(-100, 100, tokens)}


def cnn(folder, side=12):
    text = f"""(float[1, 3, {side}, {side}] x) => (float[1, 10] y) {{
        a = Conv<pads=[1,1,1,1]>(x, w1, b1)  r = Relu(a)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
        c = Conv<pads=[1,1,1,1]>(p, w2, b2)  s = Sigmoid(c)  d = Conv(s, w3)  e = Add(d, p)  f = Relu(e)
        g = GlobalAveragePool(f)  h = Flatten(g)  y = Gemm(h, w4, b4) }}"""
    weights = _weights(
        w1=(32, 3, 3, 3), b1=(32,), w2=(32, 32, 3, 3), b2=(32,), w3=(32, 32, 1, 1), w4=(32, 10), b4=(10,)
    )
    return save(folder, text, weights, 21), {"x": _normal(1, 3, side, side)}


def error_of(outputs, path, inputs):
    """Against ONNX Runtime, relative to the size of the whole."""
    expected = onnxruntime.InferenceSession(path).run(None, inputs)
    return max(
        np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for ours, theirs in zip(outputs, expected, strict=True)
    )
