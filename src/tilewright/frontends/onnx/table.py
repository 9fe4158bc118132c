"""The table of translations, once every file has filled in its own."""

from tilewright.frontends.onnx import (  # noqa: F401
    attention,
    elementwise,
    fusions,
    layers,
    quantized,
    quantized_fusions,
    resize,
    sampling,
    shapes,
)
from tilewright.frontends.onnx.context import OPERATORS as OPERATORS
