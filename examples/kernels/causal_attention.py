"""Causal attention with an online softmax. Several query heads may share a head of keys."""

from math import e, inf, log2

import torch

from tilewright import lang as tl


@tl.kernel
def causal_attention(q, k, v, out, scale):
    """All are (batch, heads, length, width). `scale` is positive."""
    batches, heads, length, _ = q.shape
    for batch, head, rows in tl.parallel(batches, heads, tl.tiles(length)):
        shared, query = head // (heads // k.shape[1]), q[batch, head, rows]
        top, total, acc = tl.full((rows, 1), -inf), tl.zeros((rows, 1)), tl.zeros((rows, v.shape[3]))
        for keys in tl.tiles(rows.stop):
            scores = tl.where(keys.index <= rows.index[:, None], query @ k[batch, shared, keys].T, -inf)
            # In base 2, and with the scale applied late, a weight takes one FMA and one exponential.
            new_top = tl.maximum(top, scores.max(1, keepdims=True) * (scale * log2(e)))
            weights, shrink = tl.exp2(scores * (scale * log2(e)) - new_top), tl.exp2(top - new_top)
            total = total * shrink + weights.sum(1, keepdims=True)
            acc = acc * shrink + weights.astype(v.dtype) @ v[batch, shared, keys]
            top = new_top
        out[batch, head, rows] = acc * (1 / total)


if __name__ == "__main__":
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    q, k, v = (torch.randn(2, heads, 333, 64).bfloat16() for heads in (4, 2, 2))
    out = torch.empty_like(q)

    causal_attention(q, k, v, out, 0.125)
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = attend(q.float(), k.float(), v.float(), is_causal=True, enable_gqa=True)
    torch.testing.assert_close(out.float(), expected, atol=2e-2, rtol=1e-2)
    print("it matches PyTorch")
