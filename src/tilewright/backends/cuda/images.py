"""What the diagonal and direct kernels share: they read a convolution's images and filters where those lie."""

from dataclasses import dataclass
from typing import cast

from tilewright.backends.cuda import params
from tilewright.backends.cuda.choices import GpuChoices
from tilewright.backends.cuda.output import Output
from tilewright.backends.cuda.params import Address, Field
from tilewright.backends.cuda.schedule import GpuSchedule
from tilewright.ops.conv import Conv
from tilewright.planning.schedule import require


@dataclass(frozen=True)
class ImageSchedule(GpuSchedule[GpuChoices]):
    def __post_init__(self) -> None:
        require(isinstance(self.problem, Conv), f"the {self.choices.SELECTED_BY['kernel']} kernel is for convolution")

    @property
    def conv(self) -> Conv:
        return cast(Conv, self.problem)

    @property
    def output(self) -> Output:
        return Output.of(self.conv, by_group=False)

    def tensor_fields(self) -> dict[str, Field]:
        conv = self.conv
        return self.output.fields() | {
            "x": params.pointer(Address(0)),
            "w": params.pointer(Address(1)),
            "x_strides": params.array(list(map(params.int64, conv.a.strides))),
            "w_strides": params.array(list(map(params.int64, conv.b.strides))),
            "height": params.int32(conv.a.shape[2]),
            "width": params.int32(conv.a.shape[3]),
            "padding": params.array([params.int32(conv.vertical.before), params.int32(conv.horizontal.before)]),
        }
