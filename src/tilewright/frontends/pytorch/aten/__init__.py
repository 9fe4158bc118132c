"""The ATen operators that become our own nodes. Importing their families fills the table."""

from tilewright.frontends.pytorch.aten import elementwise, layers, quantized, shapes  # noqa: F401
