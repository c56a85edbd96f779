"""Draws docs/speed.svg from the results of `benchmarks.llama_server`.

    python -m benchmarks.chart JOURNAL...

It needs `pip install matplotlib`.
"""

import sys
from pathlib import Path
from statistics import median

from matplotlib import pyplot

from gnusnode.cli.bench.results import read_runs, tabulate

CHART = Path(__file__).parents[1] / "docs/speed.svg"
ARMS = {
    "llama best": ("llama-server at its best", "#9aa0a6"),
    "cold": ("gnusnode, cold", "#8ab4e8"),
    "warm": ("gnusnode, warm", "#1a5fb4"),
}


def main():
    families = tabulate(read_runs(map(Path, sys.argv[1:])))
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(7, 5), layout="constrained")
    for place, (arm, (label, colour)) in enumerate(ARMS.items()):
        seconds = [median(arms[arm].wall_ms) / 1000 for arms in families.values()]
        rows = [row + 0.28 * (place - 1) for row in range(len(families))]
        bars = axes.barh(rows, seconds, height=0.26, label=label, color=colour)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(range(len(families)), list(families))
    axes.set_xlabel("Seconds for a whole request (shorter is better)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
