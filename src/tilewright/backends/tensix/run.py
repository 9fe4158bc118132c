"""Runs the program in this folder on a Tenstorrent card, checks its result, and sets its time beside the prediction.

    python run.py [--inputs FILE.npz] [--onnx MODEL.onnx] [--repeats N]

It needs ttnn and NumPy, and onnxruntime for --onnx. A model is checked on random inputs unless some are given, with the
microbatch as their first axis. A matmul is checked against expected.npz. The outputs go to outputs.npz.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

FOLDER = Path(__file__).parent
PAGE_BYTES = 2048
STATUSES = ("fine", "stopped", "semaphore timeout", "acknowledgement timeout", "wrong write pointer")
DTYPES = {"bf16": "bfloat16", "fp32": "float32", "bfp8_b": "bfloat8_b", "bfp4_b": "bfloat4_b"}


def seen_in(layout: Any, elements: Any) -> Any:
    strides = [4 * each for each in layout["strides"]]
    return np.ndarray(layout["shape"], np.float32, elements, 4 * layout["offset"], strides)


def tile_counts(store: Any) -> tuple[int, int, int]:
    matrices, rows, columns = store["matrices"]
    return matrices, -(-rows // 32), -(-columns // 32)


def pages_of(store: Any, arenas: Any, number: int) -> Any:
    """Those of one input. Each is a tile of 32 × 32, as four faces."""
    count = int(np.prod(tile_counts(store)))
    first = store["first_page"] + number % store["slots"] * count
    return arenas[store["arena"]][first : first + count]


def put(port: Any, arenas: Any, number: int, array: Any) -> None:
    elements = np.zeros(port["size"], np.float32)
    seen_in(port, elements)[...] = array
    for store in port["stores"]:
        (matrices, down, across), (_, rows, columns) = tile_counts(store), store["matrices"]
        padded = np.zeros((matrices, 32 * down, 32 * across), np.float32)
        padded[:, :rows, :columns] = seen_in(store, elements).reshape(store["matrices"])
        bits = padded.reshape(-1, 2, 16, across, 2, 16).transpose(0, 3, 1, 4, 2, 5).reshape(-1, 1024).view(np.uint32)
        if store["format"] != "fp32":
            bits = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(np.uint32)
        pages_of(store, arenas, number)[...] = bits
    for copy in port.get("copies", ()):  # such as a first convolution's windows
        put(copy, arenas, number, array)


def get(port: Any, arenas: Any, number: int) -> Any:
    elements = np.zeros(port["size"], np.float32)
    for store in port["stores"]:
        (matrices, down, across), (_, rows, columns) = tile_counts(store), store["matrices"]
        bits = pages_of(store, arenas, number)
        if store["format"] != "fp32":
            bits = bits.view(np.uint16).astype(np.uint32) << 16
        faces = bits.view(np.float32).reshape(-1, across, 2, 2, 16, 16).transpose(0, 2, 4, 1, 3, 5)
        values = faces.reshape(matrices, 32 * down, -1)[:, :rows, :columns]
        seen_in(store, elements)[...] = values.reshape(store["shape"])
    return seen_in(port, elements)


def filled_arenas(plan: Any) -> Any:
    """As pages of words, with the constants in them. The queues' pages go round the banks, like any others."""
    arenas = {name: np.zeros((pages, nbytes // 4), np.uint32) for name, (pages, nbytes) in plan["arenas"].items()}
    for file, (arena, first) in plan["constants"].items():
        pages = np.fromfile(FOLDER / file, np.uint32).reshape(-1, arenas[arena].shape[1])
        if first is None:
            arenas[arena] = np.resize(pages, arenas[arena].shape)
        else:
            arenas[arena][first : first + len(pages)] = pages
    if not plan.get("queue_bytes"):
        return arenas
    banks = np.zeros((plan["banks"], -(-plan["queue_bytes"] // PAGE_BYTES) * PAGE_BYTES), np.uint8)
    for file, pieces in plan["panels"].items():
        data = np.fromfile(FOLDER / file, np.uint8)
        for bank, offset, nbytes in pieces:
            banks[bank, offset : offset + nbytes], data = data[:nbytes], data[nbytes:]
    pages = banks.reshape(len(banks), -1, PAGE_BYTES).swapaxes(0, 1).reshape(-1, PAGE_BYTES)
    return {"queues": np.ascontiguousarray(pages).view(np.uint32), **arenas}


class Card:
    """The device has the last word on addresses, and on coordinates, which harvesting shifts."""

    def __init__(self, ttnn: Any, device: Any, plan: Any, arenas: Any) -> None:
        self.ttnn, self.device, (down, across) = ttnn, device, plan["grid"]
        grid = device.compute_with_storage_grid_size()
        if device.arch().name.lower() != plan["architecture"] or grid.x < across or grid.y < down:
            sys.exit(
                f"this was emitted for {plan['machine']}, "
                f"but the card is {device.arch().name} with {grid.y} x {grid.x} cores"
            )
        if device.dram_grid_size().x != plan["banks"]:
            sys.exit(
                f"this was emitted for {plan['machine']}, but the card does not have its {plan['banks']} DRAM banks"
            )
        self.everywhere = self.ranges([(x, y) for y in range(down) for x in range(across)])
        self.cores = down * across
        self.axes = {
            "x": [device.worker_core_from_logical_core(ttnn.CoreCoord(x, 0)).x for x in range(across)],
            "y": [device.worker_core_from_logical_core(ttnn.CoreCoord(0, y)).y for y in range(down)],
        }
        # Translated coordinates lie beyond the torus: those of workers on Wormhole, and of DRAM on Blackhole.
        dram = device.dram_core_from_logical_core(ttnn.CoreCoord(0, 0))
        self.translates = max(dram.x, *self.axes["x"]) >= plan["noc_width"]
        self.arenas = {name: self.upload(pages, ttnn.DRAM_MEMORY_CONFIG) for name, pages in arenas.items()}
        if words := plan.get("heap_bytes", 0) // 4:  # as the first tensor in L1, it lies at the top
            shape, layout = ttnn.Shape([self.cores, words]), ttnn.ROW_MAJOR_LAYOUT
            self.arenas["heap"] = ttnn.allocate_tensor_on_device(shape, ttnn.uint32, layout, device, self.in_l1(words))

    def in_l1(self, words: int) -> Any:
        ttnn = self.ttnn
        shards = ttnn.ShardSpec(self.everywhere, [1, words], ttnn.ShardOrientation.ROW_MAJOR)
        return ttnn.MemoryConfig(ttnn.TensorMemoryLayout.HEIGHT_SHARDED, ttnn.BufferType.L1, shards)

    def buffer(self, cores: Any, number: int, format: str, pages: int, page_bytes: int, offset: int | None) -> Any:
        ttnn, nbytes = self.ttnn, pages * page_bytes
        formats = [ttnn.CBFormatDescriptor(number, getattr(ttnn, DTYPES[format]), page_bytes)]
        if offset is None:
            return ttnn.CBDescriptor(nbytes, self.ranges(cores), formats)
        buffer = ttnn.cb_descriptor_from_sharded_tensor(number, self.arenas["heap"], offset, nbytes, self.ranges(cores))
        buffer.format_descriptors = formats
        return buffer

    def upload(self, words: Any, memory: Any) -> Any:
        """Each row is a page."""
        return self.ttnn.to_device(self.ttnn.Tensor(words, self.ttnn.uint32), self.device, memory_config=memory)

    def download(self, tensor: Any) -> Any:
        return np.array(tensor.cpu().to_list(), np.uint32)

    def ranges(self, cores: Any) -> Any:
        ttnn = self.ttnn
        each = [ttnn.CoreRange(ttnn.CoreCoord(*core), ttnn.CoreCoord(*core)) for core in cores]
        return ttnn.CoreRangeSet([]).merge(ttnn.CoreRangeSet(each))

    def word(self, argument: Any, given: Any) -> int:
        """A logical coordinate comes with the one to use where the device does not translate."""
        if isinstance(argument, dict) and "bank" in argument:
            port = self.device.dram_core_from_logical_core(self.ttnn.CoreCoord(argument["bank"], 0))
            return int(getattr(port, argument["axis"]))
        if isinstance(argument, dict):
            return int(given[argument["arena"]] + argument["plus"])
        if isinstance(argument, list):
            return int(self.axes[argument[0]][argument[1 if self.translates else 2]])
        return int(given[argument] if isinstance(argument, str) else argument) % 2**32

    def kernel(self, kernel: Any, cores: Any, given: Any) -> Any:
        ttnn, arguments = self.ttnn, self.ttnn.RuntimeArgs()
        for (x, y), own in zip(cores, kernel["arguments"], strict=True):
            arguments[x][y] = [self.word(argument, given) for argument in own]
        if "noc" in kernel:
            processor = getattr(ttnn.DataMovementProcessor, f"RISCV_{1 - kernel['noc']}")
            config = ttnn.DataMovementConfigDescriptor(processor, getattr(ttnn.NOC, f"NOC_{kernel['noc']}"))
        else:
            fidelity, modes = getattr(ttnn.MathFidelity, kernel["fidelity"]), ttnn.UnpackToDestMode
            config = ttnn.ComputeConfigDescriptor(math_fidelity=fidelity, fp32_dest_acc_en=kernel["fp32"])
            if kernel["exact"]:  # these buffers would lose bits on their way through a source register
                config.unpack_to_dest_mode = [
                    modes.UnpackToDestFp32 if n in kernel["exact"] else modes.Default for n in range(64)
                ]
        return ttnn.KernelDescriptor(
            kernel_source=(FOLDER / kernel["source"]).read_text(encoding="utf-8"),
            source_type=ttnn.KernelDescriptor.SourceType.SOURCE_CODE,
            core_ranges=self.ranges(cores),
            defines=[
                (f"WORKER_{name}", ",".join(map(str, self.axes[axis])))
                for name, axis in (("COLUMNS", "x"), ("ROWS", "y"))
            ],
            runtime_args=arguments,
            config=config,
        )

    def launch(self, program: Any, inputs: int) -> float:
        """The seconds from its dispatch to its end."""
        ttnn, words = self.ttnn, np.zeros((self.cores, program["control_bytes"] // 4), np.uint32)
        control = self.upload(words, self.in_l1(words.shape[1]))
        given = {name: tensor.buffer_address() for name, tensor in {**self.arenas, "control": control}.items()}
        kernels, buffers = [], []
        for operator in program["operators"]:
            kernels += [
                self.kernel(each, operator["cores"], {**given, "inputs": inputs}) for each in operator["kernels"]
            ]
            buffers += [self.buffer(operator["cores"], *each) for each in operator["buffers"]]
        descriptor = ttnn.ProgramDescriptor(kernels=kernels, cbs=buffers)
        ttnn.synchronize_device(self.device)
        start = time.perf_counter()
        ttnn.generic_op([*self.arenas.values(), control], descriptor)
        ttnn.synchronize_device(self.device)
        seconds = time.perf_counter() - start
        if (statuses := self.download(control)[:, program["status_words"]]).any():
            sys.exit(f"a kernel gave up, so the result is void: {STATUSES[statuses.max()]}")
        ttnn.deallocate(control)
        return seconds


def random_inputs(plan: Any) -> Any:
    """Integers are 0 or 1, which suits both indices and masks."""
    random, drawn = np.random.default_rng(0), {}
    for name, port in plan["inputs"].items():
        shape = (plan["microbatch"], *port["shape"])
        drawn[name] = (
            random.standard_normal(shape) if "float" in port["dtype"] else random.integers(0, 2, shape)
        ).astype(port["dtype"])
    return drawn


def expected_outputs(plan: Any, inputs: Any, model: str | None) -> Any:
    if not model:
        return np.load(FOLDER / "expected.npz") if (FOLDER / "expected.npz").exists() else {}
    import onnxruntime

    session, names = onnxruntime.InferenceSession(model), list(plan["outputs"])
    runs = [session.run(names, {name: array[n] for name, array in inputs.items()}) for n in range(plan["microbatch"])]
    return {name: np.stack(values) for name, values in zip(names, zip(*runs, strict=True), strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--inputs")
    parser.add_argument("--onnx")
    parser.add_argument("--repeats", type=int, default=10, help="timed runs, after the one that compiles")
    options, plan = parser.parse_args(), json.loads((FOLDER / "program.json").read_text(encoding="utf-8"))
    import ttnn

    inputs, count = dict(np.load(options.inputs)) if options.inputs else random_inputs(plan), plan["microbatch"]
    arenas = filled_arenas(plan)
    for name, port in plan["inputs"].items():
        for number in range(count):
            put(port, arenas, number, inputs[name][number])
    expected, device = expected_outputs(plan, inputs, options.onnx), ttnn.open_device(device_id=0)
    try:
        card = Card(ttnn, device, plan, arenas)
        times = [sum(card.launch(program, count) for program in plan["programs"]) for _ in range(1 + options.repeats)]
        wanted = {store["arena"] for port in plan["outputs"].values() for store in port["stores"]}
        arenas = {name: card.download(card.arenas[name]) for name in wanted}
    finally:
        ttnn.close_device(device)
    outputs = {name: np.stack([get(port, arenas, n) for n in range(count)]) for name, port in plan["outputs"].items()}
    np.savez(FOLDER / "outputs.npz", *outputs.values())
    print(f"predicted {plan['predicted_seconds'] * 1e6:,.1f} µs")
    if options.repeats:
        print(f"measured  {min(times[1:]) * 1e6:,.1f} µs, on the host's clock and so with each program's dispatch")
    errors = {}
    for name, wanted in expected.items():
        errors[name] = np.linalg.norm(outputs[name] - wanted) / (np.linalg.norm(wanted) or 1)
        print(f"{name}: relative error {errors[name]:.1e}, of at most {plan['tolerance']:.1e}")
    passed = all(error <= plan["tolerance"] for error in errors.values())
    print("not checked: give --onnx MODEL.onnx" if not errors else "check passed" if passed else "check FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
