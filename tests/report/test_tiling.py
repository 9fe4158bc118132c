import re
from itertools import product

import pytest

import tilewright as tw
from tilewright.backends.cuda.rasterisation import TileGrid
from tilewright.report.figures import decision_figures
from tilewright.tile.trace import Trace

CONV = "conv:n=1,c=64,h=28,w=28,k=64,r=3,s=3,padding=1"


def figures(workload, machine, **overrides):
    return {
        each.title: each for each in decision_figures(tw.plan(workload, machine=machine, overrides=overrides)._decision)
    }


@pytest.mark.parametrize("machine", ["cpu", "h100", "a100", "n150", "ascend-a2"])
@pytest.mark.parametrize("workload", ["3000x2500x512", "40x9000x256"])
def test_no_worker_has_two_tiles_in_one_wave(workload, machine):
    found = tw.plan(workload, machine=machine)._decision.schedule.assignment
    if found is None:
        pytest.skip("this kernel states no order")
    takers = [found.taker(i, j) for i, j in product(range(len(found.tops)), range(len(found.lefts)))]
    assert len(set(takers)) == len(takers) and (0, 0) in takers


def test_the_gpus_tiles_snake_through_bands():
    found = TileGrid(1, 5, 3, 64, 64).assignment("SM", (320, 192), in_flight=4, workers=99)
    order = [[found.taker(i, j)[0] for j in range(3)] for i in range(5)]
    assert order == [[0, 3, 6], [1, 4, 7], [2, 5, 8], [13, 11, 9], [14, 12, 10]]


def test_the_cores_drawn_on_ascend_store_as_many_tiles_in_the_simulator():
    schedule = tw.plan(
        "320x96x64", machine="ascend-a2", overrides={"block_m": 64, "block_n": 32, "cores": 4}
    )._decision.schedule
    drawn = [schedule.assignment.taker(i, j)[0] for i, j in product(range(5), range(3))]
    stores = []

    class Stores(Trace):
        def add(self, place, unit, activity, start, end):
            stores.extend([int(place.split()[1])] * (activity == "TSTORE"))

    schedule.simulate(None, trace=Stores(1.0))
    assert sorted(stores) == sorted(drawn)


def test_a_halo_is_a_ring_of_pixels():
    caption = figures(CONV, "h100", patches=True, block_m=64)["Halo"].caption
    assert re.findall(r"\d+", caption)[:2] == ["64", "100"] and "36%" in caption


def test_a_chip_has_a_rectangle_for_each_sender():
    chip = figures("1024x1024x1024", "n150", mode="cooperative_2d", grid="2x4")["Chip"]
    assert sum(box.is_outline for box in chip.boxes) == 2 + 4
    assert {"sends a", "sends b", "sends both", "port in use"} <= set(chip.legend)


def test_the_page_explains_choices_and_does_not_repeat_its_charts():
    page = tw.plan("1024x1024x1024", machine="h100")._page()
    assert 'data-detail="pingpong=' in page and "take tiles in turn" in page
    assert "Limits, each alone" not in page and "Runners-up" not in page
