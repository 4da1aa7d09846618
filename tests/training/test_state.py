import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.actors import Learner
from asyncrl.training.state import MAX_SKIPPED_STEPS, LearnerState


@given(st.integers(0, 5), st.none() | st.integers(1, 5), st.integers(0, 7), st.integers(1, 12), st.booleans())
def test_checkpoints_and_exports_fall_on_their_steps_wherever_the_run_resumed(
    every, export_every, start, count, stopped
):
    state = LearnerState(Learner("m", checkpoint_every=every, export_every=export_every), None, start)
    assert not state.last_checkpoint_due(stopped=True)
    steps, saved, exported = range(start + 1, start + count + 1), [], []
    for state.version in steps:
        exported += [state.version] * state.export_due()
        if state.checkpoint_due():
            saved.append(state.version)
            state.saved_version = state.version
    assert saved == [step for step in steps if every and step % every == 0]
    assert exported == [step for step in steps if export_every and step % export_every == 0]
    saved += [state.version] * state.last_checkpoint_due(stopped=stopped)
    assert saved.count(steps[-1]) == (1 if every or stopped else 0)


@given(st.lists(st.sampled_from([1.0, math.nan, math.inf]), max_size=30))
def test_only_skipped_steps_in_a_row_end_the_run(norms):
    state = LearnerState(Learner("m"), None, 0)
    for end, norm in enumerate(norms, 1):
        if end >= MAX_SKIPPED_STEPS and 1.0 not in norms[end - MAX_SKIPPED_STEPS : end]:
            with pytest.raises(RuntimeError, match="not finite in 5 steps"):
                state.was_skipped(norm)
            return
        assert state.was_skipped(norm) == (norm != 1.0)


def test_the_rate_follows_the_version_and_a_step_out_of_order_is_refused():
    state = LearnerState(Learner("m", lr=1.0, warmup_steps=1, schedule="linear"), 5, 2)
    assert state.lr_for(3) == 0.75
    with pytest.raises(RuntimeError, match="step 4 at version 2"):
        state.lr_for(4)
