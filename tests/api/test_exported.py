"""Programs from torch.export."""

import numpy as np
import pytest
import torch
from support import run_python
from torch import nn
from torch.export import Dim, export

import tilewright as tw


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.layer = nn.Embedding(30, 16), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, ids, mask):
        hidden = self.layer(self.words(ids) + torch.arange(ids.shape[1])[:, None] / 9, src_key_padding_mask=mask)
        return {"hidden": hidden, "pooled": hidden.mean(1)}


def inputs(batch, length):
    return {"ids": torch.randint(30, (batch, length)), "mask": torch.arange(length).expand(batch, -1) > 2}


@pytest.fixture(scope="module")
def exported():
    module, axes = Encoder().eval(), {0: Dim.DYNAMIC, 1: Dim.DYNAMIC(max=64)}
    return module, export(module, tuple(inputs(2, 5).values()), dynamic_shapes=[axes, axes])


def test_a_program_takes_any_of_its_sizes(exported, device):
    module, program = exported
    model = tw.compile(program, machine=device)
    for given in (inputs(2, 5), inputs(3, 17), inputs(1, 4)):
        actual = model(**{name: x.to(device) for name, x in given.items()})
        torch.testing.assert_close(actual, module(**given), rtol=1e-4, atol=1e-4, check_device=False)
    with pytest.raises(tw.InputError, match="extent of 65, but was exported for at most 64"):
        model(**inputs(2, 65))
    with pytest.raises(tw.InputError, match=r"mask has shape \(2, 4\) and ids has shape \(2, 5\)"):
        model(**inputs(2, 5) | {"mask": inputs(2, 4)["mask"]})


