"""Does staleness cost reward? The laptop preset at several bounds and seeds. The last line is JSON.

Other flags go to `asyncrl train`. Runs that have finished in --out are not run again.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from asyncrl.storage.run_folder import RunFolder


def run(out: Path, bound: int, seed: int, more: list[str]) -> dict[str, float]:
    flags = f"--preset laptop --checkpoint-every 0 --max-staleness {bound} --seed {seed}".split()
    command = [sys.executable, "-m", "asyncrl", "train", *flags, "--out", str(out), *more]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    steps = RunFolder(out).read("metrics")
    return {
        "bound": bound,
        "seed": seed,
        "first": statistics.mean(step["reward_mean"] for step in steps[:4]),
        "last": statistics.mean(step["reward_mean"] for step in steps[-4:]),
        "lag_mean": statistics.mean(step["lag_mean"] for step in steps),
        "lag_max": max(step["lag_max"] for step in steps),
        "seconds": steps[-1]["elapsed"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bounds", type=int, nargs="+", default=[0, 1, 4, 8])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/staleness"))
    flags, more = parser.parse_known_args()
    results = []
    for bound in flags.bounds:
        for seed in flags.seeds:
            results.append(run(flags.out / f"bound-{bound}-seed-{seed}", bound, seed, more))
            print(*(f"{name} {value:.3g}" for name, value in results[-1].items()), sep=" | ", flush=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
