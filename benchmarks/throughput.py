"""asyncrl against its own synchronous mode, TRL and its ceiling. docs/performance.md gives the method.

Each arm runs in its own process and writes a file to --out. Results that are already there are merged,
so a host with a time limit can run them one at a time. The last line is JSON.
"""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import arm_asyncrl
import arm_trl
from msgspec import structs
from workload import BLOCK, Workload

PRESETS = {
    "gpu": Workload("HuggingFaceTB/SmolLM2-360M-Instruct", "gsm8k", 128, 384, lr=2e-5),
    "laptop": Workload("HuggingFaceTB/SmolLM2-135M-Instruct", "word-problems", 6, 16, lr=2e-5),
}
GPU = bool(shutil.which("nvidia-smi"))
TRL_SETTINGS = {
    f"trl-{n}": settings for n, settings in enumerate(arm_trl.ON_GPU if GPU else arm_trl.ON_CPU, 1)
}
ARMS = ["async", "sync", "ceiling", *TRL_SETTINGS]


def machine() -> str:
    name = platform.processor() or platform.machine()
    if GPU:
        name = subprocess.check_output(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], text=True)
    elif (info := Path("/proc/cpuinfo")).exists():
        names = (line.partition(":")[2] for line in info.read_text().splitlines() if "model name" in line)
        name = next(names, name)
    return f"{' + '.join(name.strip().splitlines())}, {os.cpu_count()} cores"


def measure(arm: str, work: Workload, flags: argparse.Namespace) -> dict[str, Any]:
    if arm == "ceiling":
        figures = arm_asyncrl.ceiling(work, flags.seconds)
    elif arm in TRL_SETTINGS:
        figures = arm_trl.run(work, flags.steps, TRL_SETTINGS[arm], gpu=GPU)
    else:
        figures = arm_asyncrl.whole(work, flags.steps, flags.varying_steps, synchronous=arm == "sync")
    packages = {}
    for name in ("torch", "transformers", "vllm", "trl", "ray"):
        with suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    # Keep only the names, so that results from different paths can be merged.
    workload = structs.asdict(structs.replace(work, model=Path(work.model).name, data=Path(work.data).name))
    return {"machine": machine(), "workload": workload, "packages": packages, **figures}


def merge(folder: Path) -> dict[str, Any]:
    arms = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
    if not arms:
        sys.exit(f"error: {folder} holds no results")
    for field in ("machine", "workload"):
        if len(found := {json.dumps(arm[field]) for arm in arms.values()}) > 1:
            sys.exit(f"error: the arms in {folder} differ in their {field}: {' and '.join(sorted(found))}")
    for name, arm in arms.items():
        for reward in ("real", "varying"):
            figures = (f"{key} {value:,.{0 if value > 99 else 3}f}" for key, value in arm[reward].items())
            print(f"{name:8}{reward:8}", *figures, sep="  ")
        if "startup_seconds" in arm:
            print(f"{name:8}started in {arm['startup_seconds']:.0f} s with {arm['settings']}")

    def ratio(other: str, reward: str) -> float | None:
        rivals = [arm[reward]["tokens_per_second"] for name, arm in arms.items() if name.startswith(other)]
        both = rivals and "async" in arms
        return round(arms["async"][reward]["tokens_per_second"] / max(rivals), 3) if both else None

    def ratios(reward: str) -> dict[str, float | None]:
        names = {"ratio_to_trl": "trl", "ratio_to_sync": "sync", "fraction_of_ceiling": "ceiling"}
        return {name: ratio(other, reward) for name, other in names.items()}

    where = next(iter(arms.values()))["machine"]
    return {"machine": where, "reward": "real", **ratios("real"), "varying_reward": ratios("varying")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=PRESETS, default="gpu")
    parser.add_argument("--model", help="instead of the preset's")
    parser.add_argument("--data", help="GSM8K as a JSONL file, instead of from the hub")
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=ARMS, help="with none, only merge")
    parser.add_argument("--steps", type=int, default=4 * BLOCK, help="to measure with the real reward")
    parser.add_argument("--varying-steps", type=int, default=3 * BLOCK, help="and with the varying one")
    parser.add_argument("--seconds", type=float, default=20, help="to measure the engines alone")
    parser.add_argument("--out", type=Path, help="the folder of results (default: a new one)")
    parser.add_argument("--child", choices=ARMS, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    preset = PRESETS[flags.preset]
    work = structs.replace(preset, model=flags.model or preset.model, data=flags.data or preset.data)
    folder = flags.out or Path(tempfile.mkdtemp(prefix="asyncrl-throughput-"))
    folder.mkdir(parents=True, exist_ok=True)
    if flags.child:
        (folder / f"{flags.child}.json").write_text(json.dumps(measure(flags.child, work, flags)) + "\n")
        return

    failed = []
    for arm in flags.arms:
        print(f"== {arm}, into {folder}", flush=True)
        if subprocess.call([sys.executable, *sys.argv, "--out", folder, "--child", arm]):
            failed.append(arm)
    print(json.dumps(merge(folder) | {"failed_arms": failed}))
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
