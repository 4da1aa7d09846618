"""Chooses the episodes whose conversations are kept, and adds what became of them.

Only a generator can record a conversation, and when a lease is granted it is not known which step will
train it. So several groups of each batch are transcribed, and the sample is taken from those at the step.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Raw

from asyncrl.config.buffer import Buffer
from asyncrl.scheduling.ledger import Settled
from asyncrl.scheduling.state import LeaseState
from asyncrl.storage.plain_data import plain
from asyncrl.storage.transcripts import INFO_LENGTH, Scored, Transcript
from asyncrl.wire import Episode, TrajectorySummary

SAMPLE = 16  # episodes of each source in a step, and of each evaluation
OTHERS = 4  # episodes more for each other outcome, and for errors
CANDIDATES = 8  # groups that are transcribed in a batch


class TranscriptSampler:
    """Transcripts collect in `lines`, and their images in `thumbnails`, from which the caller takes them."""

    def __init__(self, spec: Buffer) -> None:
        self.lines: list[Transcript] = []
        self.thumbnails: dict[str, bytes] = {}
        self._mode = spec.transcripts
        self._every = max(1, spec.groups_per_step // CANDIDATES)
        self._leases: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
        self._kept: dict[tuple[str, str, bool], tuple[int, int]] = {}  # the latest step, and its count

    def wanted(self, leased: LeaseState) -> int | None:
        """Returns the lease's entry in `Grant.transcribe`."""
        lease = leased.lease
        if self._mode != "sample":
            return lease.group_size if self._mode == "all" else None
        if leased.eval_run:  # the same rows at each version, so that they can be compared
            chosen = lease.index in leased.eval_run.first_rows(max(1, SAMPLE // lease.group_size))
        else:
            chosen = next(self._leases[lease.source]) % self._every == 0
        return SAMPLE if chosen else 0

    def settled(self, groups: Sequence[tuple[Settled, LeaseState | None]], version: int) -> None:
        """Adds them in the order of their seeds: the ledger's order would favour old groups and low rows."""
        held = [(s, leased) for s, leased in groups if leased and leased.result and leased.result.episodes]
        for (ticket, outcome), leased in sorted(held, key=lambda pair: pair[1].lease.seed):
            self.add(leased, outcome, version if outcome == "trained" else version + 1, ticket.attempt + 1)

    def add(self, leased: LeaseState, outcome: str, step: int, attempt: int) -> None:
        lease, result = leased.lease, leased.result
        if not result or not result.episodes or self._mode == "none":
            return
        used = outcome in ("trained", "evaluated")
        episodes = result.episodes
        if self._mode == "sample":
            episodes = self._within_quota(episodes, lease.source, outcome, step, used=used)
        if not episodes:
            return
        data, reason = plain(lease.row, INFO_LENGTH), "" if used else plain(result.reason, INFO_LENGTH)
        arrived = _by_episode(leased.trajectories, lease.group_size)
        for episode in episodes:
            last = arrived.get(episode.number) or episode
            changed = (last.reward, last.parts) != (episode.reward, episode.parts)
            line = Transcript(
                step=step,
                source=lease.source,
                evaluation=lease.evaluation is not None,
                epoch=lease.epoch,
                row=lease.index,
                attempt=attempt,
                episode=episode.number,
                outcome=outcome,
                reason="" if reason == episode.detail else reason,
                finish=episode.finish,
                detail=episode.detail,
                reward=last.reward,
                parts={**last.parts},
                before_stages=Scored(episode.reward, {**episode.parts}) if changed else None,
                dropped=last is episode and episode.finish != "error" and bool(leased.trajectories),
                info=plain(last.info, INFO_LENGTH) if last is not episode else episode.info,
                data=data,
                turns=Raw(episode.turns),
            )
            self.lines.append(line)
            self.thumbnails |= episode.thumbnails

    def _within_quota(
        self, episodes: tuple[Episode, ...], source: str, outcome: str, step: int, *, used: bool
    ) -> tuple[Episode, ...]:
        only_errors = all(each.finish == "error" for each in episodes)
        counted, count = self._kept.get(key := (source, outcome, only_errors), (step, 0))
        count = count if counted == step else 0
        room = (SAMPLE if used and not only_errors else OTHERS) - count
        if len(episodes) > room:
            episodes = tuple(sorted(episodes, key=lambda each: each.finish != "error")[:room])
        self._kept[key] = step, count + len(episodes)
        return episodes


def _by_episode(trajectories: Sequence[TrajectorySummary], size: int) -> dict[int | None, TrajectorySummary]:
    """A stage that builds new trajectories leaves them no number, so a whole group of those goes by order."""
    if len(trajectories) == size and all(each.episode is None for each in trajectories):
        return dict(enumerate(trajectories))
    return {each.episode: each for each in trajectories}
