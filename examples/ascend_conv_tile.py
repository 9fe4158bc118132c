"""Loads a ConvTile into L1, reads it back from the simulator, and prints the kernel."""

import numpy as np

from tilewright.ascend import ConvTile, ConvTileShape, GlobalTensor, Program

p = Program(machine="ascend-a2", placement="manual")
source = p.input("x", GlobalTensor("half", (1, 1, 16, 16, 16), layout="NC1HWC0"))
tile = ConvTile("Mat", "half", 4096, "NC1HWC0", ConvTileShape(1, 1, 16, 16, 16))
p.tassign(tile, 0x0)
p.tload(tile, source)

if __name__ == "__main__":
    array = np.random.default_rng(0).standard_normal((1, 1, 16, 16, 16)).astype(np.float16)
    np.testing.assert_array_equal(p.simulate(x=array).read(tile), array)
    print(p.source())
