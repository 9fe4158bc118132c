"""Our own policies and the allocators make the choices that they are named for."""

from collections import Counter
from itertools import combinations, pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from models import save
from msgspec.structs import replace

import tilewright as tw
from tilewright.hardware.catalog import load_machine, machine_file
from tilewright.hardware.tensix import MeshRuntime
from tilewright.mesh.placer import hops
from tilewright.mesh.policies import window
from tilewright.mesh.policies.optimal import _cheapest

LAYERS = 6


@pytest.fixture
def chain(tmp_path):
    widths = [256, 1024, 128, 512, 256, 768, 256]
    weights = {f"w{i}": np.ones(shape, np.float32) for i, shape in enumerate(pairwise(widths))}
    lines = " ".join(f"[m{i}] t{i + 1} = MatMul(t{i}, w{i})" for i in range(LAYERS))
    return save(tmp_path, f"(float[96,256] t0) => (float[96,256] t{LAYERS}) {{ {lines} }}", weights)


def mapped(path, **overrides):
    return tw.plan(path, machine="n150", overrides=overrides)


def queues_with_an_epoch_each(chain, dram):
    fixed = {f"m{i}": {"grid": "1x4", "epoch_break": True} for i in range(LAYERS)}
    queues = mapped(chain, policy="window", dram=dram, **fixed)._mapping.queues
    return {tensor.name: queue for tensor, queue in queues.items() if not queue.is_on_host}


def banks(queue):
    return [place.bank for place in queue.places]


@pytest.mark.parametrize("seed", range(5))
def test_the_boundaries_are_the_cheapest_of_all(seed):
    rng, count = np.random.default_rng(seed), 8
    costs = {(start, end): rng.uniform(1, 2) * (end - start) + 1 for start, end in combinations(range(count + 1), 2)}
    candidates = {end: {} for end in range(1, count + 1)}
    for (start, end), cycles in costs.items():
        candidates[end][start] = SimpleNamespace(cycles=cycles, floor=cycles * rng.uniform(0.5, 1))
    cuts = (each for size in range(count) for each in combinations(range(1, count), size))
    plans = (list(pairwise([0, *each, count])) for each in cuts)
    assert _cheapest(candidates) == min(plans, key=lambda spans: sum(map(costs.get, spans)))


def test_optimal_charges_for_reprogramming(chain, tmp_path):
    def epochs(reprogram_cycles):
        machine = replace(load_machine("n150"), mesh=MeshRuntime(reprogram_cycles=reprogram_cycles))
        (path := tmp_path / "machine.toml").write_text(machine_file(machine))
        return len(tw.plan(chain, machine=path).epochs)

    assert epochs(10**6) == 1 < epochs(0)


def test_window_rejects_an_idle_epoch(chain, monkeypatch):
    def busy(threshold):
        monkeypatch.setattr(window, "_LEAST_UTILISATION", threshold)
        epoch = mapped(chain, policy="window", **{"m5.grid": "1x1"}).epochs[0]
        return sum(len(op.cores) * op.model.kernel_cycles for op in epoch.ops) / 64 / epoch.slowest.cycles

    first = busy(0)
    assert busy(first + 0.01) > first


def test_hops_go_one_way_round_the_torus():
    machine = load_machine("n150")
    assert [hops(machine, (1, 1), target) for target in [(3, 4), (9, 1), (2, 0), (9, 11)]] == [5, 2, 10, 4]


def test_round_robin_has_one_counter_and_takes_the_largest_first(chain):
    queues = sorted(queues_with_an_epoch_each(chain, "round_robin").values(), key=lambda queue: -queue.buffer_bytes)
    taken = [bank for queue in queues for bank in banks(queue)]
    assert taken == [turn % 12 for turn in range(len(taken))]


def test_flip_flop_writes_to_each_half_in_turn(chain):
    queues = queues_with_an_epoch_each(chain, "flip_flop")
    assert [{bank // 6 for bank in banks(queues[f"m{i}"])} for i in range(4)] == [{0}, {1}, {0}, {1}]


def test_greatest_capacity_takes_the_emptiest_bank(chain):
    """The host's window makes bank 0 the fullest."""
    queues = queues_with_an_epoch_each(chain, "greatest_capacity")
    assert [banks(queues[name]) for name in ("w0", "w4")] == [[1, 2, 3, 4], [5, 6, 7, 8]]


def test_balanced_is_nearer_than_round_robin_and_less_crowded_than_closest(chain):
    def hops_and_crowding(dram):
        queues, loads = queues_with_an_epoch_each(chain, dram).values(), Counter()
        for queue in queues:
            loads.update((use.epoch, bank) for use in queue.uses for bank in banks(queue))
        return sum(queue.total_hops for queue in queues), max(loads.values())

    balanced, blind, closest = map(hops_and_crowding, ("balanced", "round_robin", "closest"))
    assert balanced[0] < blind[0]
    assert balanced[1] < closest[1]
