"""What moves between global memory and a block in bulk: the fills of rings, and stores."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tilewright.backends.cuda.hopper.tiles import WARP_ROWS, output_slot
from tilewright.backends.cuda.tiles import transfers
from tilewright.backends.cuda.tiles.elements import Elements, Place, stored_type, unrolled
from tilewright.backends.cuda.tiles.threads import WARPGROUP
from tilewright.ops.tensor import MAX_ALIGNMENT, Tensor, ceil_div
from tilewright.sizes import gcd
from tilewright.tile.pipeline.form import RingLoad
from tilewright.tile.program import SCALAR, UNIT, TileNode

_FAR = 1 << 30  # a coordinate past every tensor that TMA takes


class TensorMap(NamedTuple):
    slot: int
    tensor: Tensor
    box: tuple[int, int]
    is_swizzled: bool = True


def map_name(fill: RingLoad) -> str:
    return f"map{fill.operand.ring}_{fill.operand.offset}"


class Traffic:
    def __init__(self, elements: Elements) -> None:
        self.elements, self.shared, self.out = elements, elements.shared, elements.out
        self.block, self.plan, self.program = elements.block, elements.plan, elements.program
        self.maps: dict[str, TensorMap] = {}

    def _coordinates(self, access: TileNode, view: transfers.TmaView, dense: str, slow: str) -> str:
        coordinates, tensor = [], self.program.tensors[access.number]
        for axis, step in zip(view.axes, (f" + {dense}", f" + {slow}", "", ""), strict=False):
            index, known = self.elements.value(access.args[axis]), self.elements.ranges[access.args[axis]]
            if not tensor.strides[axis]:  # to TMA, a broadcast axis has one element
                index = f"(u64({index}) >= p.extents{access.number}[{axis}])"
            elif not known.fits(31):
                index = f"int(min(max(i64({index}), i64(-{_FAR})), i64({_FAR})))"
            coordinates.append(f"int({index}{step})")
        return f"{{{', '.join(coordinates)}}}"

    def _boxes(self, fill: RingLoad, view: transfers.TmaView) -> tuple[int, tuple[int, int]]:
        """The rows of a tile that this block fetches, and the box in which it does."""
        share = fill.operand.tile.shape[0] // (2 if fill.is_multicast else 1)
        return share, transfers.box(fill.operand.tile, transfers.PAGE_ROWS if view.is_paged else share)

    @contextmanager
    def _own_boxes(self, fill: RingLoad, view: transfers.TmaView) -> Iterator[str]:
        """A loop over those down the tile that this warp fetches, as the warps take them in turn. It sets `slow`."""
        share, (_, rows) = self._boxes(fill, view)
        with self.out.block(unrolled("turn", ceil_div(share, self.block.fetching_warps * rows))):
            self.out(f"const int slow = (turn * FETCHING_WARPS + warp % FETCHING_WARPS) * {rows};")
            self.out(f"if (slow >= {share}) continue;")
            yield f"{map_name(fill)}_boxes[turn]"

    def _find_boxes(self, fill: RingLoad, view: transfers.TmaView) -> None:
        """Before the wait for a stage, which then hides any lookups of pages."""
        (share, box), node, name = self._boxes(fill, view), self.program[fill.load], map_name(fill)
        self.maps[name] = TensorMap(node.number, view.tensor, box, bool(fill.operand.tile.swizzle))
        self.out(f"int4 {name}_boxes[{share // box[1]}];")
        place = Place(("slow", "0") if fill.operand.dense_side else ("0", "slow"))
        with self._own_boxes(fill, view) as corner, self.elements.at(place):
            down = "0" if view.is_paged else f"rank * {share} + slow" if fill.is_multicast else "slow"
            self.out(f"{corner} = {self._coordinates(node, view, '0', down)};")

    def _for_each_box(self, fill: RingLoad, view: transfers.TmaView, statement: str) -> None:
        across = unrolled("dense", fill.operand.tile.shape[1], self._boxes(fill, view)[1][0])
        with self._own_boxes(fill, view) as corner, self.out.block(across):
            self.out(f"int4 at = {corner};", "at.x += dense;", statement)

    def _by_tma(self, ring: str, fill: RingLoad, view: transfers.TmaView) -> None:
        slow = f"rank * {self._boxes(fill, view)[0]} + slow" if fill.is_multicast else "slow"
        to = f"{ring}.address() + {fill.operand.offset} + {self.shared.struct(fill.operand.tile)}::plain({slow}, dense)"
        arguments = f"{to}, {ring}.full(), p.{map_name(fill)}, at"
        self._for_each_box(
            fill, view, f"tma::multicast({arguments}, 3);" if fill.is_multicast else f"tma::load({arguments});"
        )

    def warm(self, number: int) -> None:
        """Brings into L2 what `fill` will load."""
        for fill in self.plan.rings[number].loads:
            if view := self.block.tma_load(self.program, fill.load, fill.operand):
                self._find_boxes(fill, view)
                self._for_each_box(fill, view, f"tma::prefetch(p.{map_name(fill)}, at);")

    def _by_copies(self, ring: str, fill: RingLoad) -> None:
        """In 16-byte pieces if those are aligned and need no converting."""
        node, (tile, dense_side, _, offset), elements = self.program[fill.load], fill.operand, self.elements
        run = transfers.aligned_run(self.program, elements.ranges, node, dense_side)
        is_raw = self.program.tensors[node.number].dtype == tile.dtype and run * tile.dtype.itemsize == MAX_ALIGNMENT
        run = run if is_raw else 1
        runs = tile.shape[1] // run
        positions = ("slow", "dense") if dense_side else ("dense", "slow")
        self.out("#pragma unroll 4")
        with (
            self.out.block(f"for (u32 at = thread; at < {tile.shape[0] * runs}; at += {WARPGROUP})"),
            elements.at(Place(positions)),
        ):
            self.out(f"const int slow = at / {runs}, dense = at % {runs} * {run};")
            to = f"{ring}.address() + {offset} + {self.shared.struct(tile)}::offset(slow, dense)"
            if not is_raw:
                self.out(f"shared_at<{tile.dtype}>({to}) = convert<{tile.dtype}>({elements.evaluate(fill.load)});")
                return
            (address, inside, indices), axis = elements.locate(node, positions), node.along.index(dense_side)
            if self.program.extents(node)[axis] % run:
                left = f"min(p.extents{node.number}[{axis}] - {indices[axis]}, i64({run})) * {tile.dtype.itemsize}"
                self.out(f"const bool inside = {inside};")
                self.out(f"copy_bytes_of_piece({to}, inside ? {address} : tensor{node.number}, inside ? {left} : 0);")
            else:
                self.out(f"copy_piece({to}, {address}, {inside});")

    def fill(self, number: int) -> None:
        """With the wait for an empty stage. Threads that do not fill a ring must not wait on it: they could lag."""
        ring, filled = f"ring{number}", self.plan.rings[number]
        views = [(fill, self.block.tma_load(self.program, fill.load, fill.operand)) for fill in filled.loads]
        nbytes, is_copied = sum(fill.operand.tile.nbytes for fill, view in views if view), self.block.is_copied(filled)
        if is_copied:
            self.out(f"{ring}.acquire();")
        with self.out.block("if (thread == 0)" if self.block.has_copies else ""):
            for fill, view in views:
                if view:
                    self._find_boxes(fill, view)
            if not is_copied:
                own = f"warp % FETCHING_WARPS ? 0 : {nbytes}"  # the first warp expects the others' too
                self.out(f"{ring}.acquire();", f"{ring}.full().arrive_expecting({own});")
            elif nbytes:
                self.out(f"{ring}.full().expect({nbytes});")
            for fill, view in views:
                if view:
                    self._by_tma(ring, fill, view)
        if is_copied:
            for fill in (fill for fill, view in views if not view):
                self._by_copies(ring, fill)
            if self.block.is_hopper:
                self.out("tma::fence();")
            self.out(f"{ring}.arrive_after_copies();")

    def _store_by_tma(self, position: int, view: transfers.TmaView) -> None:
        node = self.program[position]
        width = self.plan.extent(node.axes[1])
        slot = output_slot(node.dtype, width)
        self.maps[f"map{position}"] = TensorMap(node.number, view.tensor, (slot.shape[1], WARP_ROWS))
        at = self._coordinates(node, view, "first", "row(thread / 32 * 32, i)")
        send = f"send_through_slot<{self.shared.struct(slot)}, {self.block.slots}, {slot.shape[1]}>"
        with self.out.block(
            f"{unrolled('i', self.block.values(node.axes)[0], 2)} {unrolled('first', width, slot.shape[1])}"
        ):
            self.out(f"{send}(slots, slot_turn, values[i], values[i + 1], first, p.map{position}, {at});")

    def _store_width(self, node: TileNode) -> int:
        """A vector must not cross the tile's edge either."""
        width, axis, ranges = (
            self.elements.vector_width(node, self.block.sides[1].run_length),
            node.axes[1],
            self.elements.ranges,
        )
        return (
            gcd(width, axis)
            if axis < 0
            else gcd(width, ranges[axis].divisor, ranges[self.program[axis].args[1]].divisor)
        )

    def store(self, position: int) -> None:
        """All the values come first, so that no load has to wait behind a store. Of replicas, the first is stored."""
        node, elements = self.program[position], self.elements
        with self.out.block():
            self.out("{} values[{}][{}];".format(elements.c_type(node.args[-1]), *self.block.values(node.axes)))
            with elements.sweep(node.axes):
                self.out(f"values[i][j] = {elements.value(node.args[-1])};")
            if position in self.block.bulk_stores:
                self._store_by_tma(position, self.block.bulk_stores[position])
                return
            width, element = self._store_width(node), stored_type(node.dtype)
            with elements.sweep(node.axes):
                if width > 1:
                    self.out(f"if (j % {width}) continue;")
                positions = elements.place.positions
                address, inside, _ = elements.locate(node, positions)
                owns = (
                    f"{at} < {1 if axis == UNIT else elements.count(axis)}"
                    for at, axis in zip(positions, node.axes, strict=True)
                )
                condition = "thread == 0" if node.axes == SCALAR else " & ".join(owns)
                target = f"*reinterpret_cast<Vector<{element}, {width}>*>({address})"
                self.out(f"if ({condition} & {inside})", f"  {target} = narrowed<{element}, {width}>(&values[i][j]);")
