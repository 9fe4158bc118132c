"""A scheduled program as a CUDA kernel: one function for each role, with a few lines for each action."""

import re
from collections.abc import Sequence

from tilewright.backends.cuda import codegen, params
from tilewright.backends.cuda.hopper import tensor_map
from tilewright.backends.cuda.launch import Launch
from tilewright.backends.cuda.params import Address, Field
from tilewright.backends.cuda.tiles.block import SLOT_PITCH, TileBlock
from tilewright.backends.cuda.tiles.elements import Elements, Source, stored_type
from tilewright.backends.cuda.tiles.exchanges import Exchanges
from tilewright.backends.cuda.tiles.products import Products
from tilewright.backends.cuda.tiles.registers import resident
from tilewright.backends.cuda.tiles.shared import SharedTiles
from tilewright.backends.cuda.tiles.traffic import Traffic, map_name
from tilewright.dtypes import DType
from tilewright.sizes import maximum
from tilewright.tile.pipeline.form import Action, Actions, PipelinedLoop, Versions
from tilewright.tile.program import SCALAR

_HALVES = (DType.bf16, DType.f16)


def _identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", name)


class _Printer:
    def __init__(self, block: TileBlock) -> None:
        self.block, self.plan, self.program, self.out = block, block.plan, block.program, Source()
        self.shared = SharedTiles(block)
        self.elements = Elements(block, self.shared, self.out)
        self.products = Products(self.elements)
        self.traffic, self.exchanges = Traffic(self.elements), Exchanges(self.elements)
        self.is_producer, self.line = False, 0

    def _count(self, loop: int) -> None:
        node, c_type = self.program[loop], self.elements.c_type(loop)
        stop = self.elements.typed(node.args[1], c_type)
        self.out(f"const int count{loop} = count_of(v{loop}, {stop}, {node.number});")

    def _assign(self, target: int, source: int) -> None:
        """`target` is a carry, or `source` itself."""
        elements = self.elements
        compute = elements.evaluate if target == source else elements.value
        if self.program[target].axes == SCALAR:
            self.out(f"v{target} = {compute(source)};")
        else:
            with elements.sweep(self.program[target].axes):
                self.out(f"{elements.home(target)} = {compute(source)};")

    def compute(self, position: int) -> None:
        node, out, c_type = self.program[position], self.out, self.elements.c_type(position)
        if node.line not in (0, self.line) and node.axes != SCALAR:
            self.line = node.line
            out(f"// line {node.line}")
        if node.op == "parallel":
            number = self.program.find("parallel").index(position)
            index = f"(2 * index{number} + rank)" if number == self.plan.order.paired else f"index{number}"
            out(f"const {c_type} v{position} = {c_type}({index}) * {node.number};  // {_identifier(node.text)}")
            self._count(position)
        elif node.op == "store":
            self.traffic.store(position)
        elif node.op in ("reduce", "transpose"):
            getattr(self.exchanges, node.op)(position)
        elif node.axes == SCALAR:
            out(f"const {c_type} v{position} = {self.elements.evaluate(position)};")
        else:
            out(self.elements.declaration(position))
            self._assign(position, position)

    def _carried(self, loop: int) -> dict[int, int]:
        carried = self.program.carried[loop].items()
        return {carry: value for carry, value in carried if not self.is_producer or carry in self.plan.produced}

    def act(self, action: Action) -> None:
        kind, target = action
        match kind:
            case "compute":
                self.compute(target)
            case "advance":
                for carry, following in self._carried(target).items():
                    if following not in self.plan.accumulators:
                        self._assign(carry, following)
            case "acquire":
                pass  # printed with its fill
            case "fill":
                self.traffic.fill(target)
            case "wait":
                needs_fence = self.block.is_hopper and self.block.is_copied(self.plan.rings[target])
                self.out(f"ring{target}.wait();", *["tma::fence();"] * needs_fence)
            case "release":
                if any(each.ring == target for each in self.plan.prefetched.values()):
                    self.out("__syncwarp();")
                self.out(f"ring{target}.release();")
            case "stage":
                self.exchanges.stage(target)
            case "anchor":
                self.out("end_basic_block(p.tiles);")
            case "sync":
                self.out("consumers_meet();")
            case "take" | "give":
                self.out(f"{kind}_turn(consumer);")
            case _:
                getattr(self.products, kind)(target)

    def loop(self, loop: PipelinedLoop) -> None:
        position, out, elements = loop.loop, self.out, self.elements
        node, index = self.program[position], f"v{position}"
        for carry in self._carried(position):
            out(elements.declaration(carry))
            self._assign(carry, self.program[carry].args[0])
        out(f"{elements.c_type(position)} {index} = {elements.value(node.args[0])};  // {_identifier(node.text)}")
        goes_on, step = f"{index} < {elements.value(node.args[1])}", f"{index} += {node.number}"
        with out.block(f"if ({goes_on})"):
            if loop.first is not None:
                with out.block():
                    self._count(position)
                    self.perform(loop.first)
            # The few steps of a merge are unrolled, so that all of its loads are under way at once.
            out(
                "UNROLL"
                if self.program[node.args[1]].op == "int" and not self.block.has_products
                else "#pragma unroll 1"
            )
            with out.block(f"for ({step * (loop.first is not None)}; {goes_on}; {step})"):
                self._count(position)
                self.perform(loop.steady)
            self.perform(loop.last)

    def perform(self, actions: Actions) -> None:
        for action in actions:
            if isinstance(action, Versions):
                for head, shortcuts in (f"if (v{action.interior.condition})", action.interior.shortcuts), ("else", {}):
                    self.elements.shortcuts = shortcuts
                    with self.out.block(head):
                        self.perform(action.body)
            elif isinstance(action, PipelinedLoop):
                self.loop(action)
            else:
                self.act(action)

    def _locate_tile(self) -> None:
        """As `TileOrder.coordinates` does."""
        order, out = self.plan.order, self.out
        if not order.counts:
            return
        out("const auto [band, within] = p.band_tiles.divide(tile);")
        out("const auto [along, across] = (band < p.whole_bands ? p.band : p.last_band).divide(within);")
        out(f"const int index{order.minor} = {'p.last_along - along' if order.backwards else 'along'};")
        major, axes = "band * p.band.value + across", self._major_axes()
        for axis in axes[:-1]:
            out(f"const auto [above{axis}, index{axis}] = p.count{axis}.divide({major});")
            major = f"above{axis}"
        out(*(f"const int index{axis} = {major};" for axis in axes[-1:]))

    def _major_axes(self) -> list[int]:
        return [axis for axis in reversed(range(len(self.plan.order.counts))) if axis != self.plan.order.minor]

    def _tiles(self, actions: Actions) -> None:
        """As `TileOrder.taken_by` gives them."""
        out = self.out
        out("wait_for_previous_kernel();")
        with out.block("for (int round = 0;; ++round)" if self.block.has_products else ""):
            if self.block.has_products:
                out(
                    "const int tile = round * workers + (round % 2 ? workers - 1 - worker : worker);",
                    "if (tile >= p.tiles) break;",
                )
            else:
                out("const int tile = worker;")
            self._locate_tile()
            if not self.is_producer:
                self.products.declare()
            self.perform(actions)

    def _warm_cache(self) -> None:
        """While the kernel before still runs, the first loads of the first tile can already fill L2."""
        lookups = set(self.program.find("load")) & self.plan.produced
        lookups -= {fill.load for ring in self.plan.rings for fill in ring.loads}
        if self.block.is_hopper and not lookups:
            with self.out.block("if (thread == 0)" if self.block.has_copies else ""):
                self.out("const int tile = worker;")
                self._locate_tile()
                self._warm(self.plan.producer)

    def _warm(self, actions: Actions) -> None:
        for action in actions:
            if isinstance(action, PipelinedLoop):
                if not any(map(self.plan.produced.__contains__, self.program.carried[action.loop])):
                    start, stop = map(self.elements.value, self.program[action.loop].args)
                    with self.out.block(
                        f"if (const {self.elements.c_type(action.loop)} v{action.loop} = {start}; {start} < {stop})"
                    ):
                        self._warm(action.steady)
                return
            if isinstance(action, Action) and action.kind in ("compute", "fill"):
                (self.compute if action.kind == "compute" else self.traffic.warm)(action.target)

    def _set_up_rings(self) -> None:
        block, out, barriers = self.block, self.out, self.block.barriers_offset
        for number, each in enumerate(self.plan.rings):
            arguments = f"{each.ring.stages}, {each.stage_pitch}, {2 if each.is_multicast else 1}"
            out(f"Ring<{arguments}> ring{number}{{smem + {self.plan.regions[number].address}, smem + {barriers}}};")
            arrivals = 2 * 128 if block.is_copied(each) else "FETCHING_WARPS"
            out(f"if (warp == {number % 4}) ring{number}.init({arrivals});")
            barriers += 16 * each.ring.stages
        out(f"publish_barriers<{self.plan.group.size}>();" if block.is_hopper else "__syncthreads();")

    def _producer(self) -> None:
        block, out, (kept, claimed) = self.block, self.out, self.block.registers
        self.is_producer = True
        with out.block(f"if (consumer == {self.plan.consumers})"):
            if kept != claimed:
                out(f"give_up_registers<{kept}>();")
            out("const u32 thread = threadIdx.x % 128;")
            with out.block("" if block.has_copies else "if (warp % 4 < FETCHING_WARPS && elect_one())"):
                for fill in (fill for ring in self.plan.rings for fill in ring.loads):
                    if block.tma_load(self.program, fill.load, fill.operand):
                        out(f"tma::prefetch_map(p.{map_name(fill)});")
                self._warm_cache()
                self._tiles(self.plan.producer)
                for number, ring in enumerate(self.plan.rings):
                    if ring.is_multicast:
                        out(f"{'if (thread == 0) ' * block.has_copies}ring{number}.outlast_readers();")
                if block.has_copies:
                    out("commit_copies(), wait_for_own_copies<0>();")
            out("return;")
        if kept != claimed:
            out(f"claim_registers<{claimed}>();")
        self.is_producer = False

    def kernel(self, entry: str) -> str:
        block, plan, out = self.block, self.plan, self.out
        bounds = f"__launch_bounds__({block.threads}, {resident(block)})"
        with out.block(f'\nextern "C" __global__ void {bounds} {entry}(const __grid_constant__ Params p)', "}\n"):
            out(
                "extern __shared__ __align__(1024) char memory[];", "const u32 smem = __cvta_generic_to_shared(memory);"
            )
            out("const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), consumer = warp / 4;")
            for slot, (tensor, name) in enumerate(zip(self.program.tensors, self.program.names, strict=True)):
                pointer = f"static_cast<{stored_type(tensor.dtype)}*>(p.tensor{slot})"
                out(f"auto* const tensor{slot} = {pointer};  // {_identifier(name)}")
            size = plan.group.size
            out(f"const int worker = blockIdx.x / {size}, workers = gridDim.x / {size}, rank = blockIdx.x % {size};")
            if plan.rings:
                self._set_up_rings()
                self._producer()
            out("const u32 thread = threadIdx.x;")
            if block.bulk_stores:
                out(
                    f"const u32 slots = smem + {plan.shared_bytes} + warp * {block.slots} * SLOT_PITCH;",
                    "u32 slot_turn = 0;",
                )
            if plan.takes_turns:
                out(f"if (consumer == {plan.consumers - 1}) give_turn(consumer);")
            self._tiles(plan.consumer)
            if plan.takes_turns:
                out("if (consumer == 0) take_turn(consumer);")
            if block.bulk_stores:
                out("if (thread % 32 == 0) tma::wait_for_stores<0>();")
        return str(out)

    def definitions(self) -> list[str]:
        program, (rows, columns) = self.program, self.block.sides
        is_quick = any(program[dot].text in _HALVES for dot in program.find("dot"))
        is_quick |= any(program.tensors[slot].dtype in _HALVES for slot in program.output_slots)
        return [
            codegen.math_namespace(DType.f16 if is_quick else DType.f32),
            codegen.constants(
                CONSUMER_THREADS=self.block.consumer_threads,
                FETCHING_WARPS=self.block.fetching_warps,
                SLOT_PITCH=SLOT_PITCH,
            ),
            codegen.index_map("row", rows.layout, "thread", "i"),
            codegen.index_map("column", columns.layout, "thread", "j"),
            *self.shared.definitions,
            *self.products.definitions.values(),
        ]

    def _order_fields(self) -> dict[str, Field]:
        order = self.plan.order
        fields = {"tiles": params.int32(order.tiles)}
        if order.counts:
            whole_bands, rest = divmod(order.majors, order.band)
            divisors = {"band": order.band, "last_band": rest, "band_tiles": order.band * order.counts[order.minor]}
            divisors |= {f"count{axis}": order.counts[axis] for axis in self._major_axes()[:-1]}
            fields |= {name: params.divisor(maximum(value, 1)) for name, value in divisors.items()}
            fields |= {
                "whole_bands": params.int32(whole_bands),
                "last_along": params.int32(order.counts[order.minor] - 1),
            }
        return fields

    def fields(self, addresses: Sequence[Address]) -> dict[str, Field]:
        program, fields = self.program, self._order_fields()
        for position in program.find("size", "parameter"):
            integer = params.int64 if self.elements.c_type(position) == "i64" else params.int32
            fields[f"{program[position].op}{position}"] = integer(program[position].word)
        for slot, tensor in enumerate(program.tensors):
            fields[f"tensor{slot}"] = params.pointer(addresses[slot])
            for name, numbers in (("extents", tensor.shape), ("strides", tensor.strides)) if tensor.shape else ():
                fields[f"{name}{slot}"] = params.array([params.int64(number) for number in numbers])
        for name, (slot, tensor, box, is_swizzled) in self.traffic.maps.items():
            fields[name] = tensor_map.tiled(addresses[slot], tensor, box, is_operand=False, is_swizzled=is_swizzled)
        return fields | {"scalars": params.scalars(program.scalars)}


def launch(block: TileBlock, addresses: Sequence[Address]) -> Launch:
    printer, entry, size = _Printer(block), f"tiles_{_identifier(block.program.name)}", block.plan.group.size
    body = printer.kernel(entry)
    return Launch(
        entry,
        "tile_program.cuh",
        printer.definitions(),
        printer.fields(addresses),
        blocks=block.workers * size,
        threads=block.threads,
        shared_bytes=block.shared_bytes,
        cluster=size,
        body=body,
    )
