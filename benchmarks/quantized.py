"""Quantised weights and models on the CPU.

    python benchmarks/quantized.py layers --m 1    beside our own prepacked fp32, on weights larger than the cache
    python benchmarks/quantized.py operands        int8 and fp8 operands, beside PyTorch and our own fp32
    python benchmarks/quantized.py experts         beside PyTorch's grouped product
    python benchmarks/quantized.py gated           a gated product in one launch, beside the same in two
    python benchmarks/quantized.py minilm          MiniLM's int8 file, and ONNX Runtime's 4-bit one, beside ONNX Runtime
    python benchmarks/quantized.py perplexity      of GPT-2 under each format

The last two download models from Hugging Face, and need onnxruntime or transformers.
"""

import logging
import tempfile
from functools import partial
from math import exp
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import typer

import tilewright as tw
from tilewright.bench.contest import PAUSE_SECONDS
from tilewright.bench.markdown import heading, ratio, row
from tilewright.ops.quantized import SCHEMES
from tilewright.report.units import duration
from tilewright.runtime.timing import host_stopwatch, interleaved_medians

app = typer.Typer()
LAYERS = (14336, 4096), (4096, 14336), (18944, 3584), (50304, 2048)
FORMATS = "int4", "mxfp4", "int8", "fp8"
PRODUCTS = (1, 4096, 4096), (16, 4096, 4096), (256, 1536, 2048), (1024, 2048, 768)
EXPERTS = (8, 2, 3584, 1024), (64, 8, 1024, 2048), (64, 256, 1024, 2048), (16, 2048, 768, 1024)  # experts, M, N, K
GATED = (1, 8192, 2048), (32, 4864, 896), (256, 1536, 576), (1100, 2048, 768)
COPIES = 3  # calls rotate through them, so that 4-bit weights also come from memory


def stopwatch(a, copies):
    one_round = host_stopwatch(lambda: [tw.matmul(a, w) for w in copies])
    one_round()
    return lambda: one_round() / len(copies)


@app.command()
def layers(m: int = 1):
    rng = np.random.default_rng(0)
    heading("M×N×K, over our own prepacked fp32", "fp32", *(f"`{name}`" for name in FORMATS))
    for n, k in LAYERS:
        a, weights = (rng.standard_normal(shape, np.float32) for shape in ((m, k), (k, n)))
        packers = [tw.prepack, *(partial(tw.quantize, format=format) for format in FORMATS)]
        stopwatches = [stopwatch(a, [pack(weights) for _ in range(COPIES)]) for pack in packers]
        plain, *others = interleaved_medians(stopwatches, rounds=15)
        row(f"{m}x{n}x{k}", duration(plain), *(ratio(plain / each) for each in others))


def race(title, calls):
    """Prints the time of the first, and that of each other over it."""
    for call in calls.values():
        call()
    ours, *others = interleaved_medians(
        [host_stopwatch(call, 0.05, PAUSE_SECONDS) for call in calls.values()], rounds=5
    )
    ratios = ", ".join(f"{name} {each / ours:.2f}" for name, each in zip(list(calls)[1:], others, strict=True))
    print(f"{title}, {next(iter(calls))}: {ours * 1e3:.2f} ms; {ratios}", flush=True)


