import numpy as np
import pytest

from tilewright.backends.tensix.device.matrix import Arithmetic
from tilewright.backends.tensix.device.noc import topology
from tilewright.backends.tensix.formats import FORMATS, FP32, tiles_layout, tilize, untilize
from tilewright.hardware.catalog import load_machine


def test_a_tile_is_four_faces():
    matrix = np.arange(64 * 96, dtype=np.float32).reshape(64, 96)
    tiles, layout = tilize(matrix), tiles_layout(2, 3)
    assert tiles[0, 0, [0, 16, 256, 512, 768]].tolist() == [0, 96, 16, 16 * 96, 16 * 96 + 16]
    assert all(tiles.flat[layout((row, column))] == matrix[row, column] for row, column in np.ndindex(64, 96))
    assert (untilize(tiles) == matrix).all()


@pytest.mark.parametrize(
    ("name", "by_packer", "values", "expected"),
    [
        ("bfp8_b", False, [64, 2.5, -3.5, -0.25, 127.9], [64, 2, -4, 0, 127]),
        ("bfp8_b", True, [64, 2.5, -3.5, -0.25], [64, 3, -4, 0]),
        ("bfp4_b", False, [4, 2.5, -1.75, 7.9], [4, 2, -2, 7]),
        ("bfp4_b", True, [4, 2.5, -1.75], [4, 2, -1]),
    ],
)
def test_block_formats_round_to_the_largest_of_sixteen(name, by_packer, values, expected):
    format, tile = FORMATS[name], np.zeros(1024, np.float32)
    tile[: len(values)], tile[16] = values, 2.0**-20
    data = format.encode(tile, by_packer)
    decoded = format.decode(data)
    assert data.size == format.tile_bytes
    assert decoded[: len(values)].tolist() == expected
    assert decoded[16] == 2.0**-20
    assert not np.signbit(decoded[decoded == 0]).any()


def test_each_phase_adds_a_product_of_parts():
    left, right = np.float32([[1 + 2**-7]]), np.float32([[1 + 2**-5]])
    unit = load_machine("n150").matrix
    products = [Arithmetic(unit, phases, FP32).product(left, right).item() for phases in (1, 2, 3, 4)]
    assert products == np.cumsum([1, 2**-5, 2**-7, 2**-12]).tolist()


def test_the_two_nocs_run_opposite_ways_and_wrap():
    network = topology(load_machine("n150"))

    def names(*route):
        return [network.link_names[link] for link in network.route(*route)]

    assert names(0, (9, 1), (0, 2)) == ["NoC 0 x link from (9, 1)", "NoC 0 y link from (0, 1)"]
    assert names(1, (1, 0), (0, 11)) == ["NoC 1 y link from (1, 0)", "NoC 1 x link from (1, 11)"]
    assert len(names(0, (2, 1), (1, 1))) == 9
