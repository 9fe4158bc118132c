"""The first half of a gated MLP. Both products read each tile of x once, and neither is written out."""

import torch

from tilewright import lang as tl


@tl.kernel
def gated_mlp(x, gate_weight, up_weight, out):
    """The weights are (outputs, inputs), as in torch.nn.Linear."""
    for rows, columns in tl.parallel(tl.tiles(x.shape[0]), tl.tiles(out.shape[1])):
        gate, up = tl.zeros((rows, columns)), tl.zeros((rows, columns))
        for depth in tl.tiles(x.shape[1]):
            inputs = x[rows, depth]
            gate += inputs @ gate_weight[columns, depth].T
            up += inputs @ up_weight[columns, depth].T
        out[rows, columns] = tl.silu(gate) * up


if __name__ == "__main__":
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    x = torch.randn(200, 256).bfloat16()
    gate_weight, up_weight = (torch.randn(2, 688, 256) / 16).bfloat16()
    out = x.new_empty(200, 688)

    gated_mlp(x, gate_weight, up_weight, out)
    expected = torch.nn.functional.silu(x.float() @ gate_weight.float().T) * (x.float() @ up_weight.float().T)
    torch.testing.assert_close(out, expected.bfloat16())
    print("it matches PyTorch")
