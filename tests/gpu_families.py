"""Runs each family of GPU kernels once, at small and ragged sizes, for `make sanitize`.

python tests/gpu_families.py [examples] [attention] [products] [convolutions] [quantized] [models] [blocks]
"""

import runpy
import sys
from pathlib import Path

import torch

import tilewright as tw
from tilewright.frontends.pytorch.backend import backend


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def pinned(call, *args, overrides, **kwargs):
    return call(*args, **kwargs, plan=tw.plan(call, args, kwargs, overrides=overrides))


def examples():
    for path in sorted(Path(__file__).parents[1].glob("examples/kernels/*.py")):
        runpy.run_path(str(path), run_name="__main__")


def attention():
    lengths, pages = torch.tensor([333, 40], device="cuda"), torch.randperm(48, device="cuda").view(2, 24).int()
    holes = (torch.arange(650, device="cuda") // 128 % 2 == 0) & (torch.rand(200, 650, device="cuda") < 0.8)
    tw.attention(normal(2, 8, 1, 128), *normal(2, 2, 2, 650, 128), lengths=lengths, mask=holes[0])
    for queries, width in (3, 72), (100, 64):
        tw.attention(normal(2, 4, queries, width), *normal(2, 48, 2, 16, width), lengths=lengths, pages=pages)
    pinned(tw.attention, normal(1, 4, 20, 64), *normal(2, 1, 2, 650, 64), mask=holes[:20], overrides={"splits": 3})
    for keys, options in (650, {"causal": True}), (650, {"mask": holes}), (333, {"mask": holes[:, :333]}):
        leaves = (normal(1, *sizes, 64).requires_grad_() for sizes in ((2, 200), (1, keys), (1, keys)))
        tw.attention(*leaves, **options).backward(normal(1, 2, 200, 64))


def products():
    a, b, tiles = normal(300, 4104), normal(200, 4104).T, {"kernel": "wgmma", "block_m": 64, "block_n": 64}
    for each in {}, {"split_k": 2}, {"shards": 3}, {"group_m": 2, "split_k": 1, "shards": 1}:
        pinned(tw.matmul, a, b, overrides=tiles | each)
    pinned(tw.matmul, normal(1200, 2048), normal(512, 2048).T, overrides=tiles | {"stream_k": 1})
    pinned(tw.matmul, a[:2], b, overrides={"kernel": "gemv"})
    tw.matmul(a[:, 1:100], b[1:100], bias=normal(200), residual=normal(300, 200), activation="gelu")
    tw.matmul(normal(100, 64, dtype=torch.float32), normal(64, 72, dtype=torch.float32))


def convolutions():
    x = normal(2, 14, 14, 64).permute(0, 3, 1, 2)
    for patches in False, True:
        pinned(tw.conv2d, x, normal(32, 64, 3, 3), padding=1, overrides={"kernel": "wgmma", "patches": patches})
    for kernel in "diagonal", "direct":
        pinned(tw.conv2d, x, normal(64, 1, 3, 3), groups=64, overrides={"kernel": kernel})


def quantized():
    a, b, out = normal(100, 512).to(torch.float8_e4m3fn), normal(256, 512).to(torch.float8_e4m3fn).T, normal(100, 256)
    tw.matmul(a, b, a_scale=torch.ones(100, 1, device="cuda"), b_scale=torch.ones((), device="cuda"), out=out)
    tw.matmul(a.view(torch.int8), b.view(torch.int8))
    tw.matmul(normal(100, 512), tw.quantize(normal(512, 256), "int4", group=128))
    tw.matmul(normal(100, 256), normal(4, 128, 256).mT, offsets=torch.tensor([10, 10, 77, 100], device="cuda").int())


class GatedLayer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.RMSNorm(512)
        sizes = (512, 8192), (512, 8192), (8192, 512)  # so wide that the gate's kernel quantises its result
        self.gate, self.up, self.down = (torch.nn.Linear(*each, bias=False) for each in sizes)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(torch.nn.functional.silu(self.gate(normed)) * self.up(normed))


def gated_experts(x, weights, offsets):
    gate, up = torch._grouped_mm(x, weights.mT, offsets).chunk(2, 1)
    return torch.nn.functional.silu(gate) * up


@torch.no_grad()
def run_frozen(layer, rows, scheme):
    options = {"freeze": True, "quantize": scheme}
    torch.compile(layer, backend=backend, options=options, dynamic=False)(normal(rows, 512))


def models():
    """Maps, reductions, gated products, `vector_product` and dropout."""
    layer = GatedLayer().to("cuda", torch.bfloat16)
    for rows, scheme in (1, None), (100, None), (1, "int4"):
        run_frozen(layer, rows, scheme)
    run_frozen(torch.nn.Sequential(layer.norm, layer.up), 100, "int8-dynamic")
    offsets = torch.tensor([10, 10, 77, 100], device="cuda").int()
    torch.compile(gated_experts, backend=backend)(normal(100, 256), normal(4, 256, 256), offsets)
    dropped = torch.compile(lambda x: layer.norm(x + torch.nn.functional.dropout(x)), backend=backend)
    dropped(normal(100, 512).requires_grad_()).sum().backward()


def blocks():
    """Scales for blocks, and the gated product that quantises its result with them."""
    a, b = (normal(rows, 512).to(torch.float8_e4m3fn) for rows in (100, 256))
    a_scale, b_scale = (torch.ones(shape, device="cuda") for shape in ((100, 4), (4, 2)))
    tw.matmul(a, b.T, a_scale=a_scale, b_scale=b_scale, out=normal(100, 256))
    for scheme in "fp8-dynamic", "int8-dynamic":
        run_frozen(GatedLayer().to("cuda", torch.bfloat16), 100, scheme)


if __name__ == "__main__":
    for family in examples, attention, products, convolutions, quantized, models, blocks:
        if family.__name__ in (sys.argv[1:] or [family.__name__]):
            family()
            torch.cuda.synchronize()
            print("ran", family.__name__)
