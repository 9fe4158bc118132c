"""An ONNX model run by Tilewright and by ONNX Runtime: checked first, then timed in turns."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from tilewright.api.model import Model
from tilewright.bench.contest import OURS, PAUSE_SECONDS
from tilewright.dtypes import EPSILON, FLOATS, DType, parse_dtype
from tilewright.errors import DeviceError
from tilewright.frontends.serving.ports import Declared, open_sizes
from tilewright.hardware.machine import Cpu
from tilewright.runtime.timing import host_stopwatch, interleaved_medians

PEER = "ONNX Runtime"


@dataclass(frozen=True)
class ModelOutcome:
    outputs: Mapping[str, tuple[int, ...]]
    predicted_seconds: float
    error: float | None
    seconds: Mapping[str, float]
    note: str  # why there is no peer, if there is none

    @property
    def ratio(self) -> float | None:
        return self.seconds[PEER] / self.seconds[OURS] if PEER in self.seconds else None


def random_inputs(model: Model, shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Integers are 0 or 1, which is a valid index, mask and token type in almost any model."""
    if not (declared := Declared.of(model._source.inputs, shapes) or model._declared):
        raise open_sizes(model._source.inputs)
    layouts, rng = declared.largest(), np.random.default_rng(0)
    draws = {
        name: rng.standard_normal(t.shape) if t.dtype in FLOATS else rng.integers(0, 2, t.shape)
        for name, t in layouts.items()
    }
    return {name: np.asarray(values, layouts[name].dtype.numpy) for name, values in draws.items()}


def peer_call(model: Model, inputs: Mapping[str, Any]) -> Callable[[], Any] | str:
    """Its call, or why there is none. It runs on the CPU, with as many threads as ours."""
    if not model._origin:
        return "Not checked: only an .onnx file has ONNX Runtime for a reference and a peer."
    if not find_spec("onnxruntime"):
        return "Not checked: install onnxruntime for a reference and a peer."
    runtime = import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = getattr(model._machine, "cores", 0), 4
    try:
        session = runtime.InferenceSession(str(model._origin), options, providers=["CPUExecutionProvider"])
        call = partial(session.run, None, {name: np.array(array, order="C") for name, array in inputs.items()})
        call()
    except Exception as error:  # its errors share no other base
        return f"Not checked, as ONNX Runtime refuses the model or its inputs: {error}"
    return call


def _error(ours: Any, theirs: Any) -> float:
    """Against the size of the whole output. Infinities and NaNs must match exactly."""
    ours, theirs = (np.asarray(array, np.float64) for array in (ours, theirs))
    finite = np.isfinite(theirs)
    if ours.shape != theirs.shape or not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return np.inf
    return float(np.linalg.norm(ours[finite] - theirs[finite]) / (np.linalg.norm(theirs[finite]) or 1))


def worst_error(outputs: Mapping[str, Any], expected: Sequence[Any]) -> float:
    return float(np.max([_error(*pair) for pair in zip(outputs.values(), expected, strict=True)]))


def is_quantized(model: Model) -> bool:
    """Its error is then reported and not judged: it was asked for, or comes of roundings that fell the other way."""
    return "quantize" in model._stages.overrides or bool(re.search(r"\b[iu]8×[iu]8", model.plan.explain()))


def contest(model: Model, inputs: Mapping[str, Any]) -> ModelOutcome:
    calls: dict[str, Callable[[], Any]] = {OURS: partial(model, **inputs)}
    outputs, peer, error = calls[OURS](), peer_call(model, inputs), None
    if isinstance(peer, str):
        note = peer
    else:
        note = "ONNX Runtime checked on the CPU, and was not timed. Our time includes the copies."
        error = worst_error(outputs, peer())
        types = [model._dtype, DType.f32, *(parse_dtype(array.dtype) for array in outputs.values())]
        limit = max(EPSILON[dtype] for dtype in types if dtype in EPSILON) ** 0.5  # half of the digits
        if not error <= limit and not is_quantized(model):
            raise DeviceError(f"the outputs differ from ONNX Runtime's by {error:.1e}, over the limit of {limit:.1e}")
        if isinstance(model._machine, Cpu):
            calls[PEER], note = peer, ""
    times = interleaved_medians([host_stopwatch(call, 0.2, PAUSE_SECONDS) for call in calls.values()])
    shapes = {name: array.shape for name, array in outputs.items()}
    return ModelOutcome(shapes, model.plan.predicted_seconds, error, dict(zip(calls, times, strict=True)), note)
