"""The table of translations, once every file has filled in its own."""

from tilewright.frontends.onnx import attention, elementwise, fusions, layers, quantized, resize, shapes  # noqa: F401
from tilewright.frontends.onnx.context import OPERATORS as OPERATORS
