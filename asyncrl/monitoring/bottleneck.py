"""Finds a run's bottleneck from its latest metrics, and suggests a fix.

The learner's step rate is the run's speed, so the bottleneck is the learner or whatever it waits for.
If it waits for groups, the bottleneck is the part in which groups spend the most time.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from asyncrl.engines import MAX_ENGINES_PER_GPU

WINDOW = 20  # steps
SATURATED = 0.85  # a part that is busy this share of the time is at capacity
QUEUEING = 0.6  # time in queues is blamed on a stage only if it is at least this busy


class Diagnosis(Struct, frozen=True):
    part: str  # a key of `wait_seconds` or `group_seconds`, or "learner"
    sentence: str


class Bottleneck:
    def __init__(
        self,
        lines: Iterable[Mapping[str, Any]] = (),
        window: int | None = WINDOW,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """`settings` are the run's, as in run.json."""
        placement = (settings or {}).get("placement", {})
        self._must_alternate = placement.get("why_turns") is not None  # whatever max_staleness is
        sharing = 0 < placement.get("generator_gpus", 0) < 1
        self._crowded = sharing and placement["generators"] >= MAX_ENGINES_PER_GPU
        self._has_lora = any(node.get("lora") for node in (settings or {}).get("nodes", {}).values())
        self._lines: deque[Mapping[str, Any]] = deque(maxlen=window)
        for line in lines:
            self.add(line)

    def add(self, line: Mapping[str, Any]) -> None:
        if self._lines and self._lines[-1]["step"] == 1:  # step 1 is warm-up
            self._lines.clear()
        if "wait_seconds" in line:  # older runs did not log it
            self._lines.append(line)

    @property
    def busy(self) -> dict[str, float]:
        """The share of the time that each part was busy."""
        seconds = max(sum(line["seconds"] for line in self._lines), 1e-9)
        totals = self._total("busy_seconds")
        if self._lines:
            totals["learner"] = sum(line["train_seconds"] for line in self._lines)
            totals["weights"] = totals.pop("weights", 0)  # last, as in the pipeline
        # Work is counted when its group arrives, which may be a step later.
        return {part: min(total / seconds, 1) for part, total in totals.items()}

    @property
    def diagnosis(self) -> Diagnosis | None:
        if not self._lines:
            return None
        alternating, training = not self._lines[-1]["run_ahead"], self.busy["learner"]
        waits = _shares(self._total("wait_seconds"), 1 - training)
        if (for_groups := waits.pop("groups", 0)) and (places := self._group_seconds()):
            slowest = max(places, key=places.__getitem__)
            # When sampling and training alternate, the parts' times add up. Otherwise the slowest decides.
            waits |= _shares(places, for_groups) if alternating else {slowest: for_groups}
        part = max(waits, key=waits.__getitem__, default="learner")
        if part == "learner" or training >= (waits[part] if alternating else SATURATED):
            part = "learner"

        name, remedy = self._advice(part, alternating)
        if alternating:
            share = training if part == "learner" else waits[part]
            could_overlap = not self._must_alternate and not self._lines[-1]["max_staleness"]
            overlap = "; --max-staleness 1 would overlap them" if could_overlap else ""
            found = f"Sampling and training take turns, and the bottleneck is {name}, at {share:.0%}"
            return Diagnosis(part, f"{found} of the time: {remedy}{overlap}.")
        how = f"busy {training:.0%}" if part == "learner" else f"and the learner idles {1 - training:.0%}"
        return Diagnosis(part, f"The bottleneck is {name}, {how} of the time: {remedy}.")

    def _group_seconds(self) -> dict[str, float]:
        """Returns groups' time by part. Queueing is blamed on the busiest stage, since it backs up others."""
        places = self._total("group_seconds")
        stages = {part: share for part, share in self.busy.items() if part.startswith("stage/")}
        if stages and stages[fullest := max(stages, key=stages.__getitem__)] >= QUEUEING:
            limit = fullest.replace("stage/", "rate_limit/", 1)
            culprit = limit if places.get(limit, 0) > places[fullest] else fullest
            places[culprit] += places.pop("queues", 0)
        return places

    def _advice(self, part: str, alternating: bool) -> tuple[str, str]:
        last, busy = self._lines[-1], self.busy.get(part, 0)
        held_back = last["run_ahead"] < (last["max_staleness"] + 1) // 2
        ahead = "Buffer(run_ahead=)" if held_back else "--max-staleness"
        faster = "make it faster" if alternating else f"make it faster, or raise {ahead} to run more at once"
        kind, _, stage = part.partition("/")
        if last.get("supervised") and kind not in ("learner", "evaluation", "saving", "data"):
            return "the tokenizer", "raise --batch-size, or free some cores"
        if kind == "stage":
            return f"the stage {stage}", "raise its concurrency or replicas" if busy >= QUEUEING else faster
        if kind == "rate_limit":
            return f"the stage {stage}", "raise its rate_limit"
        if kind == "engine" and self._must_alternate:  # colocated with the learner, so there can be only one
            return "the engine", "lower --max-new-tokens, or give it a GPU of its own"
        if kind == "engine" and not alternating and busy < SATURATED:
            then = "" if self._crowded else ", and then --generators"
            return "the engine", f"raise {ahead} to keep it busy{then}"
        if kind == "engine" and self._crowded:
            return "the engine", "lower --max-new-tokens, since more engines on one GPU would not help"
        lora = "lower --lora-rank" if self._has_lora else "try --lora-rank"
        return {
            "learner": ("the learner", f"raise --learners if you have the GPUs, or {lora}"),
            "engine": ("the engine", "raise --generators if there is room, or lower --max-new-tokens"),
            "reward": ("the reward", f"raise Reward(workers=), or if it is async, {faster}"),
            "environment": ("the environment", faster),
            "queues": ("the passing of groups between actors", "raise --groups-per-step, or free some cores"),
            "straggler": ("the slowest group", "raise --max-staleness, or set --on-stale drop"),
            "weights": ("the transfer of weights", f"{lora}, or raise --groups-per-step"),
            "evaluation": ("evaluation", "raise --eval-every, or evaluate on fewer rows"),
            "saving": ("saving", "raise --checkpoint-every or --export-every"),
            "data": ("the iterator of rows", "make it faster, or give Buffer a list"),
        }[kind]

    def _total(self, name: str) -> dict[str, float]:
        totals: defaultdict[str, float] = defaultdict(float)
        for line in self._lines:
            for part, seconds in line[name].items():
                totals[part] += seconds
        return totals


def _shares(amounts: Mapping[str, float], whole: float) -> dict[str, float]:
    total = sum(amounts.values())
    return {name: whole * amount / total for name, amount in amounts.items() if amount}
