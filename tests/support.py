"""Arrays with awkward strides inside guarded memory, and float64 references that share no code with the product."""

import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import ml_dtypes
import msgspec
import numpy as np
import torch
from torch.nn import functional

import tilewright as tw
from tilewright.hardware.catalog import machine_file
from tilewright.hardware.host import host_cpu

DTYPES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32, "f64": np.float64}
TORCH_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32, "f64": torch.float64}
EPSILONS = {"bf16": 2.0**-7, "f16": 2.0**-10, "f32": 2.0**-23, "f64": 2.0**-52}
FP8_SUMS = 2**8  # how much more than f32 a GPU errs on fp8, whose tensor cores keep about 14 bits within a block
ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
STORAGES = ("dense", "transposed", "padded", "padded transposed", "offset", "strided", "reversed")
_GUARD = 256


class Guarded:
    """`array` lies in memory that is otherwise NaN, so a stray read shows in a result and a stray write here.

    It is a NumPy array on the CPU and a PyTorch tensor on a GPU. With no `rng` it is NaN too.
    """

    def __init__(self, shape, dtype, storage="dense", device="cpu", rng=None, scale=1.0, order=None):
        order = list(order or range(len(shape)))
        if "transposed" in storage:
            order[-2:] = order[-2:][::-1]
        strides, span = [0] * len(shape), 1 + (storage == "strided")
        for axis in reversed(order):
            strides[axis] = span
            span *= max(shape[axis], 1)
            span += -span % 8 + 8 if "padded" in storage else 0
        self.start = _GUARD + (storage == "offset")
        if storage == "reversed" and device == "cpu" and shape:  # PyTorch has no negative strides
            self.start += strides[0] * max(shape[0] - 1, 0)
            strides[0] *= -1
        self.shape, self.strides = tuple(shape), strides
        self.memory = np.full(span + 2 * _GUARD, np.nan, DTYPES[dtype])
        self.array = self._view(self.memory)
        if rng:
            self.array[...] = rng.standard_normal(shape) * scale
        self.values = self.array.astype(np.float64)
        if device != "cpu":
            self.memory = torch.from_numpy(self.memory.view(np.uint8)).to(device).view(TORCH_DTYPES[dtype])
            self.array = self.memory.as_strided(self.shape, strides, self.start)

    def _view(self, memory):
        return np.lib.stride_tricks.as_strided(
            memory[self.start :], self.shape, [s * memory.itemsize for s in self.strides]
        )

    def assert_guards_intact(self):
        memory = to_float64(self.memory).copy()
        self._view(memory)[...] = np.nan
        assert np.isnan(memory).all(), "something was written outside the array"


def to_float64(array):
    return array.detach().double().cpu().numpy() if torch.is_tensor(array) else np.asarray(array).astype(np.float64)


def activate(values, activation):
    return ACTIVATIONS[activation](torch.from_numpy(np.array(values))).numpy()


def assert_close(actual, expected, out_dtype, magnitude, summed_in="f32"):
    """Element by element: one rounding of the result, and a few of a sum whose terms add up to `magnitude`."""
    actual = to_float64(actual)
    assert actual.shape == expected.shape
    limit = EPSILONS[out_dtype] * np.abs(expected) + 16 * EPSILONS[summed_in] * (magnitude + 1)
    limit += 2.0**-24 * (out_dtype == "f16")  # its smallest subnormal
    wrong = np.argwhere(~(np.abs(actual - expected) <= limit))
    assert not len(wrong), f"{len(wrong)} of {actual.size} are wrong, from {wrong[0]} to {wrong[-1]}"


def any_candidate(rng):
    """Each method is as likely as another, however few its candidates."""

    def pick(plan):
        methods = defaultdict(list)
        for c in (each.choices for each in (plan._schedule, *plan._decision.runners_up)):
            settings = {**c.SELECTED_BY, **msgspec.structs.asdict(c)}
            cuts = [settings.get(key, 1) > 1 for key in ("split_k", "shards")]
            cuts += [settings.get(key, 0) > 0 for key in ("stream_k", "column_slots")]
            methods[type(c), *cuts, *map(settings.get, ("swap", "patches", "resident", "widen"))].append(settings)
        return rng.choice(rng.choice(list(methods.values())))

    return pick