@app.command()
def operands():
    import torch

    for m, n, k in PRODUCTS:
        a, b = torch.randn(m, k), torch.randn(n, k).T
        plain = {"our prepacked fp32": partial(tw.matmul, a, tw.prepack(b))}
        whole, real = ([(x * 20).to(dtype) for x in (a, b)] for dtype in (torch.int8, torch.float8_e4m3fn))
        calls = {"int8": partial(tw.matmul, *whole), "prepacked": partial(tw.matmul, whole[0], tw.prepack(whole[1]))}
        race(f"{m}x{n}x{k}", calls | {"_int_mm": partial(torch._int_mm, *whole)} | plain)
        rows, blocks = (torch.rand(m, 1), torch.rand(1, n)), (torch.rand(m, k // 128), torch.rand(k // 128, n // 128))
        calls = {
            name: partial(tw.matmul, *real, a_scale=scales[0], b_scale=scales[1])
            for name, scales in (("fp8 by row", rows), ("by block", blocks))
        }
        race(f"{m}x{n}x{k}", calls | {"_scaled_mm": partial(torch._scaled_mm, *real, *rows, out_dtype=a.dtype)} | plain)


@app.command()
def experts(seed: int = 0):
    """Each row goes to an expert at random, some of whom are several times as popular as others."""
    import torch

    torch.manual_seed(seed)
    for count, m, n, k in EXPERTS:
        chosen = torch.multinomial(torch.randn(count).exp(), m, replacement=True)
        ends = chosen.bincount(minlength=count).cumsum(0).int()
        a, w = torch.randn(m, k).bfloat16(), torch.randn(n, k).bfloat16().repeat(count, 1, 1).transpose(1, 2)
        codes = tw.quantize(w, "int4")
        calls = {name: partial(tw.matmul, a, b, offsets=ends) for name, b in (("bf16", w), ("int4", codes))}
        race(f"{m}x{n}x{k} among {count}", calls | {"_grouped_mm": partial(torch._grouped_mm, a, w, ends)})


@app.command()
def gated(quantize: str | None = None):
    import torch

    class Gated(torch.nn.Module):
        def __init__(self, n, k):
            super().__init__()
            self.gate, self.up = (torch.nn.Linear(k, n, bias=False) for _ in range(2))

        def forward(self, x):
            return torch.nn.functional.silu(self.gate(x)) * self.up(x)

    for m, n, k in GATED:
        x = torch.randn(m, k)
        program = torch.export.export(Gated(n, k), (x,))
        ways = {"one launch": {}, "two": {"split_k": 1}}  # any override keeps the products apart
        models = {
            name: tw.compile(program, machine="cpu", quantize=quantize, overrides=each) for name, each in ways.items()
        }
        race(f"{m}x{n}x{k}", {name: partial(model, x=x.numpy()) for name, model in models.items()})


@app.command()
def minilm():
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    from tilewright.bench.models import contest

    logging.disable(logging.INFO)  # the quantiser prints a line for each node
    plain, eight = (hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/model{end}.onnx") for end in ("", "_quantized"))
    with tempfile.TemporaryDirectory() as folder:
        quantizer, four = MatMulNBitsQuantizer(plain, block_size=32, is_symmetric=True), Path(folder) / "four.onnx"
        quantizer.process()
        quantizer.model.save_model_to_file(str(four))
        files = {"int8, quantised dynamically (Xenova's)": eight, "4 bits in groups of 32, by ONNX Runtime": four}
        heading("MiniLM's file", "Tokens", "Tilewright", "ONNX Runtime", "Ratio", "Difference")
        for name, path in files.items():
            model = tw.compile(path, machine="cpu")
            for shape in (8, 128), (1, 32):
                ids = np.random.default_rng(0).integers(1000, 30000, shape)
                outcome = contest(model, {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids})
                times = map(duration, outcome.seconds.values())
                row(name, "{}×{}".format(*shape), *times, ratio(outcome.ratio), f"{outcome.error:.0e}")


@app.command()
def perplexity(windows: int = 4, length: int = 256):
    """On the start of the reference manual that comes with Python, in windows that share no context."""
    import torch
    import transformers

    from tilewright.frontends.pytorch.backend import backend

    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())[: 8 * windows * length]
    tokens = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")(text, return_tensors="pt").input_ids
    model = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2").eval()
    heading("GPT-2's weights", "Perplexity")
    for format in None, *SCHEMES:
        torch.compiler.reset()
        compiled = torch.compile(model, backend=backend, options={"freeze": True, "quantize": format})
        with torch.no_grad():
            losses = [
                torch.nn.functional.cross_entropy(compiled(ids[None], use_cache=False).logits[0, :-1], ids[1:])
                for ids in tokens[0, : windows * length].view(windows, length)
            ]
        row(f"`{format}`" if format else "fp32", f"{exp(sum(losses) / windows):.2f}")


if __name__ == "__main__":
    app()
