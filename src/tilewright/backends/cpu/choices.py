"""What may be chosen for each family of the CPU's contraction kernels. Block sizes go by their names in BLIS."""

from typing import ClassVar, TypeAlias

from tilewright.hardware.machine import Count
from tilewright.planning.schedule import Choices


class GemmChoices(Choices, frozen=True):
    mr: Count
    nr: Count
    mc: Count
    nc: Count
    kc: Count
    threads: Count


class MatmulChoices(GemmChoices, frozen=True):
    SELECTED_BY: ClassVar = {"dot": False}
    swap: bool = False  # compute the transpose, so that b is the operand that is read where it lies
    pack_a: bool = False  # even if it could be read where it lies
    pack_b: bool = True
    split_k: Count = 1


class AmxMatmulChoices(MatmulChoices, frozen=True):
    SELECTED_BY: ClassVar = {"dot": False, "amx": True}


class DotChoices(Choices, frozen=True):
    SELECTED_BY: ClassVar = {"dot": True}
    mr: Count
    mc: Count
    nc: Count
    threads: Count
    swap: bool = False
    split_k: Count = 1


class StreamingChoices(Choices, frozen=True):
    """The dot kernel's counterpart for quantised weights."""

    SELECTED_BY: ClassVar = {"dot": True}
    mr: Count
    nr: Count
    mc: Count
    nc: Count
    threads: Count


class IntegerChoices(Choices, frozen=True):
    mr: Count
    nr: Count
    mc: Count
    nc: Count
    threads: Count


class AmxIntegerChoices(IntegerChoices, frozen=True):
    SELECTED_BY: ClassVar = {"amx": True}


class ExpertChoices(Choices, frozen=True):
    nc: Count
    rows: Count  # that the kernel for an expert with many is planned for
    threads: Count


class GatedChoices(Choices, frozen=True):
    mc: Count
    nc: Count
    rows: Count  # that its two kernels are planned for
    threads: Count


class BandChoices(Choices, frozen=True):
    mc: Count
    threads: Count


class ImplicitGemmChoices(GemmChoices, frozen=True):
    SELECTED_BY: ClassVar = {"winograd": False}


class AmxConvChoices(GemmChoices, frozen=True):
    SELECTED_BY: ClassVar = {"winograd": False, "amx": True}


class WinogradChoices(GemmChoices, frozen=True):
    SELECTED_BY: ClassVar = {"winograd": True}


class PlanarChoices(Choices, frozen=True):
    SELECTED_BY: ClassVar = {"pack_b": False}
    mr: Count
    mc: Count
    nc: Count
    threads: Count


class DepthwiseChoices(Choices, frozen=True):
    mr: Count
    nr: Count
    mc: Count
    threads: Count


CpuChoices: TypeAlias = GemmChoices | DotChoices | StreamingChoices | IntegerChoices | PlanarChoices | DepthwiseChoices
