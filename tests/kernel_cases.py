"""The language's examples on small ragged arrays, for the simulated machines."""

import runpy
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np

import tilewright as tw
from tilewright import lang as tl

EXAMPLES = Path(__file__).parents[1] / "examples/kernels"


@cache
def _example(file, name):
    return runpy.run_path(str(EXAMPLES / f"{file}.py"))[name]


def _arrays(*shapes, dtype=ml_dtypes.bfloat16, scale=1):
    random = np.random.default_rng(len(shapes))
    return [(scale * random.standard_normal(shape)).astype(dtype) for shape in shapes]


def _blank(*shape, dtype=np.float32):
    return np.full(shape, 7, dtype)


def _attention(call, *sinks):
    q, k, v = _arrays((1, 2, 70, 32), (1, 1, 70, 32), (1, 1, 70, 32))
    return call, [q, k, v, *sinks, _blank(*q.shape, dtype=q.dtype), 0.2]


@tl.kernel
def attention_sinks(q, k, v, sinks, out, scale):
    _example("attention_sinks", "attention_sinks").__wrapped__(q, k, v, sinks, out, scale, window=20)


@tl.kernel
def assorted(table, ids, x, offsets, out):
    """What the examples lack: a gather, a transpose, a sum down columns, narrow integers, and more functions."""
    for rows in tl.parallel(tl.tiles(ids.shape[0])):
        found = table[ids[rows]]
        shifted = tl.where(found > 0, tl.floor(found * 4), tl.tanh(found)) + offsets[rows]
        out[rows] = shifted * x[:, rows].T + tl.sin(table[:].sum(0, keepdims=True))


CASES = {
    "causal_attention": lambda: _attention(_example("causal_attention", "causal_attention")),
    "attention_sinks": lambda: _attention(attention_sinks, *_arrays(2, dtype=np.float32)),
    "matmul_epilogue": lambda: (
        _example("matmul_epilogue", "matmul_epilogue"),
        [
            *_arrays((50, 72), (72, 40), scale=0.3),
            *_arrays(40, 40, dtype=np.float32),
            *_arrays((50, 40)),
            _blank(50, 40),
        ],
    ),
    "gated_mlp": lambda: (
        _example("gated_mlp", "gated_mlp"),
        [*_arrays((40, 64), (70, 64), (70, 64), scale=0.3), _blank(40, 70)],
    ),
    "rms_norm": lambda: (_example("rms_norm", "rms_norm"), [*_arrays((37, 100), 100), _blank(37, 100), 1e-6]),
    "cross_entropy": lambda: (
        _example("cross_entropy", "cross_entropy"),
        [*_arrays((20, 48), (150, 48), scale=0.4), np.arange(0, 140, 7), _blank(20)],
    ),
    "assorted": lambda: (
        assorted,
        [
            *_arrays((9, 24)),
            np.arange(35) % 11 - 1,
            *_arrays((24, 35)),
            (np.arange(35 * 24) % 7 - 3).astype("i1").reshape(35, 24),
            _blank(35, 24),
        ],
    ),
}


def agree(name, results, tolerance=None):
    """`results` are a case's arguments after a run. Errors are relative to each array's largest element."""
    call, expected = CASES[name]()
    call(*expected, machine="python")
    tolerance = tolerance or (1e-2 if "attention" in name else 1e-5)
    for found, wanted in zip(results, expected, strict=False):
        if isinstance(wanted, np.ndarray):
            wanted = wanted.astype(float)
            np.testing.assert_allclose(found.astype(float), wanted, 0, tolerance * np.abs(wanted).max(), err_msg=name)


ATTENTIONS = {
    "window": (40, {"causal": True, "window": (20, 0), "softcap": 5.0}),
    "masked": (40, {"mask": np.arange(40 * 50).reshape(40, 50) % 3 > 0}),
    "paged": (1, {"lengths": np.array([33, 70], "i4"), "pages": np.array([[1, 0], [0, 1]], "i4")}),
}


def check_attention(kind, machine, tolerance):
    queries, options = ATTENTIONS[kind]
    arrays = _arrays((2, 2, queries, 32), (2, 1, 50, 32), (2, 1, 50, 32))
    ours, expected = (tw.attention(*arrays, **options, machine=each).astype(float) for each in (machine, "cpu"))
    np.testing.assert_allclose(ours, expected, 0, tolerance)
