"""Fits the mesh's operator model to Tenstorrent's measurements, and scores it on every third row, which is left out.

    python benchmarks/mesh_cycles.py FOLDER [--write]

FOLDER is perf_lib/op_model/scripts/perf_data of tenstorrent/tt-budabackend (Apache-2.0).
"""

import csv
import sys
from pathlib import Path

import numpy as np

from tilewright.backends.tensix.formats import parse_fidelity
from tilewright.hardware.operator_cycles import FILE, elementwise_terms, matmul_terms

FOLDERS = {"wormhole": "wormhole_b0", "grayskull": "grayskull"}
SHARED = {name: f"{name}-op" for name in ("add", "multiply", "maximum", "exp", "gelu", "log", "reciprocal")}
SHARED |= {"sigmoid": "sigmoid-op", "sqrt": "sqrt-op"}
FILES = {
    "wormhole": {
        "matmul": "matmul-l1-acc-fp16-op",
        "nop": "nop-fp16-op",
        "tanh": "tanh-op",
        "reduce": "whb0-reduce-c",
        **SHARED,
    },
    "grayskull": {"matmul": "matmul-op", "nop": "nop-op", **SHARED},
}


def sample(row):
    """The model's terms for one mblock, and the cycles that it took."""
    short = "output_mb_r" in row
    keys = ("output_t", "output_mb_r", "output_mb_c", "output_ub_r", "output_ub_c")
    t, m, n, a, b = (
        int(row[key]) for key in (keys if short else ("t", "mblock_m", "mblock_n", "ublock_rt", "ublock_ct"))
    )
    inputs = int(row["last-input-idx-recorded"]) - int(row["first-input-idx-recorded"]) + 1 if short else 1
    measured = float(row["total-runtime" if short else "runtime"]) / inputs / t
    if "m_k" in row:
        phases = parse_fidelity(row["math_fidelity"])
        return matmul_terms(m * n, a, b, int(row["m_k"]), int(row["u_kt"]), phases), measured
    return elementwise_terms(m * n, a, b), measured


def relative_terms(path):
    """Each row's terms over its cycles, so that a perfect model gives 1."""
    with path.open(encoding="utf-8-sig") as file:
        return np.array([np.divide(*sample(row)) for row in csv.DictReader(file)])


def fit(rows):
    """Least squares of the relative error. A term whose weight would be negative is dropped."""
    weights = np.linalg.lstsq(rows, np.ones(len(rows)))[0]
    if weights.min() < -1e-9:
        return fit(rows * (np.arange(len(weights)) != weights.argmin()))
    return np.abs(weights).round(2)


def main(folder, *flags):
    lines = [
        "# Cycles for each term in operator_cycles.py. Written by benchmarks/mesh_cycles.py, which fits them to",
        "# the measurements in tenstorrent/tt-budabackend (Apache-2.0).",
    ]
    for architecture, files in FILES.items():
        lines += ["", f"[{architecture}]"]
        errors = []
        for name, stem in files.items():
            rows = relative_terms(Path(folder, FOLDERS[architecture], f"{stem}-performance.csv"))
            weights = fit(np.delete(rows, np.s_[2::3], axis=0))
            errors += list(own := abs(rows[2::3] @ weights - 1))
            lines.append(f"{name} = {weights.tolist()}")
            median, p90 = np.quantile(own, [0.5, 0.9])
            print(f"{architecture:<10}{name:<11}{len(own):>4} rows, median {median:.1%}, p90 {p90:.1%}")
        print(f"{architecture:<10}{'all':<11}{len(errors):>4} rows, median {np.median(errors):.1%}")
    if "--write" in flags:
        FILE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
