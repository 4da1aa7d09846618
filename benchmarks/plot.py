"""Draws reward against wall time from a folder of throughput results. It needs matplotlib.

python benchmarks/plot.py RESULTS PICTURE.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

results, picture = map(Path, sys.argv[1:])
arms = {path.stem: json.loads(path.read_text()) for path in results.glob("*.json")}

pyplot.rcParams["svg.fonttype"] = "none"
figure, axes = pyplot.subplots(figsize=(7, 3.2), layout="constrained")
for label, arm in {"asynchronous": arms["async"], "synchronous": arms["sync"]}.items():
    axes.plot(*zip(*arm["curve"], strict=True), marker="o", markersize=4, label=label)
axes.set(xlabel="seconds of training (a dot is a step)", ylabel="mean reward", title=arms["async"]["machine"])
axes.set(xlim=(0, None), ylim=(0, None))
axes.legend(frameon=False)
figure.savefig(picture)
