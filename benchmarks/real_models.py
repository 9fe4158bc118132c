"""Published models on the CPU, in fp32: each is checked against its peer, and then timed beside it.

    python benchmarks/real_models.py [minilm-onnx] [resnet50-onnx] [resnet50] [bert] [gpt2] [unet]
                                     [dynamic-cache] [static-cache]

It needs transformers, diffusers and onnxruntime, and downloads the weights from Hugging Face. The UNet's are random.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

import tilewright as tw
from tilewright.bench.contest import OURS, PAUSE_SECONDS
from tilewright.bench.markdown import heading, ratio, row
from tilewright.bench.models import PEER, contest
from tilewright.frontends.pytorch.backend import backend
from tilewright.report.units import duration
from tilewright.runtime.timing import host_stopwatch, interleaved_medians

TOKENS = torch.randint(1000, 30000, (8, 128), generator=torch.manual_seed(0))
MASK = (torch.arange(128) < torch.tensor([128, 128, 100, 128, 64, 128, 17, 128])[:, None]).long()


def cells(peer, note, ours, theirs, error):
    return peer, note, duration(ours), duration(theirs), ratio(theirs / ours), f"{error:.0e}"


def with_onnx_runtime(path, **inputs):
    model = tw.compile(path, machine="cpu")
    outcome, arena = contest(model, inputs), model.plan._program.arena
    note = f"The arena is {arena.nbytes / arena.peak_bytes:.2f}× the most alive"
    return cells(PEER, note, outcome.seconds[OURS], outcome.seconds[PEER], outcome.error)


def beside_eager(ours, eager):
    start = time.perf_counter()
    actual, first_call = ours().double(), time.perf_counter() - start
    expected = eager().double()
    error = ((actual - expected).norm() / expected.norm()).item()
    assert error < 1e-4, error
    times = interleaved_medians([host_stopwatch(call, pause=PAUSE_SECONDS) for call in (ours, eager)], rounds=5)
    return cells("Eager PyTorch", f"The first call takes {first_call:.1f} s", *times, error)


def with_eager(model, *args, **kwargs):
    ours = torch.compile(model.eval(), backend=backend, options={"freeze": True})
    return beside_eager(lambda: ours(*args, **kwargs)[0], lambda: model(*args, **kwargs)[0])


def resnet50():
    return transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")


def gpt2():
    return transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2")


def minilm_onnx():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return with_onnx_runtime(
        path, input_ids=TOKENS.numpy(), attention_mask=MASK.numpy(), token_type_ids=np.zeros_like(MASK)
    )


def resnet50_onnx():
    image = torch.randn(1, 3, 224, 224)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "resnet50.onnx"
        torch.onnx.export(resnet50(), (image,), path, input_names=["pixels"], dynamo=False)
        return with_onnx_runtime(path, pixels=image.numpy())


def generate(cache):
    """Greedy tokens, from prompts and to totals whose lengths have not come before. Each call is timed whole, once."""
    load = partial(transformers.LlamaForCausalLM.from_pretrained, "HuggingFaceTB/SmolLM2-135M-Instruct")
    ours, eager = load(dtype=torch.float32), load(dtype=torch.float32)
    ours.forward = torch.compile(ours.forward, backend=backend, options={"freeze": True})

    def timed(model, length, count):
        prompt, start = TOKENS.view(1, -1)[:, length : 2 * length], time.perf_counter()
        options = {"min_new_tokens": count, "max_new_tokens": count, "cache_implementation": cache, "pad_token_id": 0}
        tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **options)
        return tokens, time.perf_counter() - start

    warming = sum(timed(ours, *lengths)[1] for lengths in [(12, 8), (20, 12), (17, 9)])  # Dynamo opens the sizes
    timed(eager, 12, 8)
    seconds = []
    for lengths in np.random.default_rng(1).integers((4, 32), (300, 96), (6, 2)).tolist():
        (actual, own), (expected, theirs) = timed(ours, *lengths), timed(eager, *lengths)
        assert torch.equal(actual, expected)
        seconds.append((own, theirs))
    ratios = [theirs / own for own, theirs in seconds]
    note = f"{geometric_mean(ratios):.2f}× by call ({min(ratios):.2f} to {max(ratios):.2f}), after {warming:.0f} s"
    return cells("Eager PyTorch", note, *np.mean(seconds, 0), 0)


def unet():
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    return with_eager(
        diffusers.UNet2DModel(32, block_out_channels=[64, 128], **blocks),
        torch.randn(2, 3, 32, 32),
        torch.tensor([10, 500]),
    )


CASES = {
    "minilm-onnx": minilm_onnx,
    "resnet50-onnx": resnet50_onnx,
    "resnet50": lambda: with_eager(resnet50(), torch.randn(1, 3, 224, 224)),
    "bert": lambda: with_eager(
        transformers.BertModel.from_pretrained("google-bert/bert-base-uncased"), TOKENS[2:4], MASK[2:4]
    ),
    "gpt2": lambda: with_eager(gpt2(), TOKENS[:2]),
    "dynamic-cache": partial(generate, "dynamic"),
    "static-cache": partial(generate, "static"),
    "unet": unet,
}
TITLES = {
    "minilm-onnx": "`Xenova/all-MiniLM-L6-v2`, 8×128",
    "resnet50-onnx": "`microsoft/resnet-50`, batch 1",
    "resnet50": "`microsoft/resnet-50`, batch 1",
    "bert": "`google-bert/bert-base-uncased`, 2×128",
    "gpt2": "`openai-community/gpt2`, 2×128",
    "dynamic-cache": "SmolLM2-135M's `generate`, six new lengths",
    "static-cache": "The same with a static cache",
    "unet": "A small diffusers `UNet2DModel`, random weights",
}

if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    heading("Model", "Peer", "", "Our time", "The peer's", "Ratio", "Relative error", words=3)
    with torch.no_grad():
        for name in sys.argv[1:] or CASES:
            row(TITLES.get(name, name), *CASES[name]())
