"""Simulates `--curriculum signal` on a task like GSM8K, through the real scheduler and with no model.

    python benchmarks/curriculum.py

Each row has a success rate, whose logit is the sum of: its own normal draw; a skill that grows with the
logarithm of the groups with signal trained so far; a random walk over those groups; and a bonus for each
time that the row itself had signal. It says how much signal a run gets, and nothing about accuracy.
"""

import argparse
from collections import Counter
from typing import NamedTuple

import msgspec
import numpy as np

from asyncrl import SignalCurriculum
from asyncrl.actors import Buffer
from asyncrl.config.job import Job
from asyncrl.pipelines.runtime.plan import resolve_rules
from asyncrl.scheduling.collapse import CollapseDetector
from asyncrl.scheduling.row_sampler import SourceRows
from asyncrl.scheduling.scheduler import Scheduler, SchedulerConfig
from asyncrl.wire import GroupResult, SequenceSummary, TrajectorySummary

ROWS, BATCH, GROUP, TOKENS = 7473, 128, 8, 200
SKILL, SKILL_GROUPS, WALK_GROUPS, BONUS = 0.8, 1500, 3000, 0.15


class Task(NamedTuple):
    mean: float  # of the logits; chosen so that about four groups in five are flat in the first epoch
    spread: float
    walk: float  # a logit's standard deviation after WALK_GROUPS


TASKS = {
    "weak model": Task(-4.9, 2.0, 0.7),
    "weak, rows alike": Task(-4.2, 1.0, 0.5),
    "weak, fast drift": Task(-5.0, 2.0, 1.5),
    "strong model": Task(5.1, 3.0, 0.7),
}


class Outcome(NamedTuple):
    first_epoch: float  # shares of the sampled groups that had signal
    later: float
    overall: float
    rows_with_signal: int
    most_repeats: int
    alarms: int  # of a collapse, all of them false


def simulate(task: Task, curriculum: object, steps: int, seed: int = 0) -> Outcome:
    spec = Buffer([{}], BATCH, GROUP, curriculum=curriculum, transcripts="none")
    sources, rules = [SourceRows("train", [{}] * ROWS)], resolve_rules(spec, steps)
    job = Job(steps, None, seed)
    scheduler = Scheduler(
        SchedulerConfig(spec=spec, job=job, sources=sources, rules=rules, left_out={}, rewards_needed=2)
    )
    scheduler.join(0)
    rng, detector = np.random.default_rng(seed), CollapseDetector()
    logits, had_signal, alarms = rng.normal(task.mean, task.spread, ROWS), Counter(), 0
    signals = {}  # by lease, in the order of sampling
    for version in range(steps):
        scheduler.announce(0, version, 0, version)
        skill = SKILL * np.log1p(had_signal.total() / SKILL_GROUPS)
        while grant := scheduler.grant(0, version):
            for lease in grant.leases:
                rewards = rng.random(GROUP) < 1 / (1 + np.exp(-logits[lease.index] - skill))
                signals[lease.id] = 0 < rewards.sum() < GROUP
                scheduler.receive(GroupResult(lease, "finished", _encode(rewards, version)), version)
        trained = [each.lease.index for each in scheduler.release(version).results if signals[each.lease.id]]
        had_signal.update(trained)
        logits[trained] += BONUS
        logits += rng.normal(0, task.walk * np.sqrt(len(trained) / WALK_GROUPS), ROWS)
        line = scheduler.end_step({"grad_norm": 1.0, "logprob_gap_mean": 0.0}, version)
        alarms += bool(detector.add(line))
        scheduler.lines.clear()
    found = np.array(list(signals.values()))
    shares = found[:ROWS].mean(), found[ROWS:].mean(), line["sampled_groups_varied"] / line["sampled_groups"]
    return Outcome(*shares, len(had_signal), max(had_signal.values()), alarms)


def _encode(rewards: np.ndarray, version: int) -> bytes:
    sequences = (SequenceSummary(((version, TOKENS),), "stop"),)
    return msgspec.msgpack.encode([TrajectorySummary(sequences, "", float(r), {}, {}) for r in rewards])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, nargs="+", default=[117, 234], help="58.4 are an epoch")
    parser.add_argument("--retry-every", type=int, nargs="+", default=[8])
    flags = parser.parse_args()
    arms = {"none": "none"} | {f"signal/{every}": SignalCurriculum(every) for every in flags.retry_every}
    print("task", "steps", "curriculum", *Outcome._fields, sep="\t")
    for name, task in TASKS.items():
        for steps in flags.steps:
            for arm, curriculum in arms.items():
                means = np.mean([simulate(task, curriculum, steps, seed) for seed in range(flags.seeds)], 0)
                print(name, steps, arm, *(f"{each:.4g}" for each in means), sep="\t", flush=True)


if __name__ == "__main__":
    main()
