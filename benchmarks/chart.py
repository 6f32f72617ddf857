"""Draws the README's chart, from the files that scripts/benchmark has `compare.py --json` write."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

ROWS = {
    "Write one 4 KiB block": ("mooncake", "write 4KiB"),
    "Write 2,048 tokens": ("mooncake", "write tokens"),
    "Write 1,024 pages of 32 KiB": ("mooncake", "write pages"),
    "Write 128 MiB": ("mooncake", "write bulk"),
    "Store: put blocks into a full pool": ("store", "put, full"),
    "Store: get blocks": ("store", "get blocks"),
    "Store: get 4 KiB": ("store", "get 4KiB"),
    "Store: look up 1,024 keys": ("store", "exists 1024"),
}
PATHS = [
    ("--apart", "Between containers of one host", "#1f5f8b", -0.2),
    ("--tcp", "TCP on loopback", "#e08e3c", 0.2),
]


def main(folder: str, picture: str) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kvferry", "font.size": 10})
    figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    for flag, label, colour, shift in PATHS:
        files = [(Path(folder, f"{name}{flag}.json"), row) for name, row in ROWS.values()]
        ratios = [json.loads(path.read_text())[row] for path, row in files]
        places, lengths = [at + shift for at in range(len(ROWS))], [it - 1 for it in ratios]
        bars = axes.barh(places, lengths, 0.38, left=1, color=colour, label=label)
        axes.bar_label(bars, [f"{it:.{int(it < 10)}f}x" for it in ratios], padding=3)
    axes.set_yticks(range(len(ROWS)), ROWS)
    axes.invert_yaxis()
    axes.set_xscale("log")
    axes.set_xticks([1, 3, 10, 30, 100], ["Mooncake", "3x", "10x", "30x", "100x"])
    figure.suptitle("How many times as fast as Mooncake 0.3.13, on 2 cores (log scale)")
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
