"""Running a model in a narrower float type than its file's.

A constant that the type cannot hold, such as a mask of −3.4e38, stays wide. So does what is computed from it, up
to an operator whose results are of moderate size again. What follows from open sizes alone keeps its type until it
meets the data, just as it does when the sizes are fixed and it folds.
"""

from collections.abc import Sequence

import numpy as np

from tilewright.dtypes import FLOATS, DType
from tilewright.graph.builder import Builder
from tilewright.graph.constants import value_of
from tilewright.graph.views import Buffer, View

_RANGES = {DType.f16: (2.0**-14, 65504.0), DType.bf16: (2.0**-126, 3.3895e38), DType.f32: (2.0**-126, 3.4028235e38)}
_BOUNDED = ("Softmax", "Sigmoid", "Tanh", "Erf", "Sin", "Cos", "Sign", "Normalization")  # how their names end
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
_DATA_INPUTS = {
    "Resize": 1,
    "Upsample": 1,
    "Range": 0,
    "GridSample": 1,
    "RoiAlign": 1,
}  # the others give sizes or places


class Narrowing:
    def __init__(self, g: Builder, dtype: DType | None) -> None:
        self.g, self.dtype = g, dtype
        self._is_wide: dict[Buffer, bool] = {}
        self._of_sizes: set[Buffer] = set()

    def _are_free_of_data(self, *views: View | None) -> bool:
        """Weights count as data."""

        def is_free(x: View) -> bool:
            is_weight = x.dtype in FLOATS and sum(map(bool, x.strides)) > 1
            return bool(x.buffer.sizes or x.buffer in self._of_sizes or (x.buffer.constant and not is_weight))

        return all(map(is_free, filter(None, views)))

    def _overflows(self, x: View) -> bool:
        """Or, for weights, all vanish."""
        assert self.dtype is not None
        least, most = _RANGES[self.dtype]
        values = value_of(x.without(x.repeats))
        peak = max(values.max(initial=0), -values.min(initial=0))
        if not np.isfinite(peak):
            peak = np.abs(values[np.isfinite(values)]).max(initial=0)
        return bool(float(peak) > most or (x.rank > 1 and any(x.strides) and 0 < float(peak) < least))

    def is_wide(self, x: View) -> bool:
        if self.dtype not in _RANGES or x.dtype not in FLOATS or x.dtype is self.dtype:
            return False
        if x.is_constant and x.buffer not in self._is_wide:
            self._is_wide[x.buffer] = self._overflows(x)
        return self._is_wide.get(x.buffer, False)

    def carried(self, x: View) -> View:
        """One that an earlier stage has left, in the type that it chose."""
        self._is_wide[x.buffer] = True
        return x

    def narrowed(self, x: View) -> View:
        """Vectors and scalars that are no data cost nothing to keep as they are."""
        if self.dtype is None or x.dtype not in FLOATS or (x.rank <= 1 and self._are_free_of_data(x)):
            return x
        return self.g.cast(x, self.dtype)

    def inputs(self, operator: str, given: Sequence[View | None]) -> list[View | None]:
        """Those of an operator that is not folded away."""
        data = given[: _DATA_INPUTS.get(operator)]
        if self._are_free_of_data(*data):
            return list(given)
        if wide := [x.dtype for x in data if x and self.is_wide(x)]:
            dtype = max(DType.f32, *wide, key=lambda dtype: dtype.itemsize)
            return [*(self.g.cast(x, dtype) if x and x.dtype in FLOATS else x for x in data), *given[len(data) :]]
        return [*(x and self.narrowed(x) for x in data), *given[len(data) :]]

    def results(self, operator: str, given: Sequence[View | None], results: Sequence[View]) -> list[View]:
        data = given[: _DATA_INPUTS.get(operator)]
        sources = data[:1] if operator == "Clip" else data
        if is_free_of_data := self._are_free_of_data(*data):
            self._of_sizes |= {x.buffer for x in results}
        wide = [x for x in sources if x and self.is_wide(x) and (x.is_constant or operator not in _PRODUCTS)]
        if wide and not operator.endswith(_BOUNDED):
            self._is_wide |= {x.buffer: True for x in results if not x.is_constant}
            return list(results)
        return [x if x.is_constant or is_free_of_data else self.narrowed(x) for x in results]
