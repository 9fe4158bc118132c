"""What PTO allows: where tiles lie, the ranges of fields, and what differs between generations."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from tilewright.dtypes import DType, parse_dtype
from tilewright.errors import InputError
from tilewright.hardware.ascend import Ascend
from tilewright.layout.formats import FRACTAL_ROWS

PIPES = ("MTE2", "MTE1", "M", "FIX", "V", "MTE3", "S")
VECTOR_CORES = 2  # beside each cube core
EVENTS = 8  # for each ordered pair of pipes
MOST_SIDE = 4095  # of a product, and of the bursts in a load
MOST_GAP = 65535  # between the rows of a load
SMALL_PRODUCT = 10  # with fewer fractals in its result, the next product may read the sums before they are written
MOST_STORED_ROWS, MOST_LOADED_ROWS = 8192, 16384

CPP_TYPES = {
    DType.f16: "half",
    DType.bf16: "bfloat16_t",
    DType.f32: "float",
    DType.i8: "int8_t",
    DType.u8: "uint8_t",
    DType.i32: "int32_t",
    DType.i64: "int64_t",
}
MULTIPLIED = (DType.f16, DType.bf16, DType.f32, DType.i8)
STORED_AS = {DType.f32: (DType.f32, DType.f16, DType.bf16), DType.i32: (DType.i32,)}

IMG2COL_RANGES = {
    "height": (1, 32767),
    "width": (1, 32767),
    "channels": (1, 65535),
    "filter": (1, 511),
    "stride": (1, 63),
    "dilation": (1, 255),
    "padding": (0, 255),
    "m": (0, 32767),
    "k": (0, 65535),
}


class OnChipBuffer(NamedTuple):
    name: str
    alignment: int  # in L0 it is a whole fractal

    def capacity(self, machine: Ascend) -> int:
        return int(getattr(machine.buffers, self.name.lower()))


BUFFERS = {
    "Mat": OnChipBuffer("L1", 32),
    "Left": OnChipBuffer("L0A", 512),
    "Right": OnChipBuffer("L0B", 512),
    "Acc": OnChipBuffer("L0C", 1024),
    "Bias": OnChipBuffer("Bias", 32),
    "Vec": OnChipBuffer("UB", 32),
}


L0 = ("Left", "Right", "Acc")


@dataclass(frozen=True)
class Generation:
    left_layout: str
    conv_loads: Mapping[str, tuple[str, ...]]  # for each layout of a ConvTile, those that TLOAD fills it from
    acc_stores: tuple[str, ...]
    img2col_types: tuple[DType, ...]
    img2col_needs_pitch: bool
    orders_vectors: bool  # otherwise a vector instruction needs a barrier after one that it depends on
    fuses_exp_difference: bool  # otherwise TROWEXPANDEXPDIF is a subtraction, a barrier and an exponential
    hands_over_on_chip: bool  # between cube and vector cores; otherwise through global memory


GENERATIONS = {
    "a2a3": Generation(
        left_layout="ZZ",
        conv_loads={layout: (layout,) for layout in ("NC1HWC0", "NDC1HWC0", "FRACTAL_Z", "FRACTAL_Z_3D")},
        acc_stores=("ND", "NZ", "NC1HWC0", "NDC1HWC0"),
        img2col_types=MULTIPLIED,
        img2col_needs_pitch=False,
        orders_vectors=False,
        fuses_exp_difference=False,
        hands_over_on_chip=False,
    ),
    "a5": Generation(
        left_layout="NZ",
        conv_loads={
            "NC1HWC0": ("NC1HWC0", "NHWC", "NCHW"),
            "FRACTAL_Z": ("FRACTAL_Z", "NCHW"),
            "NDC1HWC0": ("NCDHW",),
            "FRACTAL_Z_3D": ("NCDHW",),
        },
        acc_stores=("ND", "NZ", "NHWC", "NCHW", "NCDHW"),
        img2col_types=tuple(CPP_TYPES),
        img2col_needs_pitch=True,
        orders_vectors=True,
        fuses_exp_difference=True,
        hands_over_on_chip=True,
    ),
}


def is_small_product(rows: int, columns: int) -> bool:
    return (rows // FRACTAL_ROWS) * (columns // FRACTAL_ROWS) < SMALL_PRODUCT


def one_of(what: str, value: Any, allowed: Collection[Any], of: str) -> None:
    """`what` is the kind of value, such as "layout" or "pipe", and `of` is what it was given for."""
    if value not in list(allowed):
        raise InputError(f"illegal {what} '{value}' for {of}; use {' or '.join(map(str, allowed))}")


def element_type(name: object) -> DType:
    dtype = parse_dtype(name.removesuffix("_t") if isinstance(name, str) else name)
    one_of("dtype", dtype, CPP_TYPES, "Ascend")
    return dtype


def whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 2**63:
        raise InputError(f"{name} is {value!r}, but must be an integer of at least {least}")
    return int(value)


def check_img2col(**fields: tuple[Any, ...]) -> None:
    """Values that are known only when the program runs are left for then."""
    for name, values in fields.items():
        least, most = IMG2COL_RANGES[name]
        for value in values:
            if isinstance(value, int) and not least <= value <= most:
                raise InputError(f"img2col field out of range: {name} is {value}, and must lie in {least}..{most}")
