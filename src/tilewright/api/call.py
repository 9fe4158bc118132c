"""The path of a call. All that depends only on shapes, strides and options is done once and remembered."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from operator import add
from typing import Any, NamedTuple

from tilewright.api.lowering import Lowered
from tilewright.api.machines import MachineName, backend_of, check_runs_on, find_machine
from tilewright.api.packed import Packed
from tilewright.api.plan import Plan
from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.hardware.catalog import is_machine_file
from tilewright.hardware.machine import Machine
from tilewright.runtime.arrays import HOST, Device, Library, Signature, library_of
from tilewright.runtime.log import CHOICES, log
from tilewright.tiling.search import search
from tilewright.tiling.tensor import Tensor

OUT = 2
_REMEMBERED_CALLS = 1024


class Operation(NamedTuple):
    """`lower` takes a tensor or None for each of `arrays`, of which the third is `out`, and then the options."""

    arrays: tuple[str, ...]
    lower: Callable[..., Lowered]


def inspect(operation: Operation, arrays: Sequence[Any]) -> tuple[list[Any], list[int], tuple[Signature | None, ...]]:
    """The arrays to use, their addresses and their signatures. Of absent ones only `out` keeps its place."""
    used, addresses = [], []
    signatures: list[Signature | None] = []
    for array in arrays:
        slot = len(signatures)
        if array is None and slot >= OUT:
            address, signature = 0, None
        else:
            try:
                kind = type(array)
                array, address, signature = array.inspect() if kind is Packed else library_of(kind).inspect(array)
            except InputError as error:
                raise InputError(f"{operation.arrays[slot]}: {error}") from None
        signatures.append(signature)
        if signature or slot == OUT:
            used.append(array)
            addresses.append(address)
    return used, addresses, tuple(signatures)


def describe(operation: Operation, signatures: Sequence[Signature | None]) -> tuple[list[Tensor | None], Device]:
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
        operation: Operation,
        signatures: tuple[Any, ...],
        options: tuple[object, ...],
        machine: MachineName | Machine,
        plan: Plan | None,
    ) -> None:
        tensors, device = describe(operation, signatures)
        lowered = operation.lower(*tensors, *options)
        if plan is None:
            target = find_machine(machine, device)
            check_runs_on(target, device)
            schedule = search(backend_of(target), lowered.problem, target).schedule
        elif isinstance(plan, Plan):
            schedule = plan._pinned(lowered.problem, machine, device)
        else:
            raise InputError(f"plan={plan!r} must be a Plan, from tilewright.plan or Plan.from_json")
        if lowered.problem.b.panel and schedule.machine.kind != "cpu":
            raise InputError(
                f"the weights were prepacked for the CPU, not {schedule.machine.name}; pass the array itself"
            )
        log(CHOICES, f"{lowered.problem} on {schedule.machine.name}: {schedule.choices}")

        self.library: Library = (signatures[OUT] or signatures[0])[0]
        self.kernel = backend_of(schedule.machine).build(schedule, device.number)
        self.stream = self.library.stream_getter(device)
        self.new_result = self.library.allocator(lowered.result, device)
        workspace = Tensor.dense(DType.u8, [schedule.workspace_bytes])
        self.new_workspace = self.library.allocator(workspace, device) if workspace.size else None
        # Listed only once the result exists, so that a batch too large for memory is refused at once.
        self.offsets = cache(lowered.offsets) if lowered.repeats else None
        # Prepacked weights are ours alone, and their strides do not give their span.
        self.spans = [range(0) if tensor.panel else tensor.span for tensor in tensors if tensor]
        out = lowered.problem.out
        # An addend that is the output itself is read just before each element is written.
        self.may_be_out = [
            slot > OUT and t == out and not lowered.repeats for slot, t in enumerate(lowered.problem.tensors)
        ]

    def overlapping(self, addresses: list[int]) -> list[int]:
        """The slots of the inputs that writing the output could change."""
        spans = [
            range(address + span.start, address + span.stop)
            for address, span in zip(addresses, self.spans, strict=True)
        ]
        return [
            slot
            for slot, span in enumerate(spans)
            if slot != OUT
            and max(span.start, spans[OUT].start) < min(span.stop, spans[OUT].stop)
            and not (self.may_be_out[slot] and addresses[slot] == addresses[OUT])
        ]


_prepared: Callable[..., _Prepared] = lru_cache(_REMEMBERED_CALLS)(_Prepared)


def call(
    operation: Operation,
    arrays: tuple[Any, ...],
    options: tuple[object, ...],
    scalars: tuple[float, ...],
    machine: MachineName,
    plan: Plan | None,
) -> Any:
    used, addresses, signatures = inspect(operation, arrays)
    # A file may have been edited since the last call, so its path is no key.
    target = find_machine(machine) if machine is not None and is_machine_file(machine) else machine
    try:
        prepared = _prepared(operation, signatures, options, target, plan)
    except TypeError:
        refuse_unhashable(*options, machine, plan)
        raise
    out = arrays[OUT]
    if out is None:
        out = prepared.new_result()
        addresses[OUT] = prepared.library.address(out)
    elif used[OUT] is not out:
        raise InputError("out is byte-swapped, misaligned or lazily negated; pass a plain array")
    elif overlapping := prepared.overlapping(addresses):
        endangered = {id(used[slot]) for slot in overlapping}
        copies = [library_of(type(x)).copy(x) if id(x) in endangered and i != OUT else x for i, x in enumerate(arrays)]
        return call(operation, tuple(copies), options, scalars, machine, plan)
    else:
        prepared.library.claim(out)
    if prepared.new_workspace:
        workspace = prepared.new_workspace()
        addresses.append(prepared.library.address(workspace))
    if prepared.offsets is None:
        prepared.kernel(tuple(addresses), scalars, prepared.stream())
    else:
        for offsets in prepared.offsets():
            prepared.kernel(tuple(map(add, addresses, [*offsets, 0])), scalars, prepared.stream())
    return out


def refuse_unhashable(*values: object) -> None:
    for value in values:
        try:
            hash(value)
        except TypeError:
            raise InputError(f"{value!r} is no valid option; options are names, numbers and tuples") from None
