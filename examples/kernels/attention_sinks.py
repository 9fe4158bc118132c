"""Attention over a sliding window, with a sink: a learnt score for each head, which takes weight and has no value."""

from math import e, inf, log2

import torch

from tilewright import lang as tl


@tl.kernel
def attention_sinks(q, k, v, sinks, out, scale, *, window):
    """A query sees the last `window` keys up to its own. `scale` is positive."""
    batches, heads, length, _ = q.shape
    for batch, head, rows in tl.parallel(batches, heads, tl.tiles(length)):
        shared, query = head // (heads // k.shape[1]), q[batch, head, rows]
        top, total = tl.full((rows, 1), sinks[head] * log2(e)), tl.full((rows, 1), 1)
        acc, position = tl.zeros((rows, v.shape[3])), rows.index[:, None]
        for keys in tl.tiles(tl.maximum(rows.start - window, 0), rows.stop):
            is_seen = (keys.index <= position) & (keys.index > position - window)
            scores = tl.where(is_seen, query @ k[batch, shared, keys].T, -inf)
            new_top = tl.maximum(top, scores.max(1, keepdims=True) * (scale * log2(e)))
            weights, shrink = tl.exp2(scores * (scale * log2(e)) - new_top), tl.exp2(top - new_top)
            total = total * shrink + weights.sum(1, keepdims=True)
            acc = acc * shrink + weights.astype(v.dtype) @ v[batch, shared, keys]
            top = new_top
        out[batch, head, rows] = acc * (1 / total)


if __name__ == "__main__":
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    q, k, v = (torch.randn(2, 4, 333, 64).bfloat16() for _ in range(3))
    sinks, out = torch.randn(4), torch.empty_like(q)

    attention_sinks(q, k, v, sinks, out, 0.125, window=100)
    distance = torch.arange(333)[:, None] - torch.arange(333)
    scores = (q.float() @ k.float().mT * 0.125).masked_fill((distance < 0) | (distance >= 100), -inf)
    weights = torch.cat([scores, sinks[:, None, None].expand(2, 4, 333, 1)], -1).softmax(-1)[..., :-1]
    torch.testing.assert_close(out.float(), weights @ v.float(), atol=2e-2, rtol=1e-2)
    print("it matches PyTorch")
