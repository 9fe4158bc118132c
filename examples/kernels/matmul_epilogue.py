"""A matmul with an epilogue of its own: a scale for each column, a bias, GELU, and a residual."""

import torch

from tilewright import lang as tl


@tl.kernel
def matmul(a, b, out):
    for rows, columns in tl.parallel(tl.tiles(a.shape[0]), tl.tiles(b.shape[1])):
        acc = tl.zeros((rows, columns))
        for depth in tl.tiles(a.shape[1]):
            acc += a[rows, depth] @ b[depth, columns]
        out[rows, columns] = acc


@tl.kernel
def matmul_epilogue(a, b, scale, bias, residual, out):
    for rows, columns in tl.parallel(tl.tiles(a.shape[0]), tl.tiles(b.shape[1])):
        acc = tl.zeros((rows, columns))
        for depth in tl.tiles(a.shape[1]):
            acc += a[rows, depth] @ b[depth, columns]
        out[rows, columns] = tl.gelu(acc * scale[columns] + bias[columns]) + residual[rows, columns]


if __name__ == "__main__":
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    a, b, residual = (torch.randn(shape).bfloat16() for shape in ((300, 200), (200, 520), (300, 520)))
    scale, bias, out = torch.rand(520) / 8, torch.randn(520), torch.empty(300, 520)
    product = a.float() @ b.float()

    matmul(a, b, out)
    torch.testing.assert_close(out, product, atol=1e-3, rtol=1e-4)
    matmul_epilogue(a, b, scale, bias, residual, out)
    torch.testing.assert_close(out, torch.nn.functional.gelu(product * scale + bias) + residual, atol=1e-3, rtol=1e-4)
    print("both match PyTorch")
