"""RMSNorm. Each row is read once, and stays in registers."""

import torch

from tilewright import lang as tl


@tl.kernel
def rms_norm(x, weight, out, epsilon):
    for rows in tl.parallel(tl.tiles(x.shape[0])):
        values = x[rows]
        mean_square = (values * values).sum(1, keepdims=True) / x.shape[1]
        out[rows] = values * tl.rsqrt(mean_square + epsilon) * weight[:]


if __name__ == "__main__":
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    x, weight = torch.randn(333, 1000).bfloat16(), torch.randn(1000).bfloat16()
    out = torch.empty_like(x)

    rms_norm(x, weight, out, 1e-6)
    torch.testing.assert_close(out, torch.rms_norm(x.float(), [1000], weight.float(), 1e-6).bfloat16())
    print("it matches PyTorch")
