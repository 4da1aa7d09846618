"""Reads groups.jsonl as transcripts that have only the model's text, for episodes whose own was not kept."""

from collections.abc import Iterator

import msgspec
from msgspec import Raw, Struct

from asyncrl.storage import jsonl
from asyncrl.storage.run_folder import RunFolder
from asyncrl.storage.transcripts import LoggedTurn, Transcript


class _Trajectory(Struct):
    text: str
    reward: float | None


class _Group(Struct):
    source: str
    epoch: int
    row: int
    outcome: str
    step: int | None
    trajectories: list[_Trajectory]
    attempts: int = 1


def replies(folder: RunFolder) -> Iterator[Transcript]:
    version = 0
    for group in jsonl.read(folder.path / "groups.jsonl", _Group):
        version = group.step or version
        for number, trajectory in enumerate(group.trajectories):
            turn = LoggedTurn(reply={"role": "assistant", "content": trajectory.text})
            yield Transcript(
                step=group.step or version + 1,
                source=group.source,
                epoch=group.epoch,
                row=group.row,
                attempt=group.attempts,
                episode=number,
                outcome=group.outcome,
                reward=trajectory.reward,
                turns=Raw(msgspec.json.encode([turn])),
            )
