"""Layouts: functions from coordinates to offsets, in CuTe's notation and under its names."""

from tilewright.layout.algebra import coalesce, composition
from tilewright.layout.core import Layout, cosize, size
from tilewright.layout.swizzle import Swizzle

__all__ = ["Layout", "Swizzle", "coalesce", "composition", "cosize", "size"]
