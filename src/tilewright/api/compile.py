"""Whole models from files."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright.dtypes import FLOATS, parse_dtype
from tilewright.errors import InputError
from tilewright.runtime.machines import MachineName, find_machine

if TYPE_CHECKING:
    from tilewright.api.model import Model


def is_model_path(workload: object) -> bool:
    return isinstance(workload, os.PathLike) or (isinstance(workload, str) and workload.lower().endswith(".onnx"))


def require_onnx() -> None:
    if not find_spec("onnx"):
        raise InputError("ONNX models need the onnx package; install the extra with `pip install '.[onnx]'`")


def compile(
    model: str | os.PathLike[str],
    *,
    machine: MachineName = None,
    dtype: Any = None,
    shapes: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> "Model":
    """Loads an ONNX file. `result(**inputs)` gives a dict of outputs, and `result.plan` explains the run.

    `dtype` is the float type to compute in; inputs and outputs keep the types that the file declares. `shapes`
    fixes open sizes for `plan`, as in {"input_ids": (8, 128)}; a call may bring any others. `overrides` fix
    choices of every matmul and convolution or, on a Tenstorrent machine, of the mapping.
    """
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"model must be the path of an .onnx file, not a {type(model).__name__}; "
            "for a PyTorch module, use torch.compile(module, backend='tilewright')"
        )
    for name, value in (("shapes", shapes), ("overrides", overrides)):
        if not isinstance(value, Mapping | None):
            raise InputError(f"{name}={value!r} must be a mapping by name")
    element = None if dtype is None else parse_dtype(dtype)
    if element not in (None, *FLOATS):
        raise InputError(f"dtype={dtype!r} must be one of {', '.join(FLOATS)}")
    require_onnx()
    from tilewright.api.model import Model

    return Model(Path(model), find_machine(machine), element, shapes or {}, overrides or {})
