"""Sizes that are known only when a call is made.

A `Size` is a polynomial in the numbers that a call brings, and stands in for an `int`. So the code that plans for one
shape also plans for many: arithmetic builds expressions, while a comparison is answered for one example and leaves a
guard in the `Trace`. What was planned holds for all numbers that pass the guards.

Code that needs a real `int`, as `range` and NumPy do, fixes the size with a guard. That narrows the plan, and never
makes it wrong.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple, TypeAlias

# An atom is ("number", position), ("floor", dividend, divisor) or ("max", first, second), the last two of polynomials.
Atom: TypeAlias = tuple[Any, ...]
Polynomial: TypeAlias = tuple[tuple[tuple[Atom, ...], int], ...]  # products of atoms, each with its coefficient
Numbers: TypeAlias = Sequence[int]

_LARGEST_SYMBOL = 1 << 44
_UNREACHABLE = 1 << 48  # no memory holds so many elements, so staying below this needs no guard


def _polynomial(terms: Iterable[tuple[tuple[Atom, ...], int]]) -> Polynomial:
    """Its highest power comes first, and any constant last."""
    sums: dict[tuple[Atom, ...], int] = defaultdict(int)
    for atoms, coefficient in terms:
        sums[atoms] += coefficient
    return tuple(sorted((term for term in sums.items() if term[1]), key=lambda t: (len(t[0]), t[0][::-1]))[::-1])


def _terms(x: Any) -> Polynomial:
    if isinstance(x, Size):
        return x.terms
    return (((), int(x)),) if x else ()


def _product(first: Polynomial, second: Polynomial) -> Polynomial:
    return _polynomial((tuple(sorted(a + b)), c * d) for a, c in first for b, d in second)


def _scaled(terms: Polynomial, factor: int, divisor: int = 1) -> Polynomial:
    return tuple((atoms, coefficient * factor // divisor) for atoms, coefficient in terms)


def _long_division(dividend: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    (leading, factor), quotient, remainder = divisor[0], [], []
    while dividend:
        (atoms, coefficient), rest = dividend[0], list(dividend[0][0])
        if coefficient % factor or any(atoms.count(atom) < leading.count(atom) for atom in leading):
            remainder.append(dividend[0])
            dividend = dividend[1:]
            continue
        for atom in leading:
            rest.remove(atom)
        quotient.append(term := (tuple(rest), coefficient // factor))
        dividend = _polynomial(dividend + _scaled(_product((term,), divisor), -1))
    return _polynomial(quotient), _polynomial(remainder)


def compute(terms: Polynomial, number: Callable[[int], Any], larger: Callable[[Any, Any], Any] = max) -> Any:
    """A polynomial over ints, arrays or sizes."""

    def value(atom: Atom) -> Any:
        if atom[0] == "number":
            return number(atom[1])
        combine = larger if atom[0] == "max" else operator.floordiv
        return combine(compute(atom[1], number, larger), compute(atom[2], number, larger))

    return sum(math.prod(map(value, atoms), start=coefficient) for atoms, coefficient in terms)


@lru_cache(4096)
def _text(terms: Polynomial) -> str:
    """In Python, over the numbers `n`."""

    def spelt(atom: Atom) -> str:
        if atom[0] == "number":
            return f"n[{atom[1]:d}]"
        return ("max({}, {})" if atom[0] == "max" else "(({}) // ({}))").format(_text(atom[1]), _text(atom[2]))

    products = (
        map(spelt, atoms) if factor == 1 and atoms else [f"{factor:d}", *map(spelt, atoms)] for atoms, factor in terms
    )
    return " + ".join(map("*".join, products)) or "0"


def _positions(terms: Polynomial) -> set[int]:
    atoms = (atom for product, _ in terms for atom in product)
    return set().union(*({a[1]} if a[0] == "number" else _positions(a[1]) | _positions(a[2]) for a in atoms))


class Guard(NamedTuple):
    """Bounds are inclusive."""

    terms: Polynomial
    lowest: int | None = None
    highest: int | None = None
    excluded: tuple[int, ...] = ()

    def within(self, lowest: int | None, highest: int | None, excluded: tuple[int, ...]) -> Guard:
        lowest = max((bound for bound in (lowest, self.lowest) if bound is not None), default=None)
        highest = min((bound for bound in (highest, self.highest) if bound is not None), default=None)
        inside = Guard(self.terms, lowest, highest).admits
        return Guard(self.terms, lowest, highest, tuple(filter(inside, sorted({*excluded, *self.excluded}))))

    def admits(self, value: Any) -> Any:
        """Of an int, or of each in an array."""
        tests = [value != each for each in self.excluded]
        tests += [] if self.lowest is None else [value >= self.lowest]
        tests += [] if self.highest is None else [value <= self.highest]
        return reduce(operator.and_, tests, True)

    def __str__(self) -> str:
        text = f"({_text(self.terms)})"
        above = "" if self.lowest is None else f"{self.lowest:d} <= "
        below = "" if self.highest is None else f" <= {self.highest:d}"
        tests = [f"{above}{text}{below}"] if above or below else []
        tests += [f"{text} != {each:d}" for each in self.excluded]
        return " and ".join(tests) or "True"


class Trace:
    """The example's `numbers`, and what has been assumed of them so far.

    The numbers at the positions in `fixed` are plain ints, and those in `solved` follow from earlier ones. While it is
    `pricing`, a size may become a float with no guard: a price may be off, where a result may not.
    """

    def __init__(
        self,
        numbers: Numbers,
        fixed: Collection[int] = (),
        solved: Mapping[int, Polynomial] | None = None,
        assumed: Iterable[Guard] = (),
        pricing: bool = False,
    ) -> None:
        self.numbers, self.fixed, self.solved, self.pricing = numbers, fixed, solved or {}, pricing
        self.needed_as_ints: set[int] = set()
        self.remembered: dict[tuple[Any, ...], Any] = {}
        self._assumed = {guard.terms: guard for guard in assumed}
        self._guards: dict[Polynomial, Guard] | None = dict(self._assumed)
        self._sizes: dict[Polynomial, Size] = {}
        self._symbols: set[int] = set()

    def size(self, terms: Polynomial, example: int) -> Any:
        """There is one object for each polynomial, and a constant is an int."""
        if not terms or not terms[0][0]:
            return example
        if terms not in self._sizes:
            self._sizes[terms] = Size(terms, example, self)
        return self._sizes[terms]

    def number(self, position: int) -> Any:
        return self.size((((("number", position),), 1),), self.numbers[position])

    def constant(self, position: int) -> int:
        self.assume(self.number(position), self.numbers[position], self.numbers[position])
        return self.numbers[position]

    def symbol(self, position: int) -> Any:
        """What to plan with. Layouts and broadcasting treat 0 and 1 apart, so those are always ints."""
        number, example = self.number(position), self.numbers[position]
        if position in self.solved and (solution := compute(self.solved[position], self.symbol, maximum)) == number:
            return solution
        if position in self.fixed or not 2 <= abs(example) <= _LARGEST_SYMBOL:
            return self.constant(position)
        self._symbols.add(position)
        self.assume(number, *((2, _LARGEST_SYMBOL) if example > 0 else (-_LARGEST_SYMBOL, -2)))
        return number

    def adopt(self, x: Any) -> Any:
        """A size of another trace over the same call, as one of this."""
        if not isinstance(x, Size):
            return x
        if self.fixed:
            return compute(x.terms, self.symbol, maximum)
        return self.size(x.terms, compute(x.terms, self.numbers.__getitem__))

    def assume(self, x: Any, lowest: int | None = None, highest: int | None = None, unlike: int | None = None) -> None:
        if not isinstance(x, Size):
            return
        assert self._guards is not None, f"a choice hangs on {x} after its trace has ended"
        terms, constant = (x.terms, 0) if x.terms[-1][0] else (x.terms[:-1], x.terms[-1][1])
        factor = math.gcd(*(coefficient for _, coefficient in terms)) * (1 if terms[0][1] > 0 else -1)
        lowest, highest = (lowest, highest) if factor > 0 else (highest, lowest)
        if lowest is not None:
            is_vacuous = (lowest - constant) * factor < -_UNREACHABLE * abs(factor)
            lowest = None if is_vacuous else -((constant - lowest) // factor)
        if highest is not None:
            is_vacuous = (highest - constant) * factor > _UNREACHABLE * abs(factor)
            highest = None if is_vacuous else (highest - constant) // factor
        excluded = () if unlike is None or (unlike - constant) % factor else ((unlike - constant) // factor,)
        if excluded or (lowest, highest) != (None, None):
            terms = _scaled(terms, 1, factor)
            self._guards[terms] = self._guards.get(terms, Guard(terms)).within(lowest, highest, excluded)

    def solutions(self) -> dict[int, Polynomial]:
        """The symbols that the guards have shown to follow from earlier ones, or to have just one value."""
        found = {}
        for terms, lowest, highest, _ in (self._guards or {}).values():
            if lowest is not None and lowest == highest and (last := max(_positions(terms))) in self._symbols:
                own = (("number", last),)
                sign = dict(terms).get(own, 0)
                rest = _polynomial([*(term for term in terms if term[0] != own), ((), -lowest)])
                if abs(sign) == 1 and last not in _positions(rest):
                    found[last] = _scaled(rest, -sign)
        return found

    def end(self) -> tuple[Guard, ...]:
        """The guards, less those that were assumed from the start."""
        guards, self._guards, self.remembered, self._sizes = self._guards or {}, None, {}, {}
        return tuple(guard for guard in guards.values() if guard != self._assumed.get(guard.terms))


def _binary(exact: Callable[[Any, Any], Any], on_floats: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """A method and its reflection. Layers repeat, so each answer is remembered, and its guard is left only once."""

    def method(is_reflected: bool) -> Any:
        def apply(self: Size, other: Any) -> Any:
            if isinstance(other, Size):
                if other.trace is not self.trace:
                    return NotImplemented
            elif isinstance(other, float):
                return on_floats(other, float(self)) if is_reflected else on_floats(float(self), other)
            elif hasattr(other, "__index__") and not getattr(other, "ndim", 0):
                other = operator.index(other)
            else:
                return NotImplemented
            pair = (other, self) if is_reflected else (self, other)
            key, remembered = (exact, *pair), self.trace.remembered
            if (answer := remembered.get(key)) is None:
                answer = remembered[key] = exact(self.trace, pair)
            return answer

        return apply

    return method(False), method(True)


def _add(trace: Trace, pair: tuple[Any, Any]) -> Any:
    return trace.size(_polynomial(_terms(pair[0]) + _terms(pair[1])), sum(map(example, pair)))


def _multiply(trace: Trace, pair: tuple[Any, Any]) -> Any:
    return trace.size(_product(*map(_terms, pair)), math.prod(map(example, pair)))


def _subtract(trace: Trace, pair: tuple[Any, Any]) -> Any:
    return _add(trace, (pair[0], pair[1] * -1))


def _divide(trace: Trace, pair: tuple[Any, Any]) -> Any:
    dividend, divisor = pair
    if divisor <= 0:
        return -dividend // -divisor if divisor else example(dividend) // 0
    whole, rest = (trace.adopt(Size(terms, 0, trace)) for terms in _long_division(_terms(dividend), _terms(divisor)))
    count = example(rest) // example(divisor)
    # Taking a stride apart leaves less than the divisor, or just short of nothing, at every size.
    is_steady = isinstance(divisor, Size) and (count == 0 or (count == -1 and isinstance(rest, int) and example(whole)))
    if is_steady and count * divisor <= rest < (count + 1) * divisor:
        return whole + count
    if not isinstance(rest, Size) and not isinstance(divisor, Size):
        return whole + count
    common = math.gcd(*(coefficient for _, coefficient in _terms(rest) + _terms(divisor)))
    atom = ("floor", _scaled(_terms(rest), 1, common), _scaled(_terms(divisor), 1, common))
    return whole + trace.size((((atom,), 1),), count)


def _less(trace: Trace, pair: tuple[Any, Any]) -> bool:
    gap = pair[0] - pair[1]
    is_less: bool = example(gap) < 0
    trace.assume(gap, *((None, -1) if is_less else (0, None)))
    return is_less


def _equal(trace: Trace, pair: tuple[Any, Any]) -> bool:
    gap = pair[0] - pair[1]
    is_equal: bool = example(gap) == 0
    trace.assume(gap, *((0, 0) if is_equal else (None, None, 0)))
    return is_equal


class Size:
    """Its hash is its identity, so no cache answers for it with what another trace has found."""

    __slots__ = ("example", "terms", "trace")
    __array_ufunc__ = None  # NumPy's scalars then leave arithmetic to us

    def __init__(self, terms: Polynomial, example: int, trace: Trace) -> None:
        self.terms, self.example, self.trace = terms, example, trace

    __add__, __radd__ = _binary(_add, operator.add)
    __sub__, __rsub__ = _binary(_subtract, operator.sub)
    __mul__, __rmul__ = _binary(_multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _binary(_divide, operator.floordiv)
    __mod__, __rmod__ = _binary(lambda _, pair: pair[0] - pair[0] // pair[1] * pair[1], operator.mod)
    __divmod__, __rdivmod__ = _binary(lambda _, pair: (pair[0] // pair[1], pair[0] % pair[1]), divmod)
    __truediv__, __rtruediv__ = _binary(lambda _, pair: float(pair[0]) / float(pair[1]), operator.truediv)
    __lt__, __gt__ = _binary(_less, operator.lt)
    __ge__, __le__ = _binary(lambda trace, pair: not _less(trace, pair), operator.ge)
    __eq__ = _binary(_equal, operator.eq)[0]
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __pow__(self, exponent: float) -> Any:
        return math.prod([self] * exponent) if isinstance(exponent, int) and exponent >= 0 else float(self) ** exponent

    def __index__(self) -> int:
        self.trace.assume(self, self.example, self.example)
        self.trace.needed_as_ints |= _positions(self.terms)
        return self.example

    def __float__(self) -> float:
        return float(self.example if self.trace.pricing else int(self))

    def bit_length(self) -> int:
        bits = self.example.bit_length()
        self.trace.assume(abs(self), 1 << bits >> 1, (1 << bits) - 1)
        return bits

    def __repr__(self) -> str:
        """It is no valid code, so a size cannot pass into a kernel's source unnoticed."""
        return f"{OPENING}{_text(self.terms)}⟩"

    def __format__(self, specification: str) -> str:
        return repr(self)


