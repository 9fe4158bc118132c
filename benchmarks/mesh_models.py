"""Published models on a simulated n150, at a microbatch of 64, under every policy.

    python benchmarks/mesh_models.py FOLDER [minilm] [resnet50] [bert-large] [bert-base] [--sweep] [--netlist FILE.yaml]

FOLDER keeps the ONNX files, which are downloaded or exported if they are not there; that needs transformers.
BERT-large is its 24 layers, with random weights. BERT-base is four such layers, which the policies were not
developed on, and runs only if it is named. --sweep gives each rival its best target_cycles.
--netlist sums up a plan by TT-BUDA, to set beside `nlp`.
"""

import argparse
import re
import time
from collections import Counter
from math import inf, prod
from pathlib import Path
from shutil import copyfile
from statistics import geometric_mean, mean

import tilewright as tw
from tilewright.hardware.catalog import load_machine
from tilewright.mesh.contest import map_graph, timed_if_under
from tilewright.mesh.mapping import Mapper
from tilewright.mesh.options import POLICIES

MICROBATCH = 64
TARGETS = [1000 * thousands for thousands in (25, 35, 40, 50, 60, 70, 80, 100, 120, 140, 170, 200, 260, 330, 450)]
SHAPES = {
    "minilm": dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (1, 128)),
    "resnet50": {"pixels": (1, 3, 224, 224)},
    "bert-large": {"hidden": (1, 384, 1024)},
    "bert-base": {"hidden": (1, 256, 768)},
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
        width, layers = SHAPES[name]["hidden"][-1], 24 if name == "bert-large" else 4
        sizes = {"hidden_size": width, "intermediate_size": 4 * width}
        sizes |= {"num_hidden_layers": layers, "num_attention_heads": width // 64}
        model = transformers.BertModel(transformers.BertConfig(**sizes, attn_implementation="eager")).encoder
    example = tuple(map(torch.randn, SHAPES[name].values()))
    torch.onnx.export(model.eval(), example, path, input_names=list(SHAPES[name]), dynamo=False)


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


def best_of_rival(mapper, policy, sweeps):
    """Its fastest mapping in the timing model, and that one's target."""
    best = None
    for target in (None, *(TARGETS if sweeps and policy != "cnn" else ())):
        if timed := timed_if_under(mapper, policy, target, best[0].cycles if best else inf):
            best = timed, target
    return best


def gain_of_optimal(name, path, sweeps):
    graph = tw.plan(path, machine="n150", shapes=SHAPES[name], overrides={"policy": "window"})._graph
    rates, machine, overrides = {}, load_machine("n150"), {"microbatch": MICROBATCH}
    mapper = Mapper(graph, machine, overrides)
    for policy in POLICIES:
        start = time.process_time()
        if policy == "optimal":
            timed, target = map_graph(graph, machine, overrides), None
        else:
            timed, target = best_of_rival(mapper, policy, sweeps)
        rates[policy], mapping = MICROBATCH * machine.clock_hz / timed.cycles, timed.mapping
        print(
            f"{name:<11}{policy:<8}{rates[policy]:>7,.1f}/s simulated,",
            f"{MICROBATCH / mapping.predicted_seconds:>7,.1f}/s predicted,",
            f"{len(mapping.epochs):>2} epochs, target {target}, {time.process_time() - start:.1f} s",
            flush=True,
        )
        if policy == "nlp":
            print(" " * 19 + summary([[(has_weights(op), op.model.grid) for op in e.ops] for e in mapping.epochs]))
        if policy == "optimal":
            print(" " * 19 + f"no mapping could pass {ceiling(mapping):,.0f}/s")
    return rates.pop("optimal") / max(rates.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--netlist", type=Path)
    arguments, gains = parser.parse_args(), {}
    if arguments.netlist:
        print("TT-BUDA:", summary(netlist_epochs(arguments.netlist)))
    for name in arguments.models or ("minilm", "resnet50", "bert-large"):
        if not (path := arguments.folder / f"{name}.onnx").exists():
            obtain(name, path)
        gains[name] = gain_of_optimal(name, path, arguments.sweep)
    print(
        *(f"{name} {gain:.2f}×" for name, gain in gains.items()),
        f"mean {geometric_mean(gains.values()):.2f}×",
        sep=", ",
    )
