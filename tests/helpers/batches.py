import numpy as np

from asyncrl import Group, Lease, Sampling, TokenSequence, Trajectory


def make_group(lengths, rewards, *, prompt=5, seed=0, temperature=1.0):
    """Random completions of these lengths. Long ones have a stretch in the middle that carries no loss."""
    rng = np.random.default_rng(seed)
    start = rng.integers(4, 300, prompt)
    trajectories = []
    for length, reward in zip(lengths, rewards, strict=True):
        tokens = np.concatenate([start, rng.integers(4, 300, length)]).astype(np.int32)
        mask = np.arange(len(tokens)) >= prompt
        if length >= 30:
            mask[prompt + 10 : prompt + 15] = False
        logprobs = np.where(mask, rng.normal(-6, 0.5, len(tokens)), 0).astype(np.float32)
        sequence = TokenSequence(tokens, mask, logprobs, ((0, int(mask.sum())),), "length")
        trajectories.append(Trajectory((sequence,), "").scored(reward))
    sampling = Sampling(temperature=temperature)
    lease = Lease(
        id=0, source="", epoch=0, index=0, row={}, group_size=len(lengths), sampling=sampling, seed=0
    )
    return Group(lease, tuple(trajectories))


def make_agent_group(turns=4):
    """Two episodes on a template that drops earlier reasoning, so that each turn is a sequence."""
    group, rng = make_group([1, 1], [0, 1], prompt=9), np.random.default_rng(0)
    trajectories = []
    for each in group.trajectories:
        history, sequences = each.sequences[0].tokens[:9], []
        for _ in range(turns):
            tokens = np.concatenate([history, rng.integers(4, 300, 7)], dtype=np.int32)
            mask = np.arange(len(tokens)) >= len(history)
            logprobs = np.where(mask, rng.normal(-6, 0.5, len(tokens)), 0).astype(np.float32)
            sequences.append(TokenSequence(tokens, mask, logprobs, ((0, 7),), "stop"))
            history = np.concatenate([history, tokens[-2:], rng.integers(4, 300, 20)])
        trajectories.append(Trajectory(tuple(sequences), "").scored(each.reward))
    return Group(group.lease, tuple(trajectories))
