"""Requests whose shapes never repeat, each timed whole.

    python benchmarks/serving.py [minilm] [undeclared] [repeated] [decoder] [start] [memory] [speech] [bert]

All but `bert` run on the CPU in fp32, beside ONNX Runtime with as many threads. `bert` runs on a GPU in bf16, beside
Inductor, with random weights. The others download theirs from Hugging Face.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

import tilewright as tw
from tilewright.bench.markdown import heading, ratio, row
from tilewright.hardware.host import host_cpu
from tilewright.report.units import duration

REQUESTS, BLOCK = 500, 20
PAUSE_SECONDS = 0.15  # for the other side's threads to stop spinning
CPU_RANGES, GPU_RANGES = (range(1, 9), range(4, 70)), (range(1, 65), range(4, 513))
SCRATCH = tempfile.TemporaryDirectory()
CACHE = Path(SCRATCH.name)


def download(repository, name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, name)


def minilm_file():
    return download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def session(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = host_cpu().cores, 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def distinct_shapes(ranges, count, seed=0):
    batches, lengths = ranges
    picks = np.random.default_rng(seed).choice(len(batches) * len(lengths), count, replace=False)
    return [(batches[pick // len(lengths)], lengths[pick % len(lengths)]) for pick in picks]


def padded_batch(batch, length):
    """One sequence fills the length, and the others are padded."""
    rng = np.random.default_rng([batch, length])
    mask = np.arange(length) < np.append(rng.integers(1, length + 1, batch - 1), length)[:, None]
    ids = rng.integers(1000, 30000, (batch, length)) * mask
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def timed(call, request):
    start = time.perf_counter()
    call(request)
    return time.perf_counter() - start


def in_turns(calls, requests, pause=PAUSE_SECONDS):
    """Each contender's seconds for each request. They take turns, a block of requests at a time."""
    seconds = [[] for _ in calls]
    for first in range(0, len(requests), BLOCK):
        for own, call in zip(seconds, calls, strict=True):
            time.sleep(pause)
            own += [timed(call, request) for request in requests[first : first + BLOCK]]
    return np.array(seconds)


def latencies(ours, theirs):
    for percent in 50, 99:
        own, other = (np.percentile(each, percent) for each in (ours, theirs))
        yield from (duration(own), ratio(other / own))


def error_of(ours, theirs):
    return float(np.linalg.norm(np.float64(ours) - theirs) / np.linalg.norm(theirs))


def cache_files():
    return len(list(CACHE.iterdir()))


class CountingCompiles:
    """Each case has a process and an empty cache of its own, so a compile shows as a new file there."""

    def __init__(self, call):
        self.call, self.requests = call, 0

    def __call__(self, request):
        before = CACHE.stat().st_mtime_ns
        result = self.call(request)
        self.requests += CACHE.stat().st_mtime_ns != before
        return result


def minilm(declares=True):
    path, requests = minilm_file(), [padded_batch(*shape) for shape in distinct_shapes(CPU_RANGES, REQUESTS)]
    started = time.perf_counter()
    model = tw.compile(path, machine="cpu", shapes={"input_ids": CPU_RANGES} if declares else None)
    ranges = f"ranges that take {time.perf_counter() - started:.0f} s to build" if declares else "no ranges declared"
    ours, peer = CountingCompiles(lambda feeds: model.run(None, feeds)), session(path)
    peer.run(None, padded_batch(CPU_RANGES[0][-1], CPU_RANGES[1][-1]))  # its arena grows to the full
    seconds = in_turns([ours, lambda feeds: peer.run(None, feeds)], requests)
    worst = max(error_of(ours(feeds)[0], peer.run(None, feeds)[0]) for feeds in requests[:20])
    row(f"MiniLM, with {ranges}", *latencies(*seconds), ours.requests, f"{worst:.0e}")


def repeated():
    """The plan for a range, against the plan for one shape alone."""
    path, ratios = minilm_file(), {}
    ranged = tw.compile(path, machine="cpu", shapes={"input_ids": CPU_RANGES})
    for shape in [(1, 9), (1, 40), *distinct_shapes(CPU_RANGES, 6, seed=1)]:
        alone, feeds = tw.compile(path, machine="cpu", shapes={"input_ids": shape}), padded_batch(*shape)
        seconds = np.array([[timed(lambda model: model(**feeds), each) for each in (ranged, alone)] for _ in range(22)])  # noqa: B023
        ratios[shape] = median(seconds[1:, 0] / seconds[1:, 1])
    spread = f"{geometric_mean(ratios.values()):.2f} ({min(ratios.values()):.2f} to {max(ratios.values()):.2f})"
    row(f"The time of a range's plan over that of the shape's own, at {len(ratios)} shapes", spread)


