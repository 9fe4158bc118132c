"""The mesh's quick timing model beside the chip simulator, which runs the printed kernels.

    python benchmarks/mesh_accuracy.py [--machine n150] [--microbatch 4] [--policy optimal ...] [--models mlp ...]

A model is one of tests/small_models.py, or a file that mesh_models.py has saved, such as FOLDER/minilm.onnx. Both
times include the same assumed cost of reprogramming, so the last column leaves it out.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from mesh_models import SHAPES

import tilewright as tw

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import small_models


def published(path):
    """With random pixels, or random tokens of one sentence."""
    random, shapes = np.random.default_rng(0), SHAPES[path.stem]
    if "input_ids" not in shapes:
        return path, {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    ids = random.integers(1000, 30000, shapes["input_ids"])
    return path, {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def compare(name, machine, overrides):
    with tempfile.TemporaryDirectory() as folder:
        path, inputs = published(Path(name)) if name.endswith(".onnx") else getattr(small_models, name)(Path(folder))
        shapes = {key: array.shape for key, array in inputs.items()}
        plan = tw.plan(path, machine=machine, shapes=shapes, overrides=overrides)
        outputs, chip = plan._program.run([inputs] * overrides["microbatch"])
        error = small_models.error_of(outputs[-1].values(), path, inputs)
    own = plan._mapping.machine
    fixed, quick = len(plan.epochs) * own.mesh.reprogram_cycles / own.clock_hz, plan._simulated_seconds
    print(
        f"{Path(name).stem:<9}{overrides['policy']:<8}{len(plan.epochs)} epochs, error {error:.1%}: predicted "
        f"{plan.predicted_seconds * 1e6:6.1f} µs, quick {quick * 1e6:6.1f}, chip {chip * 1e6:6.1f}, "
        f"{quick / chip - 1:+6.1%}, or {(quick - fixed) / (chip - fixed) - 1:+6.1%}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--machine", default="n150")
    parser.add_argument("--microbatch", type=int, default=4)
    parser.add_argument("--policy", nargs="+", default=["optimal"])
    parser.add_argument("--models", nargs="+", default=["mlp", "encoder", "cnn"])
    arguments = parser.parse_args()
    for policy in arguments.policy:
        for name in arguments.models:
            compare(name, arguments.machine, {"microbatch": arguments.microbatch, "policy": policy})
