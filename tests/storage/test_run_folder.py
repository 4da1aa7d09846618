"""The run's folder. Users have folders like the stored one: if a test fails, migrate them, and leave it be.

test_resume.py goes on from it.
"""

import hashlib
import json
import shutil
import sys

import pytest

from asyncrl import Evaluation
from asyncrl.pipelines import cli
from tests.helpers.agents import agent_pipeline, assert_all_are_kept, show, transcripts
from tests.helpers.paths import STORED, STORED_TRANSCRIPTS
from tests.helpers.runs import Run, pipeline, read, record_of, rows

PROMISED = {
    "metrics": """step seconds reward_mean max_staleness lag_mean lag_max logprob_gap_mean completion_tokens
        groups_trained rows_leased""",
    "groups": "source epoch row outcome step trajectories",
    "evals": "name version rows reward_mean",
}


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def load(path):
    return json.loads(path.read_text())


def shape(value, place=""):
    """The place of every field, and what kind of JSON it holds unless that is null."""
    if isinstance(value, dict):
        inside = [shape(item, f"{place}.{name}") for name, item in value.items()]
    else:
        inside = [shape(item, f"{place}[]") for item in value] if isinstance(value, list) else []
    kind = "number" if type(value) in (int, float) else type(value).__name__
    return {place, place if value is None else f"{place}: {kind}"}.union(*inside)


@pytest.mark.parametrize(
    ("folder", "expected"), [(STORED, "fe2b70d94e907068"), (STORED_TRANSCRIPTS, "2996fcea72853ae8")]
)
def test_the_stored_run_is_untouched(folder, expected):
    digest = hashlib.sha256()
    for name in files(folder):
        digest.update(name.encode() + (folder / name).read_bytes())
    assert digest.hexdigest()[:16] == expected


async def test_the_stored_transcripts_are_shown_and_resumed_and_fresh_ones_have_their_fields(tmp_path):
    out = shutil.copytree(STORED_TRANSCRIPTS, tmp_path / "run")
    assert "=== step 2, first row 1, episode 0: reward 3.43439, truncated, unused" in show(out)[0]
    await Run(agent_pipeline(max_staleness=2, group_size=2), out)
    assert_all_are_kept(out)
    from_checkpoint = show(out, "--source", "first", "--row", 1)[0]
    assert "episode 0: reward 3.43439, truncated, trained" in from_checkpoint
    assert "of version 1" not in from_checkpoint
    await Run(agent_pipeline(), tmp_path / "fresh")
    assert shape(transcripts(STORED_TRANSCRIPTS)) - shape(transcripts(tmp_path / "fresh")) == set()


def test_the_stored_run_is_audited_and_reported(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    out = shutil.copytree(STORED / "run", tmp_path / "run")
    cli.main(["audit", str(out)])
    assert "each row is settled once: 4 trained" in capsys.readouterr().out
    cli.main(["report", str(out)])
    page = (out / "report.html").read_text()
    for expected in ("2, unfinished", "Timeline", "step 1: train row 0", "generator 0"):
        assert expected in page


async def test_a_fresh_run_has_every_field_that_is_promised_or_stored(tmp_path):
    graph = pipeline(4, model=str(STORED / "model"), evaluations=[Evaluation(rows(2))])
    await Run(graph, tmp_path, record=record_of(graph))
    stored = STORED / "run"

    assert set(files(stored)) - set(files(tmp_path)) == set()
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= set(files(tmp_path / "model"))
    for log, names in PROMISED.items():
        lines = read(tmp_path, log)
        assert lines
        for line in lines:
            assert set(names.split()) - set(line) == set()
        assert shape(read(stored, log)) - shape(lines) == set()
    versions = read(tmp_path, "groups")[0]["trajectories"][0]["versions"]
    assert [(version, 1 <= count <= 8) for version, count in versions] == [(0, True)]

    manifest = "checkpoints/step-000002/manifest.json"
    assert shape(load(stored / manifest)) - shape(load(tmp_path / manifest)) == set()
    before, now = load(stored / "run.json"), load(tmp_path / "run.json")
    before["settings"]["nodes"] = {name: {} for name in before["settings"]["nodes"]}  # no part of the format
    assert shape(before) - shape(now) == set()
    assert now["format"] == load(tmp_path / manifest)["format"] == 1
