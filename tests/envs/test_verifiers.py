"""`Verifiers` with the real library. `make test-slow` runs these in an environment that has the extra."""

import gc
import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from asyncrl import ConfigError, Limits, RunError
from asyncrl.envs import Verifiers
from asyncrl.envs.verifiers_config import library
from tests.helpers.libraries import blocks, run_block, tool_call, trained
from tests.helpers.paths import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.verifiers]


@pytest.fixture(scope="module", autouse=True)
def tasksets(tmp_path_factory):
    """Also gives verifiers a home folder of its own, and lets uv install only what `make` downloaded."""
    folder = tmp_path_factory.mktemp("verifiers")
    (folder / "sums.py").write_text(blocks("verifiers")[0])
    shutil.copy(ROOT / "tests/helpers/vault_taskset.py", folder / "vaults.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.setenv("HOME", str(folder))
        patch.setenv("UV_DEFAULT_INDEX", tmp_path_factory.mktemp("index").as_uri())
        patch.setenv("UV_FIND_LINKS", str(Path(sys.prefix, "wheels")))
        patch.setenv("UV_PYTHON_DOWNLOADS", "never")
        patch.delenv("PRIME_INFERENCE_URL", raising=False)
        yield


def test_the_guide_runs():
    page = run_block(blocks("verifiers")[1])
    trajectories = trained(page["env"], page["rows"], ["4"])
    assert sorted(each.parts["correct"] for each in trajectories) == [0, 0, 2, 2]
    assert len(page["env"].rows()) == 100


def test_a_tasksets_tool_is_used_and_its_server_ends_with_the_run():
    def replies(messages):
        assert "bash" not in messages[0]["content"]
        return tool_call("vault_code") if len(messages) == 2 else messages[-1]["content"]

    env = Verifiers("vaults")
    for trajectory in trained(env, env.rows(1), replies):
        assert (trajectory.reward, trajectory.info["turns"], len(trajectory.sequences)) == (1, 2, 1)
    assert psutil.Process().children() == []
    with pytest.raises(ConfigError, match="has no end"):
        env.rows()


def test_an_episode_at_a_limit_is_scored_and_one_that_fails_says_why():
    env, calling = Verifiers("vaults"), [tool_call("vault_code")]
    for trajectory in trained(env, env.rows(1), calling, limits=Limits(turns=2, reward=-1)):
        assert (trajectory.parts, trajectory.truncated) == ({"opened": 0}, True)
    for trajectory in trained(Verifiers("vaults", {"agent": {"max_turns": 2}}), env.rows(1), calling):
        assert (trajectory.parts, trajectory.info["turns"]) == ({"opened": 0}, 2)
    with pytest.raises(RunError, match="a bug"):
        trained(env, env.rows(1), ["crash"])


def test_an_episodes_http_client_ends_with_it():
    import httpx

    counts = []

    def replies(_):
        counts.append(
            sum(type(each) is httpx.AsyncClient and not each.is_closed for each in gc.get_objects())
        )
        return "4"

    env = Verifiers("sums")
    trained(env, env.rows(8), replies)
    assert 0 < max(counts) <= 8  # of 16 episodes, the staleness bound lets eight run at once


@pytest.mark.parametrize(
    ("taskset", "config", "cause"),
    [
        ("no-such-taskset", {}, "cannot load no-such-taskset: ModuleNotFoundError"),
        ("sums", {"agent": {"turns": 1}}, "agent.turns Extra inputs"),
        ("sums", {"agent": {"runtime": {"type": "prime"}}}, "agent.runtime is the hosted runtime prime"),
        ("vaults", {"taskset": {"tools": {"runtime": {"type": "modal"}}}}, "tools.runtime is the hosted"),
        ("sums", {"taskset": {"task": {"judges": [{"id": "reference"}]}}}, "judges.0 would call"),
        ("sums", {"agent": {"client": {"type": "eval"}}}, "agent.client must not be set"),
        ("sums", {"agent": {"harness": {"id": "bash"}}}, "bash runs the model's code on this machine"),
        ("sums", {"id": "user-sim"}, "only one can be trained"),
    ],
)
def test_a_config_that_is_wrong_or_not_local_is_refused(taskset, config, cause):
    with pytest.raises(ConfigError, match=cause):
        Verifiers(taskset, config)


def test_a_judge_has_no_endpoint_unless_it_is_given_one():
    assert library().JudgeConfig().base_url == "unset:"
    judge = {"id": "reference", "base_url": "http://127.0.0.1/v1"}
    assert len(Verifiers("sums", {"taskset": {"task": {"judges": [judge]}}}).rows(1)) == 1


async def test_a_row_of_another_taskset_is_refused():
    with pytest.raises(ConfigError, match="answer Field required"):
        await Verifiers("sums").try_out([{"prompt": "Why?"}])
