"""The portable kernel's index maps, all derived from one TiledMMA."""

from dataclasses import dataclass
from functools import cache, cached_property
from textwrap import indent

from tilewright.backends.cuda import codegen
from tilewright.backends.cuda.index_maps import coordinate_maps
from tilewright.backends.cuda.instructions import MmaInstruction
from tilewright.dtypes import DType
from tilewright.layout import Layout, TiledMMA, composition, contiguous_permutation, find_swizzle, logical_product, size
from tilewright.layout.copy_atoms import CopyAtom, Element, matrix_copy, unsigned, vector_copy
from tilewright.layout.core import concatenate, from_leaves
from tilewright.layout.tiled_copy import TiledCopy, row_copy
from tilewright.tile.parts import Tile


@dataclass(frozen=True)
class FragmentLoad:
    """How the operand `name`, A or B, goes from its tile in shared memory into registers."""

    name: str
    instruction: MmaInstruction
    mma: TiledMMA
    dtype: DType
    rows: int
    depth: int
    k_major: bool

    @property
    def element(self) -> Element:
        return unsigned(8 * self.dtype.itemsize)

    @property
    def uses_ldmatrix(self) -> bool:
        return self.instruction.suits_ldmatrix(self.k_major)

    @property
    def fetch_registers(self) -> int:
        return self.instruction.fetch_registers(self.k_major)

    @cached_property
    def fetch(self) -> TiledCopy:
        """From a slice of the tile, one instruction deep, into the registers that the TiledMMA reads."""
        if self.uses_ldmatrix:
            operation = matrix_copy(self.fetch_registers, transposed=not self.k_major, stores=False)
        else:
            elements = self.fetch_registers * self.instruction.register_elements
            operation = vector_copy("UniversalCopy", unsigned(elements * self.element.bits))
        extents = self.rows, self.mma.atom.shape[2]
        return TiledCopy(CopyAtom(operation, self.element), self.mma.thread_value_layout(self.name, extents), extents)

    @cached_property
    def fetches(self) -> Layout:
        """(thread, fetch) to where, in a slice of the tile, that thread starts to read."""
        threads, values = self.fetch.layout_S.modes
        return concatenate(threads, values[1])

    @cached_property
    def fill(self) -> TiledCopy:
        """From global memory into the tile, 16 bytes at a time."""
        atom = CopyAtom(vector_copy("SM80_CP_ASYNC_CACHEGLOBAL_ZFILL", unsigned(128)), self.element)
        return row_copy(atom, (self.rows, self.depth), int(self.k_major), self.mma.threads)

    @cached_property
    def tile(self) -> Tile:
        """One stage, swizzled so that neither filling it nor fetching from it meets a bank conflict."""
        layout = Layout((self.rows, self.depth), (self.depth, 1) if self.k_major else (1, self.rows))
        if self.name == "B" and self.instruction.tensor_core and (gather := self.mma.gather[1]):
            # Rows are stored as they were before the permutation, so that a fetch finds its eight side by side.
            rows = composition(layout[0], logical_product(gather, Layout(self.rows // size(gather))))
            layout = concatenate(rows, layout[1])
        values = Layout(self.fetch_registers * self.instruction.register_elements, self.rows if self.k_major else 1)
        reads = concatenate(self.fetches[0], values, self.fetches[1])
        swizzle = find_swizzle(layout, self.dtype.itemsize, reads, "copy")
        return Tile(self.name.lower(), "shared memory", self.dtype, layout, swizzle)

    def struct(self, whole_pieces: bool) -> str:
        tile, atom = self.tile, self.mma.atom
        facts = codegen.constants(
            "static ",
            K_MAJOR=self.k_major,
            ROWS=self.rows,
            BYTES=tile.nbytes,
            WHOLE_PIECES=whole_pieces,
            LINES_AT_ONCE=self.fill.tiler[0 if self.k_major else 1],
            LDMATRIX=self.uses_ldmatrix,
            FETCHES=size(self.fetches[1]),
            FETCH_REGISTERS=self.fetch_registers,
            ATOM_REGISTERS=self.instruction.registers(atom.a if self.name == "A" else atom.b),
        )
        offset = "static " + codegen.byte_offset("offset", tile, "row", "k")
        maps = coordinate_maps(("fetch_row", "fetch_k"), self.fetches, tile.shape, "fetch", prefix="static ")
        members = indent("\n".join([facts, offset, *maps]), "  ")
        return f"// {tile}\nstruct {self.name} {{\n{members}\n}};"


@dataclass(frozen=True)
class Maps:
    a: FragmentLoad
    b: FragmentLoad
    run: int  # the adjacent columns that each thread holds

    def definitions(self) -> list[str]:
        mma, m, n, k = self.a.mma, self.a.rows, self.b.rows, self.a.depth
        sums = mma.thread_value_layout("C", (m, n))
        # A thread's values, reordered so that adjacent columns are adjacent.
        columns = composition(Layout((m, n), (0, 1)), sums[1])
        digits = zip(columns.leaves, Layout(columns.shape).leaves, strict=True)
        by_column = from_leaves([digit for _, digit in sorted(digits, key=lambda pair: pair[0][1] or n)])
        return [
            f"// {mma!r}\n" + self.a.instruction.multiply_source(),
            codegen.constants(THREADS=mma.threads, BLOCK_M=m, BLOCK_N=n, BLOCK_K=k, SLICES=k // mma.atom.shape[2]),
            codegen.constants(
                REPEATS_M=m // mma.footprint[0],
                REPEATS_N=n // mma.footprint[1],
                ATOM_SUMS=size(mma.atom.c[1]),
                RUN=self.run,
            ),
            *coordinate_maps(("sum_row", "sum_column"), sums, (m, n), "value"),
            codegen.index_map("by_column", concatenate(by_column), "index"),
        ]


@cache
def maps(
    instruction: MmaInstruction,
    dtype: DType,
    block: tuple[int, int, int],
    warps: tuple[int, int],
    k_major: tuple[bool, bool],
    widest_run: int,
) -> Maps:
    """With a `widest_run` over what the atom gives, N is permuted to give each thread that many adjacent columns."""
    atoms = Layout(warps) if instruction.tensor_core else Layout((2 * warps[0] * warps[1], 16), (16, 1))
    mma, run = TiledMMA(instruction.atom, atoms), 2 if instruction.tensor_core else 1
    repeats = min(widest_run // run, block[1] // mma.footprint[1])
    if repeats > 1:
        permutation = contiguous_permutation(mma, "N", repeats * mma.footprint[1])
        mma, run = TiledMMA(instruction.atom, atoms, [None, permutation]), run * repeats
    a, b = (FragmentLoad(name, instruction, mma, dtype, block[i], block[2], k_major[i]) for i, name in enumerate("AB"))
    return Maps(a, b, run)
