"""What releases have promised. `python tests/compatibility/test_promises.py` adds what is new to surface.json."""

import dataclasses
import inspect
import json
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import typer

import tilewright as tw
from tilewright import lang as tl
from tilewright.api.model import Argument, Model
from tilewright.api.profile import Layer, Profile
from tilewright.backends.ascend.language.planner import AscendTileChoices
from tilewright.backends.cpu.tiles.planner import CpuTileChoices
from tilewright.backends.cuda.flash_decode import DecodeChoices
from tilewright.backends.cuda.tiles.choices import GpuTileChoices
from tilewright.backends.tensix.language.planner import TensixTileChoices
from tilewright.cli import app
from tilewright.cli.options import read_overrides
from tilewright.frontends.eager.packed import Quantized
from tilewright.mesh.options import Options
from tilewright.tile.lang.values import TensorRef, TileRange, TileValue

FOLDER = Path(__file__).parent
MODULES = ["tilewright", "tilewright.lang", "tilewright.layout", "tilewright.tensix", "tilewright.ascend"]
MADE_BY_US = ("Plan", "GroupPlan")  # their constructors are not public
# What calls return and kernels see. Only the members that the docs name are public.
RETURNED = {
    "a model": (Model, "__call__ run get_inputs get_outputs plan profile save"),
    "a model's input": (Argument, "name shape type"),
    "a profile": (Profile, "to_json"),
    "a profile's layer": (Layer, "name description measured_seconds predicted_seconds"),
    "quantised weights": (Quantized, "shape dequantize"),
    "a kernel": (type(tl.kernel(lambda: None)), "__call__"),
    "a kernel's tensor": (TensorRef, "shape ndim dtype"),
    "a range": (TileRange, "start stop size index"),
    "a tile": (TileValue, "T astype sum max min"),
}
OTHER_CHOICES = {
    "a kernel on cpu": CpuTileChoices,
    "a kernel on cuda": GpuTileChoices,
    "a kernel on tensix": TensixTileChoices,
    "a kernel on ascend": AscendTileChoices,
    "flash_decode": DecodeChoices,
}


def parameters(value):
    """Those that may be given by position carry it, and required ones a mark."""
    if getattr(value, "__name__", None) in MADE_BY_US:
        return []
    if not (inspect.isfunction(value) or (inspect.isclass(value) and not issubclass(value, Exception))):
        return []
    return [
        f"{position}:" * (each.kind != each.KEYWORD_ONLY) + name + "!" * (each.default is each.empty)
        for position, (name, each) in enumerate(inspect.signature(value).parameters.items())
    ]


def surface():
    found = {}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            found[f"{module.__name__}.{name}"] = parameters(value := getattr(module, name))
            members = vars(value).items() if inspect.isclass(value) else ()
            found |= {
                f"{module.__name__}.{name}.{key}": parameters(getattr(value, key))
                for key, _ in members
                if key[0] != "_"
            }
    for title, (kind, names) in RETURNED.items():
        fields = getattr(kind, "__dataclass_fields__", ())
        found |= {f"{title}: {key}": [] if key in fields else parameters(getattr(kind, key)) for key in names.split()}
    for name, command in typer.main.get_command(app).commands.items():
        found[f"tilewright {name}"] = [flag for option in command.params for flag in option.opts if flag[0] == "-"]
    for kind in "cpu", "cuda", "tensix", "ascend":
        found[f"overrides on {kind}"] = list(
            import_module(f"tilewright.backends.{kind}.backend").CHOICES.__struct_fields__
        )
    found |= {f"overrides of {title}": list(choices.__struct_fields__) for title, choices in OTHER_CHOICES.items()}
    found["overrides of a model on the mesh"] = [each.name for each in dataclasses.fields(Options)]
    return found


def test_the_public_surface_is_the_recorded_one():
    assert surface() == json.loads((FOLDER / "surface.json").read_text())


@pytest.mark.parametrize("path", sorted(FOLDER.glob("v1/*.plan.json")), ids=lambda path: path.name)
def test_a_version_1_plan_opens_whole(path):
    saved, plan = json.loads(path.read_text()), tw.Plan.from_json(path.read_text())
    again = json.loads(plan.to_json())
    assert all(saved[part].items() <= again[part].items() for part in ("problem", "machine", "choices"))
    assert plan.source()


@tl.kernel
def scaled_matmul(a, b, out, scale):
    for rows, columns in tl.parallel(tl.tiles(a.shape[0]), tl.tiles(b.shape[1])):
        acc = tl.zeros((rows, columns))
        for depth in tl.tiles(a.shape[1]):
            acc += a[rows, depth] @ b[depth, columns]
        out[rows, columns] = tl.relu(acc) * scale


@pytest.mark.parametrize("name", ["cpu", "ascend", "tensix"])
def test_a_version_1_plan_of_a_kernel_runs(name):
    plan, machine = tw.Plan.from_json((FOLDER / f"v1/{name}-kernel.plan.json").read_text()), f"v1/{name}.machine.toml"
    a, out = np.ones((64, 64), np.float16), np.zeros((64, 64), np.float16)
    scaled_matmul(a, a, out, 0.5, plan=plan, machine=FOLDER / machine)
    assert (out == 32).all()


@pytest.mark.parametrize("name", ["encoder", "exported", "quantized"])
def test_a_version_1_model_gives_its_recorded_answer(name):
    """From ONNX, from torch.export, and from ONNX with `quantize`."""
    model, recorded = tw.load(FOLDER / f"v1/{name}.tw", machine="cpu"), np.load(FOLDER / f"v1/{name}.npz")
    for key, values in model(**{port.name: recorded[port.name] for port in model.get_inputs()}).items():
        np.testing.assert_allclose(values, recorded[key], rtol=1e-4, atol=1e-5)


def test_a_version_1_model_on_the_mesh_keeps_its_machine_and_overrides():
    model, recorded = tw.load(FOLDER / "v1/mesh.tw"), np.load(FOLDER / "v1/mesh.npz")
    assert all(words in model.plan.explain() for words in ("on n150", "nlp", "bfp8_b", "microbatch of 4", "1×2 at"))
    np.testing.assert_allclose(model(x=recorded["x"])["y"], recorded["y"], atol=0.05)


def test_a_version_1_plan_runs():
    plan, a = tw.Plan.from_json((FOLDER / "v1/cpu.plan.json").read_text()), np.ones((64, 64), np.float32)
    assert (tw.matmul(a, a.T, plan=plan, machine=FOLDER / "v1/cpu.machine.toml") == 64).all()


@pytest.mark.parametrize("path", sorted(FOLDER.glob("v1/*.machine.toml")), ids=lambda path: path.name)
def test_a_version_1_machine_file_opens(path):
    assert set(tw.advise_padding("2048x1280x5120", machine=path).pad_bytes) == {"a", "b"}


def test_a_version_1_override_file_opens():
    plan = tw.plan("4096x4096x4096", machine="h100", overrides=read_overrides(FOLDER / "v1/overrides.toml", None))
    assert "block_m=128 block_n=256 block_k=64 stages=4 slots=2 group_m=2" in plan.explain()


if __name__ == "__main__":
    recorded, present = json.loads((FOLDER / "surface.json").read_text()), surface()
    broken = [name for name, items in recorded.items() if name not in present or not set(items) <= set(present[name])]
    broken += [
        name for name in recorded for item in present.get(name, ()) if "!" in item and item not in recorded[name]
    ]
    assert not broken, f"these would break users' programs: {broken}"
    lines = [f"  {json.dumps(name)}: {json.dumps(items)}" for name, items in sorted(present.items())]
    (FOLDER / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
