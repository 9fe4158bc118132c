"""The blocked kernel, whose packing of b expands it. Many rows then share that work."""

from collections.abc import Sequence

from tilewright.backends.cpu.blocked.matmul import MatmulTask
from tilewright.backends.cpu.ir import Value
from tilewright.backends.cpu.quantized.decoder import Decoder


class ExpandingTask(MatmulTask):
    EXTRA_SIZES = MatmulTask.EXTRA_SIZES + 1

    def begin(self, matrix: Value, extra_sizes: Sequence[Value]) -> None:
        super().begin(matrix, extra_sizes[:-1])
        coding = self.code.forms[1].coding
        assert coding
        self.decoder = Decoder(coding, self.code.lanes, self.b.base, extra_sizes[-1], self.size.k)

    def prepare_b(self, k: Value, depth: Value) -> None:
        f, code, decoder, end = self.f, self.code, self.decoder, k + depth
        steps = decoder.coding.steps_in_byte
        with f.loop(0, self.width, code.nr) as j, f.loop(k // decoder.group, end.blocks_of(decoder.group)) as index:
            group, top = decoder.group_at(self.left + j, index), index * decoder.group
            first, last = top.at_least(k), (top + decoder.group).at_most(end)
            scales = {column: group.scales(column) for column in range(0, code.nr, code.lanes)}
            panel = self.panel(j, k, depth).start
            with f.loop(first, last, steps) as step:
                weights = {column: group.centred((step - top) // steps, column) for column in scales}
                for half in range(steps):
                    with f.when(step + half < last):
                        for column, scale in scales.items():
                            (panel + (step + half - k) * code.nr + column).store(weights[column][half] * scale)
