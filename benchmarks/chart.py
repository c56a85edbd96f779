"""Draws docs/speed.svg from the results of `benchmarks.peers`.

    python -m benchmarks.chart RESULTS...

It needs `pip install matplotlib`.
"""

import sys
from pathlib import Path
from statistics import median

from matplotlib import pyplot

from benchmarks.peers.families import LONG, SAMPLED
from benchmarks.peers.report import contests
from gnusnode.cli.bench.results import read_runs

CHART = Path(__file__).parents[1] / "docs/speed.svg"
FAMILIES = {SAMPLED: "prose, default\nsampling", LONG: "a prompt of\n800 tokens"}
PEERS = {"onnx": "ONNX Runtime GenAI", "openvino": "OpenVINO GenAI"}


def main():
    results = contests(read_runs(map(Path, sys.argv[1:])))
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(7, 1 + 0.45 * len(results)), layout="constrained")

    def draw(arms, offset, label, colour, notes):
        ms = [median(result.ms_a_token(arm)) for result, arm in zip(results, arms, strict=True)]
        rows = [row + offset for row in range(len(results))]
        bars = axes.barh(rows, ms, height=0.36, label=label, color=colour)
        texts = [f"{time:.2f}  {note}" for time, note in zip(ms, notes, strict=True)]
        axes.bar_label(bars, texts, padding=3, fontsize=8)

    peers = [result.fastest_peer for result in results]
    draw(peers, -0.19, "The fastest peer", "#9aa0a6", [PEERS.get(peer, peer) for peer in peers])
    gains = [f"({result.speed_up('cold').value:.1f}x)" for result in results]
    draw(["cold"] * len(results), 0.19, "A fresh gnusnode", "#1a5fb4", gains)
    axes.set_yticks(range(len(results)), [FAMILIES.get(r.family, r.family) for r in results])
    axes.set_xlabel("A whole request's milliseconds for each token (shorter is better)")
    axes.margins(x=0.45)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper right", ncols=2)
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
