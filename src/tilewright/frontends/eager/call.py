"""The path of a call. All that depends only on shapes, strides and options is done once and remembered."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from operator import add
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.frontends.eager.any_rows import shared_kernel
from tilewright.frontends.eager.lowering import Lowered
from tilewright.frontends.eager.packed import Packed
from tilewright.hardware.catalog import is_machine_file
from tilewright.hardware.machine import Machine
from tilewright.ops.contraction import FIRST_SIDE_SLOT, Contraction
from tilewright.ops.tensor import Tensor
from tilewright.planning.schedule import Kernel
from tilewright.planning.search import Decision, search
from tilewright.runtime.arrays import HOST, NUMPY_ADDRESSES, Device, Library, Signature, library_of
from tilewright.runtime.log import CHOICES, log
from tilewright.runtime.machines import MachineName, backend_of, check_runs_on, find_machine
from tilewright.runtime.plans import pinned

_REMEMBERED_CALLS = 1024


class EagerCall(NamedTuple):
    """`lower` takes a tensor or None for each of `arrays`, and then the options.

    The arrays before the `outputs` are required, and those after them optional. An absent output is allocated.
    With no `outputs`, all arrays are required, and the op says which of them it writes.
    """

    name: str
    arrays: tuple[str, ...]
    lower: Callable[..., Lowered]
    outputs: range = range(2, 3)


class _Inspectors(dict[type, Callable[[Any], tuple[Any, int, Signature]]]):
    def __missing__(self, kind: type) -> Callable[[Any], tuple[Any, int, Signature]]:
        return self.setdefault(kind, kind.inspect if issubclass(kind, Packed) else library_of(kind).inspect)


_inspectors = _Inspectors()


def inspect(operation: EagerCall, arrays: Sequence[Any]) -> tuple[list[Any], list[int], tuple[Signature | None, ...]]:
    """The arrays to use, their addresses and their signatures. Of absent ones only outputs keep their place."""
    used, addresses = [], []
    signatures: list[Signature | None] = []
    for array in arrays:
        slot = len(signatures)
        if array is None and slot >= operation.outputs.start:
            address, signature = 0, None
        else:
            try:
                array, address, signature = _inspectors[type(array)](array)
            except InputError as error:
                raise InputError(f"{operation.arrays[slot]}: {error}") from None
        signatures.append(signature)
        if signature or slot in operation.outputs:
            used.append(array)
            addresses.append(address)
    return used, addresses, tuple(signatures)


def describe(operation: EagerCall, signatures: Sequence[Signature | None]) -> tuple[list[Tensor | None], Device]:
    named = zip(operation.arrays, signatures, strict=True)
    given = {name: signature[0].describe(signature, name) for name, signature in named if signature}
    first = operation.arrays[0]
    device = given[first][1]
    for name, (_, other) in given.items():
        if other != device:
            raise InputError(f"{first} is on {device} but {name} is on {other}; move {name} to {device}")
    libraries = {signature[0] for signature in signatures if signature and isinstance(signature[0], Library)}
    if len(libraries) > 1 and device != HOST:
        raise InputError("PyTorch and CuPy keep separate streams; convert the arrays to one kind, with from_dlpack")
    return [given[name][0] if name in given else None for name in operation.arrays], device


class _Prepared:
    def __init__(
        self,
        operation: EagerCall,
        signatures: tuple[Any, ...],
        options: tuple[object, ...],
        machine: MachineName | Machine,
        plan: Decision | None,
    ) -> None:
        tensors, device = describe(operation, signatures)
        lowered = operation.lower(*tensors, *options)
        if plan is None:
            target = find_machine(machine, device)
            check_runs_on(target, device)
        else:
            schedule = pinned(plan, lowered.problem, machine, device).schedule
            target = schedule.machine
        if any(t.panel and not t.coding for t in lowered.problem.tensors) and target.kind != "cpu":
            raise InputError(f"the weights were prepacked for the CPU, not {target.name}; pass the array itself")
        if plan is not None or not (built := shared_kernel(lowered.problem, target, device.number)):
            schedule = schedule if plan else search(backend_of(target), lowered.problem, target).schedule
            log(CHOICES, f"{lowered.problem} on {target.name}: {schedule.choices}")
            built = schedule.build(device.number), schedule.workspace_bytes

        self.library: Library = (signatures[operation.outputs.start] or signatures[0])[0]
        self.kernel, workspace_bytes = built
        self.stream = self.library.stream_getter(device)
        self.written = operation.outputs or lowered.problem.output_slots
        self.outputs = [
            (slot, self.library.allocator(result, device))
            for slot, result in zip(self.written, lowered.results, strict=True)
        ]
        workspace = Tensor.dense(DType.u8, [workspace_bytes])
        self.new_workspace = self.library.allocator(workspace, device) if workspace.size else None
        # Listed only once the result exists, so that a batch too large for memory is refused at once.
        self.offsets = cache(lowered.offsets) if lowered.repeats else None
        # Prepacked weights are ours alone, and their strides do not give their span.
        given = [tensor for slot, tensor in enumerate(tensors) if tensor or slot in operation.outputs]
        spans = [tensor.span if tensor and not tensor.panel else range(0) for tensor in given]
        # For each output: another slot, and the gaps between their addresses at which the two would overlap
        self.collisions = {
            out: [
                (slot, spans[out].start - span.stop, spans[out].stop - span.start)
                for slot, span in enumerate(spans)
                if span and spans[out] and slot != out
            ]
            for out in self.written
        }
        # An epilogue's tensor that is the output itself is read just before each element is written.
        op = lowered.problem
        addends = (
            list(enumerate(op.tensors))[FIRST_SIDE_SLOT:] if isinstance(op, Contraction) and not lowered.repeats else []
        )
        self.in_place = {slot for slot, tensor in addends if tensor == op.tensors[op.output_slots[0]]}

    def overlapping(self, addresses: list[int], out: int) -> list[int]:
        """The other slots that writing to the slot `out` could change."""
        target = addresses[out]
        return [
            slot
            for slot, low, high in self.collisions[out]
            if low < (gap := addresses[slot] - target) < high and (gap or slot not in self.in_place)
        ]


_prepared: Callable[..., _Prepared] = lru_cache(_REMEMBERED_CALLS)(_Prepared)


def call(
    operation: EagerCall,
    arrays: tuple[Any, ...],
    options: tuple[object, ...],
    scalars: tuple[float, ...],
    machine: MachineName,
    plan: Decision | None,
) -> Any:
    used, addresses, signatures = inspect(operation, arrays)
    # A file may have been edited since the last call, so its path is no key.
    target = find_machine(machine) if machine is not None and is_machine_file(machine) else machine
    try:
        prepared = _prepared(operation, signatures, options, target, plan)
    except TypeError:
        refuse_unhashable(*options, machine)
        raise
    for slot, allocate in prepared.outputs:
        if arrays[slot] is None:
            used[slot] = out = allocate()
            addresses[slot] = prepared.library.address(out)
        elif used[slot] is not arrays[slot]:
            name = operation.arrays[slot]
            raise InputError(f"{name} is byte-swapped, misaligned or lazily negated; pass a plain array")
        elif overlapping := prepared.overlapping(addresses, slot):
            if any(other in prepared.written for other in overlapping):
                raise InputError(f"{operation.arrays[slot]} overlaps another output; pass separate arrays")
            endangered = {id(used[other]) for other in overlapping}
            copies = tuple(
                library_of(type(x)).copy(x) if id(x) in endangered and i not in prepared.written else x
                for i, x in enumerate(arrays)
            )
            return call(operation, copies, options, scalars, machine, plan)
        else:
            library_of(type(used[slot])).claim(used[slot])
    if prepared.new_workspace:
        workspace = prepared.new_workspace()
        addresses.append(prepared.library.address(workspace))
    if prepared.offsets is None:
        prepared.kernel(tuple(addresses), scalars, prepared.stream())
    else:
        for offsets in prepared.offsets():
            prepared.kernel(tuple(map(add, addresses, [*offsets, 0])), scalars, prepared.stream())
    return used[slot] if len(prepared.outputs) == 1 else tuple(used[slot] for slot in prepared.written)


def plain_call(operation: EagerCall, options: tuple[object, ...]) -> Callable[[Any, Any], Any]:
    """`call` with two operands and nothing else, in a third of the time. A small product takes no longer than that."""
    absent = (None,) * (len(operation.arrays) - 2)

    @lru_cache(_REMEMBERED_CALLS)
    def parts(*signatures: Signature) -> tuple[Any, ...] | None:
        prepared = _prepared(operation, signatures + absent, options, None, None)
        if prepared.offsets:
            return None
        return (
            prepared.outputs[0][1],
            prepared.new_workspace,
            prepared.library.address,
            prepared.kernel,
            prepared.stream,
        )

    # Pairs of NumPy's arrays that need no copy. The CPU's kernels take any alignment, so that is no part of the key.
    on_host: dict[tuple[Any, ...], tuple[Callable[[], Any], Kernel, int]] = {}
    ndarray, empty, data = np.ndarray, np.empty, NUMPY_ADDRESSES

    def run(a: Any, b: Any) -> Any:
        if type(a) is not ndarray or type(b) is not ndarray:
            return inspected(a, b)
        key = a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype
        if (found := on_host.get(key)) is None:
            return inspected(a, b, key)
        allocate, kernel, spare = found
        out, workspace = allocate(), empty(spare, "u1") if spare else a
        kernel((data[id(a) >> 3], data[id(b) >> 3], data[id(out) >> 3], data[id(workspace) >> 3]), (), 0)
        return out

    def inspected(left: Any, right: Any, key: tuple[Any, ...] | None = None) -> Any:
        try:
            (a, a_address, of_a), (b, b_address, of_b) = _inspectors[type(left)](left), _inspectors[type(right)](right)
        except InputError:
            found = None  # `call` says which argument is wrong
        else:
            found = parts(of_a, of_b)
        if found is None:
            return call(operation, (left, right, *absent), options, (), None, None)
        allocate, new_workspace, address, kernel, stream = found
        out = allocate()
        if key and a is left and b is right:
            if len(on_host) >= _REMEMBERED_CALLS:
                on_host.clear()
            on_host[key] = allocate, kernel, new_workspace().size if new_workspace else 0
        if new_workspace:
            workspace = new_workspace()
            kernel((a_address, b_address, address(out), address(workspace)), (), stream())
        else:
            kernel((a_address, b_address, address(out)), (), stream())
        return out

    return run


def refuse_unhashable(*values: object) -> None:
    for value in values:
        try:
            hash(value)
        except TypeError:
            raise InputError(f"{value!r} is no valid option; options are names, numbers and tuples") from None
