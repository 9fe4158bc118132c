"""Printed kernels, compiled against PTO-ISA's headers and run on its CPU simulator."""

import runpy
from dataclasses import replace
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from ascend_support import needs_headers, on_their_simulator, relu_between_products

import tilewright as tw
from tilewright.ascend import ConvTile, ConvTileShape, GlobalTensor, MatrixTile, Program
from tilewright.backends.ascend.launches import Block, Launch, run_launches
from tilewright.backends.ascend.program import assemble
from tilewright.layout import to_format

BF16 = ml_dtypes.bfloat16
SMALL = {"block_m": 32, "block_n": 16, "block_k": 32, "chunk": 32, "cores": 3}

# The type, the shapes of both operands, the options, and the overrides.
PLANNED = {
    "matmul": ("f2", (70, 150), (150, 45), {"bias": True, "activation": "relu"}, SMALL),
    "matmul_int8": ("i1", (2, 33, 100), (2, 100, 20), {}, None),
    "plain": ("f2", (1, 32, 14, 14), (32, 32, 3, 3), {"padding": 1}, None),
    "ragged": ("f2", (2, 37, 9, 11), (21, 37, 3, 3), {"padding": 1, "bias": True, "activation": "relu"}, SMALL),
    "stem": (BF16, (1, 3, 30, 30), (24, 3, 7, 7), {"stride": 2, "padding": 3}, None),
    "dilated": ("f4", (1, 12, 13, 10), (18, 12, 3, 2), {"dilation": (2, 3), "padding": (2, 0, 1, 3)}, SMALL),
    "int8": ("i1", (1, 70, 8, 9), (40, 70, 3, 3), {"stride": (2, 1), "padding": 1, "bias": True}, SMALL),
    "pointwise": ("f2", (2, 80, 7, 7), (48, 80, 1, 1), {"stride": 2, "padding": 2, "out_dtype": "f16"}, None),
    "grouped": ("f2", (2, 12, 6, 6), (9, 4, 3, 3), {"groups": 3, "bias": True}, None),
    "wide": ("f2", (1, 5, 4, 75), (7, 5, 2, 5), {"padding": (1, 2)}, {**SMALL, "within_row": True, "stages": 1}),
    "a5": ("f2", (1, 20, 10, 10), (20, 20, 5, 5), {"padding": 2, "machine": "ascend-a5"}, SMALL),
}


def integers(shape, dtype):
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(dtype)


def planned(dtype, a_shape, b_shape, options, overrides):
    """A program, its inputs, and a check of its output."""
    a, b, is_conv = integers(a_shape, dtype), integers(b_shape, dtype), len(b_shape) == 4
    options = {"machine": "ascend-a2", "out_dtype": "i32" if dtype == "i1" else "f32", **options}
    x, w = torch.from_numpy(a.astype(float)), torch.from_numpy(b.astype(float))
    if is_conv:
        pads = np.atleast_1d(options.get("padding", 0))
        top, bottom, left, right = map(int, np.repeat(pads, 4 // len(pads)))
        geometry = {key: options[key] for key in ("stride", "dilation", "groups") if key in options}
        expected = torch.conv2d(torch.nn.functional.pad(x, (left, right, top, bottom)), w, **geometry).numpy()
    else:
        expected = (x @ w).numpy()
    sides = []
    if "bias" in options:
        options["bias"] = integers((b_shape[0 if is_conv else -1],), "i4" if dtype == "i1" else "f4")
        sides = [np.broadcast_to(options["bias"][:, None, None] if is_conv else options["bias"], expected.shape)]
    expected = np.maximum(expected + sum(sides), 0 if "activation" in options else -np.inf)
    schedule = tw.plan(tw.conv2d if is_conv else tw.matmul, (a, b), options, overrides=overrides)._schedule
    arrays = [a, b if is_conv else b.swapaxes(-1, -2), expected, *sides]
    arrays = [array.reshape(tensor.shape) for array, tensor in zip(arrays, schedule.problem.tensors, strict=True)]
    rows = expected.reshape(*expected.shape[:2], -1).swapaxes(1, 2) if is_conv else expected
    return schedule.program, schedule.inputs(arrays) | schedule.blocking.sizes, rows


def example():
    a, b = integers((128, 1024), "f2"), integers((1024, 256), "f2")
    program = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "ascend_matmul.py"))["p"]
    return assemble(program), {"a": a, "b": b}, a.astype(float) @ b.astype(float)


