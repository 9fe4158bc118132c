"""One small network through both front ends. It needs the extras `onnx` and `torch`, installed with pip."""

import tempfile
from pathlib import Path

import torch
from torch import nn

import tilewright as tw

torch.manual_seed(0)
network = nn.Sequential(
    nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8192, 10)
).eval()
images = torch.randn(4, 3, 32, 32)

with torch.no_grad():
    expected = network(images)
    compiled = torch.compile(network, backend="tilewright", options={"freeze": True})
    torch.testing.assert_close(compiled(images), expected)
    print(tw.plan(network, (images,), overrides={"freeze": True}).explain())

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "network.onnx"
    torch.onnx.export(network, (images,), path, input_names=["images"], output_names=["scores"], dynamo=False)
    model = tw.compile(path, machine="cpu")
    torch.testing.assert_close(model(images=images)["scores"], expected)
    print(f"\nBoth agree with PyTorch. The ONNX file is a {model.plan.explain().splitlines()[0]}.")
