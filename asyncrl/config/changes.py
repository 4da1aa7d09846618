"""Compares the settings in a run.json with those of a new start."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

# These decide where, how fast and how far a run goes, and not what its steps compute.
_HOW_IT_RUNS = {
    *("steps", "epochs", "max_restarts", "stall_timeout", "node_timeout", "patience", "max_error_rate"),
    *("replicas", "engine", "ranks", "token_budget", "compile", "activation_checkpointing", "take_turns"),
    *("offload_optimizer", "checkpoint_every", "keep_checkpoints", "transport", "concurrency", "rate_limit"),
    *("fast_path", "restart_window", "freeze_timeout", "stop_timeout", "time_limit", "on_collapse"),
    *("max_replicas", "shards", "transcripts", "keep_exports", "early_stopping", "gpus"),
    *("tensor_parallel_size", "gpu_memory_utilization", "max_num_seqs", "enforce_eager"),  # engine options
}

Path = tuple[str, ...]


def changes(before: Mapping[str, Any], now: Mapping[str, Any], *, results_only: bool = False) -> list[str]:
    """Describes each setting that differs. With `results_only`, leaves out those for how the run is run."""
    ignored = {"model"}  # `identity` or `frozen_models` has its checksum, so its folder may move
    ignored |= {"run_ahead"} if before.get("placement", {}).get("takes_turns") else set()
    ignored |= _HOW_IT_RUNS if results_only else set()
    found = _differences(_by_node(before), _by_node(json.loads(json.dumps(now))), ())
    return [
        f"{'.'.join(path)} was {_show(old)}, and is now {_show(new)}"
        for path, old, new in found
        if not (path[-1] in ignored and path[1:-1] in ((), ("options",))) and path[1:] != ("lora", "folder")
    ]


def _by_node(settings: Mapping[str, Any]) -> dict[str, Any]:
    plain = {name: value for name, value in settings.items() if name not in ("nodes", "placement")}
    return settings.get("nodes", {}) | plain  # type: ignore[no-any-return]


def _differences(old: Any, new: Any, path: Path) -> Iterator[tuple[Path, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict) and _kind(old) == _kind(new):
        # A setting that only one side has comes from another release, unless users choose the keys.
        is_call = len(path) > 1 and "function" in new and "class" not in new
        free_keys = is_call or any(name.endswith("options") for name in path)
        for name in old | new:
            starts_images = name == "images" and new.get(name)  # a release without that setting showed none
            if name != "class" and (free_keys or starts_images or (name in old and name in new)):
                yield from _differences(old.get(name), new.get(name), (*path, name))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and _has_dicts(new):
        for number, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(*pair, (*path, str(number)))
    elif old != new:
        yield path, old, new


def _has_dicts(values: list[Any]) -> bool:
    return any(isinstance(value, dict) for value in values)


def _kind(described: dict[str, Any]) -> str:
    """The class or function that the other keys belong to. Classes move between modules across releases."""
    if "class" in described:
        return str(described["class"]).rpartition(".")[2]
    return name if isinstance(name := described.get("function"), str) else ""


def _show(value: Any) -> str:
    if isinstance(value, dict) and (kind := _kind(value)):
        rest = (f"{name}={_show(item)}" for name, item in value.items() if item != kind and name != "class")
        return f"{_show(kind)}({', '.join(rest)})"
    if isinstance(value, list):
        return f"[{', '.join(map(_show, value))}]"
    own = isinstance(value, str) and re.fullmatch(r"asyncrl\.(?:losses\._?|advantages\.)?([\w.]+)", value)
    return own[1] if own else repr(value)
