"""Draws the ratios in the last line of cpu_vs_llama_cpp.py's output, as docs/cpu.svg. It needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

TITLES = {"decode": "decode", "long": "decode at 4,096", "prompt": "prompt of 512", "batch": "16 requests"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="of the benchmark")
    parser.add_argument("chart", type=Path)
    args = parser.parse_args()

    medians = json.loads(args.output.read_text().splitlines()[-1])
    formats = list(dict.fromkeys(name.split()[0] for name in medians))
    plt.rcParams |= {"svg.fonttype": "none", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    figure, axes = plt.subplots(figsize=(7.5, 2.8), layout="constrained")
    width = 0.8 / len(formats)
    for number, name in enumerate(formats):
        places = [place + (number + 0.5) * width - 0.4 for place in range(len(TITLES))]
        bars = axes.bar(places, [medians[f"{name} {work}"][2] for work in TITLES], 0.92 * width, label=name)
        axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_xticks(range(len(TITLES)), list(TITLES.values()))
    axes.set_ylabel("Headlong's speed over llama.cpp's")
    axes.legend(frameon=False, ncols=len(formats), loc="upper left")
    figure.savefig(args.chart, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
