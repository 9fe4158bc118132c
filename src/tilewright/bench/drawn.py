"""A suite that cannot be tuned to: layers of public models, each with a number of rows drawn at random.

transformers.csv gives each model's widths. It leaves out a vocabulary that is no multiple of 8, where cuBLAS is
several times slower than it could be, as that would flatter us.
"""

import csv
import random
from pathlib import Path

MOST_ROWS = 16_384
_LARGEST_OUTPUT = 1 << 30  # elements; only a vocabulary's layer can pass it
_MODELS = Path(__file__).with_name("transformers.csv")


def _layers(model: dict[str, str]) -> list[tuple[int, int]]:
    """The distinct (N, K) of its linear layers, with projections of one input both apart and fused."""
    hidden, intermediate, queries, keys = (int(model[key]) for key in ("hidden", "intermediate", "queries", "keys"))
    layers = [(queries + 2 * keys, hidden), (hidden, queries), (intermediate, hidden), (hidden, intermediate)]
    if model["gated"] == "1":
        layers.append((2 * intermediate, hidden))
    if model["vocabulary"]:
        layers.append((int(model["vocabulary"]), hidden))
    return list(dict.fromkeys(layers))


def drawn_products(seed: int, count: int) -> list[str]:
    """A model, one of its layers, and M log-uniformly. A longer list starts with the shorter one."""
    with _MODELS.open(encoding="utf-8", newline="") as lines:
        models = [_layers(model) for model in csv.DictReader(lines)]
    uniform = random.Random(seed).random  # the one method whose sequence Python promises to keep
    products: list[str] = []
    while len(products) < count:
        layers = models[int(uniform() * len(models))]
        (n, k), m = layers[int(uniform() * len(layers))], int((MOST_ROWS + 1) ** uniform())
        if m * n <= _LARGEST_OUTPUT:
            products.append(f"{m}x{n}x{k}")
    return products
