"""PTO_ISA_INCLUDE names the `include` folder of a copy of PTO-ISA, and CXX a compiler with bf16: GCC 14."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tilewright.ascend import GlobalTensor, MatrixTile, Program
from tilewright.backends.ascend.host import Transfer, host_files

INCLUDE = os.environ.get("PTO_ISA_INCLUDE")
needs_headers = pytest.mark.skipif(not INCLUDE, reason="PTO_ISA_INCLUDE does not name a copy of PTO-ISA's headers")


def build_and_run(folder):
    build = ["make", "simulated", f"PTO={Path(INCLUDE).resolve()}"]
    for command, limit in (build, 600), (["./simulated"], 60):  # a FIFO that is misused hangs
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=limit)
        assert done.returncode == 0, "\n".join(
            line[:400] for line in done.stderr.splitlines() if "rror" in line or "ssert" in line
        )


def on_their_simulator(folder, launches, memory):
    """The block of global memory after the launches."""
    whole = Transfer(0, memory.size)
    for name, text in host_files(launches, memory.size, {"before": whole}, {"after": whole}).items():
        (folder / name).write_text(text, encoding="utf-8")
    memory.tofile(folder / "before")
    build_and_run(folder)
    return np.fromfile(folder / "after", np.uint8)


def relu_between_products(machine="ascend-a2", split=True, turns=2):
    """out = scale · relu(a @ b) @ b, 32 rows at a time, with the relu and the scale on the vector cores."""
    cube = Program(machine, flags="auto")
    vector, rows = cube.vector_cores(split=split), 16 if split else 32
    a, b = cube.input("a", GlobalTensor("half", (64, 32))), cube.input("b", GlobalTensor("half", (32, 32)))
    out, scale = cube.output("out", GlobalTensor("float", (64, 32))), cube.scalar("scale", "float")
    a_l1, b_l1, hidden = (MatrixTile("Mat", "half", (32, 32), name=name) for name in ("a_l1", "b_l1", "hidden"))
    left, right = MatrixTile("Left", "half", (32, 32)), MatrixTile("Right", "half", (32, 32))
    acc = MatrixTile("Acc", "float", (32, 32))
    sums, result = (MatrixTile("Vec", "float", (rows, 32), name=name) for name in ("sums", "result"))
    narrow = sent = MatrixTile("Vec", "half", (rows, 32), name="narrow")
    down, up = vector.fifo(sums), cube.fifo(hidden)

    cube.tload(b_l1, b)
    cube.tmov(right, b_l1)
    with cube.loop("i", turns) as i:
        cube.tload(a_l1, a.part((32 * i, 0), (32, 32)))
        cube.tmov(left, a_l1)
        cube.tmatmul(acc, left, right)
        cube.tpush(down, acc)
        cube.tpop(up)
        cube.tmov(left, hidden)
        cube.tfree(up)
        cube.tmatmul(acc, left, right)
        cube.tpush(down, acc)
    with vector.loop("j", 2) as j:
        vector.tpop(down)
        vector.apply("TRELU", sums, sums)
        vector.apply("TCVT", narrow, sums, "RINT")
        vector.tfree(down)
        if machine == "ascend-a5":
            vector.apply("TMOV", sent := MatrixTile("Vec", "half", (rows, 32), "NZ", name="fractals"), narrow)
        vector.tpush(up, sent)
        vector.tpop(down)
        vector.apply("TMULS", result, sums, scale)
        vector.tfree(down)
        vector.tstore(out.part((32 * j + rows * vector.half, 0), (rows, 32)), result)
    return cube
