"""A column-parallel layer and then a row-parallel one, with DTensor.

    torchrun --standalone --nproc-per-node=2 examples/tensor_parallel.py

It takes one GPU for each process if there are enough, and otherwise the CPU.
"""

import os
import sys

import torch
from torch import distributed
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import tilewright as tw

processes = int(os.environ["WORLD_SIZE"])
device = "cuda" if torch.cuda.device_count() >= processes else "cpu"
mesh = init_device_mesh(device, (processes,))

torch.manual_seed(0)
shapes = (16, 64), (64, 256), (256,), (256, 64), (64,)
x, up, up_bias, down, down_bias = whole = [(torch.randn(shape, device=device) / 8).requires_grad_() for shape in shapes]
expected = torch.nn.functional.gelu(x @ up + up_bias) @ down + down_bias
expected.square().sum().backward()

placements = Replicate(), Shard(1), Shard(0), Shard(0), Replicate()
x, up, up_bias, down, down_bias = split = [
    distribute_tensor(t, mesh, [p]) for t, p in zip(whole, placements, strict=True)
]
hidden = tw.matmul(x, up, bias=up_bias, activation="gelu")  # each process computes its own columns
output = tw.matmul(hidden, down, bias=down_bias)  # and its part of each sum
result = output.full_tensor()  # one all-reduce
result.square().sum().backward()

torch.testing.assert_close(result, expected)
for own, reference in zip(split, whole, strict=True):
    torch.testing.assert_close(own.grad.full_tensor(), reference.grad)
# An activation needs whole sums, so here DTensor communicates first.
activated = tw.matmul(hidden, down, bias=down_bias, activation="relu")
torch.testing.assert_close(activated.full_tensor(), expected.relu())
# A convolution splits by images or by filters.
images, filters, bias = (torch.randn(shape, device=device) for shape in ((4, 3, 8, 8), (6, 3, 3, 3), (6,)))
convolved = torch.nn.functional.conv2d(images.double(), filters.double(), bias.double(), padding=1).relu().float()
for by_image, by_filter in (Shard(0), Replicate()), (Replicate(), Shard(0)):
    own_filters, own_bias = (distribute_tensor(t, mesh, [by_filter]) for t in (filters, bias))
    part = tw.conv2d(
        distribute_tensor(images, mesh, [by_image]), own_filters, bias=own_bias, padding=1, activation="relu"
    )
    torch.testing.assert_close(part.full_tensor(), convolved)
if distributed.get_rank() == 0:
    print(f"hidden {hidden.placements}, output {output.placements}: results and gradients match one {device}'s")
distributed.barrier()
distributed.destroy_process_group()
# The mesh keeps Gloo's threads alive, and one that frees a tensor while Python shuts down aborts the process.
sys.stdout.flush()
os._exit(0)
