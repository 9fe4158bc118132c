"""Names for C++, from those that users and back ends wish for."""

from collections.abc import Callable
from itertools import chain, count

from tilewright.errors import InputError


def identifier(wish: str) -> str:
    """C++ reserves many of the names that start with an underscore."""
    if not (isinstance(wish, str) and wish.isascii() and wish.isidentifier()) or wish.startswith("_"):
        raise InputError(f"{wish!r} cannot be a name in C++; use a letter, then letters, digits and _")
    return wish


def free_name(wish: str, is_taken: Callable[[str], bool]) -> str:
    """The wish itself, or else with the lowest number that frees it."""
    names = chain([identifier(wish)], (f"{wish}{number}" for number in count(2)))
    return next(name for name in names if not is_taken(name))
