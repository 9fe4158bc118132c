"""Measures the manual's tables on this machine, and writes them into it.

    python benchmarks/tables.py cpu|amx|gpu [WORD...]

In a page, what lies between `<!-- cpu: SCRIPT ARGUMENTS -->` and `<!-- end -->` is the output of that script in this
folder, or of several that are separated by `; `. Words pick the blocks whose page or command has one of them.
"""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

from tilewright.hardware import system
from tilewright.hardware.host import host_cpu

BENCHMARKS = Path(__file__).resolve().parent
KINDS = "cpu", "amx", "gpu"
BLOCK = re.compile(rf"^<!-- ({'|'.join(KINDS)}): ([^\n]+) -->\n.*?^<!-- end -->$", re.M | re.S)
LIBRARIES = {"numpy": "NumPy", "torch": "PyTorch", "onnxruntime": "ONNX Runtime", "triton": "Triton"}


def hardware(kind):
    if kind == "gpu":
        if not shutil.which("nvidia-smi"):
            sys.exit("the gpu tables need an NVIDIA GPU, and nvidia-smi is not on the path")
        query = ["nvidia-smi", "--id=0", "--query-gpu=name,power.limit,driver_version", "--format=csv,noheader"]
        return "{} ({}, driver {})".format(*subprocess.check_output(query, text=True).strip().split(", "))
    cpu, family = host_cpu(), system.cpu_facts().get("cpu family", "unknown")
    if kind == "amx" and not cpu.amx:
        sys.exit(f"the amx tables need a processor with AMX, and this {cpu.name} has none")
    return f"{cpu.cores} cores of {cpu.name} (family {family}, {8 * cpu.vector_bytes}-bit vectors)"


def versions():
    installed = {each.name: each.version.partition("+")[0] for each in distributions()}
    return ", ".join(f"{title} {installed[name]}" for name, title in LIBRARIES.items() if name in installed)


def output_of(command, kind):
    """It is shown as it comes."""
    script, *arguments = command.split()
    environment = os.environ | {"DEVICE": "cuda" if kind == "gpu" else "cpu"}
    call, lines = [sys.executable, BENCHMARKS / script, *arguments], []
    with subprocess.Popen(call, env=environment, stdout=subprocess.PIPE, encoding="utf-8") as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return "".join(lines).strip()


def rewrite(page, kind, commands, where):
    outputs = [output_of(command, kind) for command in commands.split("; ")]
    named = " and ".join(f"`benchmarks/{command}`" for command in commands.split("; "))
    parts = [f"<!-- {kind}: {commands} -->", *outputs, f"By {named}, on {where}.", "<!-- end -->"]
    fresh = "\n\n".join(filter(None, parts))
    text = page.read_text(encoding="utf-8")  # only now, since a script may write to its page too
    page.write_text(
        BLOCK.sub(lambda old: fresh if old.groups() == (kind, commands) else old[0], text), encoding="utf-8"
    )


def stale_headlines(readme):
    """The README's rows that quote a ratio which the page they link to does not have."""
    for line in readme.read_text(encoding="utf-8").splitlines():
        pages = re.findall(r"\]\((docs/\w+\.md)", line) if line.startswith("|") else []
        text = "".join((readme.parent / page).read_text(encoding="utf-8") for page in pages)
        if pages and any(figure not in text for figure in re.findall(r"(\d+\.\d+)×", line)):
            yield line


def measure(root, kind, words=()):
    """Returns the commands that failed. Their blocks stay as they were."""
    where, failed = f"{hardware(kind)}, with {versions()}", []
    for page in sorted((root / "docs").glob("*.md")):
        for own, commands in BLOCK.findall(page.read_text(encoding="utf-8")):
            if own == kind and (not words or any(word in f"{page.name} {commands}" for word in words)):
                print(f"\n{page.name}: {commands}", flush=True)
                try:
                    rewrite(page, kind, commands, where)
                except subprocess.CalledProcessError as error:
                    failed.append(error.cmd)
    for line in stale_headlines(root / "README.md"):
        print(f"\nThe README has an older figure in: {line}")
    return failed


if __name__ == "__main__":
    if not sys.argv[1:] or sys.argv[1] not in KINDS:
        sys.exit(__doc__)
    if sys.argv[1] != "gpu" and (core := os.environ.get("OPENBLAS_CORETYPE")):
        sys.exit(f"OPENBLAS_CORETYPE holds NumPy to the kernels for {core}, which may halve its speed; unset it")
    if failed := measure(BENCHMARKS.parent, sys.argv[1], sys.argv[2:]):
        sys.exit(f"these failed, and their tables are unchanged: {'; '.join(failed)}")
