"""Whole models from files."""

import os
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright.dtypes import WIDE_FLOATS, DType, parse_dtype
from tilewright.errors import InputError
from tilewright.ops.quantized import checked_scheme
from tilewright.runtime import container
from tilewright.runtime.machines import MachineName, find_machine

if TYPE_CHECKING:
    from tilewright.api.model import Model
    from tilewright.frontends.serving.source import Source


def is_model_path(workload: object) -> bool:
    if isinstance(workload, str):
        return workload.lower().endswith((".onnx", ".pt2", ".tw")) or container.is_container(Path(workload))
    return isinstance(workload, os.PathLike)


def require_onnx() -> None:
    if not find_spec("onnx"):
        raise InputError("ONNX models need the onnx package; install the extra with `pip install '.[onnx]'`")


def _is_instance(value: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _source(model: Any) -> "Source":
    if _is_instance(model, "torch.export", "ExportedProgram") or (
        isinstance(model, Path) and model.suffix.lower() == ".pt2"
    ):
        if not find_spec("torch"):
            raise InputError("a .pt2 file needs PyTorch; install the extra with `pip install '.[torch]'`")
        from tilewright.frontends.pytorch.exporting import read

        return read(model)
    if not (isinstance(model, Path | bytes | bytearray | memoryview) or _is_instance(model, "onnx", "ModelProto")):
        raise InputError(
            "model must be the path of an .onnx or .pt2 file, an ONNX ModelProto or its bytes, or a torch.export "
            f"program, not a {type(model).__name__}; "
            "for a PyTorch module, use torch.compile(module, backend='tilewright')"
        )
    require_onnx()
    from tilewright.frontends.onnx.served import OnnxSource

    return OnnxSource.read(model)


def compile(
    model: Any,
    *,
    machine: MachineName = None,
    dtype: Any = None,
    shapes: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    quantize: str | None = None,
) -> "Model":
    """Takes an .onnx, .pt2 or saved file, an ONNX ModelProto or its bytes, or a torch.export program.

    `result(**inputs)` gives a dict of outputs, and `result.plan` explains the run. `dtype` is the float type to compute
    in; inputs and outputs keep the types that the model declares. `shapes` gives open sizes, as in {"ids": (8, 128)}.
    With a range among them, as in (8, range(1, 513)), every kernel is built now. A call may bring any others.
    `overrides` fix choices of every matmul and convolution or, on a Tenstorrent machine, of the mapping.
    `quantize` rounds the products' weights to a format of `tilewright.quantize`. "int8-dynamic" and "fp8-dynamic" round
    each row of their inputs too.
    """
    for name, value in (("shapes", shapes), ("overrides", overrides)):
        if not isinstance(value, Mapping | None):
            raise InputError(f"{name}={value!r} must be a mapping by name")
    if quantize is not None:
        overrides = {**(overrides or {}), "quantize": checked_scheme(quantize)}
    element = None if dtype is None else parse_dtype(dtype)
    if element not in (None, *WIDE_FLOATS):
        raise InputError(f"dtype={dtype!r} must be one of {', '.join(WIDE_FLOATS)}")
    from tilewright.api.model import model_of
    from tilewright.frontends.serving.stages import Stages

    model = Path(model) if isinstance(model, str | os.PathLike) else model
    if isinstance(model, Path) and (model.suffix.lower() == ".tw" or container.is_container(model)):
        return _load(model, machine, element, shapes or {}, overrides or {})
    target, source = find_machine(machine), _source(model)
    if element and source.kind != "onnx":
        raise InputError(f"dtype={dtype!r} applies to ONNX models; convert the module with .to(dtype) before exporting")
    origin = model if source.kind == "onnx" and isinstance(model, Path) else None
    return model_of(Stages(source, target, element, overrides or {}), shapes or {}, origin)


def _load(
    path: Path, machine: MachineName, dtype: DType | None, shapes: Mapping[str, Any], overrides: Mapping[str, Any]
) -> "Model":
    opened = container.read(path)  # which is checked while the imports go on
    from tilewright.api.model import model_of
    from tilewright.frontends.serving.saving import SavedModel

    saved = SavedModel(*opened)
    if saved.kind == "onnx":
        from tilewright.frontends.onnx.served import OnnxSource

        source: Source = OnnxSource.restore(*saved.source())
    else:
        from tilewright.frontends.pytorch.exported import ExportedSource

        source = ExportedSource.restore(*saved.source())
    stages, is_built = saved.stages(source, machine, dtype, overrides)
    kept = saved.shapes if stages.machine.kind in ("cpu", "cuda") else {}  # the others take no ranges
    return model_of(stages, shapes or kept, is_built=is_built and not shapes)


def load(path: str | os.PathLike[str], *, machine: MachineName = None) -> "Model":
    """Opens a file from `Model.save`. It holds machine code, so load only one that you trust.

    By default it runs on the kind of machine that it was saved for, if one is present. Whatever the file lacks for
    that machine or for this release is compiled from its graph.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path={path!r} must be the name of a file from Model.save")
    return _load(Path(path), machine, None, {}, {})
