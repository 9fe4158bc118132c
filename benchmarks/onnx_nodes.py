"""Runs ONNX's own node tests, and counts those that pass, fail and are refused.

    python benchmarks/onnx_nodes.py [cpu or cuda]

The `_expanded` copies of tests are left out. Every input is given at run time, so nothing is folded away.
"""

import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import tilewright as tw


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def outcome(case, path, machine):
    if not all(value.type.HasField("tensor_type") for value in (*case.model.graph.input, *case.model.graph.output)):
        return "refused"
    onnx.save(case.model, path)
    try:
        model = tw.compile(path, machine=machine)
        for inputs, outputs in case.data_sets:
            results = model(**{port.name: as_array(x) for port, x in zip(case.model.graph.input, inputs, strict=True)})
            for actual, expected in zip(results.values(), map(as_array, outputs), strict=True):
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
                rtol = max(case.rtol, 2**-6) if actual.dtype.name == "bfloat16" else case.rtol  # as in ONNX's runner
                np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=rtol, atol=case.atol)
    except tw.InputError as error:
        is_refusal = any(words in str(error) for words in ("not supported", "must be tensors of", "unsupported type"))
        return "refused" if is_refusal else "failed"
    except AssertionError:
        return "failed"
    return "passed"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    cases = [case for case in collect_testcases(None) if "_expanded" not in case.name]
    with tempfile.TemporaryDirectory() as folder:
        outcomes = {case.name: outcome(case, Path(folder) / "case.onnx", (*sys.argv, "cpu")[1]) for case in cases}
    passed = {case.model.graph.node[-1].op_type for case in cases if outcomes[case.name] == "passed"}
    print(f"onnx {onnx.__version__}: {dict(Counter(outcomes.values()))}; {len(passed)} operators pass some")
    print("failed:", *(name for name, result in outcomes.items() if result == "failed"))
