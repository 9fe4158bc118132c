"""From a call of a kernel's function to its tile program."""

import dis
import inspect as python
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from types import CodeType
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.frontends.eager.call import EagerCall, call, describe, inspect, refuse_unhashable
from tilewright.frontends.eager.lowering import Lowered, writable
from tilewright.ops.tensor import Tensor
from tilewright.planning.search import Decision
from tilewright.runtime.arrays import HOST, array_at, library_of
from tilewright.runtime.machines import MachineName
from tilewright.tile.lang.binding import Binding

PYTHON_TILE = 64  # the size of the Python run's tiles, where the kernel leaves it open
_EXACT_INTEGERS = 2**53  # scalars travel as f64
_PLAIN = frozenset((bool, int, float, str, tuple))


class _Roles(NamedTuple):
    """The positions of the parameters that are arrays, run-time scalars and constants."""

    operation: EagerCall
    arrays: list[int]
    scalars: list[int]
    constants: list[int]


def _is_array(kind: type) -> bool:
    return hasattr(kind, "shape") and not issubclass(kind, np.generic)


def _codes(code: CodeType) -> list[CodeType]:
    """With those of the functions and comprehensions inside it."""
    return [code, *(inner for each in code.co_consts if isinstance(each, CodeType) for inner in _codes(each))]


class KernelFunction:
    by_key: ClassVar["WeakValueDictionary[str, KernelFunction]"] = WeakValueDictionary()

    def __init__(self, function: Callable[..., None]) -> None:
        if not python.isfunction(function):
            raise InputError(f"a kernel is a plain function, not {function!r}")
        self.function, self.name, self.signature = function, function.__name__, python.signature(function)
        for name, parameter in self.signature.parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise InputError(f"kernel {self.name} has the parameter {parameter}; give each one a plain name")
            if name in ("machine", "plan"):
                raise InputError(f"kernel {self.name} has a parameter `{name}`, which its callers need; rename it")
        self.names, self.positional = list(self.signature.parameters), function.__code__.co_argcount
        loads = (step for code in _codes(function.__code__) for step in dis.get_instructions(code))
        self._globals = list(dict.fromkeys(step.argval for step in loads if step.opname == "LOAD_GLOBAL"))
        self._roles: dict[tuple[type, ...], _Roles] = {}
        self.key = f"{self.name} {id(self):x}"  # before PyTorch 2.13, Dynamo takes no object of ours as a constant
        self.by_key[self.key] = self

    def _values(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        if not kwargs and len(args) == self.positional == len(self.names):
            return args
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"the arguments do not fit kernel {self.name}: {error}") from None
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def _captured(self) -> list[object]:
        """The plain values that it reads from outside. When one changes, the function is traced again."""
        scope, cells = self.function.__globals__, self.function.__closure__ or ()
        values = [*map(scope.get, self._globals), *[cell.cell_contents for cell in cells]]
        return [value for value in values if type(value) in _PLAIN]

    def binding(self, kinds: tuple[type, ...], constants: tuple[Any, ...]) -> Binding:
        roles, names = self._roles[kinds], self.names
        scalars = tuple(
            (names[at], DType.i64 if issubclass(kinds[at], Integral) else DType.f32) for at in roles.scalars
        )
        fixed = tuple((names[at], value) for at, value in zip(roles.constants, constants, strict=False))
        return Binding(self.function, roles.operation.arrays, scalars, fixed)

    def _assign_roles(self, kinds: tuple[type, ...]) -> _Roles:
        arrays = [at for at, kind in enumerate(kinds) if _is_array(kind)]
        scalars = [
            at for at, kind in enumerate(kinds[: self.positional]) if kind is not bool and issubclass(kind, Real)
        ]
        if not arrays:
            raise InputError(f"kernel {self.name} was given no array; pass NumPy's, PyTorch's or CuPy's")

        def lower(*values: Any) -> Lowered:
            tensors: tuple[Tensor, ...] = values[: len(arrays)]
            program = self.binding(kinds, values[len(arrays) :]).trace(tensors)
            return Lowered(
                program, tuple(writable(program.names[slot], tensors[slot]) for slot in program.output_slots)
            )

        operation = EagerCall(self.name, tuple(self.names[at] for at in arrays), lower, outputs=range(0))
        constants = [at for at in range(len(kinds)) if at not in (*arrays, *scalars)]
        return self._roles.setdefault(kinds, _Roles(operation, arrays, scalars, constants))

    def bind(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[EagerCall, tuple[Any, ...], tuple[object, ...], tuple[float, ...]]:
        """The first four arguments of `call`."""
        values = self._values(args, kwargs)
        kinds = tuple(map(type, values))
        operation, arrays, scalars, constants = self._roles.get(kinds) or self._assign_roles(kinds)
        for at in scalars:
            if kinds[at] is not float and isinstance(values[at], Integral) and abs(int(values[at])) > _EXACT_INTEGERS:
                raise InputError(f"{self.names[at]}={values[at]} is beyond 2^53; pass it in an array of int64")
        options = (*[values[at] for at in constants], *self._captured())
        return operation, tuple([values[at] for at in arrays]), options, tuple([float(values[at]) for at in scalars])

    def run(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], machine: MachineName, plan: Decision | None
    ) -> None:
        if machine == "python":
            self.run_in_python(args, kwargs)
        else:
            call(*self.bind(args, kwargs), machine, plan)

    def run_in_python(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], tile_size: int = PYTHON_TILE) -> None:
        """It reads the arrays as they were before the call, as a device does."""
        operation, arrays, options, scalars = self.bind(args, kwargs)
        refuse_unhashable(*options)
        used, addresses, signatures = inspect(operation, arrays)
        described, device = describe(operation, signatures)
        if device != HOST:
            raise InputError(f"machine='python' runs on the host, but the arrays are on {device}; copy them to it")
        tensors = [tensor for tensor in described if tensor]
        views = [array_at(address, tensor) for address, tensor in zip(addresses, tensors, strict=True)]
        copies = [view.copy() for view in views]
        binding = self.binding(tuple(map(type, self._values(args, kwargs))), options)
        for slot, is_written in binding.run_in_python(tensors, copies, scalars, tile_size).items():
            writable(operation.arrays[slot], tensors[slot])
            library_of(type(used[slot])).claim(used[slot])
            if used[slot] is not arrays[slot]:
                raise InputError(f"{operation.arrays[slot]} is byte-swapped or misaligned; pass a plain array")
            np.copyto(views[slot], copies[slot], where=is_written)
