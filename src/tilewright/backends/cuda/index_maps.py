"""Thread-value layouts as C++ functions."""

from tilewright.backends.cuda import codegen
from tilewright.layout import Layout, composition


def coordinate_maps(
    names: tuple[str, str], layout: Layout, shape: tuple[int, ...], value: str = "value", prefix: str = ""
) -> list[str]:
    """The row and the column of (thread, value), where `layout` gives column-major offsets in `shape`."""
    projections = Layout(shape, (1, 0)), Layout(shape, (0, 1))
    return [
        codegen.index_map(name, composition(projection, layout), "thread", value, prefix=prefix)
        for name, projection in zip(names, projections, strict=True)
    ]
