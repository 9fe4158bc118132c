"""Random tile programs, with their arrays. All values are small integers, so every order of summing is exact."""

import linecache
import random
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tilewright import lang as tl

FLOATS = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32}
EXTENTS = (1, 5, 16, 24, 40, 64, 77, 96, 130, 200)
UNWRITTEN = 99


class Tile(NamedTuple):
    name: str
    axes: tuple  # each the name of a range, or None for an extent of 1


class View(NamedTuple):
    """An array inside a larger one, all of which is compared afterwards."""

    memory: np.ndarray
    shape: tuple
    strides: tuple
    offset: int

    def of(self, memory):
        return np.lib.stride_tricks.as_strided(
            memory[self.offset :], self.shape, [stride * memory.itemsize for stride in self.strides]
        )


class RandomKernel:
    def __init__(self, seed):
        self.rng, self.values = random.Random(seed), np.random.default_rng(seed)
        self.lines, self.depth, self.views, self.count = [], 1, {}, 0
        self.has_products, self.is_tidy = self.rng.random() < 0.7, self.rng.random() < 0.6
        self.factors = self.rng.choice(["bf16", "bf16", "f16", "f32"])
        self.extents, self.sizes, self.has_merge = {}, {}, False
        self._write_body()
        self.source = f"def drawn({', '.join(self.views)}, shift):\n" + "\n".join(self.lines) + "\n"
        file, names = f"<kernel {seed}>", {"tl": tl}
        linecache.cache[file] = len(self.source), None, self.source.splitlines(True), file
        exec(compile(self.source, file, "exec"), names)
        self.kernel, self.shift = tl.kernel(names["drawn"]), self.rng.randint(-3, 3)

    def memories(self):
        return [view.memory.copy() for view in self.views.values()]

    def arguments(self, memories):
        return (*(view.of(memory) for view, memory in zip(self.views.values(), memories, strict=True)), self.shift)

    def expected(self):
        memories = self.memories()
        self.kernel(*self.arguments(memories), machine="python")
        return memories

    def check(self, memories, expected):
        for name, found, wanted in zip(self.views, memories, expected, strict=True):
            np.testing.assert_array_equal(found.astype(float), wanted.astype(float), f"{name} of\n{self.source}")

    def _say(self, line):
        self.lines.append("    " * self.depth + line)

    def _chance(self, probability):
        return self.rng.random() < probability

    def _new(self, axes, text):
        self.count += 1
        self._say(f"t{self.count} = {text}")
        return Tile(f"t{self.count}", tuple(axes))

    def _array(self, shape, dtype, low=-2, high=2, is_output=False):
        rng, order = self.rng, list(range(len(shape)))
        if len(shape) > 1 and self._chance(0.3):
            order[-2:] = order[:-3:-1]
        is_tidy = self.is_tidy or self._chance(0.5)
        strides, step = [0] * len(shape), 1 if is_tidy else rng.choice([1, 1, 2])
        for axis in reversed(order):
            strides[axis] = step
            step = -(-step * shape[axis] // 16) * 16 if is_tidy else step * shape[axis] + rng.randint(0, 2)
        offset = 16 if is_tidy else rng.randint(0, 3)
        size = offset + step + 16
        memory = np.full(size, UNWRITTEN) if is_output else self.values.integers(low, high + 1, size)
        name = f"{'out' if is_output else 'x'}{len(self.views)}"
        self.views[name] = View(memory.astype(dtype), tuple(shape), tuple(strides), offset)
        return name

    def _index(self, axis, may_gather):
        if self.is_tidy and self._chance(0.8):
            return axis
        if may_gather and self._chance(0.3):
            table = self._array([self.extents[axis]], self.rng.choice([np.int32, np.int64]), -1, self.extents[axis])
            return f"{table}[{axis}]"
        return self.rng.choice([axis, axis, f"{axis} + shift", f"{axis} + 8", f"{axis} - 3"])

    def _load(self, axes, dtype=None):
        present = [axis for axis in axes if axis]
        is_turned = len(present) == 2 and self._chance(0.4)
        present = present[::-1] if is_turned else present
        gathered = self.rng.randrange(2)
        indices = [self._index(axis, side == gathered) for side, axis in enumerate(present)]
        shape = [self.extents[axis] + (0 if self._chance(0.8) else self.rng.choice([1, 8])) for axis in present]
        if "batch" in self.extents and self._chance(0.5):
            indices, shape = [self.rng.choice(["batch", "batch // 2"]), *indices], [self.extents["batch"], *shape]
        kind = dtype if dtype and self._chance(0.85) else self.rng.choice([*FLOATS, "i8", "i32", "bool", "int4"])
        if kind == "int4" and shape:
            tensor = f"tl.unpacked({self._array([*shape[:-1], (shape[-1] + 1) // 2], np.uint8, 0, 255)}, 'int4')"
        else:
            tensor = self._array(shape, FLOATS.get(kind) or {"i8": np.int8, "bool": bool}.get(kind, np.int32))
        text = f"{tensor}[{', '.join(indices) or '()'}]{'.T' * is_turned}"
        text += "[:, None]" if axes[0] and not axes[1] else "[None, :]" if axes[1] and not axes[0] else ""
        return self._new(axes, f"{text}.astype({dtype or 'f32'!r})")

    def _condition(self, axes):
        sides = [f"{axis}.index{'[:, None]' * (side == 0)}" if axis else "3" for side, axis in enumerate(axes)]
        sides[0] = sides[0] if any(axes) else "shift"
        return self.rng.choice(
            ["{1} <= {0}", "{0} + shift > {1}", "({0} - {1}) % 3 == 0", "({1} < {0}) | ({0} < 9)"]
        ).format(*sides)

    def _tile(self, axes, scope, budget):
        """A tile of exactly these axes, with values within ±8."""
        rng = self.rng
        known = [tile for tile in scope["tiles"] if tile.axes == tuple(axes)]
        if budget <= 0:
            return rng.choice(known) if known and self._chance(0.5) else self._load(axes)
        kinds = ["binary", "binary", "where", "integer", "reduce", "transpose", *["dot"] * 4 * self.has_products]
        kind, other = rng.choice(kinds), rng.choice(scope["ranges"])
        if kind == "dot" and all(axes):
            a, b = (self._factor(each, scope, budget - 1) for each in ((axes[0], other), (other, axes[1])))
            text = f"{a.name} @ {b.name}"
        elif kind == "reduce" and not all(axes):
            side = rng.choice([side for side in (0, 1) if not axes[side]])
            whole = self._tile((axes[0], other) if side else (other, axes[1]), scope, budget - 1)
            text = f"tl.full(({whole.axes[0] or 1}, {whole.axes[1] or 1}), {whole.name})"
            text += f".{rng.choice(['sum', 'max', 'min'])}({side}, keepdims=True)"
        elif kind == "transpose" and any(axes):
            text = f"{self._tile(axes[::-1], scope, budget - 1).name}.T"
        elif kind == "where":
            text = (
                f"tl.where({self._condition(axes)}, {self._tile(axes, scope, budget - 1).name}, {rng.randint(-4, 4)}.0)"
            )
        elif kind == "integer":
            step = rng.choice(["// 2", "// -3", "% 5", "^ 3", "* shift", "// shift"])
            text = f"({self._tile(axes, scope, budget - 1).name}.astype('i32') {step}).astype('f32')"
        else:
            narrower = [axis if self._chance(0.6) else None for axis in axes]
            x, y = self._tile(axes, scope, budget - 1), self._tile(narrower, scope, budget - 1)
            text = rng.choice(["{} + {}", "{} - {}", "{} * {}", "tl.maximum({}, abs({}))"]).format(x.name, y.name)
        tile = self._new(axes, f"tl.minimum(tl.maximum({text}, -8.0), 8.0)")
        scope["tiles"].append(tile)
        return tile

    def _factor(self, axes, scope, budget):
        if self._chance(0.6):
            return self._load(axes, self.factors)
        return self._new(axes, f"{self._tile(axes, scope, budget).name}.astype({self.factors!r})")

    def _range(self, name, sizes):
        self.extents[name] = self.rng.choice(EXTENTS[1:] if self._chance(0.9) else EXTENTS)
        self.sizes[name] = self.rng.choice(sizes if self.is_tidy or self._chance(0.5) else (7, 24, 40, 50))
        return f"{self.extents[name]}, size={self.sizes[name]}"

    def _loop(self, scope, name):
        """Returns the tiles that it carries."""
        rng, bounds = self.rng, self._range(name, (16, 32, 64))
        rest = bounds.partition(",")[2]
        loaded = lambda: f"{self._array([2], np.int32, -5, self.extents[name] + 5)}[1]"  # noqa: E731
        bounds = rng.choice([bounds, bounds, f"rows.stop,{rest}", f"shift, {bounds}", f"{loaded()},{rest}"])
        columns, style = rng.choice(scope["ranges"][1:]), rng.choice(["plain", "matmul", "attention", "attention"])
        style = style if self.has_products else "plain"
        query = self._factor(("rows", "width"), scope, 1) if style == "attention" else None
        shapes = [
            ("rows", columns),
            *[rng.choice([("rows", None), ("rows", None), (None, columns), (None, None)])] * self._chance(0.6),
        ]
        carried = [self._new(axes, f"tl.zeros(({axes[0] or 1}, {axes[1] or 1}))") for axes in shapes]
        self._say(f"for {name} in tl.tiles({bounds}):")
        self.depth += 1
        inner = {"tiles": list(scope["tiles"]), "ranges": [*scope["ranges"], name]}
        acc, *others = carried
        for tile in others:
            self._say(f"{tile.name} = {tile.name} + {self._tile(tile.axes, inner, 1 + (style == 'plain')).name}")
        if style == "plain":
            term = self._loop(inner, "inner")[0] if name == "steps" and self._chance(0.4) else None
            term = term if term and term.axes == acc.axes else self._tile(acc.axes, inner, 2)
            self._say(f"{acc.name} += {term.name}")
        elif style == "matmul":
            a, b = self._factor(("rows", name), inner, 1), self._factor((name, columns), inner, 1)
            self._say(f"{acc.name} += {a.name} @ {b.name}")
        else:
            keys, values = self._load(("width", name), self.factors), self._load((name, columns), self.factors)
            scores = f"tl.where({self._condition(('rows', name))}, {query.name} @ {keys.name}, -1.0)"
            weights = self._new(("rows", name), f"tl.minimum(abs({scores}), 4.0)")
            sign = f"tl.where({weights.name}.max(1, keepdims=True) > 3, 1.0, -1.0)"
            style = rng.choice([style, "rescaled"])
            factor = f" * {sign}" * (style == "rescaled")
            self._say(f"{acc.name} = {acc.name}{factor} + {weights.name}.astype({self.factors!r}) @ {values.name}")
        self.depth -= 1
        if self.depth == 2 and style != "rescaled" and self._chance(0.5):
            names, self.has_merge = ", ".join(tile.name for tile in carried), True
            combine = "[p + q for p, q in zip(x, y)]" if others else "x + y"
            self._say(f"{names} = tl.merge(lambda x, y: {combine}, {names})")
        return carried

    def _store(self, tile, parallel):
        axes = [axis for axis in tile.axes if axis]
        others = [axis for axis in parallel if axis not in axes]
        indices = [axis if axis == "batch" else f"{axis}.start // {self.sizes[axis]}" for axis in others]
        indices += [axis if self._chance(0.8) else f"{axis} + shift" for axis in axes]
        shape = [-(-self.extents[axis] // self.sizes.get(axis, 1)) for axis in others]
        shape += [self.extents[axis] + (3 if self._chance(0.2) else 0) for axis in axes]
        out = self._array(shape, self.rng.choice([*FLOATS.values(), np.float32, np.int32, np.int8]), is_output=True)
        value = f"{tile.name}.T" if tile.axes[0] and not tile.axes[1] else tile.name
        self._say(f"{out}[{', '.join(indices)}] = {value}")

    def _write_body(self):
        rng, parallel = self.rng, {}
        if self._chance(0.4):
            self.extents["batch"] = parallel["batch"] = rng.randint(1, 3)
        parallel["rows"] = (
            f"tl.tiles({self._range('rows', (64, 64, 128, 128, 3) if self.has_products else (1, 4, 32))})"
        )
        if self._chance(0.5):
            parallel["columns"] = f"tl.tiles({self._range('columns', (16, 32, 64, 96))})"
        self.extents["width"] = rng.choice([8, 20, 32, 64, 72])
        self._say(f"for {', '.join(parallel)} in tl.parallel({', '.join(map(str, parallel.values()))}):")
        self.depth += 1
        self._say(f"width = tl.span({self.extents['width']})")
        scope = {"tiles": [], "ranges": ["rows", "width", *["columns"] * ("columns" in parallel)]}
        results = self._loop(scope, "steps") if self._chance(0.75) else []
        if not results or self._chance(0.3):
            axes = rng.choice([("rows", rng.choice(scope["ranges"][1:])), ("rows", None), ("width", "rows")])
            results.append(self._tile(axes, scope, 3))
        for tile in results:
            self._store(tile, parallel)

    def gpu_overrides(self):
        """Some of these are illegal for it."""
        rng = self.rng
        if not self.has_products:
            shape = {"consumers": rng.choice([1, 2, 4]), "across": rng.choice([1, 4, 32, 128, 128])}
            return shape | {"splits": rng.choice([1, 3]) if self.has_merge else 1}
        rotate = self._chance(0.4)
        return {
            "kernel": rng.choice(["wgmma", "wgmma", "wgmma", "mma_sync"]),
            "consumers": rng.choice([1, 2, 2, 3]),
            "blocks_per_sm": 1,
            "stages": rng.choice([0, 1, 2, 3]),
            "rotate": rotate,
            "turns": rotate and self._chance(0.6),
            "prefetch": self._chance(0.8),
            "repack": self._chance(0.3),
            "pair": self._chance(0.3),
            "splits": rng.choice([1, 2, 5]) if self.has_merge else 1,
        }
