"""The default plan is one of hundreds, and another machine or shape may choose any of them."""

import random

import pytest
from support import STORAGES, any_candidate, check_conv2d, check_matmul

pytestmark = pytest.mark.gpu
SEEDS = range(40)


def common_options(rng):
    dtype = rng.choice(["bf16", "bf16", "f16", "f32", "f64"])
    return {
        "device": "cuda",
        "dtypes": (dtype, dtype, rng.choice([dtype, dtype, "f32"])),
        "activation": rng.choice([None, "relu"]),
        "overrides": any_candidate(rng),
    }


def size(rng, most, multiple=1):
    return multiple * int((most / multiple) ** rng.random() + 0.5)


@pytest.mark.parametrize("seed", SEEDS)
def test_matmul(seed):
    rng = random.Random(seed)
    limits = rng.choice([(600, 600, 600), (100, 200, 30_000), (30_000, 200, 200)])
    m, n, k = (
        most // 2 + size(rng, most // 2) if most > 600 else size(rng, most, rng.choice([1, 8])) for most in limits
    )
    batch = rng.choice([(), (), (3,)])
    storages = tuple(rng.choice(["dense", "transposed", *STORAGES]) for _ in range(3))
    sides = {"bias": rng.choice([None, (n,), (m, 1)]), "residual": rng.choice([None, "dense"])}
    check_matmul((*batch, m, k), (*batch, k, n), storages=storages, **sides, **common_options(rng))


@pytest.mark.parametrize("seed", SEEDS)
def test_convolution(seed):
    rng = random.Random(seed)
    groups, channels, filters = rng.choice(
        [(1, size(rng, 600), size(rng, 300)), (size(rng, 48, 8), *[rng.choice([1, 2, 4, 8, 16])] * 2), (3, 40, 24)]
    )
    x = size(rng, 5), groups * channels, 12 + size(rng, 40), 12 + size(rng, 40)
    w = groups * filters, channels, rng.randint(1, 5), rng.randint(1, 5)
    geometry = {name: (rng.randint(1, 2), rng.randint(1, 2)) for name in ("stride", "dilation")}
    geometry["padding"] = tuple(rng.randint(0, 3) for _ in range(4))
    formats = tuple(rng.random() < 0.8 for _ in range(3))
    sides = {"bias": rng.random() < 0.5, "residual": rng.random() < 0.3}
    check_conv2d(x, w, channels_last=formats, **geometry, **sides, **common_options(rng))