def export_decoder(path):
    import torch
    import transformers

    model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", attn_implementation="eager").eval()
    caches = [f"{kind}{layer}" for layer in range(model.config.n_layer) for kind in ("key", "value")]

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, ids, mask, positions, *past):
            cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
            penalty = (1.0 - mask[:, None, None, :].float()) * torch.finfo(torch.float32).min
            result = self.model(ids, past_key_values=cache, attention_mask=penalty, position_ids=positions)
            return result.logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    ones, past = torch.ones(1, 1, dtype=torch.long), torch.zeros(1, 12, 3, 64)
    axes = {"ids": {0: "batch"}, "positions": {0: "batch"}, "mask": {0: "batch", 1: "total"}}
    axes |= {f"past_{name}": {0: "batch", 2: "past"} for name in caches}
    names = {"input_names": ["ids", "mask", "positions", *(f"past_{name}" for name in caches)]}
    arguments = ones, ones.expand(1, 4), ones, *[past.clone() for _ in caches]
    torch.onnx.export(
        Step(), arguments, path, **names, output_names=["logits", *caches], dynamic_axes=axes, dynamo=False
    )


def decoder():
    """DistilGPT2 writes 500 tokens greedily, one a call, from an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        export_decoder(path := f"{folder}/decoder.onnx")
        contenders = tw.compile(path, machine="cpu"), session(path)
    names = [port.name for port in contenders[0].get_inputs()]

    def writer(model, tokens):
        caches = [np.zeros((1, 12, 0, 64), np.float32)] * (len(names) - 3)

        def step(position):
            given = [np.array([tokens[-1:]]), np.ones((1, position + 1), np.int64), np.array([[position]]), *caches]
            logits, *caches[:] = model.run(None, dict(zip(names, given, strict=True)))
            tokens.append(int(logits.argmax()))

        return step

    texts = [464], [464]
    ours, theirs = map(writer, contenders, texts)
    ours = CountingCompiles(ours)
    seconds = in_turns([ours, theirs], range(REQUESTS))
    row(
        "DistilGPT2", *latencies(*seconds), ours.requests, "the same tokens" if texts[0] == texts[1] else "other tokens"
    )


FIRST_ANSWER = """
import sys, time
start = time.perf_counter()
import tilewright as tw, numpy as np
ids = np.ones((1, 16), np.int64)
tw.load(sys.argv[1])(input_ids=ids, attention_mask=ids, token_type_ids=ids)
print(time.perf_counter() - start)
assert not {"onnx", "torch"} & sys.modules.keys()
"""


def start():
    """A fresh process with an empty kernel cache. The file is in the page cache, and bytecode is cached, as by pip."""
    with tempfile.TemporaryDirectory() as folder:
        tw.compile(minilm_file(), machine="cpu", shapes={"input_ids": GPU_RANGES}).save(
            path := Path(folder, "minilm.tw")
        )
        environment = os.environ | {
            "TILEWRIGHT_CACHE_DIR": f"{folder}/cache",
            "PYTHONPYCACHEPREFIX": f"{folder}/bytecode",
        }
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [sys.executable, "-c", FIRST_ANSWER, path]
        seconds = [float(subprocess.check_output(command, env=environment)) for _ in range(7)]
        figure = f"From `import tilewright` to MiniLM's first answer, from a file of {path.stat().st_size / 1e6:.0f} MB"
        row(figure, f"{median(seconds):.2f} s, with {len(list(Path(folder).glob('cache/*')))} kernels compiled")


SMALL_ENCODER = """<ir_version: 9, opset_import: ["": 18]> encoder (float[batch, length, 8] x) => (float[batch, 1, 8] y)
    <int64[1] along = {1}> {
    q = MatMul(x, w)  k = Transpose<perm=[0, 2, 1]>(x)  scores = MatMul(q, k)  weights = Softmax(scores)
    mixed = MatMul(weights, x)  y = ReduceMean(mixed, along)
}"""


def memory():
    """Attention and a mean over an open axis, at 20,000 distinct shapes."""
    import onnx

    proto = onnx.parser.parse_model(SMALL_ENCODER)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(8, dtype=np.float32), "w"))
    model, data = tw.compile(proto, machine="cpu"), np.ones(200 * 128 * 8, np.float32)
    for number, (batch, length) in enumerate(distinct_shapes((range(1, 201), range(1, 129)), 20_000), 1):
        assert abs(model(x=data[: batch * length * 8].reshape(batch, length, 8))["y"] - 1).max() < 1e-4
        if number in (1000, 15_000, 20_000):
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
            mappings = len(Path("/proc/self/maps").read_text().splitlines())
            held = f"{resident / 2**20:.0f} MiB, {mappings} mappings, {cache_files()} cache files"
            row(f"Memory after {number:,} distinct shapes", held)


def with_phases_given(path):
    """Kokoro takes the phase of spectra that hold only rounding noise, so ONNX Runtime does not agree even with itself
    once its optimisations are off. Here the phases are an input, and the model's own are a second output."""
    import onnx

    proto, name = onnx.load(path), "/decoder/decoder/generator/Where_1_output_0"
    for node in proto.graph.node:
        node.input[:] = ["phases" if each == name else each for each in node.input]
    proto.graph.input.append(onnx.helper.make_tensor_value_info("phases", onnx.TensorProto.FLOAT, [1, 11, "frames"]))
    proto.graph.output.append(onnx.helper.make_empty_tensor_value_info(name))
    return proto.SerializeToString()


