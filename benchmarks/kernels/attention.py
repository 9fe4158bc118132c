"""`tw.attention`, with its default plans, against the fastest of PyTorch's fused kernels.

python benchmarks/kernels/attention.py [prefill] [decode] [paged] [sparse] [training] [error] [memory]

A row is (batch, heads, heads of keys, queries, keys, width). SEED draws the rows that are not listed.
"""

import os
import random
import sys
from functools import cache, partial
from typing import Any

import torch
from racing import DEVICE, OURS, Case, compile_ahead, normal, table
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewright as tw
from tilewright.bench import markdown

CAUSAL = [
    (4, 32, 8, 4096, 4096, 128),
    (1, 32, 8, 16384, 16384, 128),
    (1, 32, 8, 2048, 2048, 128),
    (1, 32, 8, 512, 512, 64),
    (8, 12, 12, 512, 512, 64),
]
FULL = [
    (1, 24, 24, 4608, 4608, 128),
    (2, 10, 10, 4096, 4096, 64),
    (2, 20, 20, 1024, 77, 64),
    (64, 12, 12, 197, 197, 64),
    (8, 12, 12, 512, 512, 64),
    (64, 12, 12, 128, 128, 32),
    (8, 20, 20, 1500, 1500, 64),
    (2, 16, 16, 1024, 1024, 72),
]
DECODE = [
    (1, 32, 8, 1, 1024, 128),
    (1, 32, 8, 1, 32768, 128),
    (16, 32, 8, 1, 4096, 128),
    (128, 32, 8, 1, 1024, 128),
    (8, 32, 8, 1, 2048, 64),
]
ON_THE_CPU = [
    ((1, 12, 12, 512, 512, 64), False),
    ((1, 32, 8, 1024, 1024, 128), True),
    ((8, 12, 12, 197, 197, 64), False),
    ((1, 20, 20, 1500, 1500, 64), False),
    ((4, 12, 12, 333, 333, 64), True),
    ((1, 32, 8, 1, 4096, 128), False),
    ((8, 12, 12, 1, 700, 64), False),
]
HEADS = [
    (32, 8, 128),
    (28, 4, 128),
    (64, 8, 128),
    (40, 40, 128),
    (32, 8, 64),
    (14, 2, 64),
    (16, 16, 64),
    (32, 32, 96),
    (16, 8, 256),
]
PEERS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
PAGE = 16


def operands(
    batch: int, heads: int, shared: int, queries: int, keys: int, width: int, dtype: Any = torch.bfloat16
) -> list[Any]:
    sizes = (queries, heads), (keys, shared), (keys, shared)
    return [normal(batch, length, count, width, dtype=dtype).transpose(1, 2) for length, count in sizes]


def fused(backend: SDPBackend, q: Any, k: Any, v: Any, **options: Any) -> Any:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options)


def _peers(row: tuple[int, ...], **options: Any) -> dict[str, Any]:
    """The efficient kernel takes no shared heads, and the CPU has only the flash one."""
    names = ["flash"] if DEVICE == "cpu" else [name for name in PEERS if name != "efficient" or row[1] == row[2]]
    return {name: partial(fused, PEERS[name], **options) for name in names}


def plain(row: tuple[int, ...], causal: bool, dtype: Any = torch.bfloat16) -> Case:
    contenders = {OURS: partial(tw.attention, causal=causal)} | _peers(row, is_causal=causal)
    return Case(f"{row}{' causal' * causal}", partial(operands, *row, dtype), contenders)


