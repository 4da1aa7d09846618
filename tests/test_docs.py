import re
import sys
from pathlib import Path

import pytest

from asyncrl import SingleTurn
from tests.rig import Run, audit, pipeline
from tests.test_cli import call

ROOT = Path(__file__).parents[1]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.slow
def test_the_readmes_pipeline_runs(tiny, tmp_path):
    [code] = python_blocks("README.md")
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Why?"}\n' * 10)
    done = call([sys.executable, "-c", code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny())], tmp_path)
    assert done.returncode == 0, done.stderr
    audit(next((tmp_path / "runs").iterdir()))


async def test_the_references_reward_and_environment_run(tmp_path):
    defined = {}
    for code in python_blocks("docs/reference.md"):
        exec(code, defined)
    for name, env in [("reward", SingleTurn(defined["score"])), ("env", defined["rollout"])]:
        run = await Run(pipeline([{"question": "3 + 4?", "answer": "7"}] * 4, env=env), tmp_path / name)
        assert 0 < run.metrics[0]["reward_mean"] <= 1
