"""Functions of the tile language, as callables on arrays."""

from collections.abc import Callable, Mapping, Sequence
from functools import update_wrapper
from typing import Any

from tilewright.api.plan import Plan, pin_of
from tilewright.errors import InputError
from tilewright.frontends.eager.call import describe, inspect
from tilewright.frontends.eager.kernel import KernelFunction
from tilewright.frontends.eager.lowering import Lowered
from tilewright.frontends.eager.tracking import is_tracked
from tilewright.hardware.machine import Machine
from tilewright.runtime.machines import MachineName, find_machine


class Kernel:
    """Call it with its function's arguments. It writes into some of the arrays, and returns nothing.

    `machine="python"` runs the function itself, on NumPy. `plan` pins the choices of an earlier plan.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = KernelFunction(function)
        update_wrapper(self, function)

    def __call__(self, *args: Any, machine: MachineName = None, plan: Plan | None = None, **kwargs: Any) -> None:
        if is_tracked(*args, *kwargs.values()):
            import torch

            if not torch.compiler.is_dynamo_compiling():
                raise InputError(
                    f"kernel {self._function.name} has no gradient, and takes only plain tensors; "
                    "detach them, or call it inside a torch.autograd.Function"
                )
            from tilewright.frontends.pytorch.kernels import launch

            launch(self._function, args, kwargs, machine, plan)
        else:
            self._function.run(args, kwargs, machine, pin_of(plan))

    def _lower(self, args: Sequence[Any], kwargs: Mapping[str, Any], machine: MachineName) -> tuple[Lowered, Machine]:
        operation, arrays, options, _ = self._function.bind(tuple(args), kwargs)
        tensors, device = describe(operation, inspect(operation, arrays)[2])
        return operation.lower(*tensors, *options), find_machine(machine, device)


def kernel(function: Callable[..., None]) -> Kernel:
    """Marks a function as a kernel. Its arrays become tensors, and its positional numbers run-time scalars.

    Keyword-only arguments, flags, strings and None are constants: the function is traced again for each value.
    """
    return Kernel(function)
