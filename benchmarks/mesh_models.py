"""Published models on a simulated n150, at a microbatch of 64, under every policy.

    python benchmarks/mesh_models.py FOLDER [minilm] [resnet50] [bert-large] [--netlist FILE.yaml]

FOLDER keeps the ONNX files, which are downloaded or exported if they are not there; that needs transformers.
BERT-large is its 24 layers, with random weights. --netlist sums up a plan by TT-BUDA, to set beside `nlp`.
"""

import argparse
import gc
import re
import time
from collections import Counter
from math import prod
from pathlib import Path
from shutil import copyfile
from statistics import geometric_mean, mean

import numpy as np

import tilewright as tw
from tilewright.bench.mesh import rehearse_model
from tilewright.mesh.options import POLICIES

MICROBATCH = 64
RNG = np.random.default_rng(0)
TOKENS = RNG.integers(1000, 30000, (1, 128))
INPUTS = {
    "minilm": {"input_ids": TOKENS, "attention_mask": 1 * (np.arange(128) < 100)[None], "token_type_ids": 0 * TOKENS},
    "resnet50": {"pixels": RNG.standard_normal((1, 3, 224, 224), np.float32)},
    "bert-large": {"hidden": RNG.standard_normal((1, 384, 1024), np.float32)},
}


def obtain(name, path):
    import torch
    import transformers
    from huggingface_hub import hf_hub_download

    if name == "minilm":
        copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
        return
    if name == "resnet50":
        model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    else:
        sizes = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
        model = transformers.BertModel(transformers.BertConfig(**sizes, attn_implementation="eager")).encoder
    example = tuple(map(torch.from_numpy, INPUTS[name].values()))
    torch.onnx.export(model.eval(), example, path, input_names=list(INPUTS[name]), dynamo=False)


def summary(epochs):
    """Of epochs given as lists of (is it a matmul with weights, grid)."""
    cores = mean(sum(prod(grid) for _, grid in epoch) for epoch in epochs)
    grids = Counter("x".join(map(str, grid)) for epoch in epochs for has_weights, grid in epoch if has_weights)
    counts = ", ".join(f"{count} of {grid}" for grid, count in grids.most_common(6))
    return f"{len(epochs)} epochs, {sum(map(len, epochs))} operators, {cores:.1f} cores; matmuls with weights: {counts}"


def netlist_epochs(path):
    graphs = path.read_text().split("\ngraphs:")[1].split("\nprograms:")[0].split("input_count:")[1:]
    pattern = r"\{type: (\w+), grid_loc: .*?grid_size: \[(\d+), (\d+)\], inputs: \[(.*?)\]"
    return [
        [(kind == "matmul" and "weight" in reads, (int(r), int(c))) for kind, r, c, reads in re.findall(pattern, graph)]
        for graph in graphs
    ]


def has_weights(op):
    return any(read.is_weights for read in op.operator.reads)


def ceiling(mapping):
    """Inputs a second if every operator ran on its most efficient grid, and no core ever waited."""
    work = sum(min(model.cores * model.kernel_cycles for model in models) for models in mapping.legal.values())
    return mapping.machine.clock_hz * prod(mapping.machine.grid) / work


def gain_of_optimal(name, path):
    rates, shapes = {}, {key: array.shape for key, array in INPUTS[name].items()}
    for policy in POLICIES:
        start = time.perf_counter()
        model = tw.compile(path, machine="n150", shapes=shapes, overrides={"policy": policy, "microbatch": MICROBATCH})
        plan, seconds = model.plan, time.perf_counter() - start
        rates[policy] = MICROBATCH / plan._simulated_seconds
        print(
            f"{name:<11}{policy:<8}{rates[policy]:>6,.0f}/s simulated, {MICROBATCH / plan.predicted_seconds:>6,.0f}/s "
            f"predicted, {len(plan.epochs):>2} epochs, mapped in {seconds:.1f} s",
            flush=True,
        )
        if policy == "nlp":
            print(" " * 19 + summary([[(has_weights(op), op.model.grid) for op in e.ops] for e in plan.epochs]))
        if policy == "optimal":
            print(" " * 19 + f"no mapping could pass {ceiling(plan._mapping):,.0f}/s")
        if policy == "optimal" and name != "bert-large":
            print(" " * 19 + f"error {rehearse_model(model, INPUTS[name]).error:.1e} against ONNX Runtime")
        del model, plan
        gc.collect()  # or two copies of BERT-large's weights would be held
    return rates.pop("optimal") / max(rates.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--netlist", type=Path)
    arguments, gains = parser.parse_args(), {}
    if arguments.netlist:
        print("TT-BUDA:", summary(netlist_epochs(arguments.netlist)))
    for name in arguments.models or INPUTS:
        if not (path := arguments.folder / f"{name}.onnx").exists():
            obtain(name, path)
        gains[name] = gain_of_optimal(name, path)
    print(
        *(f"{name} {gain:.2f}×" for name, gain in gains.items()),
        f"mean {geometric_mean(gains.values()):.2f}×",
        sep=", ",
    )