def machine_like(tmp_path, **changes):
    path = tmp_path / "machine.toml"
    path.write_text(machine_file(msgspec.structs.replace(host_cpu(), **changes)))
    return path


def run_python(*arguments, **environment):
    """A new interpreter that imports this checkout."""
    path = os.pathsep.join([str(Path(__file__).parents[1] / "src"), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=300)


def check_matmul(
    a_shape,
    b_shape,
    *,
    device="cpu",
    dtypes=("f32", "f32", "f32"),
    storages=("dense", "transposed", "dense"),
    bias=None,
    residual=None,
    activation=None,
    alpha=1.0,
    prepack=False,
    overrides=None,
    machine=None,
):
    """`bias` is a shape and `residual` a storage."""
    rng = np.random.default_rng(0)
    a = Guarded(a_shape, dtypes[0], storages[0], device, rng)
    b = Guarded(b_shape, dtypes[1], storages[1], device, rng, scale=max(a_shape[-1], 1) ** -0.5)
    expected, magnitude = alpha * (a.values @ b.values), abs(alpha) * (np.abs(a.values) @ np.abs(b.values))
    out = Guarded(expected.shape, dtypes[2], storages[2], device)
    options = {"out": out.array, "activation": activation, "alpha": alpha, "machine": machine}
    for name, shape, storage in (("bias", bias, "dense"), ("residual", residual and expected.shape, residual)):
        if shape is not None:
            side = Guarded(shape, dtypes[2], storage, device, rng)
            options[name], expected, magnitude = side.array, expected + side.values, magnitude + np.abs(side.values)
    operands = a.array, tw.prepack(b.array, machine=machine) if prepack else b.array
    _check_call(tw.matmul, operands, options, overrides, out, expected, magnitude, dtypes)


def check_conv2d(
    x_shape,
    w_shape,
    *,
    stride=(1, 1),
    padding=(0, 0, 0, 0),
    dilation=(1, 1),
    device="cpu",
    dtypes=("f32", "f32", "f32"),
    storages=("dense", "dense", "dense"),
    channels_last=(True, True, True),
    bias=False,
    residual=False,
    activation=None,
    prepack=False,
    overrides=None,
    machine=None,
):
    """The groups follow from the shapes. `storages` and `channels_last` are of x, w and the output."""
    rng, groups = np.random.default_rng(0), x_shape[1] // w_shape[1] if w_shape[1] else 1
    orders = [(0, 2, 3, 1) if last else None for last in channels_last]
    x = Guarded(x_shape, dtypes[0], storages[0], device, rng, order=orders[0])
    w = Guarded(w_shape, dtypes[1], storages[1], device, rng, max(np.prod(w_shape[1:]), 1) ** -0.5, orders[1])

    def reference(images, filters):
        padded = functional.pad(torch.from_numpy(images.copy()), (*padding[2:], *padding[:2]))
        return functional.conv2d(padded, torch.from_numpy(filters.copy()), None, stride, 0, dilation, groups).numpy()

    expected, magnitude = reference(x.values, w.values), reference(np.abs(x.values), np.abs(w.values))
    out = Guarded(expected.shape, dtypes[2], storages[2], device, order=orders[2])
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options |= {"out": out.array, "activation": activation, "machine": machine}
    if bias:
        side = Guarded(w_shape[:1], dtypes[2], "dense", device, rng)
        options["bias"], expected, magnitude = side.array, expected + side.values[:, None, None], magnitude + 4
    if residual:
        side = Guarded(expected.shape, dtypes[2], "dense", device, rng, order=orders[0])
        options["residual"], expected, magnitude = side.array, expected + side.values, magnitude + 4
    operands = x.array, tw.prepack(w.array, groups=groups, machine=machine) if prepack else w.array
    _check_call(tw.conv2d, operands, options, overrides, out, expected, magnitude, dtypes)


def _check_call(function, operands, options, overrides, out, sums, magnitude, dtypes):
    if callable(overrides):  # it picks from the default plan's runners-up
        overrides = overrides(tw.plan(function, operands, options))
    if overrides:
        options["plan"] = tw.plan(function, operands, options, overrides=overrides)
    assert function(*operands, **options) is out.array
    summed_in = "f64" if "f64" in dtypes[:2] else "f32"
    assert_close(out.array, activate(sums, options["activation"]), dtypes[2], magnitude, summed_in)
    out.assert_guards_intact()
