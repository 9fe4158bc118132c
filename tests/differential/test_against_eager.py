"""Random programs over all types, with casts, extreme values, views, mutation and graph breaks, against eager mode."""

import sys
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
from fuzzing import INTEGERS, REALS, Accuracy, draw, main, pick

from tilewright.frontends.pytorch.backend import backend

EXACT, UNROUNDED, CLOSE = Accuracy
FLOATS = ["bfloat16", "float16", "float32", "float64"]
DTYPES = [*FLOATS, "int8", "uint8", "int32", "int64", "bool"]
TAME = "{a}.nan_to_num(0.0).clamp(-6, 6)"

# In a template, a, b and c are tensors, s is a number, T a type, and d an axis.
# `+ 0` drops the sign of a zero where that is unspecified.
ARITHMETIC = """{a} + {b}; {a} - {b}; {a} * {b}; {a} / {b}; {a} + {s}; {s} - {a}; {a} * {s}; torch.maximum({a}, {b}) + 0
    torch.minimum({a}, {b}) + 0; {a}.clamp(min={s}) + 0; {a}.relu() + 0; {a}.amax({d}) + 0; {a}.amin() + 0
    {a}.sign() + 0; {a} * {a}"""
INTEGRAL = """{a} // {b}; {a} % {b}; {a} // {s}; {a} % {s}; torch.fmod({a}, {b}); {a} & {b}; {a} ^ {s}; ~{a}; {a} | {b}
    torch.div({a}, {b}, rounding_mode="trunc"); {a}.sum({d}); {a}.prod({d}); ({a} * {s} + 12345) % 1000
    torch.add({a}, {b}, alpha=3); {a}.sum(dtype=torch.int32); {a}.cumsum({d})"""
STEPS = """{a} == {b}; {a} < {b}; {a} >= {b}; {a} == {s}; {a} > {s}; {a} <= {s}; {a} != {s}; {a}.floor(); {a}.round()
    {a}.ceil(); {a}.isnan(); {a}.isinf(); {a}.argmax({d}); {a}.argmin(); {a}.any({d}); {a}.logical_and({b})
    {a} * {b} + {c} > {a}; ({a} * {b} == ({a} * {b}).amax()).sum(); ({a} - {b}) * {c} == {a}; {a}.to({F}); {a}.bool()
    {a}.to({F}).to({G}); {a}.nan_to_num(0.0).clamp(0, 100).to({T})"""
MOVES = """{a}.transpose(0, -1); {a}[1:]; {a}[..., ::2]; {a}[0]; {a}[-1:]; {a}.flatten(); {a}.unsqueeze({d})
    {a}.chunk(2, {d})[-1]; {a}.clone(); {a}.contiguous(); {a}.detach(); {a}.expand(2, *{a}.shape); {a}.reshape(-1, 1)
    torch.cat([{a}, {b}], {d}); torch.where({a} > 0, {b}, {c}); {a}.masked_fill({b} < 1, {s}); -{a}; {a}.abs()
    {a}[{b}.argmax({d}) % 2]; {a}.gather({d}, {a}.argmin({d}, keepdim=True)); torch.zeros_like({a}); {a}.tril()
    {a}.flip({d})
    torch.full({a}.shape, {s}, dtype={T}, device={a}.device); {a}.diagonal(); {a}.unbind({d})[0]; {a}.roll(1, {d})
    torch.nn.functional.pad({a}, (1, 2), value=3); torch.arange({a}.shape[0], device={a}.device)"""
INEXACT = """T.exp(); T.tanh(); T.sigmoid(); T.abs().sqrt(); T.softmax({d}); T.sum({d}); T.mean({d}); T.sin()
    T.abs().log1p()
    torch.nn.functional.gelu(T); T.log_softmax({d}); T.var({d}); T @ T.transpose(0, -1); T.pow(3); T / 7"""
MUTATIONS = "{a}.add_({b}); {a}.mul_({s}); {a}.copy_({b}); {a}.fill_({s}); {a}.neg_(); {a}[0].zero_(); {a}[1:].mul_(2)"


