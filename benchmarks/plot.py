"""Draws the ratios of `tilewright bench --json` runs as one SVG. It needs Matplotlib.

python benchmarks/plot.py docs/images/NAME.svg "TITLE" LABEL=FILE.json...
"""

import json
import re
import sys
from pathlib import Path

from matplotlib import pyplot, rcParams


def short(workload):
    if not workload.startswith("conv:"):
        return workload
    size = dict(re.findall(r"(\w+)=(\w+)", workload))
    name = "{c}→{k}, {h}×{w}, {r}×{s}".format(**size)
    return (
        name + f" /{size['stride']}" * (size["stride"] != "1") + f", {size['groups']} groups" * (size["groups"] != "1")
    )


target, title, *series = sys.argv[1:]
runs = {label: json.loads(Path(file).read_text())["rows"] for label, file in (each.split("=") for each in series)}
names = list(dict.fromkeys(short(row["workload"]) for rows in runs.values() for row in rows))
rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif", "font.size": 9})
figure, axes = pyplot.subplots(figsize=(9, 3.6), layout="constrained")
width = 0.8 / len(runs)
for index, (label, rows) in enumerate(runs.items()):
    places = [names.index(short(row["workload"])) + (index + 0.5) * width - 0.4 for row in rows]
    axes.bar(places, [row["ratio"] - 1 for row in rows], width, bottom=1, label=label, zorder=2)
axes.set_yscale("log")
ticks = [tick for tick in (0.6, 0.8, 1, 1.25, 1.5, 2, 3, 4, 6, 8) if axes.get_ylim()[0] <= tick <= axes.get_ylim()[1]]
axes.set_yticks(ticks, [f"{tick:g}×" for tick in ticks])
axes.set_xticks(range(len(names)), names, rotation=50, ha="right", rotation_mode="anchor")
axes.minorticks_off()
axes.grid(axis="y", color="#e2e5ec")
axes.axhline(1, color="black", linewidth=0.8)
axes.spines[["top", "right"]].set_visible(False)
axes.set_title(title, loc="left")
axes.legend(frameon=False, ncols=len(runs), loc="lower right", bbox_to_anchor=(1, 0.98))
figure.savefig(target, metadata={"Date": None, "Creator": None})
