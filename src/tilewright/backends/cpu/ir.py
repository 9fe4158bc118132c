"""Lets kernels be written as ordinary Python arithmetic and loops that emit LLVM IR."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

from llvmlite import ir


class _BFloat(ir.Type):  # type: ignore[misc]
    """llvmlite lacks it. Only intrinsics take it: elsewhere a bf16 is its 16 bits."""

    def _to_string(self) -> str:
        return "bfloat"


BIT, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
BF16, F16, F32, F64 = _BFloat(), ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER, VOID = ir.PointerType(), ir.VoidType()

Type: TypeAlias = Any
Number: TypeAlias = "Value | float"


def vector(element: Type, lanes: int) -> Type:
    return ir.VectorType(element, lanes) if lanes > 1 else element


def _mangled(type_: Type) -> str:
    if isinstance(type_, ir.VectorType):
        return f"v{type_.count}{_mangled(type_.element)}"
    return "p0" if type_ == POINTER else str(type_.intrinsic_name)


@cache
def _shuffle_mask(*lanes: int) -> Any:
    """llvmlite builds and prints a constant lane by lane, which would be a quarter of the time to write a kernel."""
    return ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))


class Value:
    """A scalar or a vector. Python numbers and scalars are broadcast to match the other operand."""

    def __init__(self, function: Function, raw: Any) -> None:
        self.function, self.raw = function, raw

    @property
    def lanes(self) -> int:
        return getattr(self.raw.type, "count", 1)

    @property
    def element(self) -> Type:
        return getattr(self.raw.type, "element", self.raw.type)

    @property
    def is_float(self) -> bool:
        return self.element in (F16, F32, F64)

    def like(self, other: Number) -> Value:
        if isinstance(other, Value):
            return other.splat(self.lanes)
        return self.function.constant(other, self.element, self.lanes)

    def splat(self, lanes: int) -> Value:
        if self.lanes >= lanes:
            return self
        empty = ir.Constant(ir.VectorType(self.element, 1), ir.Undefined)
        single = self.function.emit("insert_element", empty, self, I32(0))
        return single.shuffle(single, [0] * lanes)

    def shuffle(self, other: Value, lanes: Sequence[int]) -> Value:
        return self.function.emit("shuffle_vector", self, other, _shuffle_mask(*lanes))

    def convert(self, instruction: str, element: Type) -> Value:
        return self.function.emit(instruction, self, vector(element, self.lanes))

    def _pair(self, other: Number) -> tuple[Value, Value]:
        right = self.like(other)
        return self.splat(right.lanes), right

    def _binary(self, integer: str, real: str, other: Number) -> Value:
        return self.function.emit(real if self.is_float else integer, *self._pair(other))

    def compare(self, relation: str, other: Number) -> Value:
        return self.function.emit("fcmp_ordered" if self.is_float else "icmp_signed", relation, *self._pair(other))

    def __add__(self, other: Number) -> Value:
        return self._binary("add", "fadd", other)

    def __sub__(self, other: Number) -> Value:
        return self._binary("sub", "fsub", other)

    def __mul__(self, other: Number) -> Value:
        return self._binary("mul", "fmul", other)

    def __truediv__(self, other: Number) -> Value:
        return self.function.emit("fdiv", *self._pair(other))

    def __floordiv__(self, other: Number) -> Value:
        return self.function.emit("udiv", *self._pair(other))

    def __mod__(self, other: Number) -> Value:
        return self.function.emit("urem", *self._pair(other))

    def __and__(self, other: Number) -> Value:
        return self.function.emit("and_", *self._pair(other))

    def __or__(self, other: Number) -> Value:
        return self.function.emit("or_", *self._pair(other))

    def __lshift__(self, other: Number) -> Value:
        return self.function.emit("shl", *self._pair(other))

    def __rshift__(self, other: Number) -> Value:
        return self.function.emit("lshr", *self._pair(other))

    def __lt__(self, other: Number) -> Value:
        return self.compare("<", other)

    def __gt__(self, other: Number) -> Value:
        return self.compare(">", other)

    def __ge__(self, other: Number) -> Value:
        return self.compare(">=", other)

    def within(self, extent: Value) -> Value:
        """0 ≤ self < extent, in one comparison."""
        return self.function.emit("icmp_unsigned", "<", *self._pair(extent))

    def any(self) -> Value:
        return self.function.intrinsic("vector.reduce.or", [self.raw.type], BIT, self)

    def blocks_of(self, size: Number) -> Value:
        """Division, rounding up."""
        return (self + size - 1) // size

    def select(self, if_true: Value, if_false: Number) -> Value:
        return self.function.emit("select", self, *if_true._pair(if_false))

    def at_most(self, limit: Number) -> Value:
        """A NaN stays a NaN."""
        return (self > limit).select(self.like(limit), self)

    def at_least(self, limit: Number) -> Value:
        return (self < limit).select(self.like(limit), self)

    def intrinsic(self, name: str, *others: Number) -> Value:
        """An intrinsic whose arguments and result all have this value's type."""
        type_ = self.raw.type
        return self.function.intrinsic(name, [type_], type_, self, *map(self.like, others))

    def fma(self, factor: Number, addend: Number) -> Value:
        return self.intrinsic("fmuladd", factor, addend)


