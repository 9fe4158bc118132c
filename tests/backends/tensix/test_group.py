import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from tilewright import InputError, PlanError
from tilewright.backends.tensix.group.program import GroupProgram
from tilewright.errors import SimulationError
from tilewright.hardware.catalog import load_machine
from tilewright.tensix import GroupPlan, L1Map, Operand, plan_group

ROW = [(3, 2), (4, 2), (6, 2), (7, 2)]  # across Wormhole's column of DRAM


def plan(tiles=(2, 4, 8), members=ROW, mode="cooperative", **options):
    return plan_group(*tiles, members, mode=mode, **{"machine": "n150", **options})


def test_a_remainder_goes_to_the_first_members_and_the_output_is_panel_major():
    members = plan((3, 4, 10), mode="split", output=Operand.bank(3, address=0x4000)).members
    assert [(each.column_first, each.column_count) for each in members] == [(0, 3), (3, 3), (6, 2), (8, 2)]
    assert [each.output_address for each in members] == [0x4000 + first * 3 * 2048 for first in (0, 3, 6, 8)]
    assert members[0].writer["out_address"] == 2**30 + 0x4000  # an odd bank is the upper half of its channel


def test_independent_members_are_solo_and_have_outputs_of_their_own():
    members = plan((3, 4, 2), mode="independent", output=Operand.bank(0, address=0, format="fp32")).members
    assert [each.output_address for each in members] == [index * 3 * 2 * 4096 for index in range(4)]
    for each in members:
        assert (each.role, each.column_count, each.multicast) == ("solo", 2, None)
        assert "a_start_x" not in each.reader


def test_the_leader_counts_only_the_other_workers():
    members = plan(leader=2).members
    assert [each.role for each in members] == ["receiver", "receiver", "leader", "receiver"]
    assert members[2].multicast == (3, 2, 7, 2)
    assert members[2].reader["a_destinations"] == 3
    assert (members[0].reader["a_leader_x"], members[0].reader["a_leader_y"]) == (6, 2)


def test_two_dimensions_use_both_nocs_and_swap_the_corners_on_the_second():
    first = plan((2, 2, 2), [(1, 5), (2, 5), (1, 7), (2, 7)], "cooperative_2d").members[0]
    assert [first.writer[f"a_{name}"] for name in ("start_x", "end_x")] == [2, 1]
    assert [first.reader[f"b_{name}"] for name in ("start_y", "end_y", "destinations")] == [5, 7, 1]


def test_l1_holds_two_blocks_of_each_input_and_two_pages_of_output():
    group = plan((2, 12, 8), prefetch_tiles=5, machine="p150", members=[(x, 2) for x in (1, 2, 3, 4)])
    assert (group.block, group.block_depth) == ((2, 2), 4)
    assert {each.number: each.pages for each in group.buffers} == {0: 16, 1: 16, 16: 2, 24: 4}
    assert all(low.end <= high.address for low, high in pairwise(group.l1))
    assert all(each.address % 64 == 0 for each in group.buffers[:2])
    saved = json.loads(group.to_json())
    assert [each["reader"] for each in saved["members"]] == [each.reader for each in group.members]


def test_striping_and_shards():
    group = plan(mode="split", activation=Operand.striped(2, address=64), weight=Operand.sharded([2, 6, 7, 8]))
    assert [each.activation_port for each in group.members] == [(0, 5), (0, 6), (0, 7), (0, 5)]
    assert {each.reader["a_address"] for each in group.members} == {64}
    assert {each.reader["b_first_page"] for each in group.members} == {0}
    assert (group.distinct_endpoints, group.row_collisions) == (6, 0)


def test_a_collision_names_a_better_port_and_a_bare_coordinate_is_not_counted():
    group = plan(activation=Operand.bank(1), weight=Operand.bank(4))
    assert (group.distinct_endpoints, group.row_collisions) == (2, 1)
    assert "(0, 1) and (5, 1) share NoC row 1" in group.warnings[0]
    assert "port (5, 0) of bank 4" in group.warnings[0]
    bare = plan(activation=(0, 1), weight=Operand.bank(4))
    assert (bare.distinct_endpoints, bare.row_collisions) == (1, 0)
    assert (plan().distinct_endpoints, plan().row_collisions) == (2, 0)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tiles": (2, 0, 8)}, "kt=0 must be at least 1"),
        ({"members": []}, "at least one member"),
        ({"members": [(1, 1)] * 73}, "more than the 72 workers"),
        ({"members": [(1, 1), (1, 1)]}, "listed twice"),
        ({"members": [(1, 11), (2, 11)]}, "not a worker"),
        ({"leader": 4}, "outside the group"),
        ({"tiles": (2, 4, 3), "mode": "split"}, "has no columns"),
        ({"weight": Operand.sharded([0, 1])}, "shards for 2 of 4 members"),
        ({"tiles": (1, 512, 4), "prefetch_tiles": 512}, "overflow L1"),
        ({"l1": L1Map(size=110_000)}, "overflow L1"),
        ({"l1": L1Map(control=105_824)}, "overlaps"),
        ({"l1": L1Map(buffers=0x20010)}, r"buffer 0 \(activation\) .* is misaligned: it needs 32"),
        ({"weight": Operand.bank(2, address=16)}, "misaligned"),
        ({"weight": Operand.bank(2, address=2**30 - 2048)}, "overflows bank 2"),
        ({"weight": Operand.bank(2, address=0), "output": Operand.interleaved(address=4096)}, "overlaps"),
        ({"weight": Operand.bank(12)}, "does not exist"),
        ({"weight": Operand.bank(0, port=(5, 0))}, "not a port of bank 0"),
        ({"weight": (1, 1)}, "no DRAM port"),
        ({"members": ROW[:1]}, "single member"),
        ({"members": [(1, 1), (3, 1)]}, r"do not fill a rectangle.*\(2, 1\)"),
        ({"tiles": (2, 4, 9)}, "not divisible by the 4 members"),
        ({"output": Operand.block_sharded()}, "needs mode='cooperative_2d'"),
        ({"machine": "e150", "members": [(1, 1), (2, 1)], "output": Operand.bank(2, format="fp32")}, "no fp32"),
    ],
)
def test_what_would_hang_or_corrupt_is_refused(options, reason):
    with pytest.raises(PlanError, match=reason):
        plan(**options)


