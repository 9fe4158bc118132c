"""Whether `optimal` ever loses to another policy, in the quick simulator, on small graphs and small microbatches.

    python benchmarks/mesh_policies.py [--seeds 0 8] [--sweep]

The graphs are the tests' small models, a few matmuls, and random graphs. --sweep also gives each rival other targets.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import tilewright as tw
from tilewright.mesh.options import RIVALS

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests/mesh")]
from small_models import cnn, encoder, mlp
from test_mesh import random_model

PRODUCTS = ("256x256x256", "1024x1024x1024", "64x4096x1024", "4096x4096x4096")
TARGETS = (2_000, 5_000, 15_000, 50_000)


def problems(folder, seeds):
    yield from ((name, name) for name in PRODUCTS)
    yield from ((build.__name__, build(folder)[0]) for build in (mlp, encoder, cnn))
    yield from ((f"random {seed}", random_model(folder, seed)[0]) for seed in seeds)


def gain(problem, microbatch, targets):
    """Over the best rival, and which that is."""

    def seconds(policy, target=None):
        overrides = {"policy": policy, "microbatch": microbatch, **({"target_cycles": target} if target else {})}
        return tw.plan(problem, machine="n150", overrides=overrides)._simulated_seconds

    rivals = [(policy, target) for policy in RIVALS for target in (None, *(targets if policy != "cnn" else ()))]
    least, rival = min(((seconds(*each), each) for each in rivals), key=lambda pair: pair[0])
    return least / seconds("optimal"), rival


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 8))
    parser.add_argument("--sweep", action="store_true")
    arguments, gains = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for name, problem in problems(Path(folder), range(*arguments.seeds)):
            found = {size: gain(problem, size, TARGETS if arguments.sweep else ()) for size in (1, 16)}
            gains += [ratio for ratio, _ in found.values()]
            print(
                f"{name:<16}",
                *(f"at {size}: {ratio:.3f}× {rival}" for size, (ratio, rival) in found.items()),
                flush=True,
            )
    lost = sum(each < 1 for each in gains)
    print(f"{lost} of {len(gains)} lost; least {min(gains):.3f}×, mean {geometric_mean(gains):.2f}×")
