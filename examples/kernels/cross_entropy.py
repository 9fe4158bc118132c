"""A language model's head and its cross-entropy in one kernel. The logits are never written."""

import torch

from tilewright import lang as tl

LOWEST = -3e38  # finite, so that two parts with no words merge to no NaN


def combine(earlier, later):
    """Two parts of the vocabulary, each as its largest logit, its sum of exponentials, and the label's logit."""
    top = tl.maximum(earlier[0], later[0])
    total = earlier[1] * tl.exp(earlier[0] - top) + later[1] * tl.exp(later[0] - top)
    return top, total, earlier[2] + later[2]


@tl.kernel
def cross_entropy(x, weight, labels, losses):
    for rows in tl.parallel(tl.tiles(x.shape[0])):
        label = labels[rows].astype("i32")[:, None]
        top, total, picked = tl.full((rows, 1), LOWEST), tl.zeros((rows, 1)), tl.zeros((rows, 1))
        for words in tl.tiles(weight.shape[0]):
            logits = tl.zeros((rows, words))
            for depth in tl.tiles(x.shape[1]):
                logits += x[rows, depth] @ weight[words, depth].T
            picked += tl.where(words.index == label, logits, 0).sum(1, keepdims=True)
            new_top = tl.maximum(top, logits.max(1, keepdims=True))
            total = total * tl.exp(top - new_top) + tl.exp(logits - new_top).sum(1, keepdims=True)
            top = new_top
        # Few rows would leave most cores idle, so the planner may share the vocabulary among them.
        top, total, picked = tl.merge(combine, top, total, picked)
        losses[rows] = (top + tl.log(total) - picked).sum(1)


if __name__ == "__main__":
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    x, weight = torch.randn(100, 192).bfloat16(), (torch.randn(5003, 192) / 8).bfloat16()
    labels, losses = torch.randint(5003, (100,)), torch.empty(100)

    cross_entropy(x, weight, labels, losses)
    expected = torch.nn.functional.cross_entropy(x.float() @ weight.float().T, labels, reduction="none")
    torch.testing.assert_close(losses, expected, atol=1e-4, rtol=1e-4)
    print("it matches PyTorch")
