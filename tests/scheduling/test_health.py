"""The advice that comes with a warning."""

import pytest

from asyncrl.scheduling.health import Health


@pytest.mark.parametrize("lag", [0, 2])
def test_a_large_gap_suggests_a_lower_rate_only_if_the_kv_cache_may_be_stale(lag):
    health = Health(patience=8, max_error_rate=1, window=8)
    health.check_gap({"logprob_gap_by_lag": {"0": 0.3}, "lag_max": lag}, is_fp32=False)
    [warning] = health.warnings
    assert ("lower --lr" in warning) == (lag > 0)
    assert "--no-fast-path" in warning
