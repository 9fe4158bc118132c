"""Reads one layer of a GPTQ or an AWQ checkpoint. Both keep eight 4-bit values in each int32, in different orders."""

import numpy as np

import tilewright as tw

AWQ_COLUMNS = np.array([0, 2, 4, 6, 1, 3, 5, 7])  # that each nibble holds, from the lowest up


def nibbles(words):
    """A new last axis of eight, from the lowest up."""
    return (words[..., None] >> np.arange(0, 32, 4) & 15).astype(np.uint8)


def from_gptq(qweight, qzeros, scales):
    """(K/8, N), (groups, N/8) and (groups, N). For desc_act=False: a g_idx that scatters the groups is not read."""
    values = nibbles(qweight).transpose(0, 2, 1).reshape(-1, qweight.shape[1])
    zeros = nibbles(qzeros).reshape(scales.shape) + 1 & 15  # they are stored less one
    return tw.prepack(values, scales=scales, zeros=zeros, bits=4)


def from_awq(qweight, qzeros, scales):
    """(K, N/8), (groups, N/8) and (groups, N)."""
    values, zeros = (nibbles(words)[..., AWQ_COLUMNS.argsort()].reshape(len(words), -1) for words in (qweight, qzeros))
    return tw.prepack(values, scales=scales, zeros=zeros, bits=4)


def words_of(eights):
    return sum(eights[..., place].astype(np.int32) << 4 * place for place in range(8))


if __name__ == "__main__":
    rng, (k, n, group) = np.random.default_rng(0), (256, 64, 128)
    values, zeros = rng.integers(0, 16, (k, n)), rng.integers(1, 16, (k // group, n))
    scales, x = rng.random(zeros.shape).astype(np.float16), rng.standard_normal((3, k), np.float32)
    expected = x @ ((values - zeros.repeat(group, 0)) * scales.repeat(group, 0))

    gptq = words_of(values.reshape(-1, 8, n).transpose(0, 2, 1)), words_of((zeros - 1).reshape(len(zeros), -1, 8))
    awq = (words_of(each.reshape(len(each), -1, 8)[..., AWQ_COLUMNS]) for each in (values, zeros))
    for name, w in ("GPTQ", from_gptq(*gptq, scales)), ("AWQ", from_awq(*awq, scales)):
        np.testing.assert_allclose(tw.matmul(x, w), expected, atol=1e-3)
        print(f"{name}: {w.shape} weights multiply as they should")
