"""Products that differ only in their rows, as a server's do. After the first few, a new one is not planned."""

from collections.abc import Callable
from functools import lru_cache

from tilewright.hardware.machine import Cpu, Gpu, Machine
from tilewright.ops.matmul import Matmul
from tilewright.ops.op import Op
from tilewright.planning.buckets import bucket_schedule
from tilewright.planning.schedule import Kernel
from tilewright.runtime.machines import backend_of
from tilewright.runtime.regions import Regions
from tilewright.runtime.variants import LinkedVariant, Variant
from tilewright.sizes import Trace

EXACT_ROWS = 16  # so many counts of rows each get the plan that is best for them alone
_MOST_VARIANTS, _REMEMBERED_PRODUCTS = 256, 256


class _Product:
    def __init__(self, rowless: Matmul, machine: Machine, device: int) -> None:
        self.rowless, self.machine, self.device = rowless, machine, device
        self.exact: set[int] = set()
        self.variants = Regions[LinkedVariant](_MOST_VARIANTS, assumed=())

    def linked(self, trace: Trace) -> LinkedVariant:
        op, given = (self.rowless.with_rows(rows) for rows in (trace.symbol(0), trace.numbers[0]))
        schedule = bucket_schedule(backend_of(self.machine), op, given, self.machine, {})
        return LinkedVariant(Variant.of(schedule), self.machine, self.device)


_product: Callable[..., _Product] = lru_cache(_REMEMBERED_PRODUCTS)(_Product)


def shared_kernel(op: Op, machine: Machine, device: int) -> tuple[Kernel, int] | None:
    """That of the op's bucket of rows, and the bytes of its workspace. None if the op is to have its own plan."""
    if not isinstance(op, Matmul) or not isinstance(machine, Cpu | Gpu) or (rows := op.extents[1]) < 2:
        return None
    product = _product(op.with_rows(0), machine, device)
    if rows in product.exact or len(product.exact) < EXACT_ROWS:
        product.exact.add(rows)
        return None
    return product.variants.get((rows,), product.linked).value.at((rows,))
