"""The portable kernel's index maps, all derived from one TiledMMA."""

from dataclasses import dataclass
from functools import cache

from tilewright.backends.cuda import codegen
from tilewright.backends.cuda.index_maps import coordinate_maps
from tilewright.backends.cuda.instructions import Instruction
from tilewright.layout import Layout, TiledMMA, composition, contiguous_permutation, find_swizzle, logical_product, size
from tilewright.layout.core import concatenate, from_leaves
from tilewright.tiling.parts import Tile


@dataclass(frozen=True)
class Maps:
    instruction: Instruction
    mma: TiledMMA
    block: tuple[int, int, int]
    run: int  # the adjacent columns that each thread holds

    def fetches(self, operand: str) -> Layout:
        """(thread, fetch) to where, in a slice of the operand's tile, that thread starts to read."""
        instruction, threads = self.instruction, self.mma.threads
        held = self.mma.thread_value_layout(operand, (self.block["AB".index(operand)], self.mma.atom.shape[2]))
        register = threads * instruction.register_elements
        fetch = register * instruction.fetch_registers
        # For ldmatrix, lane l names row l % 8 of register l / 8, which starts at lane 4 · (l % 8).
        readers = Layout((8, 4, threads // 32), (4, register, 32)) if instruction.uses_ldmatrix else Layout(threads, 1)
        return composition(held, concatenate(readers, Layout(size(held) // fetch, fetch)))

    def tile(self, operand: str) -> Tile:
        """A stage of the operand, swizzled so that neither filling it nor fetching from it meets a bank conflict."""
        instruction = self.instruction
        dtype, rows, depth = instruction.dtype, self.block["AB".index(operand)], self.block[2]
        layout, (readers, fetches) = Layout((rows, depth), (depth, 1)), self.fetches(operand).modes
        if operand == "B" and instruction.tensor_core and (gather := self.mma.gather[1]):
            # Rows are stored as they were before the permutation, so that ldmatrix finds its eight side by side.
            layout = concatenate(
                composition(layout[0], logical_product(gather, Layout(rows // size(gather)))), layout[1]
            )
        reads = concatenate(readers, Layout(instruction.fetch_registers * instruction.register_elements, rows), fetches)
        return Tile(
            operand.lower(), "shared memory", dtype, layout, find_swizzle(layout, dtype.itemsize, reads, "copy")
        )

    def _struct(self, operand: str) -> str:
        tile, fetches, atom = self.tile(operand), self.fetches(operand), self.mma.atom
        facts = codegen.constants(
            "  static ",
            ROWS=tile.shape[0],
            BYTES=tile.nbytes,
            FETCHES=size(fetches[1]),
            ATOM_REGISTERS=self.instruction.registers(atom.a if operand == "A" else atom.b),
        )
        maps = coordinate_maps(("fetch_row", "fetch_k"), fetches, tile.shape, "fetch")
        functions = [codegen.byte_offset("offset", tile, "row", "k"), *(text.splitlines()[-1] for text in maps)]
        return "\n".join([f"// {tile}", f"struct {operand} {{", facts, *(f"  static {f}" for f in functions), "};"])

    def definitions(self) -> list[str]:
        (m, n, k), atom = self.block, self.mma.atom
        sums = self.mma.thread_value_layout("C", (m, n))
        # A thread's values, reordered so that adjacent columns are adjacent.
        columns = composition(Layout((m, n), (0, 1)), sums[1])
        digits = zip(columns.leaves, Layout(columns.shape).leaves, strict=True)
        by_column = from_leaves([digit for _, digit in sorted(digits, key=lambda pair: pair[0][1] or n)])
        return [
            f"// {self.mma!r}\n" + self.instruction.multiply_source(),
            codegen.constants(THREADS=self.mma.threads, BLOCK_M=m, BLOCK_N=n, BLOCK_K=k, SLICES=k // atom.shape[2]),
            codegen.constants(
                REPEATS_M=m // self.mma.footprint[0],
                REPEATS_N=n // self.mma.footprint[1],
                ATOM_SUMS=size(atom.c[1]),
                RUN=self.run,
                LDMATRIX=self.instruction.uses_ldmatrix,
                FETCH_REGISTERS=self.instruction.fetch_registers,
            ),
            *map(self._struct, "AB"),
            *coordinate_maps(("sum_row", "sum_column"), sums, (m, n), "value"),
            codegen.index_map("by_column", concatenate(by_column), "index"),
        ]


@cache
def maps(instruction: Instruction, block: tuple[int, int, int], warps: int, widest_run: int) -> Maps:
    """With a `widest_run` over what the atom gives, N is permuted to give each thread that many adjacent columns."""
    atoms = Layout((2, warps // 2)) if instruction.tensor_core else Layout((2 * warps, 16), (16, 1))
    mma, run = TiledMMA(instruction.atom, atoms), 2 if instruction.tensor_core else 1
    repeats = min(widest_run // run, block[1] // mma.footprint[1])
    if repeats > 1:
        permutation = contiguous_permutation(mma, "N", repeats * mma.footprint[1])
        return Maps(instruction, TiledMMA(instruction.atom, atoms, [None, permutation]), block, run * repeats)
    return Maps(instruction, mma, block, run)