OPENING = "⟨"


def example(x: Any) -> int:
    """Its value in the example, with no guard: for choices that cannot make a result wrong."""
    return x.example if isinstance(x, Size) else int(x)


def is_open(*values: Any) -> bool:
    """Whether there is a Size among them, or in their tuples."""
    return any(isinstance(x, Size) or (isinstance(x, tuple | list) and is_open(*x)) for x in values)


def is_always_equal(first: Hashable, second: Hashable) -> bool:
    """With no guard: for a short cut that need not be taken where they are equal by chance."""
    return hash(first) == hash(second) and first == second


def maximum(first: int, second: int) -> int:
    """As an expression, where `max` would leave a guard."""
    gap: Any = first - second
    if not isinstance(gap, Size):
        return first if gap >= 0 else second
    terms: Polynomial = (((("max", *sorted([_terms(first), _terms(second)])),), 1),)
    larger: int = gap.trace.size(terms, max(example(first), example(second)))
    return larger


def factor_of(x: int) -> int:
    """What divides it at every size, with no guard."""
    return math.gcd(*(coefficient for _, coefficient in x.terms)) if isinstance(x, Size) else x


def gcd(*values: int) -> int:
    """If some of them are ints, the others are guarded only by what divides them."""
    sizes = [value for value in values if isinstance(value, Size)]
    if not sizes or not (common := math.gcd(*(value for value in values if not isinstance(value, Size)))):
        return math.gcd(*values)
    for size in sizes:
        common = next(divisor for divisor in range(common, 0, -1) if common % divisor == 0 and size % divisor == 0)
    return common


@lru_cache(4096)
def _function(body: str) -> Callable[..., Any]:
    function: Callable[..., Any] = eval(f"lambda n, known=(): {body}", {"__builtins__": {}, "max": max})
    return function


def admission(guards: Iterable[Guard]) -> Callable[[Numbers], bool]:
    """Whether numbers pass the guards. Each is tested only after those that were left before it."""
    return _function(" and ".join(map(str, guards)) or "True")


def evaluator(tree: Any) -> Callable[[Numbers], Any]:
    """Gives the same tuples and lists, with an int for every Size in them."""
    known: list[Any] = []
    names: dict[Size, str] = {}

    def spelt(x: Any) -> str:
        if isinstance(x, Size):
            return names.get(x) or f"({names.setdefault(x, f'v{len(names)}')} := {_text(x.terms)})"
        if not is_open(x):
            known.append(x)
            return f"known[{len(known) - 1}]"
        if isinstance(x, list):
            return f"[{', '.join(map(spelt, x))}]"
        return f"{'' if type(x) is tuple else spelt(type(x))}({', '.join(map(spelt, x))},)"

    if not is_open(tree):
        return lambda _: tree
    function = _function(spelt(tree))
    return lambda numbers: function(numbers, known)
