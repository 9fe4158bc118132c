"""Draws ratios as bars, in one SVG."""

from matplotlib import pyplot, rcParams


def draw(target, title, runs):
    """`runs` has each series' ratios by workload."""
    names = list(dict.fromkeys(name for rows in runs.values() for name in rows))
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(9, 3.6), layout="constrained")
    width = 0.8 / len(runs)
    for index, (label, rows) in enumerate(runs.items()):
        places = [names.index(name) + (index + 0.5) * width - 0.4 for name in rows]
        axes.bar(places, [ratio - 1 for ratio in rows.values()], width, bottom=1, label=label, zorder=2)
    axes.set_yscale("log")
    ticks = [
        tick for tick in (0.6, 0.8, 1, 1.25, 1.5, 2, 3, 4, 6, 8) if axes.get_ylim()[0] <= tick <= axes.get_ylim()[1]
    ]
    axes.set_yticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_xticks(range(len(names)), names, rotation=50, ha="right", rotation_mode="anchor")
    axes.minorticks_off()
    axes.grid(axis="y", color="#e2e5ec")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, loc="left")
    axes.legend(frameon=False, ncols=len(runs), loc="lower right", bbox_to_anchor=(1, 0.98))
    figure.savefig(target, metadata={"Date": None, "Creator": None})