def templates(text):
    return [each.strip() for line in text.splitlines() for each in line.split(";")]


def storage(tensor):
    return tensor.untyped_storage()._cdata


class Program:
    """It is run in eager mode as it grows, so a line that PyTorch refuses is dropped."""

    def __init__(self, seed, device):
        self.rng, self.device = np.random.default_rng(seed), device
        shape = [pick(self.rng, [1, 2, 3, 4, 5, 8, 19]) for _ in range(self.rng.integers(1, 4))]
        self.recipes = [self.recipe(shape) for _ in range(self.rng.integers(1, 4))]
        self.names = [f"x{i}" for i in range(len(self.recipes))]
        self.values = dict(zip(self.names, self.inputs(), strict=True))
        self.accuracies, self.lines = {}, []
        for _ in range(60):
            if len(self.lines) < 2 + seed % 5:
                self.grow()
        made = list(self.values)[len(self.names) :] or self.names
        self.results = list(dict.fromkeys([made[-1], pick(self.rng, made), pick(self.rng, made)]))
        body = "".join(f"    {line}\n" for line in [*self.lines, f"return {', '.join(self.results)},"])
        self.source = f"def program({', '.join(self.names)}):\n{body}"

    def recipe(self, shape):
        rng, dtype = self.rng, pick(self.rng, DTYPES + FLOATS)
        shape = pick(rng, [shape, shape, shape, shape[1:], []])
        layout = pick(rng, ["dense", "dense", "offset", "transposed"]) if shape else "dense"
        stored = {"dense": shape, "offset": [sum(shape[:1]) + 3, *shape[1:]], "transposed": shape[::-1]}[layout]
        return draw(rng, stored, dtype in FLOATS), getattr(torch, dtype), layout

    def inputs(self, growth=0):
        """Each axis of several elements is longer by `growth`."""

        def made(values, dtype, layout):
            for axis, extent in enumerate(np.shape(values)):
                is_single = extent == 1 + 3 * (layout == "offset" and axis == 0)
                values = np.take(values, range(extent + growth * (not is_single)), axis, mode="wrap")
            x = torch.tensor(values).to(dtype).to(self.device)
            return x[3:] if layout == "offset" else x.permute(*range(x.dim())[::-1]) if layout == "transposed" else x

        return [made(*recipe) for recipe in self.recipes]

    def accuracy(self, name):
        return self.accuracies.get(storage(self.values[name]), EXACT)

    def grow(self):
        rng = self.rng
        kind = pick(
            rng, [ARITHMETIC] * 3 + [STEPS] * 3 + [MOVES] * 4 + [INTEGRAL] * 2 + [INEXACT, MUTATIONS, MUTATIONS, None]
        )
        if kind is None:
            if self.lines and "graph_break" not in self.lines[-1]:
                self.lines.append("torch._dynamo.graph_break()")
            return
        template, worst = pick(rng, templates(kind)), UNROUNDED if kind in (STEPS, MOVES) else EXACT
        usable = [name for name in self.values if self.accuracy(name) <= worst]
        if kind in (INTEGRAL, INEXACT):
            usable = [name for name in usable if self.values[name].is_floating_point() == (kind is INEXACT)]
        if not usable:
            return
        a, b, c = pick(rng, usable[-2:]), pick(rng, usable), pick(rng, usable)
        if kind is MUTATIONS and storage(self.values[a]) == storage(self.values[b]) and "{b}" in template:
            return  # an overlap makes eager mode's own result undefined
        line = template.replace("T", TAME) if kind is INEXACT else template
        line = line.format(
            **{"a": a, "b": b, "c": c, "d": pick(rng, [0, -1])},
            s=repr(pick(rng, INTEGERS if kind is INTEGRAL or rng.random() < 0.4 else REALS)),
            **{key: f"torch.{pick(rng, DTYPES if key == 'T' else FLOATS)}" for key in "TFG"},
        )
        read = [name for key, name in zip("abc", (a, b, c), strict=True) if f"{{{key}}}" in template]
        if kind is INTEGRAL and self.is_undefined(template, read, line):
            return
        if kind is MUTATIONS and (0 in self.values[a].stride() or ("copy_" in line and self.overflows(b, a))):
            return
        try:
            result = eval(line, {"torch": torch}, self.values)
        except (RuntimeError, IndexError, TypeError, OverflowError, ValueError):
            return
        is_16_bits = result.is_floating_point() and result.itemsize == 2
        if kind is INEXACT:
            accuracy = CLOSE
        elif kind is MOVES:
            accuracy = max(map(self.accuracy, read), default=EXACT)
        else:
            accuracy = UNROUNDED if is_16_bits and kind is not STEPS else EXACT
        self.accuracies[storage(result)] = max(accuracy, self.accuracies.get(storage(result), EXACT))
        self.values[name := f"v{len(self.values)}"] = result
        self.lines.append(f"{name} = {line}")

    def is_undefined(self, template, read, line):
        """The least integer over −1 traps in eager mode, and a GPU's quotient by zero is arbitrary."""
        if not any(word in template for word in ("//", "%", "fmod", "div")):
            return False
        divisor = self.values[read[-1]] if "{b}" in template else torch.tensor(int(line.split()[-1]))
        return any(bool(((x == 0) | (x == -1)).any()) for x in (divisor, divisor.to(self.values[read[0]].dtype)))

    def overflows(self, source, target):
        """C++ leaves a real that an integer cannot hold undefined, and eager mode's answer differs between devices."""
        source, target = self.values[source], self.values[target]
        if not source.is_floating_point() or target.is_floating_point() or target.dtype is torch.bool:
            return False
        limits = torch.iinfo(target.dtype)
        return not ((source.double() >= limits.min) & (source.double() < limits.max)).all()

    def takes(self, growth):
        """Other sizes bring other divisors, which could be undefined."""
        try:
            is_safe = not any(word in self.source for word in ("//", "%", "fmod", "div", "copy_"))
            return is_safe and bool(self.function()(*self.inputs(growth)))
        except (RuntimeError, IndexError, ValueError):
            return False

    def function(self):
        scope = {"torch": torch}
        exec(self.source, scope)
        return scope["program"]


