"""Transposed convolutions under torch.compile, frozen, beside eager PyTorch with cuDNN's benchmark mode on.

python benchmarks/kernels/transposed.py
"""

from functools import partial
from typing import Any

import torch
from racing import DEVICE, OURS, Case, normal, table

from tilewright.frontends.pytorch.backend import backend

DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
# Batch, side, channels in and out, the filter's side, and padding. Each doubles the image.
LAYERS = (16, 32, 256, 128, 4, 1), (8, 28, 512, 256, 2, 0), (32, 56, 128, 64, 3, 1), (64, 64, 64, 3, 4, 1)


def _images(batch: int, side: int, channels: int) -> list[Any]:
    return [normal(batch, side, side, channels, dtype=DTYPE).permute(0, 3, 1, 2)]


def case(batch: int, side: int, inputs: int, outputs: int, taps: int, padding: int) -> Case:
    layer = torch.nn.ConvTranspose2d(inputs, outputs, taps, 2, padding, device=DEVICE, dtype=DTYPE)
    layer = layer.to(memory_format=torch.channels_last)
    ours = torch.compile(layer, backend=backend, dynamic=False, options={"freeze": True})
    return Case(str(layer), partial(_images, batch, side, inputs), {OURS: ours, "eager PyTorch": layer})


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    with torch.no_grad():
        table({"transposed convolutions with a stride of 2": [case(*layer) for layer in LAYERS]})
