"""The examples in Triton, in the manner of its tutorials: TMA descriptors, persistent matmuls, a few configurations.

The benchmark times every configuration and keeps the fastest for each shape, as `triton.autotune` would.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


class Config(NamedTuple):
    m: int
    n: int
    warps: int
    stages: int


DEPTH = 64
PRODUCTS = [
    Config(128, 256, 8, 3),
    Config(128, 128, 8, 4),
    Config(128, 128, 4, 4),
    Config(256, 128, 8, 3),
    Config(128, 64, 4, 4),
]
ATTENTIONS = [
    Config(128, 128, 8, 2),
    Config(128, 128, 8, 3),
    Config(128, 64, 8, 3),
    Config(128, 64, 4, 3),
    Config(64, 64, 4, 3),
]
ROWS = [Config(rows, 0, warps, 1) for rows, warps in ((1, 4), (1, 8), (1, 16), (4, 4), (16, 4))]


def _sms(tensor: torch.Tensor) -> int:
    return torch.cuda.get_device_properties(tensor.device).multi_processor_count if tensor.is_cuda else 2


@triton.jit
def _origin(tile, tiles_m, tiles_n, BM: tl.constexpr, BN: tl.constexpr):
    first = tile // (8 * tiles_n) * 8
    height, within = min(tiles_m - first, 8), tile % (8 * tiles_n)
    return (first + within % height) * BM, within // height * BN


@triton.jit
def _matmul_epilogue(a, b, scale, bias, residual, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    tiles_m, tiles_n = tl.cdiv(M, BM), tl.cdiv(N, BN)
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0)):
        m, n = _origin(tile, tiles_m, tiles_n, BM, BN)
        acc = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            acc = tl.dot(a.load([m, k]), b.load([k, n]), acc)
        columns = n + tl.arange(0, BN)
        acc = acc * tl.load(scale + columns, columns < N)[None, :] + tl.load(bias + columns, columns < N)[None, :]
        acc = 0.5 * acc * (1 + tl.erf(acc * 0.7071067811865476)) + residual.load([m, n])
        out.store([m, n], acc.to(out.dtype))


def matmul_epilogue(c: Config, a: Any, b: Any, scale: Any, bias: Any, residual: Any, out: Any) -> None:
    boxes = (a, [c.m, DEPTH]), (b, [DEPTH, c.n]), (residual, [c.m, c.n]), (out, [c.m, c.n])
    x, y, added, result = (TensorDescriptor.from_tensor(*box) for box in boxes)
    tiles = triton.cdiv(out.shape[0], c.m) * triton.cdiv(out.shape[1], c.n)
    _matmul_epilogue[(min(tiles, _sms(a) * (1 if c.warps == 8 else 2)),)](
        x,
        y,
        scale,
        bias,
        added,
        result,
        *out.shape,
        a.shape[1],
        c.m,
        c.n,
        DEPTH,
        num_warps=c.warps,
        num_stages=c.stages,
    )


@triton.jit
def _gated_mlp(x, gate_weight, up_weight, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    tiles_m, tiles_n = tl.cdiv(M, BM), tl.cdiv(N, BN)
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=True):
        m, n = _origin(tile, tiles_m, tiles_n, BM, BN)
        gate, up = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            inputs = x.load([m, k])
            gate = tl.dot(inputs, gate_weight.load([n, k]).T, gate)
            up = tl.dot(inputs, up_weight.load([n, k]).T, up)
        out.store([m, n], (gate * tl.sigmoid(gate) * up).to(out.dtype))


def gated_mlp(c: Config, x: Any, gate_weight: Any, up_weight: Any, out: Any) -> None:
    n = c.n // 2  # for each of the two products
    boxes = (x, [c.m, DEPTH]), (gate_weight, [n, DEPTH]), (up_weight, [n, DEPTH]), (out, [c.m, n])
    tiles = triton.cdiv(out.shape[0], c.m) * triton.cdiv(out.shape[1], n)
    _gated_mlp[(min(tiles, _sms(x) * (1 if c.warps == 8 else 2)),)](
        *(TensorDescriptor.from_tensor(*box) for box in boxes),
        *out.shape,
        x.shape[1],
        c.m,
        n,
        DEPTH,
        num_warps=c.warps,
        num_stages=c.stages,
    )


@triton.jit
def _rms_norm(x, weight, out, epsilon, M, N, BM: tl.constexpr, BN: tl.constexpr):
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, BN)[None, :]
    inside = (rows < M) & (columns < N)
    values = tl.load(x + rows * N + columns, inside, 0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / N + epsilon)
    tl.store(out + rows * N + columns, values * factor * tl.load(weight + columns, columns < N), inside)


def rms_norm(c: Config, x: Any, weight: Any, out: Any, epsilon: float) -> None:
    width = triton.next_power_of_2(x.shape[1])
    rows = min(c.m, max(16384 // width, 1))
    _rms_norm[(triton.cdiv(x.shape[0], rows),)](x, weight, out, epsilon, *x.shape, rows, width, num_warps=c.warps)


@triton.jit
def _attend(
    acc,
    total,
    top,
    query,
    k,
    v,
    batch,
    head,
    first,
    low,
    high,
    scale,
    window,
    BM: tl.constexpr,
    BN: tl.constexpr,
    D: tl.constexpr,
    MASKED: tl.constexpr,
):
    for start in range(low, high, BN):
        scores = tl.dot(query, k.load([batch, head, start, 0]).reshape(BN, D).T)
        if MASKED:
            distance = (first + tl.arange(0, BM))[:, None] - (start + tl.arange(0, BN))[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, shrink = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        acc = tl.dot(weights.to(query.dtype), v.load([batch, head, start, 0]).reshape(BN, D), acc * shrink[:, None])
        total, top = total * shrink + tl.sum(weights, 1), new_top
    return acc, total, top


@triton.jit
def _attention(
    q,
    k,
    v,
    sinks,
    out,
    scale,
    window,
    heads,
    group,
    BM: tl.constexpr,
    BN: tl.constexpr,
    D: tl.constexpr,
    SINKS: tl.constexpr,
):
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * BM
    batch, head = tl.program_id(1) // heads, tl.program_id(1) % heads
    query, acc, shared = q.load([batch, head, first, 0]).reshape(BM, D), tl.zeros((BM, D), tl.float32), head // group
    top, total, whole = tl.full((BM,), -1e30, tl.float32), tl.zeros((BM,), tl.float32), 0
    if SINKS:
        top, total = tl.zeros((BM,), tl.float32) + tl.load(sinks + head) * 1.4426950408889634, total + 1
        low, whole = max(first - window + 1, 0) // BN * BN, min(tl.cdiv(max(first + BM - window, 0), BN) * BN, first)
        acc, total, top = _attend(
            acc, total, top, query, k, v, batch, shared, first, low, whole, scale, window, BM, BN, D, True
        )
    acc, total, top = _attend(
        acc, total, top, query, k, v, batch, shared, first, whole, first, scale, window, BM, BN, D, False
    )
    acc, total, top = _attend(
        acc, total, top, query, k, v, batch, shared, first, first, first + BM, scale, window, BM, BN, D, True
    )
    out.store([batch, head, first, 0], (acc / total[:, None]).to(query.dtype).reshape(1, 1, BM, D))


def attention_sinks(c: Config, q: Any, k: Any, v: Any, sinks: Any, out: Any, scale: float, window: int) -> None:
    batch, heads, length, width = q.shape
    heights = (q, c.m), (k, c.n), (v, c.n), (out, c.m)
    *inputs, result = (TensorDescriptor.from_tensor(each, [1, 1, rows, width]) for each, rows in heights)
    _attention[(triton.cdiv(length, c.m), batch * heads)](
        *inputs,
        sinks,
        result,
        scale * 1.4426950408889634,
        window,
        heads,
        heads // k.shape[1],
        c.m,
        c.n,
        width,
        sinks is not None,
        num_warps=c.warps,
        num_stages=c.stages,
    )


def causal_attention(c: Config, q: Any, k: Any, v: Any, out: Any, scale: float) -> None:
    attention_sinks(c, q, k, v, None, out, scale, 2**30)


@triton.jit
def _cross_entropy(x, weight, labels, parts, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, part = tl.program_id(0) * BM, tl.program_id(1)
    rows = m + tl.arange(0, BM)
    label, top = tl.load(labels + rows, rows < M).to(tl.int32), tl.full((BM,), -3e38, tl.float32)
    total, picked = tl.zeros((BM,), tl.float32), tl.zeros((BM,), tl.float32)
    for n in range(part * BN, N, tl.num_programs(1) * BN):
        logits, words = tl.zeros((BM, BN), tl.float32), n + tl.arange(0, BN)[None, :]
        for k in range(0, K, BK):
            logits = tl.dot(x.load([m, k]), weight.load([n, k]).T, logits)
        logits = tl.where(words < N, logits, -float("inf"))
        picked += tl.sum(tl.where(words == label[:, None], logits, 0), 1)
        new_top = tl.maximum(top, tl.max(logits, 1))
        total, top = total * tl.exp(top - new_top) + tl.sum(tl.exp(logits - new_top[:, None]), 1), new_top
    tl.store(parts + 2 * part * M + rows, top + tl.log(total), rows < M)
    tl.store(parts + (2 * part + 1) * M + rows, picked, rows < M)


@triton.jit
def _merge_losses(parts, losses, M, count, BM: tl.constexpr, PARTS: tl.constexpr):
    rows, part = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, PARTS)[:, None]
    at, inside = parts + 2 * part * M + rows[None, :], (part < count) & (rows[None, :] < M)
    sums = tl.load(at, inside, -float("inf"))
    top = tl.max(sums, 0)
    tl.store(
        losses + rows,
        top + tl.log(tl.sum(tl.exp(sums - top[None, :]), 0)) - tl.sum(tl.load(at + M, inside, 0), 0),
        rows < M,
    )


def cross_entropy(c: Config, x: Any, weight: Any, labels: Any, losses: Any) -> None:
    tiles = triton.cdiv(rows := x.shape[0], c.m)
    count = max(_sms(x) * (1 if c.warps == 8 else 2) // tiles, 1)
    parts = losses.new_empty(count, 2, rows)
    inputs = TensorDescriptor.from_tensor(x, [c.m, DEPTH]), TensorDescriptor.from_tensor(weight, [c.n, DEPTH])
    _cross_entropy[(tiles, count)](
        *inputs, labels, parts, rows, *weight.shape, c.m, c.n, DEPTH, num_warps=c.warps, num_stages=c.stages
    )
    _merge_losses[(triton.cdiv(rows, 64),)](parts, losses, rows, count, 64, triton.next_power_of_2(count))
