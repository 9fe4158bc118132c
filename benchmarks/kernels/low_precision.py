"""8-bit operands, 4-bit weights, experts and a quantised Llama on a GPU, with default plans.

python benchmarks/kernels/low_precision.py [fp8] [int8] [int4] [experts] [llama]

A row is M, N and K, after the number of experts if it has any. SEED draws the rows that are not listed.
"""

import os
import random
import sys
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from racing import DEVICE, OURS, Case, compile_ahead, normal, table

import tilewright as tw
from tilewright.frontends.pytorch.backend import backend

Row = tuple[int, ...]
PRODUCTS = [
    (1, 14336, 4096),
    (16, 14336, 4096),
    (64, 4096, 14336),
    (256, 6144, 4096),
    (1024, 6144, 4096),
    (4096, 14336, 4096),
    (4096, 7168, 2048),
    (8192, 8192, 8192),
]
EXPERTS = [
    (8, 8192, 14336, 4096),
    (128, 32768, 1536, 2048),
    (128, 32768, 2048, 768),
    (128, 512, 1536, 2048),
    (32, 64, 5760, 2880),
]
# N and K of public models' layers, and of their experts after the number of those.
LAYERS = (18944, 3584), (3584, 18944), (13824, 5120), (10240, 8192), (7168, 16384), (4608, 3584), (8192, 2048)
EXPERT_LAYERS = (8, 4096, 14336), (16, 6400, 4096), (60, 2816, 2048), (64, 2048, 1024), (128, 3072, 4096)
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_LAYERS, LLAMA_TOKENS, LLAMA_PROMPT = 8, 2048, 500  # a quarter of its layers, and by default of its vocabulary
LARGE_LAYER, BLOCK = 50e6, 128


def _name(row: Row) -> str:
    return "x".join(map(str, row))


