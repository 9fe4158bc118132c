"""The examples of the tile language, with their default plans, against cuBLAS, cuDNN, Triton and `tw.matmul`.

python benchmarks/kernels/language.py [matmul] [attention] [triton] [host]
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from attention import CAUSAL, fused, operands
from racing import DEVICE, OURS, Case, compile_ahead, normal, table
from torch.nn.attention import SDPBackend

import tilewright as tw
from tilewright.bench import markdown

EXAMPLES = Path(__file__).parents[2] / "examples" / "kernels"
sys.path.append(str(EXAMPLES))
# The rows of the suites that take over 10 GFLOP
LARGE = [
    (2048, 10240, 1280),
    (2048, 1280, 5120),
    (8192, 5120, 640),
    (8192, 640, 2560),
    (4096, 4096, 4096),
    (4864, 4096, 4096),
    (8192, 8192, 8192),
    (128, 4096, 14336),
    (4096, 14336, 4096),
]
UNALIGNED = [(4096, 50257, 768), (4095, 4095, 4095), (4096, 4096, 4100)]
ON_THE_CPU = [
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (2048, 1280, 5120),
    (8192, 640, 640),
    (197, 768, 3072),
    (1000, 3001, 777),
]


def example(name: str, module: str = "") -> Any:
    return getattr(import_module(module or name), name)


_sinks = example("attention_sinks")


def returning(slot: int, kernel: Callable[..., None]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        kernel(*arguments)
        return arguments[slot]

    return call


def _product(m: int, n: int, k: int, dtype: torch.dtype) -> tuple[Any, ...]:
    return normal(m, k, dtype=dtype), normal(n, k, dtype=dtype).T, normal(m, n, dtype=dtype)


def matmuls(shapes: list[tuple[int, int, int]], dtype: torch.dtype) -> list[Case]:
    name, peer = ("cuBLAS", torch.matmul) if DEVICE == "cuda" else ("tw.matmul", tw.matmul)
    contenders = {OURS: returning(2, example("matmul", "matmul_epilogue")), name: lambda a, b, out: peer(a, b, out=out)}
    return [Case("×".join(map(str, shape)), partial(_product, *shape, dtype), contenders) for shape in shapes]


def _causal(row: tuple[int, ...]) -> tuple[Any, ...]:
    q, k, v = operands(*row)
    return q, k, v, torch.empty_like(q), row[5] ** -0.5


def attentions() -> list[Case]:
    contenders = {
        OURS: returning(3, example("causal_attention")),
        "cuDNN": lambda q, k, v, *_: fused(SDPBackend.CUDNN_ATTENTION, q, k, v, is_causal=True),
    }
    return [Case(str(row), partial(_causal, row), contenders) for row in CAUSAL]


def _with_sinks(row: tuple[int, ...], window: int) -> tuple[Any, ...]:
    *inputs, out, scale = _causal(row)
    return *inputs, normal(row[1], dtype=torch.float32), out, scale, window


def _windowed(*arguments: Any) -> None:
    _sinks(*arguments[:-1], window=arguments[-1])


def _with_epilogue(m: int, n: int, k: int) -> tuple[Any, ...]:
    scale, bias = normal(2, n, dtype=torch.float32)
    return normal(m, k), normal(k, n), scale * k**-0.5, bias, normal(m, n), normal(m, n)


def _gated(m: int, n: int, k: int) -> tuple[Any, ...]:
    return normal(m, k), normal(n, k) * k**-0.5, normal(n, k) * k**-0.5, normal(m, n)


def _losses(m: int, n: int, k: int) -> tuple[Any, ...]:
    return normal(m, k), normal(n, k) * k**-0.5, torch.randint(n, (m,), device=DEVICE), normal(m, dtype=torch.float32)


def against_triton() -> dict[str, list[Case]]:
    import triton_rivals as rivals

    def cases(name: str, slot: int, configs: list[Any], make: Callable[..., Any], *shapes: Any) -> list[Case]:
        theirs = {f"Triton {tuple(each)}": returning(slot, partial(getattr(rivals, name), each)) for each in configs}
        return [
            Case(
                str(shape),
                partial(make, *shape),
                {OURS: returning(slot, _windowed if name == "attention_sinks" else example(name))} | theirs,
            )
            for shape in shapes
        ]

    examples = [
        (
            "matmul_epilogue",
            5,
            rivals.PRODUCTS,
            _with_epilogue,
            (4096, 4096, 4096),
            (6000, 5120, 1280),
            (1536, 2048, 8192),
        ),
        ("gated_mlp", 3, rivals.PRODUCTS, _gated, (4096, 14336, 4096), (3000, 8192, 2048), (512, 11008, 4096)),
        (
            "rms_norm",
            2,
            rivals.ROWS,
            lambda m, n: (normal(m, n), normal(n), normal(m, n), 1e-6),
            (8192, 5120),
            (30000, 2048),
            (1024, 3584),
        ),
        (
            "causal_attention",
            3,
            rivals.ATTENTIONS,
            lambda *row: _causal(row),
            (2, 32, 8, 8192, 8192, 128),
            (4, 28, 4, 1500, 1500, 128),
            (16, 16, 16, 1024, 1024, 64),
        ),
        (
            "attention_sinks",
            4,
            rivals.ATTENTIONS,
            _with_sinks,
            ((1, 64, 8, 8192, 8192, 64), 128),
            ((2, 32, 8, 4096, 4096, 128), 1024),
        ),
        ("cross_entropy", 3, rivals.PRODUCTS, _losses, (4096, 50304, 768), (1000, 128256, 2048)),
    ]
    return {each[0]: cases(*each) for each in examples}


def host_time() -> None:
    """The driver's own cache is turned off, because NVRTC would use it."""
    markdown.heading("Figure", "Measured")
    half = f"dtype=torch.bfloat16, device='{DEVICE}'"
    calls = {
        "causal_attention": f"q, out = torch.ones(2, 1, 32, 2048, 128, {half}); arguments = q, q, q, out, 0.1",
        "matmul_epilogue": f"a, out = torch.ones(2, 2048, 2048, {half}); arguments = a, a, a[0], a[0], a, out",
        "cross_entropy": f"a = torch.ones(4096, 1024, {half}); arguments = a, a, a[:, 0].long(), a[:, 0].float()",
    }
    with tempfile.TemporaryDirectory() as cache:
        settings = {"TILEWRIGHT_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        for name, setup in calls.items():
            script = f"import time, torch; from {name} import {name} as kernel; {setup}; arguments[0].sum().item(); "
            script += "start = time.perf_counter(); kernel(*arguments); print(time.perf_counter() - start)"
            seconds = subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings, cwd=EXAMPLES)
            markdown.row(f"First call of `{name}`, with empty caches", f"{float(seconds):.2f} s")
    small = {"causal_attention": _causal((1, 1, 1, 16, 16, 16)), "matmul_epilogue": _with_epilogue(16, 16, 16)}
    for name, arguments in small.items():
        kernel, times = example(name), []
        for _ in range(9):
            start = time.perf_counter()
            for _ in range(200):
                kernel(*arguments)
            times.append((time.perf_counter() - start) / 200)
            arguments[0].sum().item()
        markdown.row(f"Host time of a later call of `{name}`", f"{sorted(times)[4] * 1e6:.1f} µs")


def main() -> None:
    parts = sys.argv[1:] or (["matmul", "attention", "triton", "host"] if DEVICE == "cuda" else ["matmul", "host"])
    if DEVICE == "cuda":
        products = {"matmul": (LARGE, torch.bfloat16), "matmul, unaligned": (UNALIGNED, torch.bfloat16)}
    else:
        products = {"matmul in fp32": (ON_THE_CPU, torch.float32), "matmul in bf16": (ON_THE_CPU, torch.bfloat16)}
    tables = {title: matmuls(*each) for title, each in products.items() if "matmul" in parts}
    tables |= {"causal attention": attentions()} if "attention" in parts else {}
    examples = against_triton() if "triton" in parts else {}
    compile_ahead([case for cases in (tables | examples).values() for case in cases], lambda name: name[0] == "T")
    means = table(tables | examples)
    if examples:
        over_triton = [means[name] for name in examples]
        markdown.row("The means of those examples", "Triton", len(examples), *markdown.mean_and_lowest(over_triton))
    if "host" in parts:
        host_time()


if __name__ == "__main__":
    main()
