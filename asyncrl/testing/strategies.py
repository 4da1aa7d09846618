"""Hypothesis strategies for the core types. They generate only values that the runtime could produce."""

import numpy as np
from hypothesis import strategies as st

from asyncrl.types import Group, Lease, Row, Sampling, TokenSequence, Trajectory, merge_spans

_ROWS = st.fixed_dictionaries({"prompt": st.text(min_size=1, max_size=20)})
_TEXTS = st.text(max_size=40)
_REWARDS = st.sampled_from([0.0, 1.0]) | st.floats(-10, 10)


def samplings() -> st.SearchStrategy[Sampling]:
    """Sampling settings that are valid for training."""
    return st.builds(Sampling, max_new_tokens=st.integers(1, 512), temperature=st.floats(0.1, 2))


@st.composite
def token_sequences(draw: st.DrawFn, *, vocabulary: int = 256, oldest_version: int = 0) -> TokenSequence:
    """Sequences of one to three turns, each with prompt tokens followed by sampled tokens."""
    turns = draw(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=3))
    mask = np.concatenate([np.arange(given + sampled) >= given for given, sampled in turns])
    size, sampled = len(mask), int(mask.sum())
    tokens = np.array(draw(st.lists(st.integers(0, vocabulary - 1), min_size=size, max_size=size)), np.int32)
    logprobs = np.zeros(size, np.float32)
    logprobs[mask] = draw(st.lists(st.floats(-20, 0, width=32), min_size=sampled, max_size=sampled))
    older = draw(st.integers(1, sampled))
    versions = merge_spans([(oldest_version, older), (oldest_version + 1, sampled - older)])
    return TokenSequence(tokens, mask, logprobs, versions, draw(st.sampled_from(["stop", "length"])))


@st.composite
def trajectories(
    draw: st.DrawFn,
    *,
    texts: st.SearchStrategy[str] = _TEXTS,
    rewards: st.SearchStrategy[float | None] = _REWARDS,
    vocabulary: int = 256,
    oldest_version: int = 0,
) -> Trajectory:
    sequences = [draw(token_sequences(vocabulary=vocabulary, oldest_version=oldest_version))]
    if draw(st.booleans()):
        newest = sequences[0].versions[-1][0]
        sequences.append(draw(token_sequences(vocabulary=vocabulary, oldest_version=newest)))
    return Trajectory(tuple(sequences), draw(texts), draw(rewards))


def leases(*, rows: st.SearchStrategy[Row] = _ROWS) -> st.SearchStrategy[Lease]:
    """Training leases (not evaluation ones)."""
    small = st.integers(0, 100)
    return st.builds(
        Lease,
        id=small,
        source=st.just("train"),
        epoch=st.integers(0, 2),
        index=small,
        row=rows,
        group_size=st.integers(2, 6),
        sampling=samplings(),
        seed=st.integers(0, 2**63 - 1),
        deadline=small,
    )


@st.composite
def groups(
    draw: st.DrawFn,
    *,
    rows: st.SearchStrategy[Row] = _ROWS,
    texts: st.SearchStrategy[str] = _TEXTS,
    rewards: st.SearchStrategy[float | None] = _REWARDS,
    vocabulary: int = 256,
) -> Group:
    """Pass `rewards=st.none()` for groups that a stage has yet to score."""
    lease = draw(leases(rows=rows))
    version = max(0, (lease.deadline or 0) - 4)
    each = trajectories(texts=texts, rewards=rewards, vocabulary=vocabulary, oldest_version=version)
    return Group(lease, tuple(draw(each) for _ in range(lease.group_size)))
