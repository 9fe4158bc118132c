"""What the file of a Tenstorrent chip holds. Coordinates are (x, y) on NoC 0."""

from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta
from msgspec.structs import force_setattr, replace

from tilewright.hardware.machine import Count, Machine, Rate, Record

Coordinate: TypeAlias = tuple[int, int]
Cycles = Annotated[float, Meta(ge=0, le=1e9)]
Side = Annotated[int, Meta(gt=0, le=32)]


class Noc(Record, frozen=True):
    width: Side
    height: Side
    bytes_per_cycle: Rate  # the payload that one link sustains
    hop_cycles: Cycles
    issue_cycles: Cycles  # what one call costs its processor
    round_trip_cycles: Cycles  # entering and leaving the network both ways, and noticing the answer
    multicast_cycles: Cycles  # reserving the tree
    alignment: Count


class Bank(Record, frozen=True):
    """The banks of one channel lie one after another in it. `ports` are the firmware's, for NoC 0 and NoC 1."""

    channel: int
    ports: tuple[Coordinate, Coordinate]


class Dram(Record, frozen=True):
    channels: tuple[tuple[Coordinate, ...], ...]  # the ports of each, which all reach the same bytes
    banks: Annotated[tuple[Bank, ...], Meta(min_length=1)]
    bank_bytes: Count
    first_address: int
    read_alignment: Count
    latency_cycles: Cycles

    def offset(self, bank: int) -> int:
        """Where a bank starts, as its ports see it."""
        return self.bank_bytes * sum(other.channel == self.banks[bank].channel for other in self.banks[:bank])

    def ports(self, bank: int) -> tuple[Coordinate, ...]:
        """The firmware's choice comes first."""
        own = self.banks[bank]
        return tuple(dict.fromkeys([own.ports[0], *self.channels[own.channel]]))

    def banks_at(self, port: Coordinate) -> list[int]:
        return [index for index, bank in enumerate(self.banks) if port in self.channels[bank.channel]]


class MatrixUnit(Record, frozen=True):
    phase_cycles: Rate  # for one fidelity phase of one tile product, as sustained
    subblock_cycles: Cycles  # handing DEST from math to the packer
    unpack_bytes_per_cycle: Rate
    pack_bytes_per_cycle: Rate
    function_cycles: Cycles  # an activation function over one tile
    dest_tiles: Annotated[int, Meta(gt=0, le=1024)]  # of 16-bit values, in the half of DEST that math holds
    fp32: bool


_OF_ARCHITECTURE: Any = None  # until the machine fills it in from the table below
_WORMHOLE = {"hugepages": 4, "inputs_on_host": True, "port_bytes_per_cycle": 20.4, "ideal_phase_cycles": 16.0}
_RUNTIMES = {
    "grayskull": {"hugepages": 1, "inputs_on_host": False, "port_bytes_per_cycle": 11.0, "ideal_phase_cycles": 32.0},
    "wormhole": _WORMHOLE,
    "blackhole": _WORMHOLE,  # TT-BUDA has no figures for it
}


class MeshRuntime(Record, frozen=True):
    """What a pipeline of operators runs on. The defaults are those of TT-BUDA."""

    l1_reserved_bytes: Count = 209_024  # for firmware and kernels
    reprogram_cycles: Cycles = 20_000  # between epochs. Assumed: Tenstorrent publishes no figure
    host_bytes_per_cycle: Rate = 24
    hugepages: Count = _OF_ARCHITECTURE
    hugepage_bytes: Count = 1 << 30
    inputs_on_host: bool = _OF_ARCHITECTURE
    host_window: tuple[int, int] = (0x3000_0000, 0x4000_0000)  # of channel 0, kept for the host and other chips
    queue_alignment: Count = 64
    queue_buffers: Count = 39  # that one core can read
    consumers: Count = 8  # of one operator
    streams: Count = 16  # out of one core
    stream_phases: Count = 862  # at each end
    core_bytes_per_cycle: Rate = 16  # what one core can count on from another
    port_bytes_per_cycle: Rate = _OF_ARCHITECTURE  # of DRAM
    ideal_phase_cycles: Rate = _OF_ARCHITECTURE  # the rated time for one fidelity phase of one tile product


class Tensix(Machine, frozen=True, kw_only=True, tag="tensix"):
    """Harvested rows and columns are left out of `worker_columns` and `worker_rows`.

    Programs get the first `grid` of them, as rows and columns; the rest dispatch. `memory_bandwidth` is what
    all the banks sustain together. Where cores that write interleaved pages share a link, the others' bytes hold it
    longer than their own rate would, by the share `write_contention`.
    """

    architecture: Literal["grayskull", "wormhole", "blackhole"]
    worker_columns: tuple[int, ...]
    worker_rows: tuple[int, ...]
    grid: tuple[Count, Count]
    l1_bytes: Count
    l1_first_address: int  # firmware and kernel text lie below
    launch_seconds: Rate
    noc: Noc
    dram: Dram
    matrix: MatrixUnit
    write_contention: Annotated[float, Meta(ge=0, le=100)] = 0
    mesh: MeshRuntime = MeshRuntime()

    def __post_init__(self) -> None:
        left_out = {key: own for key, own in _RUNTIMES[self.architecture].items() if getattr(self.mesh, key) is None}
        force_setattr(self, "mesh", replace(self.mesh, **left_out))
        ports = [port for channel in self.dram.channels for port in channel]
        if self.grid[0] > len(self.worker_rows) or self.grid[1] > len(self.worker_columns):
            raise ValueError(f"grid {list(self.grid)} needs more worker_rows or worker_columns than there are")
        if any(list(line) != sorted(set(line)) for line in (self.worker_columns, self.worker_rows)):
            raise ValueError("worker_columns and worker_rows must each rise")
        for x, y in (*self.workers, *ports):
            if not (0 <= x < self.noc.width and 0 <= y < self.noc.height):
                raise ValueError(f"({x}, {y}) is outside the NoC of {self.noc.width} by {self.noc.height}")
        if clash := set(ports) & set(self.workers):
            raise ValueError(f"{min(clash)} is both a worker and a DRAM port")
        for bank in self.dram.banks:
            if not (
                0 <= bank.channel < len(self.dram.channels) and {*bank.ports} <= {*self.dram.channels[bank.channel]}
            ):
                raise ValueError(f"the ports {bank.ports} are not those of channel {bank.channel}")

    @property
    def workers(self) -> tuple[Coordinate, ...]:
        return self.rectangle(len(self.worker_rows), len(self.worker_columns))

    def rectangle(self, rows: int, columns: int) -> tuple[Coordinate, ...]:
        """The workers at the top left, row by row."""
        return tuple((x, y) for y in self.worker_rows[:rows] for x in self.worker_columns[:columns])

    @property
    def bank_bytes_per_cycle(self) -> float:
        return self.memory_bandwidth / len(self.dram.banks) / self.clock_hz
