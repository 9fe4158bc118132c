"""The tables of docs/performance.md and docs/padding.md that come from `tilewright bench` and `tilewright pad`.

python benchmarks/suites.py --help
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean, median

import typer
from plot import draw

from tilewright.bench.contest import OURS
from tilewright.bench.markdown import heading, mean_and_lowest, ratio, row
from tilewright.bench.tables import workloads_of
from tilewright.report.units import duration

app = typer.Typer()
IMAGES = Path(__file__).resolve().parents[1] / "docs" / "images"
UNCHAINED, ONE_THREAD = "--set dependent_launch=false", {"OMP_NUM_THREADS": "1", "TILEWRIGHT_NUM_THREADS": "1"}
LOSING = 0.98


def tilewright(command, environment=()):
    call = [sys.executable, "-m", "tilewright", *command.split(), "--json"]
    return json.loads(subprocess.check_output(call, env=os.environ | dict(environment)))


def label(workload):
    if not workload.startswith("conv:"):
        return workload.partition("_")[0]
    size = dict(re.findall(r"(\w+)=(\w+)", workload))
    extras = "".join(f", {key} {size[key]}" for key in ("stride", "groups") if size[key] != "1")
    return "{n} of {h}×{w}, {c} → {k}, {r}×{s}".format(**size) + extras


def bench(arguments, environment=()):
    return {label(each["workload"]): each for each in tilewright(f"bench {arguments}", environment)["rows"]}


def ratios_of(run, key="ratio"):
    return {name: each[key] for name, each in run.items()}


def prediction_error(run):
    return median(abs(each["predicted_seconds"] / each["seconds"][OURS] - 1) for each in run.values())


def print_rows(title, runs, means):
    """A column for each run, with the first one's times. `means` says which rows each closing line covers."""
    heading(title, "Ours", "Peer", *runs)
    first = next(iter(runs.values()))
    for name, outcome in first.items():
        times = outcome["seconds"][OURS], outcome["seconds"][OURS] * outcome["ratio"]
        row(name, *map(duration, times), *(ratio(run[name]["ratio"]) if name in run else "" for run in runs.values()))
    for text, is_counted in means.items():
        columns = ([each["ratio"] for name, each in run.items() if is_counted(name)] for run in runs.values())
        row(text, "", "", *(ratio(geometric_mean(column)) if column else "" for column in columns))
    error = prediction_error(first)
    print(f"\nThe times are those of the first column of ratios. Their predictions' median error is {error:.0%}.")


def print_picture(file, title, runs):
    draw(IMAGES / file, title, {name: ratios_of(run) for name, run in runs.items()})
    print(f"\n![{title}](images/{file})")


def is_large(name):
    m, n, _ = map(int, name.split("x"))
    return m >= 1024 and n >= 640


MATMUL_MEANS = {"Geometric mean": lambda name: True, "The same, of rows with M ≥ 1024 and N ≥ 640": is_large}


@app.command()
def gpu_drawn(seed: int = 13):
    command = f"drawn --machine cuda --seed {seed}"
    default, invariant = bench(command), bench(f"{command} --set batch_invariant=true")
    heading("bf16, over cuBLAS", "Mean", "Lowest", f"Rows under {LOSING}")
    for name, ratios in {
        "Chained": ratios_of(default),
        "Mixed: one of PyTorch's kernels between the calls, whose own time is taken off": ratios_of(
            default, "mixed_ratio"
        ),
        "Chained, with `--set batch_invariant=true`": ratios_of(invariant),
    }.items():
        row(name, *mean_and_lowest(ratios.values()), sum(each < LOSING for each in ratios.values()))
    lowest = sorted(ratios_of(default, "mixed_ratio").items(), key=lambda each: each[1])[:3]
    print("\nThe lowest mixed rows are " + "; ".join(f"{name}, {ratio(value)}" for name, value in lowest) + ".")
    print(f"The median error of the predicted times is {prediction_error(default):.0%}.")


@app.command()
def gpu_matmul():
    commands = {
        "bf16": "sdxl square llm",
        "Bias, GELU": "sdxl square llm --bias --activation gelu",
        "f16 → f32": " ".join(f"{workload}_f16xf16xf32" for workload in workloads_of("sdxl")),
    }
    commands |= {f"{name}, without": f"{command} {UNCHAINED}" for name, command in commands.items()}
    runs = {name: bench(f"{command} --machine cuda") for name, command in commands.items()}
    print_picture("matmul-gpu.svg", "Matmul against cuBLAS", {name: runs[name] for name in ("bf16", "bf16, without")})
    print_rows("M×N×K", runs, MATMUL_MEANS)
    ragged = {"bf16": bench("ragged --machine cuda"), "bf16, without": bench(f"ragged --machine cuda {UNCHAINED}")}
    print_rows("`ragged`", ragged, {"Geometric mean": lambda name: True})


@app.command()
def gpu_conv():
    runs = {
        "bf16": bench("resnet unet grouped --machine cuda"),
        "Bias, ReLU": bench("resnet unet --machine cuda --bias --activation relu"),
    }
    print_picture("conv-gpu.svg", "Convolution against cuDNN", runs)
    title = "Geometric mean, without the first row and the grouped ones"
    print_rows("Images, channels and filter", runs, {title: lambda name: " 3 →" not in name and "groups" not in name})


@app.command()
def gpu_portable():
    heading("`tilewright run` with", "Ours", "cuBLAS", "Ratio")
    for options in "--set kernel=portable", "--set kernel=portable --set permute=false":
        (outcome,) = bench(f"4096x4096x4096 --machine cuda {options}").values()
        row(f"`{options}`", *(duration(outcome["seconds"][name]) for name in (OURS, "cuBLAS")), ratio(outcome["ratio"]))


def on_the_cpu(arguments):
    command = f"{arguments} --machine cpu"
    return {
        "All threads": bench(command),
        "One thread": bench(command, ONE_THREAD),
        "All threads, and only our weights prepacked": bench(f"{command} --prepack"),
    }


@app.command()
def cpu_matmul(max_gflop: float = 60):
    runs = on_the_cpu(f"sdxl square llm ragged --max-gflop {max_gflop}")
    print_picture("matmul-cpu.svg", "Matmul against the faster of NumPy and PyTorch", runs)
    print_rows("M×N×K", runs, MATMUL_MEANS)


@app.command()
def cpu_bf16():
    run = bench("2048x1280x1280 1024x1024x1024 128x4096x4096 16x4096x4096 --machine cpu --dtype bf16")
    print_rows("M×N×K, in bf16", {"Over PyTorch": run}, {})


@app.command()
def cpu_conv():
    runs = on_the_cpu("resnet unet grouped --batch 1")
    print_rows("Images, channels and filter", runs, {"Geometric mean": lambda name: True})


@app.command()
def cpu_padding():
    heading("Shape", "Advice", "Tilewright", "NumPy", words=2)
    for shape in "2x1024x1024", "1x4096x4096", "16x4096x4096", "256x1024x4096", "1024x1024x1024":
        record = tilewright(f"pad {shape} --machine cpu --measure", ONE_THREAD)
        timed, seconds = f"+{max(record['measured']['pad_bytes'].values())} bytes", record["measured"]["seconds"]
        changes = (f"{seconds[name]['padded'] / seconds[name]['dense'] - 1:+.1%}" for name in (OURS, "NumPy"))
        row(shape, timed if any(record["pad_bytes"].values()) else f"declined; timed at {timed}", *changes)


if __name__ == "__main__":
    app()