def conversion():
    """NCHW to NC1HWC0 to FRACTAL_Z. Flat tiles at the same addresses carry the data in and out."""
    filters, p = integers((16, 32, 4, 4), "f2"), Program(placement="manual", flags="auto")
    shapes = {"NCHW": filters.shape, "NC1HWC0": (16, 2, 4, 4, 16), "FRACTAL_Z": (32, 1, 16, 16)}
    tiles = [ConvTile("Vec", "half", 8192, layout, ConvTileShape(*shape)) for layout, shape in shapes.items()]
    first, last, scratch = (MatrixTile("Vec", "half", (16, 512)) for _ in range(3))
    for tile, slot in zip([*tiles, first, last, scratch], (0, 1, 2, 0, 2, 3), strict=True):
        p.tassign(tile, slot * 0x4000)
    p.tload(first, p.input("int", GlobalTensor("half", (16, 512))))
    p.ttrans(tiles[1], tiles[0], scratch)
    p.ttrans(tiles[2], tiles[1], scratch)
    p.tstore(p.output("y", GlobalTensor("half", (16, 512))), last)
    return assemble(p), {"int": filters.reshape(16, 512)}, to_format(filters, "FRACTAL_Z")


def static_convolution():
    """Static shapes, a pad value, filters in five dimensions, TMOV, and a store to NC1HWC0."""
    x, w, p = integers((1, 16, 4, 4), "f2"), integers((32, 16, 3, 3), "f2"), Program(flags="auto")
    inputs = {"x": to_format(x, "NC1HWC0"), "w": to_format(w, "FRACTAL_Z").reshape(1, 3, 3, 32, 16)}
    tiles = []
    for (name, array), layout in zip(inputs.items(), ("NC1HWC0", "FRACTAL_Z"), strict=True):
        tiles.append(ConvTile("Mat", "half", array.size, layout, ConvTileShape(*array.shape)))
        p.tload(tiles[-1], p.input(name, GlobalTensor("half", array.shape, layout=layout)))
    left, right = MatrixTile("Left", "half", (16, 144)), MatrixTile("Right", "half", (144, 32))
    p.set_window(tiles[0], 3, padding=1, pad_value=2)
    p.timg2col(left, tiles[0])
    p.tmov(right, tiles[1])
    p.tmatmul(acc := MatrixTile("Acc", "float", (16, 32)), left, right)
    p.tstore(p.output("y", GlobalTensor("half", (1, 2, 4, 4, 16), layout="NC1HWC0")), acc)
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=2)
    expected = torch.conv2d(torch.from_numpy(padded), torch.from_numpy(w.astype(float))).numpy()
    return assemble(p), inputs, to_format(expected.astype("f2"), "NC1HWC0")


def handed_over(machine, split):
    a, b = integers((64, 32), "f2"), integers((32, 32), "f2")
    expected = np.maximum(a @ b, 0) @ b
    return assemble(relu_between_products(machine, split)), {"a": a, "b": b, "scale": 0.5}, expected * 0.5


WRITTEN = {each.__name__: each for each in (example, conversion, static_convolution)}
WRITTEN |= {
    f"{machine}_{'split' if split else 'whole'}": partial(handed_over, f"ascend-{machine}", split)
    for machine in ("a2", "a5")
    for split in (True, False)
}


@pytest.fixture(scope="module")
def cases():
    return {name: planned(*case) for name, case in PLANNED.items()} | {name: make() for name, make in WRITTEN.items()}


@pytest.fixture(scope="module")
def batch(cases):
    """All the kernels as one program, since the headers take longer to compile than any of them."""
    block, launches, given, outputs = Block(), [], [], {}
    for name, (kernel, inputs, _) in cases.items():
        scalars, addresses = {each.key: inputs[each.key] for each in kernel.scalars}, []
        for argument in kernel.arguments:
            placed = block.place(argument.as_tensor(scalars))
            addresses.append(placed.address)
            given.append((placed, 99 if argument.is_output else inputs[argument.key]))
            outputs[name] = placed
        launches.append(
            Launch(replace(kernel, routine=replace(kernel.routine, name=f"case_{name}")), addresses, scalars)
        )
    memory = np.zeros(block.nbytes, np.uint8)
    for placed, values in given:
        placed.array(memory)[...] = values
    return launches, memory, outputs


@pytest.fixture(scope="module")
def ours(batch):
    run_launches(batch[0], memory := batch[1].copy())
    return memory


@pytest.fixture(scope="module")
def theirs(batch, tmp_path_factory):
    return on_their_simulator(tmp_path_factory.mktemp("pto"), *batch[:2])


@pytest.mark.parametrize("name", [*PLANNED, *WRITTEN])
@pytest.mark.parametrize("simulator", ["ours", pytest.param("theirs", marks=needs_headers)])
def test_each_simulator_is_exact(request, cases, batch, simulator, name):
    result = batch[2][name].array(request.getfixturevalue(simulator))
    np.testing.assert_array_equal(result.ravel(), cases[name][2].ravel())
