"""The detector on real runs' logs, and on seeded series of rewards that are 0 or 1."""

import json
from pathlib import Path

import numpy as np
import pytest

from asyncrl.scheduling.collapse import CollapseDetector
from asyncrl.storage.checkpoints import Checkpoints

LOGS = Path(__file__).with_name("logs")  # some columns of the laptop preset's metrics.jsonl


def alarms(lines):
    detector = CollapseDetector()
    return [(line["step"], found) for line in lines if (found := detector.add(line))]


def stored(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def series(rates, seed, groups=8, low=0.0, high=1.0):
    """Rows differ in difficulty, so most groups are all right or all wrong."""
    rng = np.random.default_rng(seed)
    for step, rate in enumerate(np.clip(rates, 1e-6, 1 - 1e-6), 1):
        right = rng.binomial(8, rng.beta(rate, 1 - rate, groups))
        varied = int(((right > 0) & (right < 8)).sum())
        yield {
            "step": step,
            "reward_mean": low + (high - low) * float(right.mean()) / 8,
            "reward_min": high if right.min() == 8 else low,
            "reward_stderr": (high - low) * float(right.std(ddof=1)) / 8 / groups**0.5,
            "groups": groups,
            "groups_varied": varied,
            "grad_norm": (1e-4 + varied**0.5) * rng.lognormal(0, 0.7) * (50 if rng.random() < 0.01 else 1),
            "logprob_gap_mean": 0.03 * rng.lognormal(0, 0.7),
            "lag_max": 2,
        }


@pytest.mark.parametrize("path", sorted(LOGS.glob("healthy-*")), ids=lambda path: path.stem)
def test_healthy_real_runs_raise_no_alarm_wherever_they_end(path, tmp_path):
    detector = CollapseDetector()
    for line in stored(path):
        assert detector.add(line) is None
        assert detector.warning_at_end(Checkpoints(tmp_path)) is None
    assert detector.healthy_version > line["step"] - 10


@pytest.mark.parametrize("path", sorted(LOGS.glob("collapsed-*")), ids=lambda path: path.stem)
def test_collapsed_real_runs_do(path):
    assert len(alarms(stored(path))) == 1


STEPS = np.arange(1500)
HEALTHY = {
    **{f"steady at {rate}": np.full(len(STEPS), rate) for rate in (0.002, 0.02, 0.1, 0.5, 0.98)},
    "takes off late": 0.9 / (1 + np.exp((700 - STEPS) / 20)),
    "wanders": 0.5 + 0.1 * np.sin(STEPS / 30),
    "dips for five steps": np.where(STEPS % 300 > 294, 0, 0.8),
    "slips a little": np.where(STEPS < 500, 0.8, 0.65),
}


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.parametrize(("groups", "low"), [(2, 0), (8, -1), (128, 0)])
def test_noise_raises_no_alarm(name, groups, low):
    assert alarms(series(HEALTHY[name], groups, groups, low)) == []


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 1), (-10, -5), (100, 101)])
@pytest.mark.parametrize("seed", range(3))
def test_a_fall_is_found_once_with_the_step_at_which_it_began(low, high, seed):
    [(step, collapse)] = alarms(series([0.7] * 100 + [0.05] * 100, seed, 16, low, high))
    assert 105 < step < 120
    assert 92 <= collapse.healthy_version <= 98
    assert f"since step {collapse.healthy_version + 4}:" in collapse.what


def test_a_fall_in_the_first_steps_is_found():
    [(step, collapse)] = alarms(series([0.8] * 2 + [0] * 30, 0, 64))
    assert step < 20
    assert collapse.healthy_version == 0


def test_a_gradient_that_grows_as_the_reward_takes_off_is_no_collapse():
    lines = list(series([0.02] * 30 + [0.7] * 70 + [0] * 30, 0, 32))
    [(step, _)] = alarms(lines[:30] + [line | {"grad_norm": 30 * line["grad_norm"]} for line in lines[30:]])
    assert step > 100


def test_a_slow_fall_is_traced_to_before_half_was_lost():
    [(_, collapse)] = alarms(series([0.8] * 100 + list(np.linspace(0.8, 0, 300)), 0, 32))
    assert 100 < collapse.healthy_version < 250


def test_a_run_that_recovers_is_watched_again():
    assert len(alarms(series(([0.8] * 60 + [0] * 60) * 2, 0, 32))) == 2


@pytest.mark.parametrize(
    ("metric", "value"), [("grad_norm", 300), ("grad_norm", None), ("logprob_gap_mean", 0.6)]
)
def test_a_blow_up_is_found_while_the_reward_holds(metric, value):
    lines = list(series([0.5] * 80, 0, 32))
    [(step, collapse)] = alarms(lines[:50] + [line | {metric: value} for line in lines[50:]])
    assert step <= 56
    assert 40 <= collapse.healthy_version <= 47
