"""Trains a small GPT-2 for 200 steps, compiled and in eager mode, from the same weights and batches.

    [DEVICE=cpu] python benchmarks/training_loss.py

The text is the bytes of this project's docs. On a GPU all run under autocast to bf16. Our dropout draws masks of its
own, so it is set beside eager mode with another seed. With `fallback_random` it has eager mode's masks.
"""

import copy
from pathlib import Path

import torch
import transformers
from stock_models import ON_GPU
from torch._inductor import config as inductor_config

from tilewright.bench.markdown import heading, row
from tilewright.frontends.pytorch.backend import backend

DEVICE, STEPS, BATCH, LENGTH = "cuda" if ON_GPU else "cpu", 200, 8, 128
SHOWN = 1, 50, 100, STEPS
TEXT = b"".join(page.read_bytes() for page in sorted((Path(__file__).parents[1] / "docs").glob("*.md")))


def losses(untrained, compiled=False, seed=1):
    torch.compiler.reset()
    torch.manual_seed(seed)
    model = copy.deepcopy(untrained)
    run = torch.compile(model, backend=backend) if compiled else model
    text, optimiser = torch.tensor(list(TEXT)), torch.optim.AdamW(model.parameters(), lr=1e-3)
    for starts in torch.randint(len(text) - LENGTH, (STEPS, BATCH, 1), generator=torch.Generator().manual_seed(0)):
        ids = text[starts + torch.arange(LENGTH)].to(DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
            loss = run(ids, labels=ids).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": LENGTH, "n_embd": 128, "n_layer": 2, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, attn_pdrop=0, use_cache=False)).to(DEVICE)
    runs = {"Eager": list(losses(model)), "Eager, other masks": list(losses(model, seed=2))}
    runs["Ours"] = list(losses(model, compiled=True))
    with inductor_config.patch(fallback_random=True):
        runs["Ours, eager's masks"] = list(losses(model, compiled=True))
    heading("Run", *(f"Loss at step {step}" for step in SHOWN), "Mean gap to eager", "Largest gap")
    for name, own in runs.items():
        gaps = (torch.tensor(own) - torch.tensor(runs["Eager"])).abs()
        row(name, *(f"{own[step - 1]:.4f}" for step in SHOWN), f"{gaps.mean():.1e}", f"{gaps.max():.1e}")
