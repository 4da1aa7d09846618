"""Draws a run's reward against steps, or that of throughput results against time. It needs matplotlib.

python benchmarks/plot.py FOLDER PICTURE.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

folder, picture = map(Path, sys.argv[1:])
if (log := folder / "metrics.jsonl").exists():
    lines = map(json.loads, log.read_text().splitlines())
    unit = "step"
    curves = {"": [(line["step"], line["reward_mean"]) for line in lines]}
else:
    unit = "seconds of training (a dot is a step)"
    names = {"asynchronous": "async.json", "synchronous": "sync.json"}
    curves = {label: json.loads((folder / name).read_text())["curve"] for label, name in names.items()}

pyplot.rcParams["svg.fonttype"] = "none"
figure, axes = pyplot.subplots(figsize=(7, 3.2), layout="constrained")
for label, curve in curves.items():
    axes.plot(*zip(*curve, strict=True), marker="o", markersize=4, label=label)
axes.set(xlabel=unit, ylabel="mean reward", xlim=(0, None), ylim=(0, None))
if len(curves) > 1:
    axes.legend(frameon=False)
figure.savefig(picture)
