"""Dropout under torch.compile, whose masks come from a generator in the kernels."""

import pytest
import torch
from torch._inductor import config as inductor_config
from torch.nn import functional as F

from tilewright.frontends.pytorch import dropout
from tilewright.frontends.pytorch.backend import backend
from tilewright.frontends.pytorch.importer import import_graph
from tilewright.frontends.pytorch.traced import Untranslatable


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def twice(x):
    return F.dropout(x, 0.25), F.dropout(x, 0.25)


@pytest.mark.parametrize("is_training", [False, True])
def test_masks_are_independent_and_follow_the_seed(device, is_training):
    compiled, x = torch.compile(twice, backend=backend), torch.ones(200, 300, device=device, requires_grad=is_training)
    torch.manual_seed(1)
    results = [each for _ in range(4) for each in compiled(x)]  # enough calls for a replay
    assert results[0].unique().tolist() == pytest.approx([0, 4 / 3])
    masks = torch.stack([*results, results[0].roll(1, 0), results[0].roll(1, 1)]).flatten(1).ne(0).float().cpu()
    assert (masks.mean(1) - 0.75).abs().max() < 0.01
    assert (masks.corrcoef() - torch.eye(len(masks))).abs().max() < 0.02
    torch.manual_seed(1)
    assert torch.equal(compiled(x)[1], results[1])


def test_the_gradient_has_the_same_mask_at_any_size_and_strides(device):
    compiled = torch.compile(lambda x: F.dropout(x, 0.5), backend=backend, dynamic=True)
    for shape in (2, 5, 7, 24), (3, 9, 4, 24):
        x = torch.ones(shape, device=device, dtype=torch.bfloat16).permute(0, 3, 1, 2).requires_grad_()
        y = compiled(x)
        assert y.stride() == x.stride()
        assert 0.4 < (y == 0).float().mean() < 0.6
        assert torch.equal(torch.autograd.grad(y, x, torch.ones_like(y))[0], y)


def test_a_backward_pass_that_is_left_to_pytorch_has_the_same_masks(device, monkeypatch):
    def refusing_gradients(module, *rest):
        if any(node.name.startswith("tangents") for node in module.graph.nodes):
            raise Untranslatable("the test says so")
        return import_graph(module, *rest)

    monkeypatch.setattr("tilewright.frontends.pytorch.compiled.import_graph", refusing_gradients)
    x, calls = torch.ones(3, 50, 21, device=device, requires_grad=True), dropout._rows_of_mask.cache_info()
    y = torch.compile(lambda x: sum(twice(x)), backend=backend)(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert dropout._rows_of_mask.cache_info() != calls


def test_fallback_random_gives_the_masks_of_eager_mode(device):
    def results(function):
        torch.manual_seed(1)
        return function(torch.ones(20, 30, device=device))

    with inductor_config.patch(fallback_random=True):
        torch.testing.assert_close(results(torch.compile(twice, backend=backend)), results(twice))
