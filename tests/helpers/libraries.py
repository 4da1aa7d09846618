"""What the tests of docs/libraries.md share."""

import json
import re

import cloudpickle

from asyncrl import Sampling
from asyncrl.actors import Map
from asyncrl.testing import run_scripted
from tests.helpers.paths import ROOT
from tests.helpers.runs import pipeline


def blocks(section, language="python"):
    text = (ROOT / "docs/libraries.md").read_text().partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)


def run_block(code):
    exec(code, defined := {"__name__": "__main__"})
    return defined


def tool_call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def trained(env, rows, replies, **generator):
    """The trajectories of two episodes of each row. None may be lost, and the environment must pickle."""
    seen = []
    stage = Map(lambda group: seen.extend(group.trajectories) or group)
    settings = {"group_size": 2, "retries": 0, "sampling": Sampling(max_new_tokens=200)}
    run_scripted(pipeline(rows, stage, env=env, generator=generator, **settings), replies, stall_timeout=200)
    assert len(seen) == 2 * len(rows)
    assert type(cloudpickle.loads(cloudpickle.dumps(env))) is type(env)
    return seen
