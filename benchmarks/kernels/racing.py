"""Times contenders on one case: on a GPU in CUDA graphs, in turns, by the median, on operands that overflow L2."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch

from tilewright.bench.markdown import heading, mean_and_lowest, row
from tilewright.runtime.timing import Stopwatch, host_stopwatch, interleaved_medians

OURS = "Tilewright"
DEVICE = os.environ.get("DEVICE", "cuda" if Path("/dev/nvidiactl").exists() else "cpu")  # asking CUDA would forbid fork
_ROTATED_BYTES, _GRAPH_SECONDS = 150e6, 2e-3


class Case(NamedTuple):
    """Each contender takes the operands and returns the result. The ratio is over the fastest of the others."""

    name: str
    operands: Callable[[], Sequence[Any]]
    contenders: Mapping[str, Callable[..., Any]]
    least_bytes: int = 0  # that a contender reads, if those are not the operands'
    tolerance: float = 2e-2


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


_jobs: list[tuple[Case, str]] = []


def _run_once(job: int) -> None:
    case, name = _jobs[job]
    with suppress(Exception):  # the race reports it
        case.contenders[name](*case.operands())


def compile_ahead(cases: Sequence[Case], compiles: Callable[[str], bool] = OURS.__eq__) -> None:
    """Fills the caches on disk from all cores. It must come before this process touches the GPU."""
    _jobs[:] = [(case, name) for case in cases for name in case.contenders if compiles(name)]
    if DEVICE == "cuda":
        with multiprocessing.get_context("fork").Pool(min(os.cpu_count() or 1, 12)) as pool:
            pool.map(_run_once, range(len(_jobs)), chunksize=1)


def _graph_stopwatch(call: Callable[..., Any], sets: Sequence[Sequence[Any]], calls: int) -> Stopwatch:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        call(*sets[0])
        stream.synchronize()
        graph.capture_begin()
        for number in range(calls):
            call(*sets[number % len(sets)])
        graph.capture_end()

    def measure() -> float:
        start, end = torch.cuda.Event(True), torch.cuda.Event(True)
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e-3 / calls

    return measure


def _flat(result: Any) -> torch.Tensor:
    return torch.cat([each.float().flatten() for each in (result if isinstance(result, tuple) else [result])])


def race(case: Case, rounds: int = 7) -> dict[str, float]:
    """A peer that cannot run is left out, with a line that says why. One that disagrees with ours is an error."""
    sets, contenders = [case.operands()], {}
    ours = _flat(case.contenders[OURS](*sets[0]))
    for name, call in case.contenders.items():
        try:
            difference = float((_flat(call(*sets[0])) - ours).norm() / ours.norm())
        except Exception as error:
            print(f"  ({name} cannot run: {str(error).strip().splitlines()[0][:120]})", file=sys.stderr)
            continue
        assert difference < case.tolerance, f"{name} and ours differ by {difference:.1e} on {case.name}"
        contenders[name] = call
    if DEVICE == "cpu":
        stopwatches = [host_stopwatch(partial(call, *sets[0]), pause=0.1) for call in contenders.values()]
    else:
        nbytes = case.least_bytes or sum(each.nbytes for each in sets[0] if isinstance(each, torch.Tensor))
        sets += [case.operands() for _ in range(min(int(_ROTATED_BYTES // nbytes), 47) or 1)]
        torch.cuda.synchronize()
        calls = max(len(sets), min(96, int(_GRAPH_SECONDS / _graph_stopwatch(contenders[OURS], sets, 2)())))
        stopwatches = [_graph_stopwatch(call, sets, calls) for call in contenders.values()]
    return dict(zip(contenders, interleaved_medians(stopwatches, rounds), strict=True))


def table(families: Mapping[str, Sequence[Case]]) -> dict[str, float]:
    """Prints a row for each family, and its cases on stderr. Returns their means."""
    means = {}
    if families:
        heading("Cases", "The fastest peer", "Rows", "Mean", "Lowest row", words=2)
    for title, cases in families.items():
        ratios, peers = [], set()
        for case in cases:
            seconds = race(case)
            ours = seconds.pop(OURS)
            peer = min(seconds, key=seconds.__getitem__)
            ratios.append(seconds[peer] / ours)
            peers.add(peer.partition(" (")[0])  # without its configuration
            print(f"  {case.name:44}{ours * 1e6:9.1f} µs {ratios[-1]:5.2f}× {peer}", file=sys.stderr)
        row(title, " or ".join(sorted(peers)), len(ratios), *mean_and_lowest(ratios))
        means[title] = geometric_mean(ratios)
    return means