def drawn(count: int, is_decoding: bool) -> list[Case]:
    rng, cases = random.Random(f"{os.environ.get('SEED', 4)} {is_decoding}"), []
    for _ in range(count):
        (heads, shared, width), keys = (
            rng.choice(HEADS),
            int(2 ** rng.uniform(*((9, 14) if is_decoding else (7.5, 13)))),
        )
        batch = max(1, int(2 ** rng.uniform(*((12, 17) if is_decoding else (10, 14)))) // keys)
        row = batch, heads, shared, 1 if is_decoding else keys, keys, width
        cases.append(plain(row, not is_decoding and rng.random() < 0.6))
    return cases


def _paged_operands(row: tuple[int, ...]) -> list[Any]:
    q, k, v = operands(*row)
    order = torch.randperm(row[0] * row[4] // PAGE, device=DEVICE)
    caches = [
        each.transpose(1, 2).reshape(-1, PAGE, row[2], row[5])[order.argsort()].transpose(1, 2) for each in (k, v)
    ]
    return [
        q,
        k,
        v,
        *caches,
        order.view(row[0], -1).int(),
        torch.full(row[:1], row[4], device=DEVICE, dtype=torch.int32),
    ]


def paged(row: tuple[int, ...]) -> Case:
    contenders = {
        OURS: lambda q, _, __, k, v, pages, lengths: tw.attention(q, k, v, causal=True, pages=pages, lengths=lengths),
        "our own dense": lambda q, k, v, *_: tw.attention(q, k, v, causal=True),
    }
    return Case(str(row), partial(_paged_operands, row), contenders)


@cache
def _masks(batch: int, length: int, window: int | None) -> tuple[Any, Any]:
    """As a tensor, and for FlexAttention. Without a window, it hides half of the keys on average."""
    from torch.nn.attention.flex_attention import create_block_mask

    index, ends = (
        torch.arange(length, device=DEVICE),
        torch.linspace(length / 4, length * 3 / 4, batch, device=DEVICE).int(),
    )

    def is_seen(sequence: Any, _: Any, query: Any, key: Any) -> Any:
        return key < ends[sequence] if window is None else (key <= query) & (key >= query - window)

    mask = is_seen(torch.arange(batch, device=DEVICE)[:, None, None, None], None, index[:, None], index)
    return mask, create_block_mask(is_seen, batch, None, length, length, device=DEVICE)


@cache
def _flex() -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=False)


def sparse(row: tuple[int, ...], window: int | None) -> Case:
    masks = partial(_masks, row[0], row[4], window)
    contenders = {
        OURS: lambda *qkv: tw.attention(*qkv, **({"window": (window, 0)} if window else {"mask": masks()[0]})),
        "cuDNN": lambda *qkv: fused(SDPBackend.CUDNN_ATTENTION, *qkv, attn_mask=masks()[0]),
        "FlexAttention": lambda *qkv: _flex()(*qkv, block_mask=masks()[1], enable_gqa=True),
    }
    return Case(f"{row} {f'window {window}' if window else 'padding'}", partial(operands, *row), contenders)


def training(row: tuple[int, ...], causal: bool) -> Case:
    def both(forward: Any, *tensors: Any) -> Any:
        leaves = [each.detach().requires_grad_() for each in tensors[:3]]
        return torch.autograd.grad(forward(*leaves), leaves, tensors[3])

    case = plain(row, causal)
    contenders = {name: partial(both, forward) for name, forward in case.contenders.items()}
    return Case(case.name, lambda: [*operands(*row), operands(*row)[0]], contenders)


def errors() -> None:
    markdown.heading("RMS error against float64, over the best peer's", "bf16, σ = 1", "σ = 4", "f16, σ = 1", "σ = 4")
    for row, causal in (
        ((1, 8, 2, 1024, 1024, 128), True),
        ((2, 4, 4, 197, 197, 64), False),
        ((2, 8, 2, 1, 4096, 128), False),
    ):
        ratios = []
        for dtype, spread in (torch.bfloat16, 1), (torch.bfloat16, 4), (torch.float16, 1), (torch.float16, 4):
            case = plain(row, causal, dtype)
            q, k, v = case.operands()
            exact = fused(SDPBackend.MATH, q.double() * spread, k.double(), v.double(), is_causal=causal)
            found = {name: float((call(q * spread, k, v) - exact).norm()) for name, call in case.contenders.items()}
            ratios.append(f"{found.pop(OURS) / min(found.values()):.2f}")
        markdown.row(case.name, *ratios)


def memory() -> None:
    markdown.heading("Queries × keys, for 8 heads of 128", "Bytes beyond operands and results")
    for keys in 1000, 100_000:
        for queries in 1, keys:
            q, k, v = operands(1, 8, 2, queries, keys, 128)
            torch.cuda.reset_peak_memory_stats()
            before, out = torch.cuda.memory_allocated(), tw.attention(q, k, v, causal=True)
            markdown.row(f"{queries:,} × {keys:,}", f"{torch.cuda.max_memory_allocated() - before - out.nbytes:,}")
            del out


def tables() -> dict[str, list[Case]]:
    if DEVICE == "cpu":
        dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16}
        return {name: [plain(*each, dtype) for each in ON_THE_CPU] for name, dtype in dtypes.items()}
    listed = [plain(row, True) for row in (*CAUSAL, (2, 8, 4, 4096, 4096, 256))] + [plain(row, False) for row in FULL]
    return {
        "prefill, listed": listed,
        "prefill, drawn": drawn(len(listed), False),
        "decode, listed": [plain(row, False) for row in DECODE],
        "decode, drawn": drawn(len(DECODE), True),
        "paged, decoding": [paged(row) for row in DECODE],
        "paged, prefill": [paged(row) for row in ((1, 32, 8, 2048, 2048, 128), (4, 32, 8, 512, 4096, 128))],
        "sparse": [
            sparse((2, 32, 8, 8192, 8192, 128), 1024),
            sparse((1, 64, 8, 4096, 4096, 64), 128),
            sparse((32, 12, 12, 512, 512, 64), None),
            sparse((4, 32, 8, 4096, 4096, 128), None),
        ],
        "training": [
            training(CAUSAL[0], True),
            training(CAUSAL[4], True),
            training(FULL[1], False),
            training(FULL[3], False),
            training(FULL[4], False),
        ],
    }


def main() -> None:
    def is_wanted(title: str) -> bool:
        return not sys.argv[1:] or title.startswith(tuple(sys.argv[1:]))

    wanted = {title: cases for title, cases in tables().items() if is_wanted(title)}
    compile_ahead([case for cases in wanted.values() for case in cases], lambda name: name not in PEERS)
    table(wanted)
    if is_wanted("error"):
        errors()
    if is_wanted("memory") and DEVICE == "cuda":
        memory()


if __name__ == "__main__":
    main()
