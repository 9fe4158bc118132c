"""A double-buffered matmul for Ascend, with every address and flag written by hand.

While the cube multiplies one step of k, MTE1 extracts the next from L1, and MTE2 loads the one after.
"""

import numpy as np

from tilewright.ascend import GlobalTensor, MatrixTile, Program

M, N, K, STEP = 128, 256, 1024, 64

p = Program(machine="ascend-a2", placement="manual", name="matmul")
a = p.input("a", GlobalTensor("half", (M, K)))
b = p.input("b", GlobalTensor("half", (K, N), layout="DN"))
c = p.output("c", GlobalTensor("float", (M, N)))

a_l1 = p.ring(MatrixTile("Mat", "half", (M, STEP), "NZ", name="a_l1"))
b_l1 = p.ring(MatrixTile("Mat", "half", (STEP, N), "ZN", name="b_l1"))
left = p.ring(MatrixTile("Left", "half", (M, STEP)))
right = p.ring(MatrixTile("Right", "half", (STEP, N)))
acc = MatrixTile("Acc", "float", (M, N))

p.tassign(acc, 0x0)
for stage in range(2):
    p.tassign(a_l1[stage], stage * 0x4000)
    p.tassign(b_l1[stage], 0x8000 + stage * 0x8000)
    p.tassign(left[stage], stage * 0x4000)
    p.tassign(right[stage], stage * 0x8000)
    p.set_flag("MTE1", "MTE2", stage)  # both stages start free
    p.set_flag("M", "MTE1", stage)

with p.loop("i", K // STEP) as i:
    p.wait_flag("MTE1", "MTE2", i % 2)
    p.tload(a_l1[i], a.part((0, i * STEP), (M, STEP)))
    p.tload(b_l1[i], b.part((i * STEP, 0), (STEP, N)))
    p.set_flag("MTE2", "MTE1", i % 2)

    p.wait_flag("MTE2", "MTE1", i % 2)
    p.wait_flag("M", "MTE1", i % 2)
    p.tmov(left[i], a_l1[i])
    p.tmov(right[i], b_l1[i])
    p.set_flag("MTE1", "MTE2", i % 2)
    p.set_flag("MTE1", "M", i % 2)

    p.wait_flag("MTE1", "M", i % 2)
    with p.when(i < 1):
        p.tmatmul(acc, left[i], right[i])
    with p.otherwise():
        p.tmatmul_acc(acc, left[i], right[i])
    p.set_flag("M", "MTE1", i % 2)

p.set_flag("M", "FIX")
p.wait_flag("M", "FIX")
p.tstore(c, acc)
for stage in range(2):
    p.wait_flag("MTE1", "MTE2", stage)
    p.wait_flag("M", "MTE1", stage)

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-4, 5, shape).astype(np.float16) for shape in ((M, K), (K, N)))
    result = p.simulate(a=x, b=w)
    np.testing.assert_array_equal(result.outputs["c"], x.astype(float) @ w.astype(float))
    print(p.source())
    busy = ", ".join(f"{pipe} {share:.0%}" for pipe, share in result.busy.items())
    print(f"// Simulated: {result.seconds * 1e6:.1f} µs; busy: {busy}")
