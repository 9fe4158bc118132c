"""Times the layout algebra: over the recorded cases, and on one layout at two sizes."""

import json
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median
from timeit import repeat

from tilewright import layout as algebra
from tilewright.bench.markdown import heading, row
from tilewright.layout import Layout

CASES = Path(__file__).parents[1] / "tests/layout/recorded/cute-algebra.jsonl"


def microseconds(operation, *arguments):
    return median(repeat(partial(operation, *arguments), number=20, repeat=5)) / 20 * 1e6


def parsed(value):
    if isinstance(value, list):
        return list(map(parsed, value))
    if isinstance(value, str):
        return Layout.parse(value) if ":" in value else Layout.parse(value).shape
    return value


def over_recorded_cases():
    times = defaultdict(list)
    for case in map(json.loads, CASES.read_text().splitlines()):
        if case["op"] != "swizzle" and not {"error", "unsound"} & case.keys():
            times[case["op"]].append(microseconds(getattr(algebra, case["op"]), *parsed(case["args"])))
    medians = {name: median(each) for name, each in times.items()}
    everything = [time for each in times.values() for time in each]
    row(f"The median of all {len(everything)} cases", f"{median(everything):.1f} µs")
    for word, pick in ("quickest", min), ("slowest", max):
        name = pick(medians, key=medians.get)
        row(f"The {word} operation, `{name}`", f"{medians[name]:.1f} µs")


def at_size(bits):
    side = 2 ** (bits // 2)
    matrix = Layout((side, side), (side, 1))
    times = [
        microseconds(algebra.composition, matrix, matrix),
        microseconds(algebra.logical_divide, matrix, Layout(4)),
        microseconds(algebra.left_inverse, matrix),
    ]
    figure = f"`composition`, `logical_divide` and `left_inverse` of 2^{bits} elements"
    row(figure, "{:.1f}, {:.1f} and {:.1f} µs".format(*times))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    heading("Figure", "Measured")
    over_recorded_cases()
    at_size(6)
    at_size(40)