def test_a_pt2_file_is_saved_to_run_without_pytorch(exported, tmp_path):
    (module, program), given = exported, inputs(2, 6)
    torch.export.save(program, tmp_path / "encoder.pt2")
    tw.compile(tmp_path / "encoder.pt2", machine="cpu").save(tmp_path / "encoder.tw")
    np.savez(tmp_path / "feeds.npz", **given, pooled=module(**given)["pooled"].detach())
    script = f"""
import sys, numpy as np, tilewright as tw
feeds = dict(np.load({str(tmp_path / "feeds.npz")!r}))
expected = feeds.pop("pooled")
np.testing.assert_allclose(tw.load({str(tmp_path / "encoder.tw")!r})(**feeds)["pooled"], expected, atol=1e-4)
assert "torch" not in sys.modules
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr
    (tmp_path / "encoder.pt2").write_bytes(b"PK")
    with pytest.raises(tw.InputError, match=r"encoder\.pt2 is truncated"):
        tw.compile(tmp_path / "encoder.pt2")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_elu_and_norms_need_no_pytorch():
    class Embedding(nn.Module):
        def forward(self, x):
            return nn.functional.normalize(nn.functional.selu(x))

    x = torch.randn(5, 8)
    model = tw.compile(export(Embedding(), (x,), dynamic_shapes=[{0: Dim.DYNAMIC}]), machine="cpu")
    torch.testing.assert_close(model.run(None, {"x": x[:3]})[0], Embedding()(x[:3]))
    assert "PyTorch" not in model.plan.explain()


def test_an_operator_that_we_lack_stays_with_pytorch():
    module = Function(lambda x: (x.exp().sort(0)[0].reshape(x.shape[0] * 3) + x.shape[0], x.sum()))
    with pytest.warns(UserWarning, match="runs sort.* on the host, through PyTorch"):
        model = tw.compile(export(module, (torch.ones(4, 3),), dynamic_shapes=[{0: Dim.DYNAMIC}]), machine="cpu")
    for x in (torch.randn(4, 3), torch.randn(9, 3)):
        torch.testing.assert_close(model(x=x), dict(zip(("output_0", "output_1"), module(x), strict=True)))


@pytest.mark.parametrize(("function", "reason"), [(torch.nonzero, "depends on the data"), (torch.relu_, "writes to x")])
def test_what_cannot_be_served_is_refused_at_once(function, reason):
    with pytest.raises(tw.InputError, match=reason):
        tw.compile(export(Function(function), (torch.ones(4),)), machine="cpu")


def test_sizes_that_take_another_branch_are_refused(tmp_path):
    class Branching(nn.Module):
        def forward(self, x, others):
            return x + 1 if x.shape[0] ** 0.5 > others["y"].shape[0] else x - 1

    sizes = {0: Dim.DYNAMIC(min=5)}, {"y": {0: Dim.DYNAMIC}}
    program = export(Branching(), (torch.zeros(12), {"y": torch.zeros(3)}), dynamic_shapes=sizes)
    torch.export.save(program, tmp_path / "model.pt2")
    tw.compile(tmp_path / "model.pt2", machine="cpu").save(tmp_path / "model.tw")
    model = tw.load(tmp_path / "model.tw")
    assert model(x=torch.zeros(7), others_y=torch.zeros(2))["output"].tolist() == [1] * 7
    with pytest.raises(tw.InputError, match=r"x has shape \(7,\) and others_y has shape \(3,\)"):
        model(x=torch.zeros(7), others_y=torch.zeros(3))
    with pytest.raises(tw.InputError, match=r"only where x.shape\[0\] >= 5"):
        model(x=torch.zeros(4), others_y=torch.zeros(1))


def test_an_extent_may_be_a_multiple():
    module, sizes = Function(lambda x: x + x.shape[0] // 4), [{0: 4 * Dim("n", min=2, max=9) + 1}]
    model = tw.compile(export(module, (torch.ones(13),), dynamic_shapes=sizes), machine="cpu")
    assert model(x=torch.ones(21))["output"].tolist() == [6] * 21
    for extent, reason in (22, "steps of 4; 25 would work"), (41, "at most 37"):
        with pytest.raises(tw.InputError, match=reason):
            model(x=torch.ones(extent))


@pytest.mark.filterwarnings("ignore:.*on the host")
def test_experts_after_a_step_on_the_host():
    w, ends = torch.randn(2, 16, 16).bfloat16(), torch.tensor([1, 3], dtype=torch.int32)
    module, x = Function(lambda x: torch._grouped_mm(x.sort(0)[0], w, ends)), torch.randn(3, 16).bfloat16()
    model = tw.compile(export(module, (x,), dynamic_shapes=[{0: Dim.DYNAMIC}]), machine="cpu")
    torch.testing.assert_close(model(x=x)["output"], module(x))
    assert "experts" in model.plan.explain()


@pytest.mark.parametrize("form", ["causal", "boolean", "additive"])
def test_attention_runs_on_our_kernel(device, form):
    class Attend(nn.Module):
        def forward(self, q, k, v, seen):
            mask = {"boolean": seen, "additive": seen.to(q.dtype).log()}.get(form)
            return nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)

    def operands(queries, keys):
        seen = torch.rand(queries, keys) < 0.7
        seen[1] = False
        sizes = (4, queries), (2, keys), (2, keys)
        return *(torch.randn(2, *each, 32, dtype=dtype) for each in sizes), seen

    dtype, queries, keys = torch.float32 if device == "cpu" else torch.float16, Dim("queries"), Dim("keys")
    open_sizes = {2: queries}, {2: keys}, {2: keys}, {0: queries, 1: keys}
    model = tw.compile(export(Attend(), operands(9, 11), dynamic_shapes=open_sizes), machine=device)
    for given in operands(40, 70), operands(33, 5):
        (found,) = model.run(None, {port.name: x.numpy() for port, x in zip(model.get_inputs(), given, strict=True)})
        tolerance = 30 * torch.finfo(dtype).eps
        np.testing.assert_allclose(found, Attend()(*given), rtol=tolerance, atol=tolerance)
    explanation = model.plan.explain()
    assert "4 (2) heads" in explanation and "matmul" not in explanation
    assert ("causal" in explanation) == (form == "causal")