def _scales(kind: str, m: int, n: int, k: int) -> list[Any]:
    """Those of blocks are column-major, as cuBLAS needs."""
    shapes = {"tensor": [(1, 1), (1, 1)], "row": [(m, 1), (1, n)], "block": [(k // BLOCK, m), (n // BLOCK, k // BLOCK)]}
    scales = [torch.rand(shape, device=DEVICE) + 0.5 for shape in shapes[kind]]
    return [each.T for each in scales] if kind == "block" else scales


def fp8(kind: str, row: Row) -> Case:
    """Both sum in fp32: `use_fast_accum` is off."""
    m, n, k = row

    def operands() -> list[Any]:
        a, b = (normal(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
        return [a, b.T, *_scales(kind, *row)]

    contenders = {
        OURS: lambda a, b, a_scale, b_scale: tw.matmul(a, b, a_scale=a_scale, b_scale=b_scale, out_dtype="bf16"),
        "`_scaled_mm`": partial(torch._scaled_mm, out_dtype=torch.bfloat16),
    }
    return Case(f"{_name(row)} by {kind}", operands, contenders)


def int8(row: Row) -> Case:
    m, n, k = row

    def operands() -> list[Any]:
        a, b = ((normal(rows, k) * 30).clamp(-127, 127).to(torch.int8) for rows in (m, n))
        return [a, b.T]

    return Case(_name(row), operands, {OURS: tw.matmul, "`_int_mm`": torch._int_mm})


@cache
def _int4_weights(n: int, k: int) -> tuple[Any, Any]:
    """As codes and as bf16. Quantising takes seconds, so copies are cloned from these."""
    codes = tw.quantize(normal(n, k).T, "int4", group=128)
    return codes, codes.dequantize().T.bfloat16().contiguous().T


def int4(row: Row) -> Case:
    m, n, k = row

    def operands() -> list[Any]:
        codes, floats = _int4_weights(n, k)
        return [normal(m, k), replace(codes, storage=deepcopy(codes.storage)), floats.clone()]

    contenders = {OURS: lambda a, codes, _: tw.matmul(a, codes), "cuBLAS in bf16": lambda a, _, floats: a @ floats}
    return Case(_name(row), operands, contenders, least_bytes=2 * m * k + n * k // 2)


def experts(row: Row) -> Case:
    """Rows go to experts at random, and some of those are up to six times as popular as others."""
    count, m, n, k = row

    def operands() -> list[Any]:
        rng = random.Random(0)
        chosen = rng.choices(range(count), [rng.random() + 0.2 for _ in range(count)], k=m)
        ends = torch.tensor(chosen).bincount(minlength=count).cumsum(0).to(DEVICE, torch.int32)
        return [normal(m, k), normal(count, n, k).mT, ends]

    contenders = {OURS: lambda a, w, ends: tw.matmul(a, w, offsets=ends), "`_grouped_mm`": torch._grouped_mm}
    return Case(_name(row), operands, contenders)


@cache
def _llama(in_codes: bool = False) -> Any:
    """Its weights are random. `in_codes`, int4 holds them exactly, so that the results can be compared closely."""
    import transformers

    with torch.device(DEVICE), torch.no_grad():
        config = transformers.LlamaConfig(**LLAMA_8B, num_hidden_layers=LLAMA_LAYERS)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        for weights in (each for each in model.model.layers.parameters() if in_codes and each.ndim == 2):
            weights.copy_(torch.randint_like(weights, -8, 8) * weights[:, :1].sign() / 256)
    return model


@cache
def _compiled(model: Any, quantize: str | None) -> Any:
    return torch.compile(model, backend=backend, dynamic=False, options={"freeze": True, "quantize": quantize})


def _llama_case(name: str, tokens: int, call: Callable[..., Any], quantize: str, tolerance: float) -> Case:
    return Case(
        f"{LLAMA_LAYERS} layers, {name}",
        lambda: [torch.randint(30000, (1, tokens), device=DEVICE)],
        {OURS: torch.no_grad()(partial(call, quantize)), "our own bf16": torch.no_grad()(partial(call, None))},
        least_bytes=3 * LLAMA_LAYERS * LLAMA_8B["hidden_size"] * LLAMA_8B["intermediate_size"],
        tolerance=tolerance,
    )


def llama_prefill() -> Case:
    """fp8 moves the logits of random weights far more than it does a trained model's."""

    def prefill(quantize: str | None, ids: Any) -> Any:
        return _compiled(_llama(), quantize)(ids, use_cache=False, logits_to_keep=1)[0]

    return _llama_case(f"{LLAMA_TOKENS} tokens", LLAMA_TOKENS, prefill, "fp8-dynamic", 0.5)


def llama_decode() -> Case:
    @cache
    def prompted() -> tuple[Any, Any]:
        import transformers

        kept = transformers.StaticCache(config=_llama(True).config, max_cache_len=LLAMA_TOKENS)
        _llama(True)(torch.randint(30000, (1, LLAMA_PROMPT), device=DEVICE), past_key_values=kept, logits_to_keep=1)
        return kept, torch.tensor([[LLAMA_PROMPT]], device=DEVICE)

    def step(quantize: str | None, ids: Any) -> Any:
        kept, position = prompted()
        torch._foreach_clamp_max_([layer.cumulative_length for layer in kept.layers], LLAMA_PROMPT)
        return _compiled(_llama(True), quantize)(ids, past_key_values=kept, position_ids=position)[0]

    return _llama_case(f"one token after {LLAMA_PROMPT}", 1, step, "int4", 0.1)


def _drawn(title: str, count: int, least: int, most: int, layers: Sequence[Row], step: int = 1) -> list[Row]:
    """M is a multiple of `step`, and its logarithm is uniform."""
    rng = random.Random(f"{os.environ.get('SEED', 2)} {title}")
    picks = [(rng.choice(layers), least * (most / least) ** rng.random()) for _ in range(count)]
    return [(*layer[:-2], round(m / step) * step, *layer[-2:]) for layer, m in picks]


def tables() -> dict[str, list[Case]]:
    families: dict[str, list[Case]] = {}

    def add(title: str, case: Callable[[Row], Case], listed: Sequence[Row], *draw: Any) -> None:
        families[f"{title}, listed"] = [case(row) for row in listed]
        families[f"{title}, drawn"] = [case(row) for row in _drawn(title, len(listed), *draw)]

    for kind, step in ("tensor", 1), ("row", 1), ("block", 4):  # the peers limit M, here and in int8
        listed = [row for row in PRODUCTS if row[0] % step == 0]
        add(f"fp8 by {kind}", partial(fp8, kind), listed, step, 8192, LAYERS, step)
    add("int8", int8, [row for row in PRODUCTS if row[0] > 16], 24, 8192, LAYERS, 8)
    large = [(n, k) for n, k in LAYERS if n * k >= LARGE_LAYER]
    for title, least, most in ("M ≤ 16", 1, 16), ("M = 64", 64, 64), ("M ≥ 1024", 1024, 8192):
        listed = [(m, n, k) for m, n, k in PRODUCTS if least <= m <= most and n * k >= LARGE_LAYER]
        add(f"int4, {title}", int4, listed, least, most, large)
    add("experts", experts, EXPERTS, 64, 32768, EXPERT_LAYERS)
    return families | {
        "llama's prefill in `fp8-dynamic`": [llama_prefill()],
        "llama's decoding in `int4`": [llama_decode()],
    }


def main() -> None:
    wanted = {title: cases for title, cases in tables().items() if title.startswith(tuple(sys.argv[1:] or [""]))}
    compile_ahead([case for title, cases in wanted.items() if not title.startswith("llama") for case in cases])
    table(wanted)


if __name__ == "__main__":
    main()
