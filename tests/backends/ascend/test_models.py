import numpy as np
import pytest
import small_models
from ascend_support import build_and_run, needs_headers
from models import save
from small_models import error_of
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app


@pytest.mark.parametrize(
    ("name", "machine", "dtype", "limit"),
    [
        ("encoder", "ascend-a2", "f16", 2e-3),
        ("cnn", "ascend-a2", "f16", 2e-3),
        ("cnn", "ascend-a5", None, 1e-5),
        ("mlp", "ascend-a5", "bf16", 2e-2),
    ],
)
def test_small_models_match_onnx_runtime(tmp_path, name, machine, dtype, limit):
    path, inputs = getattr(small_models, name)(tmp_path)
    assert error_of(tw.compile(path, machine=machine, dtype=dtype)(**inputs).values(), path, inputs) < limit


def test_images_are_converted_only_on_the_way_in(tmp_path):
    text = tw.compile(small_models.cnn(tmp_path)[0], machine="ascend-a2", dtype="f16").plan.explain()
    assert text.count("to NC1HWC0") == 1 and "images stay in NC1HWC0" in text


@pytest.mark.parametrize(
    "body",
    [
        "a = Conv<group=2, pads=[3,0,0,3]>(x, grouped)  b = Conv<dilations=[2,1]>(a, w)  y = Softmax<axis=1>(b)",
        "a = Conv(x, w)  b = Concat<axis=1>(a, a)  t = Transpose<perm=[0,3,1,2]>(b)  y = MatMul(t, b2)",
        "a = Conv(x, w)  b = AveragePool<kernel_shape=[2,2], pads=[1,1,0,0]>(a)  y = ReduceProd(b, axes)",
        "t = Transpose<perm=[1,0,3,2]>(x)  s = MatMul(t, x)  i = ArgMax<axis=2>(s)  y = Cast<to=1>(i)",
    ],
)
def test_awkward_layouts(tmp_path, body):
    random = np.random.default_rng(0)
    shapes = {"grouped": (32, 16, 2, 2), "w": (32, 32, 2, 2), "b2": (4, 7)}
    weights = {name: random.integers(-2, 3, shape).astype("f") / 8 for name, shape in shapes.items()}
    path = save(
        tmp_path, f"(float[1, 32, 5, 6] x) => (float[a, b, c, d] y) {{ {body} }}", weights | {"axes": np.array([3])}, 21
    )
    inputs = {"x": random.integers(-2, 3, (1, 32, 5, 6)).astype("f")}
    assert error_of(tw.compile(path, machine="ascend-a2", dtype="f16")(**inputs).values(), path, inputs) < 3e-3


def test_a_bad_index_raises(tmp_path):
    path = save(tmp_path, "(int64[2] i) => (float[2, 8] y) { y = Gather(t, i) }", {"t": np.ones((5, 8), "f")}, 21)
    with pytest.raises(IndexError):
        tw.compile(path, machine="ascend-a2")(i=np.array([0, 5]))


@needs_headers
@pytest.mark.parametrize("name", ["encoder", "cnn"])
def test_the_emitted_program_matches_on_the_vendors_simulator(tmp_path, name):
    (path, inputs), folder = getattr(small_models, name)(tmp_path), tmp_path / "out"
    done = CliRunner().invoke(app, ["emit", str(path), "--machine", "ascend-a2", "--dtype", "f16", "-o", str(folder)])
    assert done.exit_code == 0, done.exception
    next(iter(inputs.values())).tofile(folder / "input0.bin")
    build_and_run(folder)
    (ours,) = tw.compile(path, machine="ascend-a2", dtype="f16")(**inputs).values()
    theirs = np.fromfile(folder / "output0.bin", ours.dtype).reshape(ours.shape)
    print(name, np.linalg.norm(theirs - ours) / np.linalg.norm(ours))
    assert np.linalg.norm(theirs - ours) < 1e-3 * np.linalg.norm(ours)