class Variable:
    """A value that changes inside loops. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self.function, self.type = initial.function, initial.raw.type
        self.slot = self.function.stack(self.type)
        self.set(initial)

    def get(self) -> Value:
        return self.function.emit("load", self.slot, typ=self.type)

    def set(self, value: Value) -> None:
        self.function.emit("store", value, self.slot)


class Function:
    """A function under construction, to be used in a `with` block."""

    def __init__(self, module: Any, name: str, parameters: Sequence[Type], result: Type = VOID) -> None:
        self.raw = ir.Function(module, ir.FunctionType(result, parameters), name)
        self.raw.attributes.add("nounwind")
        self.entry, body = self.raw.append_basic_block("entry"), self.raw.append_basic_block("body")
        self.builder = ir.IRBuilder(self.entry)
        self.builder.branch(body)
        self.builder.position_at_end(body)
        self.arguments = [Value(self, argument) for argument in self.raw.args]

    def __enter__(self) -> Function:
        return self

    def __exit__(self, *_: object) -> None:
        if not self.builder.block.is_terminated:
            self.builder.ret_void()

    @property
    def source(self) -> str:
        """The text of its whole module."""
        return str(self.raw.module)

    def emit(self, instruction: str, *operands: Any, **options: Any) -> Value:
        raws = [operand.raw if isinstance(operand, Value) else operand for operand in operands]
        return Value(self, getattr(self.builder, instruction)(*raws, **options))

    def stack(self, type_: Type, count: int = 1) -> Value:
        with self.builder.goto_block(self.entry):
            return self.emit("alloca", type_, count)

    def constant(self, value: Number | Sequence[float], element: Type = I64, lanes: int = 1) -> Value:
        if isinstance(value, Value):
            return value
        return Value(self, ir.Constant(vector(element, lanes), value))

    def lane_numbers(self, lanes: int, element: Type = I64) -> Value:
        return self.constant(list(range(lanes)), element, lanes)

    def first_lanes(self, lanes: int, count: Value) -> Value:
        """A mask. `count` may be negative, or more than the lanes."""
        return self.lane_numbers(lanes, I32) < count.at_most(lanes).at_least(0).convert("trunc", I32)

    def intrinsic(self, name: str, overloads: Sequence[Type], result: Type, *arguments: Value) -> Value:
        return self.call_named(".".join(["llvm", name, *map(_mangled, overloads)]), result, *arguments)

    def call_named(self, name: str, result: Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.raw.type for argument in arguments])
        callee = self.raw.module.globals.get(name) or ir.Function(self.raw.module, signature, name)
        return self.emit("call", callee, [argument.raw for argument in arguments])

    def call_address(self, address: Value, *arguments: Value, result: Type = VOID) -> Value:
        signature = ir.FunctionType(result, [argument.raw.type for argument in arguments])
        callee = self.emit("inttoptr", address, signature.as_pointer())
        return self.emit("call", callee, [argument.raw for argument in arguments])

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    def either(self, condition: Value) -> Iterator[bool]:
        """Runs the body of a `for` twice, once for each branch."""
        with self.builder.if_else(condition.raw) as branches:
            for taken, branch in zip((True, False), branches, strict=True):
                with branch:
                    yield taken

    @contextmanager
    def loop_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.raw.append_basic_block(name) for name in ("test", "loop", "after"))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def loop(self, start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
        counter = Variable(self.constant(start))
        with self.loop_while(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + step)


def new_module(name: str) -> Any:
    return ir.Module(name, context=ir.Context())
