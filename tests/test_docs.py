import sys
from pathlib import Path

import pytest

from asyncrl.pipelines import parse_flags
from asyncrl.testing import run_scripted
from tests.helpers.commands import call
from tests.helpers.docs import python_blocks, run_page
from tests.helpers.libraries import tool_call
from tests.helpers.paths import ROOT
from tests.helpers.runs import Run, audit, pipeline
from tests.helpers.vision import pixels, seeing, shown


@pytest.mark.slow
def test_the_readmes_pipeline_runs(tiny, tmp_path):
    [code] = python_blocks("README.md")
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Why?"}\n' * 10)
    done = call([sys.executable, "-c", code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny())], tmp_path)
    assert done.returncode == 0, done.stderr
    audit(next((tmp_path / "runs").iterdir()))


def mean_reward(env, reply):
    graph = pipeline([{"question": "3 + 4?", "answer": "7"}] * 2, env=env, retries=0)
    [line] = run_scripted(graph, [reply]).metrics
    assert line["groups"] == 2
    assert line["episodes_lost"] == 0
    return line["reward_mean"]


def test_the_data_guide_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sums.csv").write_text("question,answer\n3 + 4?,7\n")
    sources = run_page("docs/data.md")["buffer"].sources
    [line] = run_scripted(pipeline(sources, groups_per_step=4), ["0"], steps=1).metrics
    assert line["source/sums/groups"] == 3
    assert line["source/doubles/reward_mean"] == 1


def test_the_references_config_file_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    text = (ROOT / "docs/reference.md").read_text().partition("```toml")[2].partition("```")[0]
    (tmp_path / "run.toml").write_text(text)
    flags = parse_flags(["--config", str(tmp_path / "run.toml")])
    assert flags.max_grad_norm is None
    assert flags.template_options == {"enable_thinking": False}


def test_the_rewards_guide_runs():
    assert mean_reward(run_page("docs/rewards.md")["env"], "7") == pytest.approx(1.2)


async def test_the_algorithms_guide_runs(tiny, tmp_path):
    graph = pipeline(2, model=tiny(), learner=run_page("docs/algorithms.md")["settings"])
    [line] = (await Run(graph, tmp_path)).metrics
    assert line["grad_norm"] > 0
    assert line["loss/entropy"] == pytest.approx(line["entropy"], abs=0.5)


def test_the_environments_guide_runs():
    page = run_page("docs/environments.md")
    for name in ("rollout", "thinking", "tools", "guessing"):
        assert mean_reward(page[name], "7") == 1
        assert mean_reward(page[name], "6") == 0
    page["test_halving_keeps_the_best"]()
    page["test_a_right_guess_earns_half"]()
    assert mean_reward(page["thinking"], "<think>7</think>6") == 0


@pytest.mark.parametrize("name", ["with_openai", "with_anthropic"])
def test_the_agents_guide_runs(name):
    agent = run_page("docs/agents.md")[name]
    assert [mean_reward(agent, reply) for reply in ("7", "<think>7</think>6")] == [1, 0]


@pytest.mark.parametrize("name", ["env", "dialogue"])
@pytest.mark.parametrize(("reply", "reward"), [("Yes", 1), ("No", 0)])
def test_the_frozen_models_guide_runs(name, reply, reward):
    page = run_page("docs/frozen-models.md")
    graph = pipeline([{"question": "3 + 4?"}] * 2, env=page[name], retries=0)
    graph.add(page["judge"])
    graph.add(page["user"])
    [line] = run_scripted(graph, [reply]).metrics
    assert (line["reward_mean"], line["episodes_lost"]) == (reward, 0)


@pytest.mark.parametrize("name", ["rollout", "tools"])
async def test_the_guide_to_images_runs(tiny_vlm, name):
    page, row = run_page("docs/images.md"), {"prompt": "?", "colour": "red", "answer": 1}
    replies = [tool_call("swatch", colour="red")] * (name == "tools") + ["Red."]
    async with seeing(tiny_vlm("qwen3_vl"), *replies) as engine:
        await getattr(page[name], "rollout", page[name])(row, engine.policy)
        await page["tools"].aclose()
        assert shown(engine) == pixels(engine, page["swatch"]("red"))


async def test_the_guide_to_supervised_training_runs(tiny, tmp_path):
    [code], page = python_blocks("docs/sft.md"), {}
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny()), page)
    assert (await Run(page["graph"], tmp_path)).outcomes == {"trained": 64}
