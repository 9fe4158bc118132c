"""Whole models under torch.compile on a GPU: Tilewright beside Inductor, both frozen, in bf16.

    python benchmarks/torch_models.py [resnet50] [convnext] [bert] [gpt2] [gpt2-lm]

Each model has its own process and empty caches. The processes compile side by side, and then take turns on the GPU.
A run is one replay of a CUDA graph that holds the whole call. Weights are random.
"""

import multiprocessing
import os
import sys
import tempfile
import time

import torch
import transformers
from torch._inductor import config as inductor_config

from tilewright.bench.markdown import heading, ratio, row
from tilewright.frontends.pytorch.backend import backend
from tilewright.report.units import duration
from tilewright.runtime.timing import host_stopwatch, interleaved_medians

MODELS = {
    "resnet50": lambda: transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)),
    "convnext": lambda: transformers.ConvNextModel(transformers.ConvNextConfig(layer_scale_init_value=0.1)),
    "bert": lambda: transformers.BertModel(transformers.BertConfig()),
    "gpt2": lambda: transformers.GPT2Model(transformers.GPT2Config(use_cache=False)),
    "gpt2-lm": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)),
}
VISION = "resnet50", "convnext"
TITLES = {
    "resnet50": "ResNet-50, batch 32, channels-last",
    "convnext": "ConvNeXt-T, batch 32, channels-last",
    "bert": "BERT-base, 8×512",
    "gpt2": "GPT-2, 8×512",
    "gpt2-lm": "GPT-2 with its output head, 8×512",
}
COLUMNS = "Model", "Tilewright", "Inductor", "Eager", "Ratio", "Ours, from Python", "Cold compiles", "Errors"


def build(name):
    """The model in bf16, its input, and the fp32 model's answer."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = MODELS[name]().eval()
        x = torch.randn(32, 3, 224, 224) if name in VISION else torch.randint(30000, (8, 512))
    if name in VISION:
        model, x = model.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
    expected = model(x)[0]
    return model.bfloat16(), x.bfloat16() if x.is_floating_point() else x, expected


def graph_stopwatch(call, replays=20):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()

    def measure():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / replays

    return measure


def first_call(compiled, x):
    start = time.perf_counter()
    compiled(x)
    torch.cuda.synchronize()
    return time.perf_counter() - start


@torch.no_grad()
def compare(name, all_compiled, turn):
    torch.backends.cudnn.benchmark = True
    try:
        model, x, expected = build(name)
        torch.compile(torch.sin, backend="aot_eager")(expected)  # neither contender pays for importing Dynamo
        contenders = {"Tilewright": torch.compile(model, backend=backend, options={"freeze": True})}
        compile_seconds = {"Tilewright": first_call(contenders["Tilewright"], x)}
        inductor_config.freezing = True
        contenders |= {"Inductor": torch.compile(model), "eager": model}
        compile_seconds["Inductor"] = first_call(contenders["Inductor"], x)
    finally:
        all_compiled.wait()
    with turn:
        errors = [((run(x)[0] - expected).norm() / expected.norm()).item() for run in contenders.values()]
        times = interleaved_medians([graph_stopwatch(lambda run=run: run(x)) for run in contenders.values()])
        calls = host_stopwatch(
            lambda: ([contenders["Tilewright"](x) is None for _ in range(50)], torch.cuda.synchronize())
        )
        from_python = duration(interleaved_medians([calls], 3)[0] / 50)
        cold = "; ".join(f"{compile_seconds[each]:.1f} s" for each in ("Tilewright", "Inductor"))
        wrong = "; ".join(f"{error:.1%}" for error in errors)
        row(TITLES[name], *map(duration, times), ratio(times[1] / times[0]), from_python, cold, wrong)


if __name__ == "__main__":
    names, spawn = sys.argv[1:] or list(MODELS), multiprocessing.get_context("spawn")
    all_compiled, turn, processes = spawn.Barrier(len(names), timeout=600), spawn.Lock(), []
    heading(*COLUMNS)
    with tempfile.TemporaryDirectory() as caches:
        for name in names:
            for variable in ("TILEWRIGHT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
                os.environ[variable] = f"{caches}/{name}/{variable}"
            processes.append(spawn.Process(target=compare, args=(name, all_compiled, turn)))
            processes[-1].start()
        for process in processes:
            process.join()
    sys.exit(any(process.exitcode for process in processes))
