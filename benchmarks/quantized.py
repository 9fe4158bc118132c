"""Quantised weights and models on the CPU.

    python benchmarks/quantized.py layers --m 1    beside our own prepacked fp32, on weights larger than the cache
    python benchmarks/quantized.py minilm          MiniLM's int8 file, and ONNX Runtime's 4-bit one, beside ONNX Runtime
    python benchmarks/quantized.py perplexity      of GPT-2 under each format

The last two download models from Hugging Face, and need onnxruntime or transformers.
"""

import tempfile
from functools import partial
from math import exp
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import typer

import tilewright as tw
from tilewright.bench.markdown import heading, ratio, row
from tilewright.report.units import duration
from tilewright.runtime.timing import host_stopwatch, interleaved_medians

app = typer.Typer()
LAYERS = (14336, 4096), (4096, 14336), (18944, 3584), (50304, 2048)
FORMATS = "int4", "mxfp4", "int8", "fp8"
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


@app.command()
def minilm():
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    from tilewright.bench.models import contest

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
    for format in None, *FORMATS:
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
