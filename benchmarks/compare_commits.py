"""Shows that a refactor changed no kernel and no price: `make compare BASE=REV`.

Plans a few hundred workloads and some small models at a commit and in the working tree, through the public calls
alone. Sources that differ only in comments and in consistently renamed identifiers count as the same, and the
renamings are listed. It needs no GPU.
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from math import isclose
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOKEN = re.compile(r"[A-Za-z_]\w*|\d[\w.]*|\S")
COMMENT = re.compile(r"//.*")
OVERRIDES = {
    "h100": [{"kernel": "portable"}, {"split_k": 2}, {"shards": 2}, {"pingpong": True}, {"dependent_launch": False}],
    "cpu": [{"dot": True}, {"swap": True}, {"winograd": True}, {"winograd": False}, {"pack_b": False}, {"split_k": 2}],
}
MODELS = {
    "encoder": """(float[8, 64, 96] x, float[96, 96] w, float[96] g) => (float[8, 64, 96] y) {
        h = MatMul(x, w)  p = Softmax(h)  r = Add(p, x)  y = LayerNormalization(r, g) }""",
    "classifier": """(float[2, 16, 20, 20] x, float[32, 16, 3, 3] w) => (float[2, 32, 1, 1] y) {
        c = Conv(x, w)  r = Relu(c)  p = MaxPool<kernel_shape = [2, 2]>(r)  y = GlobalAveragePool(p) }""",
    "lookup": """(float[100, 48] table, int64[7, 9] ids) => (float[48, 9, 7] y) {
        rows = Gather(table, ids)  y = Transpose(rows) }""",
}


def cases():
    """A workload, a machine, a type and overrides."""
    rng = random.Random(0)

    def size(bits, multiple=1):
        return multiple * -(-int(2 ** rng.uniform(0, bits)) // multiple)

    def matmul(bits):
        return "x".join(str(size(bits, multiple)) for multiple in (1, *rng.choices([1, 8, 64], k=2)))

    def conv(bits, may_group):
        channels, side, taps = size(bits, 8), 6 + size(6), rng.choice([1, 3, 3, 5])
        groups = rng.choice([1, 1, channels, channels // 4]) if may_group else 1
        shape = f"n={size(4)},c={channels},h={side},w={side},k={channels if groups > 1 else size(bits, 8)}"
        return f"conv:{shape},r={taps},s={taps},stride={rng.choice([1, 1, 2])},padding={taps // 2},groups={groups}"

    for machine, count in ("h100", 160), ("a100", 40), ("cpu", 140):
        for _ in range(count):
            workload = conv(9, may_group=True) if rng.random() < 0.4 else matmul(14)
            overrides = rng.choice([{}, rng.choice(OVERRIDES.get(machine, [{}]))])
            yield workload, machine, rng.choice(["bf16", "bf16", "f16", "f32", "f64"]), overrides
    for _ in range(12):
        yield matmul(11), rng.choice(["n150", "p150"]), "bf16", {}
        yield rng.choice([matmul(11), conv(7, may_group=False)]), rng.choice(["ascend-a2", "ascend-a5"]), "f16", {}
    for machine in ("h100", "h100", "h100", "a100", "cpu") * 8:
        keys, types = size(13), rng.choice(["bf16xint4xbf16", "bf16xfp8xbf16", "i8xi8xi32", "e4m3xe4m3xbf16"])
        sizes = f"b={size(4)},h=8,hk={rng.choice([2, 8])},q={rng.choice([1, keys])},k={keys},d={rng.choice([64, 128])}"
        yield f"attention:{sizes},causal={rng.randint(0, 1)}", machine, "bf16", {}
        yield f"{size(12)}x{size(13, 128)}x{size(13, 128)}_{types}", machine, None, {}
    for model in MODELS:
        for machine, dtype in ("h100", "bf16"), ("h100", "f32"), ("cpu", "f32"):
            yield f"{model}.onnx", machine, dtype, {}


def record():
    """Writes what the importable package makes of every case into the current folder."""
    import onnx

    import tilewright as tw

    for name, text in MODELS.items():
        onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {name} {text}'), f"{name}.onnx")
    plans = {}
    for case in cases():
        workload, machine, dtype, overrides = case
        try:
            plan = tw.plan(workload, machine=machine, dtype=dtype, overrides=overrides)
            plans[str(case)] = plan.predicted_seconds, plan.source()
        except tw.PlanError:
            plans[str(case)] = 0, "refused"
    Path("plans.json").write_text(json.dumps(plans))


def renamings(old, new):
    """The identifiers that were renamed, or None if anything else but comments differs."""
    before, after = (TOKEN.findall(COMMENT.sub("", source)) for source in (old, new))
    changed = {pair for pair in zip(before, after, strict=False) if pair[0] != pair[1]}
    is_consistent = len(changed) == len(dict(changed)) == len({name for _, name in changed})
    are_names = all(old.isidentifier() and new.isidentifier() and new not in before for old, new in changed)
    return changed if len(before) == len(after) and is_consistent and are_names else None


def plans_of(base):
    with tempfile.TemporaryDirectory() as old, tempfile.TemporaryDirectory() as new:
        archive = subprocess.run(["git", "archive", base, "src"], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        command = [sys.executable, str(Path(__file__).resolve()), "--record"]
        runs = [
            subprocess.Popen(command, cwd=folder, env={**os.environ, "PYTHONPATH": str(Path(tree, "src").resolve())})
            for folder, tree in ((old, old), (new, ROOT))
        ]
        failures = [run.wait() for run in runs]
        if any(failures):
            sys.exit("planning failed")
        return [json.loads(Path(folder, "plans.json").read_text()) for folder in (old, new)]


def compare(base):
    old, new = plans_of(base)
    verdicts, renamed = Counter(), set()
    for case, (old_price, old_source) in old.items():
        price, source = new[case]
        names = renamings(old_source, source)
        if names is None or not isclose(price, old_price, rel_tol=1e-12):
            print(f"{case}: {old_price:.4g} s became {price:.4g} s{', with other source' if names is None else ''}")
            verdicts["changed"] += 1
        elif source == old_source:
            verdicts["refused by both" if source == "refused" else "identical"] += 1
        else:
            verdicts["the same but for names and comments"] += 1
            renamed |= names
    print(f"{len(old)} plans against {base}:", ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))
    print(*(f"renamed: {before} to {after}" for before, after in sorted(renamed)), sep="\n")
    return verdicts["changed"] > 0


if __name__ == "__main__":
    sys.exit(record() if sys.argv[1:] == ["--record"] else compare(*sys.argv[1:] or ["HEAD"]))
