"""The time of a kernel, from the same costs that its instructions charge in the simulator."""

from tilewright.backends.ascend.cube import cube_steps
from tilewright.backends.ascend.kernel import CubeBlocking
from tilewright.backends.ascend.rules import is_small_product
from tilewright.dtypes import DType
from tilewright.layout.formats import FRACTAL_ROWS
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.planning.schedule import Price


def price(blocking: CubeBlocking, least_bytes: int) -> Price:
    """The busiest core takes its share of average tiles through four pipes, which overlap where there are stages."""
    machine, feed, routes = blocking.machine, blocking.feed, blocking.machine.routes
    size, k, steps, chunks = feed.dtype.itemsize, feed.depth * feed.taps, blocking.steps, blocking.chunks
    down, across = blocking.tiles_in_line, blocking.tiles_across
    rows, columns = round_up(feed.line, FRACTAL_ROWS) / down, round_up(feed.n, FRACTAL_ROWS) / across

    load = routes.to_l1.cycles((feed.loaded_per_channel * feed.depth + columns * k) * size, 2 * chunks)
    extract = routes.to_l0a.cycles(rows * k * size, steps) + routes.to_l0b.cycles(columns * k * size, steps)
    if blocking.has_bias:
        load += routes.to_l1.cycles(4 * columns)
        extract += routes.to_bias.cycles(4 * columns)
    fractals = cube_steps(feed.line, feed.n, k, feed.dtype) / (down * across)
    multiply = machine.cube.cycles(fractals, feed.dtype is DType.f32, steps)
    if is_small_product(int(rows), int(columns)):
        multiply += machine.cube.start_cycles * (steps - 1)  # the barriers
    store = routes.from_l0c.cycles(feed.line / down * feed.n / across * blocking.out_dtype.itemsize)

    rings = blocking.rings
    compute = max(extract, multiply) if min(rings.left.stages, rings.right.stages) > 1 else extract + multiply
    if rings.l1.stages > 1:
        fed = max(load, compute)
        alone = fed + min(load, compute) / chunks
    else:
        fed = alone = load + compute
    alone += (extract + multiply - compute) / steps + store
    if rings.acc.stages > 1:
        period = max(fed, store)
    else:  # the cube waits for the store, while L1 fills no more than its stages
        spent = compute / chunks if rings.l1.stages > 1 else 0
        ahead = min(store, rings.l1.stages * load / chunks - spent)
        period = max(compute + store, fed + store - max(ahead, 0))

    turns = ceil_div(blocking.tiles, blocking.group.size)
    pipes = {"MTE2 loads": load, "MTE1 extracts": extract, "cube": multiply, "FIX stores": store}
    limits = {name: turns * cycles / machine.clock_hz for name, cycles in pipes.items()}
    limits |= {"memory": least_bytes / machine.memory_bandwidth, "launch": machine.launch_seconds}
    running = (alone + (turns - 1) * period) / machine.clock_hz
    return Price(machine.launch_seconds + max(running, limits["memory"]), limits)
