"""Sets the Tensix simulator and cost model beside published measurements.

    TILEWRIGHT_REFERENCE_DATA=DIR python benchmarks/tensix_accuracy.py [--held-out] [--rows] [--most-gflop N] [KIND...]

DIR/data/tensix-measured.csv holds the measurements, of the kinds matmul, noc, dram_bandwidth and noc_trace.
With --held-out it reads tensix-held-out.csv: matmuls with all operands in DRAM, to which no rate was fitted.
"""

import argparse
import csv
import os
import random
import re
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median, quantiles
from unittest import mock

from msgspec.structs import replace

from tilewright.backends.tensix.device import dataflow
from tilewright.backends.tensix.device.chip import Chip
from tilewright.backends.tensix.device.metalium import INTEGER
from tilewright.backends.tensix.device.noc import Rectangle, topology
from tilewright.backends.tensix.group import cost
from tilewright.cli.options import Request
from tilewright.hardware.catalog import load_machine
from tilewright.tile.routine import Writer

MACHINES = {"wormhole_b0": "n150", "blackhole": "p150"}
PLACES = {"l1_block_sharded": "l1", "dram_interleaved": "interleaved"}
L1, DRAM = 2**17, 2**21  # addresses that are free on every chip
LONG_RUN = 1e7  # nanoseconds: a row is the mean of 100 launches on end, so these load the chip for over a second
PLACEMENTS = 5  # random ones, of which the median counts


