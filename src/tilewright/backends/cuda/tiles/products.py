"""A product's actions, through wgmma, mma.sync, or FMAs for f32."""

from tilewright.backends.cuda import wgmma
from tilewright.backends.cuda.instructions import MmaInstruction
from tilewright.backends.cuda.tiles.block import dot_axes
from tilewright.backends.cuda.tiles.elements import Elements, unrolled
from tilewright.dtypes import DType


class Products:
    def __init__(self, elements: Elements) -> None:
        self.elements, self.shared, self.out = elements, elements.shared, elements.out
        self.block, self.plan, self.program = elements.block, elements.plan, elements.program
        self.definitions: dict[object, str] = {}
        self.in_flight: list[int] = []

    def _sums(self, dot: int) -> int:
        return self.plan.accumulators.get(dot, dot)

    def _holds_a(self, dot: int) -> bool:
        return (dot, 0) not in self.plan.shared

    def declare(self) -> None:
        """What `hold` leaves for `issue`, which a rotated loop puts in its next iteration."""
        for dot in self.program.find("dot"):
            if self._holds_a(dot):
                rows, columns = self.block.values(self.program[self.program[dot].args[0]].axes)
                self.out(f"u32 a{dot}[{rows}][{columns // 2}];")
            if dot in self.plan.scrubbed:
                self.out(f"int depth{dot};")

    def hold(self, dot: int) -> None:
        node, elements, sums = self.program[dot], self.elements, self._sums(dot)
        if self._holds_a(dot):
            with self.out.block():
                self.out("f32 low;")
                with elements.sweep(self.program[node.args[0]].axes):
                    value = elements.value(node.args[0])
                    self.out(f"if (j % 2) a{dot}[i][j / 2] = pack<{node.text}>(low, {value});", f"else low = {value};")
        if sums == dot:
            self.out(elements.declaration(dot))
        if node.args[2:] != (sums,) and (node.args[2:] or not self.block.uses_wgmma(dot)):
            with elements.sweep(node.axes):
                self.out(f"{elements.home(sums)} = {elements.value(node.args[2]) if node.args[2:] else 0};")
        if dot in self.plan.scrubbed:
            self.out(f"depth{dot} = {elements.count(dot_axes(self.program, dot)[2])};")

    def scrub(self, dot: int) -> None:
        *extents, depth = map(self.plan.extent, dot_axes(self.program, dot))
        with self.out.block(f"if (depth{dot} < {depth})"):
            self.out("consumers_meet();")
            for side in self.plan.scrubbed[dot]:
                self.out(f"{self.shared.factor(dot, side)}.scrub<{extents[side]}, {depth}>(depth{dot});")
            if self.block.is_hopper:
                self.out("tma::fence();")
            self.out("consumers_meet();")

    def issue(self, dot: int) -> None:
        with self.out.block():
            for side, name in enumerate("ab"):
                if (dot, side) in self.plan.shared:
                    self.out(f"const auto {name} = {self.shared.factor(dot, side)};")
            is_f32 = self.program[dot].text == DType.f32
            (self._wgmma if self.block.uses_wgmma(dot) else self._fma if is_f32 else self._mma_sync)(dot)
        self.in_flight.append(dot)

    def _pin(self, dot: int) -> None:
        self.out(f"wgmma::pin(v{self._sums(dot)});", *[f"pin(a{dot});"] * self._holds_a(dot))

    def drain(self, pending: int) -> None:
        cut = len(self.in_flight) - pending
        done, self.in_flight = self.in_flight[:cut], self.in_flight[cut:]
        if not all(map(self.block.uses_wgmma, done)):
            self.out("__syncwarp();")  # one lane releases what all have read
        if waited := list(filter(self.block.uses_wgmma, done)):
            self.out(f"wgmma::wait<{sum(map(self.block.uses_wgmma, self.in_flight))}>();")
            for dot in (each for each in waited if each not in self.in_flight):
                self._pin(dot)

    def _steps(self, dot: int) -> str:
        """The loops over 16 of k, and over a thread's rows two at a time."""
        m, _, k = dot_axes(self.program, dot)
        return f"{unrolled('k', self.plan.extent(k), 16)} {unrolled('i', self.block.values((m, k))[0], 2)}"

    def _held_pairs(self, dot: int) -> str:
        quarters = (f"a{dot}[i + {down}][k / 8 + {across}]" for across in (0, 1) for down in (0, 1))
        return f"const u32 pairs[] = {{{', '.join(quarters)}}};"

    def _define_wgmma(self, dot: int, accumulates: bool) -> str:
        node, shared, columns = self.program[dot], self.plan.shared, self.block.values(self.program[dot].axes)[1]
        sums = [f"{half}[{j + step}]" for j in range(0, columns, 2) for half in ("upper", "lower") for step in (0, 1)]
        a_k_major = None if self._holds_a(dot) else shared[dot, 0].dense_side == 1
        body = wgmma.statement(
            DType(node.text), sums, a_k_major, shared[dot, 1].dense_side == 0, "true" if accumulates else None
        )
        name, a = f"{'add' if accumulates else 'start'}_product{dot}", "const u32* a" if a_k_major is None else "u64 a"
        self.definitions[name] = f"DEVICE void {name}(f32* upper, f32* lower, {a}, u64 b) {{\n{body}\n}}"
        return name

    def _wgmma(self, dot: int) -> None:
        sums, has_addend = f"v{self._sums(dot)}", len(self.program[dot].args) > 2
        if has_addend:
            self.out(f"wgmma::pin({sums});")
        self.out(*[f"pin(a{dot});"] * self._holds_a(dot), "wgmma::begin();")
        with self.out.block(self._steps(dot)):
            a = "pairs" if self._holds_a(dot) else "a.descriptor(row(consumer * 128, 0), row(0, i), k)"
            arguments = f"({sums}[i], {sums}[i + 1], {a}, b.descriptor(0, 0, k));"
            self.out(*[self._held_pairs(dot)] * self._holds_a(dot))
            if not has_addend:
                self.out(f"if (k == 0) {self._define_wgmma(dot, False)}{arguments}")
            self.out(f"{'' if has_addend else 'else '}{self._define_wgmma(dot, True)}{arguments}")
        self.out("wgmma::commit();")

    def _mma_sync(self, dot: int) -> None:
        node, sums = self.program[dot], f"v{self._sums(dot)}"
        (m, n, k), dtype = dot_axes(self.program, dot), DType(node.text)
        self.definitions[dtype] = f"namespace of_{dtype} {{\n{MmaInstruction(dtype).multiply_source()}\n}}"
        rows = self.block.values((m, n))[0]
        if not self._holds_a(dot):
            self.out(f"u32 fetched[{rows // 2}][4];")
        with self.out.block(f"{unrolled('k', self.plan.extent(k), 16)} {unrolled('n', self.plan.extent(n), 16)}"):
            self.out("u32 columns[4];", "b.fetch<false>(n, k, columns);")
            with self.out.block(unrolled("i", rows, 2)):
                if self._holds_a(dot):
                    self.out(self._held_pairs(dot))
                else:
                    self.out(
                        "if (n == 0) a.fetch<true>(row(thread / 32 * 32, i), k, fetched[i / 2]);",
                        "const u32* pairs = fetched[i / 2];",
                    )
                with self.out.block(unrolled("half", 2)):
                    cells = [f"{sums}[i + {down}][n / 4 + 2 * half + {step}]" for down in (0, 1) for step in (0, 1)]
                    self.out(f"f32 d[] = {{{', '.join(cells)}}};", f"of_{dtype}::mma(d, pairs, columns + 2 * half);")
                    self.out(", ".join(f"{cell} = d[{number}]" for number, cell in enumerate(cells)) + ";")

    def _fma(self, dot: int) -> None:
        depth = self.plan.extent(dot_axes(self.program, dot)[2])
        self.out("#pragma unroll 4")
        with self.out.block(f"for (int k = 0; k < {depth}; ++k)"), self.elements.sweep(self.program[dot].axes):
            total, (row, column) = self.elements.home(self._sums(dot)), self.elements.place.positions
            self.out(f"const f32 x = shared_at<f32>(a.address({row}, k)), y = shared_at<f32>(b.address({column}, k));")
            self.out(f"{total} = fmaf(x, y, {total});")