def speech():
    """Piper with its noise scaled to zero, and Kokoro with a random style. The last sentence comes twice."""
    rng = np.random.default_rng(0)

    def piper(length):
        ids = rng.integers(1, 60, (1, length))
        return {"input": ids, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}

    def kokoro(length):
        style = rng.standard_normal((1, 256), np.float32) / 10
        return {"input_ids": rng.integers(1, 150, (1, length)), "style": style, "speed": np.float32([1])}

    voices = {
        piper: download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        kokoro: download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    }
    for request, path in voices.items():
        contenders, sentences = (tw.compile(path, machine="cpu"), session(path)), [*map(request, (20, 31, 26, 24))]
        requests, name = [*sentences, feeds := sentences[-1]], request.__name__.title()
        ours, theirs = in_turns([partial(each.run, None) for each in contenders], requests)
        times = (f"{own:.2f} s ({other:.2f} s)" for own, other in zip(ours, theirs, strict=True))
        row(f"{name}: four sentences, and the last again (ONNX Runtime)", "; ".join(times))
        waves = [each.run(None, feeds)[0] for each in contenders]
        row(f"{name}: relative error of the wave", f"{error_of(*waves):.0e}")
    contenders = tw.compile(edited := with_phases_given(path), machine="cpu"), session(edited)
    frames = np.zeros((1, 11, waves[1].size // 5 + 1), np.float32)
    feeds |= {"phases": contenders[1].run(None, feeds | {"phases": frames})[1]}
    row("Kokoro, given the same phases", f"{error_of(*(each.run(None, feeds)[0] for each in contenders)):.0e}")


def bert():
    """Both are frozen, and warmed on 500 other shapes. A request ends when its result is ready on the GPU."""
    import torch
    import transformers
    from torch._inductor import config

    from tilewright.frontends.pytorch.backend import backend

    config.freezing = True
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would cost Inductor 50 ms for each new shape
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.BertModel(transformers.BertConfig()).eval().bfloat16()
    shapes = distinct_shapes(GPU_RANGES, 2 * REQUESTS)
    requests = [{name: torch.from_numpy(x).cuda() for name, x in padded_batch(*shape).items()} for shape in shapes]

    def server(**options):
        compiled = torch.compile(model, dynamic=True, **options)
        return lambda feeds: (compiled(**feeds)[0], torch.cuda.synchronize())[0]

    ours, theirs = CountingCompiles(server(backend=backend, options={"freeze": True})), server()
    with torch.no_grad():
        warming = [sum(timed(call, feeds) for feeds in requests[:REQUESTS]) for call in (ours, theirs)]
        cold, seconds = ours.requests, in_turns([ours, theirs], requests[REQUESTS:], pause=0)
        worst = max(
            error_of(*(each.float().numpy(force=True) for each in (ours(x), model(**x)[0]))) for x in requests[:10]
        )
    title = "BERT-base, warmed in {:.0f} s, over Inductor, warmed in {:.0f} s".format(*warming)
    row(title, *latencies(*seconds), ours.requests - cold, f"{worst:.0e}")


LATENCIES = {"minilm": minilm, "undeclared": partial(minilm, declares=False), "decoder": decoder, "bert": bert}
CASES = LATENCIES | {"repeated": repeated, "start": start, "memory": memory, "speech": speech}
LATENCY_COLUMNS = "Case", "Median", "Ratio", "99th percentile", "Ratio", "Requests that compiled", "Worst error"


def run(name):
    warnings.simplefilter("ignore")
    os.environ["TILEWRIGHT_CACHE_DIR"] = str(CACHE)
    CASES[name]()


if __name__ == "__main__":
    names = sys.argv[1:] or [name for name in CASES if name != "bert"]
    for are_latencies, group in groupby(names, LATENCIES.__contains__):
        heading(*(LATENCY_COLUMNS if are_latencies else ("Figure", "Measured")))
        for name in group:
            (process := multiprocessing.get_context("spawn").Process(target=run, args=[name])).start()
            process.join()
            if process.exitcode:
                sys.exit(f"{name} failed")
