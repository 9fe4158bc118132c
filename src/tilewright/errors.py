"""The errors that users see. Each names the argument, the value, the rule and a value that would work."""

from collections.abc import Iterable
from difflib import get_close_matches


class Error(Exception):
    """The base of every error that Tilewright raises."""


class InputError(Error, ValueError):
    """An argument or a file is malformed, or does not fit the others."""


class BadIndexError(InputError, IndexError, RuntimeError):
    """An index in a model is out of range. PyTorch raises one of the last two, depending on the operator."""


class DivisionByZeroError(InputError, ZeroDivisionError, RuntimeError):
    """An integer in a model is divided by zero."""


class PlanError(Error):
    """No legal plan exists for the problem, the machine and the overrides."""


class DeviceError(Error):
    """A driver, a compiler or a device is missing or has failed."""


class SimulationError(Error):
    """A simulated program has broken a rule of its machine."""


def unknown(kind: str, value: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among the `known` ones."""
    names = list(known)
    close = get_close_matches(str(value).lower(), names, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return InputError(f"unknown {kind} {value!r}{hint}; use one of: {', '.join(names)}")
