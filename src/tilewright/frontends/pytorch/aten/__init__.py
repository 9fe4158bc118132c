"""The ATen operators that become our own nodes. Importing the three families fills the table."""

from tilewright.frontends.pytorch.aten import elementwise, layers, shapes  # noqa: F401