def compare(program, run, growth):
    """The results and the inputs afterwards, and then what a write to each of them does to the others."""
    sides = []
    for function in (run, program.function()):
        inputs = program.inputs(growth)
        sides.append([*function(*inputs), *inputs])
    accuracies = [program.accuracy(name) for name in program.results + program.names]

    def assert_same():
        for actual, expected, accuracy in zip(*sides, accuracies, strict=True):
            is_close = accuracy is CLOSE and expected.is_floating_point()
            tolerance = torch.finfo(expected.dtype).eps * (4 if expected.itemsize == 2 else 64) if is_close else 0
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=8 * tolerance, equal_nan=True)

    assert_same()
    for i, j in combinations(range(len(accuracies)), 2):
        ours, eager = (storage(side[i]) == storage(side[j]) for side in sides)
        assert ours == eager or not (sides[1][i].numel() and sides[1][j].numel()), f"{i} and {j} share storage: {eager}"
    for number, pair in enumerate(zip(*sides, strict=True)):
        if 0 not in pair[1].stride():
            for tensor in pair:
                tensor.fill_(number % 2)
            assert_same()


def check(seed, device):
    program = Program(seed, device)

    def compare_under(compiler):
        torch._dynamo.reset()
        run = torch.compile(program.function(), backend=compiler, dynamic=(is_dynamic := seed % 4 == 3))
        for growth in [0, *filter(program.takes, (1, 14) if is_dynamic else ())]:
            compare(program, run, growth)

    try:
        compare_under(backend)
    except Exception as error:
        try:
            compare_under("aot_eager")
        except Exception:
            return "PyTorch's own tracing differs from eager mode"
        raise AssertionError(f"{program.source}{[(x.dtype, x.shape) for x in program.inputs()]}\n{error}") from error
    return None


@pytest.mark.parametrize("first", range(0, 48, 12))
def test_random_programs_agree_with_eager(device, first):
    assert [check(seed, device) for seed in range(first, first + 12)].count(None) >= 10


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(check)