def test_a_split_needs_no_coordinates_and_waits_take_a_limit():
    counted = plan(members=3, mode="split")
    assert [member.core for member in counted.members] == [(1, 1), (2, 1), (3, 1)]
    assert (counted.simulate(np.ones((64, 128)), np.ones((128, 256))).output == 128).all()
    assert plan(spin_limit=5000).members[1].reader["spin_limit"] == 5000
    with pytest.raises(SimulationError, match="outlasts its spin limit"):
        plan(spin_limit=1).simulate()
    for options in ({"members": 4}, {"spin_limit": 0}, {"spin_limit": 2**32}):
        with pytest.raises((InputError, PlanError)):
            plan(**options)


def test_malformed_arguments_are_refused():
    with pytest.raises(PlanError, match="tile size"):
        Operand.bank(0, tile_bytes=0)
    with pytest.raises(PlanError, match="member 1 has no shard"):
        Operand.sharded([0, None])
    for options in ({"mode": "both"}, {"machine": "h100"}, {"members": [1, 2]}, {"tiles": (2.5, 1, 4)}):
        with pytest.raises(InputError):
            plan(**options)


@pytest.mark.parametrize("format", ["bf16", "fp32", "bfp8_b", "bfp4_b"])
def test_readers_can_clear_what_lies_past_k(format):
    group = plan((2, 4, 4), prefetch_tiles=2, activation=Operand.bank(0, format=format))
    a, b = np.random.default_rng(0).integers(1, 3, (2, 128, 128))
    cleared = GroupPlan(GroupProgram(replace(group._blocking, k_tail=19)))
    assert (cleared.simulate(a[:64], b).output == (a[:64, :115] @ b[:115]).astype(bfloat16)).all()


@st.composite
def groups(draw):
    machine = load_machine(draw(st.sampled_from(["n150", "p100", "e150"])))
    mode = draw(st.sampled_from(["independent", "split", "cooperative", "cooperative_rows", "cooperative_2d"]))
    xs, ys = (line[3:][: draw(st.integers(1, 3))] for line in (machine.worker_columns, machine.worker_rows))
    members = draw(st.permutations([(x, y) for x in xs for y in ys]))
    bank = st.integers(0, len(machine.dram.banks) - 1)

    def operand(formats, **options):
        options["format"] = draw(st.sampled_from(formats[: None if machine.matrix.fp32 else -1]))
        places = [
            Operand.bank(draw(bank), tile_bytes=4160, **options),
            Operand.striped(draw(bank), **options),
            Operand.sharded([draw(bank) for _ in members], **options),
            Operand.interleaved(**options),
            Operand.at(machine.dram.ports(draw(bank))[-1], **options),
        ]
        if mode == "cooperative_2d" and "major" not in options:
            places += [Operand.block_sharded(**options)] * 3
        return draw(st.sampled_from(places))

    inputs = ["bf16", "bfp8_b", "bfp4_b", "fp32"]
    tiles = draw(st.tuples(st.integers(1, 11), st.integers(1, 6), st.integers(1, 11)))
    try:
        return tiles, plan_group(
            *tiles,
            members,
            mode=mode,
            machine=machine.name,
            leader=draw(st.integers(0, len(members) - 1)),
            ragged=True,
            prefetch_tiles=draw(st.integers(1, 3)),
            activation=operand(inputs),
            weight=operand(inputs, major=draw(st.sampled_from("kn"))),
            output=operand(["bf16", "fp32"]),
            l1=L1Map(size=draw(st.sampled_from([190_000, 1_000_000]))),
        )
    except PlanError:
        assume(False)


@settings(max_examples=80)
@given(groups())
def test_any_legal_group_computes_the_product(case):
    (mt, kt, nt), group = case
    random = np.random.default_rng(0)
    a, b = random.integers(-1, 2, (32 * mt, 32 * kt)), random.integers(-2, 3, (32 * kt, 32 * nt))
    result = group.simulate(a, b)
    assert (result.output == a @ b).all()
    assert group.simulate().seconds == result.seconds


def test_one_bank_for_shards_and_a_vast_dimension_are_refused():
    with pytest.raises(InputError, match="an entry for each member"):
        Operand.sharded(3)
    with pytest.raises(PlanError, match="under 2⁶³"):
        plan((10**30, 4, 4))
