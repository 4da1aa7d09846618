"""asyncrl against its synchronous mode, its peers and its ceiling. docs/performance.md gives the method.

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
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import random_qwen
from msgspec import structs
from workload import BLOCK, TAIL_PROMPT, Workload

_SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
_OURS, _PEERS = ["async", "sync", "engine", "learner"], ["verl", "trl-async"]
PRESETS = {
    # Stragglers hold the learner up only from the step at which the first deadlines fall.
    "tail": (Workload("tail", "1.5b", 32, 4096, 1e-6, TAIL_PROMPT, warm_up=2 * BLOCK), _OURS + _PEERS),
    "short": (Workload("questions", _SMOL.format("360M"), 128, 384, 2e-5, 512, "gsm8k"), _OURS + _PEERS),
    "agent": (Workload("agent", "1.5b", 32, 35, 1e-6, 2048), _OURS),
    "laptop": (
        Workload("questions", _SMOL.format("135M"), 6, 16, 2e-5, 512, "word-problems"),
        [*_OURS, "trl"],
    ),
}
ARMS = [*_OURS, *_PEERS, "trl"]
GPU = bool(shutil.which("nvidia-smi"))
NO_REPORTS = {"HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1", "RAY_USAGE_STATS_ENABLED": "0"}


def machine() -> str:
    name = platform.processor() or platform.machine()
    if GPU:
        name = subprocess.check_output(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], text=True)
    elif (info := Path("/proc/cpuinfo")).exists():
        names = (line.partition(":")[2] for line in info.read_text().splitlines() if "model name" in line)
        name = next(names, name)
    return f"{' + '.join(name.strip().splitlines())}, {os.cpu_count()} cores"


def measure(arm: str, work: Workload, flags: argparse.Namespace) -> dict[str, Any]:
    """An arm's module is imported only here, since a peer's needs that peer."""
    settings = flags.settings
    if arm == "sync":
        settings = settings | {"buffer": settings.get("buffer", {}) | {"max_staleness": 0}}
    module = import_module("arm_asyncrl" if arm in ("async", "sync") else f"arm_{arm.replace('-', '_')}")
    length = {"engine": [flags.seconds], "learner": []}.get(arm, [flags.steps])
    figures = module.run(work, *length, settings)
    packages = {}
    for name in ("torch", "transformers", "vllm", "trl", "verl", "ray"):
        with suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    # Keep only the names, so that results from different paths can be merged.
    workload = structs.asdict(structs.replace(work, model=Path(work.model).name, data=Path(work.data).name))
    about = {"arm": arm, "machine": machine(), "workload": workload, "packages": packages}
    return about | {"settings": settings, **figures}


def merge(folder: Path) -> dict[str, Any]:
    """An arm that ran with several settings counts at its fastest."""
    runs = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
    if not runs:
        sys.exit(f"error: {folder} holds no results")
    for field in ("machine", "workload"):
        if len(found := {json.dumps(run[field]) for run in runs.values()}) > 1:
            sys.exit(f"error: the arms in {folder} differ in their {field}: {' and '.join(sorted(found))}")
    for name, run in runs.items():
        numbers = {key: value for key, value in run.items() if isinstance(value, int | float)}
        print(f"{name:12}", *(f"{key} {n:,.{0 if n > 99 else 3}f}" for key, n in numbers.items()), sep="  ")

    def best(*arms: str, figure: str = "tokens_per_second") -> float | None:
        return max((run[figure] for run in runs.values() if run["arm"] in arms), default=None)

    sides = [best(arm, figure="device_tokens_per_second") for arm in ("engine", "learner")]
    ceiling = 1 / sum(1 / rate for rate in sides if rate) if all(sides) else None
    others = {
        "ratio_to_peer": best(*_PEERS, "trl"),
        "ratio_to_verl": best("verl"),
        "ratio_to_trl": best("trl-async", "trl"),
        "ratio_to_sync": best("sync"),
        "fraction_of_ceiling": ceiling,
    }
    ours, where = best("async"), next(iter(runs.values()))["machine"]
    ratios = {name: round(ours / other, 3) if ours and other else None for name, other in others.items()}
    return {"machine": where, "tokens_per_second": ours, "ceiling": ceiling, **ratios}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=PRESETS, default="tail")
    parser.add_argument("--model", help="instead of the preset's")
    parser.add_argument("--data", help="GSM8K as a JSONL file, instead of from the hub")
    parser.add_argument("--real-reward", action="store_true", help="without noise, so groups may be skipped")
    parser.add_argument("--arms", nargs="*", choices=ARMS, help="with none, only merge")
    parser.add_argument(
        "--settings", type=json.loads, default={}, help="for these arms; see each one's `run`"
    )
    parser.add_argument("--suffix", default="", help="of these arms' files, to keep those of other settings")
    parser.add_argument("--steps", type=int, default=4 * BLOCK, help="to measure")
    parser.add_argument("--seconds", type=float, default=30, help="to keep the engine full")
    parser.add_argument("--out", type=Path, help="the folder of results (default: a new one)")
    parser.add_argument("--child", choices=ARMS, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    work, arms = PRESETS[flags.preset]
    folder = flags.out or Path(tempfile.mkdtemp(prefix="asyncrl-throughput-"))
    folder.mkdir(parents=True, exist_ok=True)
    if flags.child:
        model = flags.model or work.model
        model = random_qwen.ensure(model) if model in random_qwen.SHAPES else model
        work = structs.replace(work, model=model, data=flags.data or work.data, varies=not flags.real_reward)
        figures = measure(flags.child, work, flags)
        (folder / f"{flags.child}{flags.suffix}.json").write_text(json.dumps(figures) + "\n")
        return

    failed = []
    for arm in arms if flags.arms is None else flags.arms:
        if arm not in _OURS and work.kind not in (("questions",) if arm == "trl" else ("questions", "tail")):
            parser.error(f"{arm} does not run the {flags.preset} workload")
        print(f"== {arm}, into {folder}", flush=True)
        command = [sys.executable, *sys.argv, "--out", folder, "--child", arm]
        if subprocess.call(command, env=os.environ | NO_REPORTS):
            failed.append(arm)
    print(json.dumps(merge(folder) | {"failed_arms": failed}))
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
