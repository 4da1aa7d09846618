"""A small agent on the scripted engine, and the transcripts that its runs keep."""

import io
import json
import sys
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

from msgspec import structs

from asyncrl import Evaluation, Source
from asyncrl.actors import Map
from asyncrl.pipelines import cli
from tests.helpers.runs import pipeline, read, rows, varied

TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 3, "b": "4"}}}
HOSTILE = "\x1b]0;title\x07\x1b[2J[bold]x[/bold] <script>alert(1)</script>\r\u202e\n=== step 9\nuser:"


async def agent(row, policy):
    """Two turns. Some episodes of row 3 raise between them."""
    messages = [{"role": "user", "content": row["prompt"]}]
    reply = await policy.chat(messages, tools=[TOOL])
    policy.info["note"] = HOSTILE
    if row["n"] == 3 and await varied(reply.text, row) < 0.4:
        raise KeyError(HOSTILE)
    messages += [
        reply.message,
        {"role": "assistant", "content": "", "reasoning_content": "I should add", "tool_calls": [CALL]},
        {"role": "tool", "name": "add", "content": HOSTILE},
    ]
    reply = await policy.chat(messages, tools=[TOOL])
    return {"varied": await varied(reply.text, row), "row": row["n"]}


async def doubled(group):
    changed = (structs.replace(t, reward=2 * t.reward) for t in group.trajectories)
    return structs.replace(group, trajectories=tuple(changed)) if group.row["n"] == 1 else group


def agent_pipeline(**settings):
    sources, evaluations = [Source(rows(4), "first"), Source(rows(4), "second")], [Evaluation(rows(1))]
    return pipeline(sources, Map(doubled), env=agent, evaluations=evaluations, transcripts="all", **settings)


def show(*flags):
    """Returns what `asyncrl show` prints to stdout and to stderr."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), mock.patch.object(sys, "excepthook"):
        cli.main(["show", *map(str, flags)])
    return out.getvalue(), err.getvalue()


def transcripts(out, pattern="*"):
    paths = sorted(out.glob(f"transcripts/{pattern}.jsonl"))
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def assert_all_are_kept(out):
    """With transcripts="all": each episode of groups.jsonl and evals.jsonl is there once, and no other."""
    logged = [
        (line["source"], line["epoch"], line["row"], line["step"], each["reward"], each["text"])
        for line in read(out, "groups")
        for each in line["trajectories"]
    ]
    kept = [
        (
            *(line[name] for name in ("source", "epoch", "row")),
            line["step"] if line["outcome"] == "trained" else None,
            line["reward"],
            "\n".join(turn["reply"]["content"] for turn in line["turns"]),
        )
        for line in transcripts(out, "training")
        if line["finish"] != "error" and line["outcome"] != "retried"
    ]
    assert kept
    assert Counter(kept) == Counter(logged)
    evaluated = Counter((line["source"], line["step"]) for line in transcripts(out, "eval-*"))
    assert evaluated == Counter(
        {(line["name"], line["version"]): line["rows"] for line in read(out, "evals")}
    )
