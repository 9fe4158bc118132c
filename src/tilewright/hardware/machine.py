"""What a machine file holds. Sizes are in bytes, and rates are per second unless their name says cycle."""

from operator import gt
from typing import Annotated, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(gt=0)]
Rate = Annotated[float, Meta(ge=1e-12, le=1e18)]  # TOML has inf, and prices must stay finite
OLDEST_CAPABILITY = 80  # of the GPUs that our kernels run on


class Record(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, cache_hash=True):
    """A frozen value that is read from a file, where a misspelt key is an error."""


class Cache(Record, frozen=True):
    line_bytes: Count
    sets: Annotated[int, Meta(gt=0, le=2**24)]
    ways: Count

    @property
    def nbytes(self) -> int:
        return self.span_bytes * self.ways

    @property
    def span_bytes(self) -> int:
        """Addresses this far apart share a set."""
        return self.line_bytes * self.sets


class Machine(Record, frozen=True, kw_only=True, tag_field="kind"):
    version: Literal[1]
    name: str
    clock_hz: Rate
    memory_bandwidth: Rate

    @property
    def kind(self) -> str:
        """Names the back end that plans for this machine."""
        return str(self.__struct_config__.tag)


class Cpu(Machine, frozen=True, kw_only=True, tag="cpu"):
    cores: Count
    vector_bytes: Literal[16, 32, 64]
    vector_registers: Literal[16, 32]
    fma_bytes_per_cycle: Count
    core_bandwidth: Rate  # what one core can draw from memory
    call_seconds: Rate  # to get from Python into a kernel
    wake_seconds: Rate  # to hand work to another thread
    l1: Cache
    l2: Cache
    l3_bytes: int  # 0 if there is none
    l3_bandwidth: Rate  # what one core can draw from it
    bf16_pairs: bool = False  # whether AVX-512 multiplies two bf16s in a lane as fast as one fp32
    amx: bool = False  # whether it has tile registers that multiply bf16, and the system lets us use them
    vnni: bool = False  # whether one instruction multiplies four bytes in each lane, and adds them up


class AmdGpu(Machine, frozen=True, kw_only=True, tag="rocm"):
    """Described for padding advice only."""

    architecture: str
    l1: Cache
    skinny_extent: int  # padding does not pay where m or n is at most this
    cache_swizzle: bool  # whether a buffer descriptor can spread rows over the sets


class Gpu(Machine, frozen=True, kw_only=True, tag="cuda"):
    capability: Count  # 90 for compute capability 9.0
    sms: Count
    shared_bytes: Count  # the most that one block may take
    l2_bytes: Count
    l2_bandwidth: Rate
    tensor_flops_per_cycle: Count  # of one SM, for dense 16-bit inputs
    mma_sync_flops_per_cycle: Count  # the same through mma.sync, which on Hopper cannot reach the peak
    f32_flops_per_cycle: Count
    f64_flops_per_cycle: Count
    # How many clusters of 1, 2, 3... blocks run at once, at one block to an SM. A cluster cannot straddle GPCs.
    resident_clusters: tuple[Count, ...] = ()

    def __post_init__(self) -> None:
        if self.capability != 90:
            return
        most = [self.sms // size for size in range(1, max(len(self.resident_clusters), 1) + 1)]
        if not self.resident_clusters or any(map(gt, self.resident_clusters, most)):
            raise ValueError(f"capability 90 needs resident_clusters that fit in sms = {self.sms}, at most {most}")