def with_their_writers(team, side, operand, traffic=cost.traffic):
    """Tenstorrent's kernel writes on NoC 0, except right of the middle column and below the first row."""
    own = traffic(team, side, operand)
    if side != "output":
        return own
    machine, links = team.machine, 0
    for core, (row, column) in zip(team.cores, team.seats, strict=True):
        noc = int(row > 0 and column > team.group.n // 2)
        links += cost._loads(machine, noc, core, tuple(bank.ports[noc] for bank in machine.dram.banks), False)
    return own._replace(link=float(links.max()))


def in_dram(row, plan):
    """As we predict it, and then with what was different about the measured run."""
    is_throttled = row["arch"] == "blackhole" and float(row["value"]) > LONG_RUN
    yield "all in DRAM", plan.predicted_seconds * 1e9
    yield "throttled" if is_throttled else "at full clock", plan.predicted_seconds * 1e9
    with mock.patch.object(cost, "traffic", with_their_writers):
        nanoseconds = cost.price(plan._schedule.blocking).seconds * 1e9
    if is_throttled:  # one share is of the host's time at the nominal clock, and the other of the chip's own cycles
        nanoseconds *= float(row["device_util_pct"]) / float(row["host_util_pct"])
    yield "their writers and clock", nanoseconds


def matmul(row, most_gflop):
    """The row fixes the grid, places, formats and fidelity. Where it gives no blocking, the planner chooses."""
    columns, rows = map(int, row["grid"].split("x"))
    m, n, k = (int(row[name]) for name in "mnk")
    overrides = {"mode": "cooperative_2d", "grid": f"{rows}x{columns}", "accumulate": "bf16", "packer_adds": True}
    for side, column in (("activation", "in0"), ("weight", "in1"), ("output", "out")):
        overrides |= {side: PLACES[row[column]], f"{side}_format": row["dtype"]}
    if row["in0_block_w"]:
        tall, wide = map(int, row["out_blocks"].split("x"))
        blocks = m // 32 // rows // tall, n // 32 // columns // wide, int(row["in0_block_w"])
        overrides |= dict(zip(("block_m", "block_n", "block_k"), blocks, strict=True))
    machine = load_machine(row["card"])
    if columns > machine.grid[1]:  # a p150 with no column harvested
        machine = replace(machine, worker_columns=(*machine.worker_columns, 15, 16), grid=(rows, columns))
    _, plan = Request(machine, "bf16", row["fidelity"]).plan(f"{m}x{n}x{k}", overrides)
    yield "cost model", plan.predicted_seconds * 1e9
    if row["in0"] == row["out"] == "dram_interleaved":
        yield from in_dram(row, plan)
    if 2 * m * n * k <= most_gflop * 1e9:
        yield "simulator", plan._schedule.simulate(None).seconds * 1e9


def cycles(machine, noc, jobs):
    """Each job is a core, and a function that writes its kernel."""
    chip = Chip(machine, with_data=False)
    for core in machine.workers:
        chip.add_core(core)
    for core, write in jobs:
        code = Writer("probe", INTEGER)
        write(code)
        code.do(dataflow.read_barrier(), dataflow.finish_writes())
        dataflow.Mover(chip.core(core), "mover", noc).start(code.routine(), {})
    return chip.engine.run()


def repeated(count, call, barriers=1):
    def write(code):
        with code.loop("batch", barriers) as batch:
            with code.loop("i", count // barriers) as i:
                code.do(call(batch * (count // barriers) + i))
            code.do(dataflow.read_barrier())

    return write


def exchange(count, nbytes, tile, address, reads):
    remote = dataflow.noc_address(*tile, address)
    return repeated(count, lambda _: dataflow.read(remote, L1, nbytes) if reads else dataflow.write(L1, remote, nbytes))


def noc_latency(row, machine):
    pattern, noc, count, nbytes = row["pattern"], int(row["noc"]), int(row["transfers"]), int(row["transfer_bytes"])
    xs, ys, here = machine.worker_columns, machine.worker_rows, machine.workers[0]
    if pattern.startswith("mcast"):
        size = int(row["cores"])
        line = machine.rectangle(*((size, 1) if "column" in pattern else (1, size)))
        start, end = Rectangle.around(line).corners(noc)
        send = dataflow.multicast(L1, dataflow.multicast_address(*start, *end, L1), nbytes, len(line) - 1)
        senders = line if "row_to_row" in pattern else line[:1]
        return cycles(machine, noc, [(core, repeated(count, lambda _: send)) for core in senders])
    peer = (xs[0] if "same axis" in row["note"] else xs[1], ys[1]), L1
    tile, address = (machine.dram.banks[0].ports[noc], DRAM) if "dram" in pattern else peer
    return cycles(machine, noc, [(here, exchange(count, nbytes, tile, address, "read" in pattern))])


def dram_bandwidth(row, machine):
    """Placements are not published. A planned one is taken as each core in its port's row, as near as can be."""
    direction, banks = re.fullmatch(r"dram_(\w+)_(\d+)_banks", row["pattern"]).groups()
    noc, cores, reads, nbytes = int(row["noc"] or 0), int(row["cores"]), direction == "read", 8192
    count = min(64, int(row["transfers"] or 1) * int(row["transfer_bytes"] or 2**20) // nbytes)
    used = [index % int(banks) for index in range(cores)]
    ports = [machine.dram.banks[bank].ports[noc] for bank in used]
    route, free, planned = topology(machine).route, list(machine.workers), []
    for port in ports:
        planned.append(min(free, key=lambda core: len(route(noc, *((port, core) if reads else (core, port))))))
        free.remove(planned[-1])
    if "random" in row["note"]:
        placements = [random.Random(seed).sample(machine.workers, cores) for seed in range(PLACEMENTS)]
    else:  # the third party's readers are taken to be the first cores
        placements = [machine.workers[:cores] if "third party" in row["note"] else planned]
    jobs = [
        exchange(count, nbytes, port, machine.dram.offset(bank) + DRAM, reads)
        for bank, port in zip(used, ports, strict=True)
    ]
    taken = median(cycles(machine, noc, zip(placement, jobs, strict=True)) for placement in placements)
    return cores * count * nbytes / taken * machine.clock_hz / 1e9


def noc_trace(row, machine):
    barriers, xs, ys = re.search(r"(\d+) barriers per core; x=([\d ]+); y=([\d ]+)", row["note"]).groups()
    count, nbytes = int(row["transfers"]), int(row["transfer_bytes"])

    def reads(first):
        return lambda i: dataflow.read(dataflow.interleaved_page(DRAM, first + i, nbytes), L1, nbytes)

    cores = [(int(x), int(y)) for y in ys.split() for x in xs.split()]
    jobs = [(core, repeated(count, reads(index * count), int(barriers))) for index, core in enumerate(cores)]
    return cycles(machine, int(row["noc"]), jobs)


def estimates(row, most_gflop):
    if row["kind"] == "matmul":
        yield from matmul(row, most_gflop)
    elif "14 GT/s" not in row["note"]:  # a faster DRAM than any built-in machine has
        probe = {"noc": noc_latency, "dram_bandwidth": dram_bandwidth, "noc_trace": noc_trace}[row["kind"]]
        yield "simulator", probe(row, load_machine(MACHINES[row["arch"]]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*")
    parser.add_argument("--rows", action="store_true", help="print every row")
    parser.add_argument("--most-gflop", type=float, default=float("inf"), help="only price larger products")
    parser.add_argument("--held-out", action="store_true")
    options = parser.parse_args()
    if "TILEWRIGHT_REFERENCE_DATA" not in os.environ:
        sys.exit("Skipped: TILEWRIGHT_REFERENCE_DATA does not name the folder of measurements.")
    errors, name = defaultdict(list), "tensix-held-out.csv" if options.held_out else "tensix-measured.csv"
    with Path(os.environ["TILEWRIGHT_REFERENCE_DATA"], "data", name).open() as lines:
        rows = [row for row in csv.DictReader(lines) if row["kind"] in (options.kinds or [row["kind"]])]
    for row in rows:
        for source, estimate in estimates(row, options.most_gflop):
            error = estimate / float(row["value"]) - 1
            for arch in (row["arch"], "all"):
                errors[row["kind"], source, arch].append(error)
            if options.rows:
                print(f"{error:+7.1%} {source:<24}", *filter(None, list(row.values())[1:21]), row["note"][:24])
    print(f"{'Rows':<50}{'count':>6}{'median':>9}{'90th':>9}{'worst':>9}{'too low':>9}")
    for key, signed in sorted(errors.items()):
        each, low = [abs(error) for error in signed], sum(error < 0 for error in signed)
        shares = median(each), quantiles(each, n=10, method="inclusive")[-1], max(each)
        print(f"{', '.join(key):<50}{len(each):>6}" + "".join(f"{share:>9.1%}" for share in shares) + f"{low:>9}")


if __name__ == "__main__":
    main()
