"""What the cost models are fitted to, by name: the suites' rows, and workloads of every kind drawn at random."""

import random
from dataclasses import replace

from survey import FAMILIES, layers, products

from tilewright.bench.drawn import drawn_products
from tilewright.bench.tables import workloads_of
from tilewright.frontends.workload import parse_workload
from tilewright.hardware.catalog import load_machine
from tilewright.ops.tensor import Tensor, round_up

FITTED_SEEDS = {2: 165, 7: 100, 8: 50}  # of the suite `drawn`, with their rows. Its figures must come from another
HARD = "777x3584x18944 200x3584x18944 456x4544x4544 509x2048x512 122x4864x896 932x2304x768 1582x1536x1536"


def fused(workload):
    out = workload.lower().results[0]
    bias = Tensor.dense(out.dtype, out.shape[1:2])
    return replace(
        workload, name=f"{workload.name} gelu", bias=bias, options={**workload.options, "activation": "gelu"}
    )


def rows(*suites, suffix=""):
    return [parse_workload(text + suffix, load_machine("h100")) for suite in suites for text in workloads_of(suite)]


def survey_workloads():
    return {f"survey {family} {each.name}": each for family, workloads in FAMILIES.items() for each in workloads}


def suite_workloads():
    aligned = rows("sdxl", "square", "llm")
    workloads = [*aligned, *rows("ragged"), *map(fused, aligned), *rows("sdxl", suffix="_f16xf16xf32")]
    return {workload.name: workload for workload in workloads}


def drawn_workloads(seed=6):
    rng = random.Random(seed)

    def size(low, high, multiple=1):
        return round_up(int(2 ** rng.uniform(low, high)), multiple)

    def shapes(count, m, n, k, batch=(0, 0), multiple=64, most=5e10):
        found = []
        while len(found) < count:
            b, *sizes = size(*batch), size(*m), size(*n, multiple), size(*k, multiple)
            largest = b * max(sizes[0] * sizes[1], sizes[0] * sizes[2], sizes[1] * sizes[2])
            if b * sizes[0] * sizes[1] * sizes[2] < most and largest < 6e7:
                found.append(f"{b}*" * (b > 1) + "x".join(map(str, sizes)) + rng.choice(["", "", ":nn"]))
        return " ".join(found)

    def convolutions(count, most):
        found = []
        while len(found) < count:
            n, c, side, k = size(0, 6), size(4, 10, 8), size(3, 7.5), size(4, 10, 8)
            taps, stride = rng.choice([1, 3, 3, 3, 5]), rng.choice([1, 1, 1, 2])
            if 1e8 < n * c * k * (side * taps / stride) ** 2 < most and n * side**2 * max(c, k) < 4e7:
                found.append((n, c, side, k, taps, stride))
        return found

    texts = [text for seed, count in FITTED_SEEDS.items() for text in drawn_products(seed, count)]
    public = [parse_workload(text, load_machine("h100")) for text in (*texts, *HARD.split())]
    kinds = {
        "public": [workload for workload in public if workload.lower().problem.flops < 9e11],
        "suite": rows("resnet", "unet"),
        "any": products(shapes(36, (0, 14), (6, 14), (7, 14))),
        "middling": products(shapes(20, (9, 12.5), (9, 12.5), (9, 13))),
        "fused": map(fused, products(shapes(8, (7, 14), (8, 13), (8, 12)))),
        "off lines": products(shapes(16, (7, 14), (5, 12), (5, 12), multiple=8)),
        "deep": products(shapes(12, (3, 9), (4, 9), (13, 18))),
        "shallow": products(shapes(16, (13, 19), (3, 9), (3, 7), multiple=8)),
        "tall": products(shapes(12, (13, 17), (6, 9), (6, 9))),
        "batched": products(shapes(10, (3, 9), (4, 9), (4, 8), batch=(4, 11), multiple=16)),
        "fp32": products(shapes(22, (0, 13), (6, 13), (6, 15), most=8e9), "f32"),
        "tf32": products(shapes(8, (0, 13), (6, 13), (6, 15), most=2e10), "f32", precision="tf32"),
        "fp64": products(shapes(8, (0, 12), (6, 12), (6, 15), most=8e9), "f64"),
        "layer": layers(convolutions(20, 4e10)),
        "fp32 layer": layers(convolutions(8, 5e9), "f32"),
        "streamed": products(shapes(26, (6.5, 10), (11, 14), (10.5, 13.5), multiple=256)),
        "small fp64": products(shapes(8, (7, 10), (7, 10), (7, 11)), "f64"),
        "small fp32": products(shapes(6, (7, 10), (7, 10), (7, 11)), "f32"),
    }
    return {f"{kind} {workload.name}": workload for kind, workloads in kinds.items() for workload in workloads}
