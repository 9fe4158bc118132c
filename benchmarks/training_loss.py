"""Trains a small GPT-2 for 200 steps, compiled and in eager mode, from the same weights, batches and dropout masks.

    [DEVICE=cpu] python benchmarks/training_loss.py

The text is the bytes of this project's docs. On a GPU both run under autocast to bf16.
"""

import copy
from pathlib import Path

import torch
import transformers
from stock_models import ON_GPU

from tilewright.bench.markdown import heading, row
from tilewright.frontends.pytorch.backend import backend

DEVICE, STEPS, BATCH, LENGTH = "cuda" if ON_GPU else "cpu", 200, 8, 128
TEXT = b"".join(page.read_bytes() for page in sorted((Path(__file__).parents[1] / "docs").glob("*.md")))


def losses(model, run):
    torch.manual_seed(1)
    text, optimiser = torch.tensor(list(TEXT)), torch.optim.AdamW(model.parameters(), lr=1e-3)
    for starts in torch.randint(len(text) - LENGTH, (STEPS, BATCH, 1)):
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
    eager = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, attn_pdrop=0, use_cache=False)).to(DEVICE)
    twin = copy.deepcopy(eager)
    ours, theirs = list(losses(twin, torch.compile(twin, backend=backend))), list(losses(eager, eager))
    heading("Step", "Our loss", "Eager's", "Largest gap so far")
    for step in 1, 50, 100, STEPS:
        gap = max(abs(own - other) for own, other in zip(ours[:step], theirs, strict=False))
        row(str(step), f"{ours[step - 1]:.4f}", f"{theirs[step - 1]:.4f}", f"{gap:.1e}")
