"""Tilewright: a tile compiler for matmul, convolution and the models made of them."""

from tilewright.api.attention import attention
from tilewright.api.compile import compile, load
from tilewright.api.conv2d import conv2d
from tilewright.api.matmul import matmul
from tilewright.api.padding import advise_padding, pad_rows
from tilewright.api.plan import Plan
from tilewright.api.planning import plan
from tilewright.api.prepack import prepack
from tilewright.api.quantize import quantize
from tilewright.errors import DeviceError, Error, InputError, PlanError, SimulationError

__all__ = [
    "DeviceError",
    "Error",
    "InputError",
    "Plan",
    "PlanError",
    "SimulationError",
    "advise_padding",
    "attention",
    "compile",
    "conv2d",
    "load",
    "matmul",
    "pad_rows",
    "plan",
    "prepack",
    "quantize",
]
