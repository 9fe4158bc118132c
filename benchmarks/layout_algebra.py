"""Times the layout algebra: over the recorded cases, and on one layout at two sizes."""

import json
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median
from timeit import repeat

from tilewright import layout as algebra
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
    times["all"] = [time for each in times.values() for time in each]
    for name, each in times.items():
        print(f"{name:<16}{median(each):6.1f} µs, the median of {len(each)}")


def at_size(bits):
    side = 2 ** (bits // 2)
    matrix = Layout((side, side), (side, 1))
    times = [
        microseconds(algebra.composition, matrix, matrix),
        microseconds(algebra.logical_divide, matrix, Layout(4)),
        microseconds(algebra.left_inverse, matrix),
    ]
    print("2^{:<2} elements: composition {:.1f}, logical_divide {:.1f}, left_inverse {:.1f} µs".format(bits, *times))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    over_recorded_cases()
    at_size(6)
    at_size(40)
