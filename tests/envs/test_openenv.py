"""`OpenEnv` against a real server. `make test-slow` runs these in an environment that has the extra."""

import asyncio
import base64
import io
import json
from types import SimpleNamespace

import pytest
from PIL import Image

from asyncrl import ConfigError, Limits, Policy, Reply, Sampling
from asyncrl.envs import OpenEnv
from asyncrl.models.image_marks import Processed, numbers_in, replace_marks
from tests.helpers.canned import serving as canned
from tests.helpers.libraries import blocks, run_block, trained
from tests.helpers.paths import ROOT
from tests.helpers.servers import refusing, serving

pytestmark = [pytest.mark.slow, pytest.mark.openenv]

SERVER = ROOT / "tests/helpers/openenv_server.py"


@pytest.fixture(scope="module")
def url():
    with serving(SERVER, "8") as (_, url):
        yield url


class Saying(Policy):
    """Says each text that is put in its queue, and sets `asked` when it is asked for one."""

    def __init__(self, *texts):
        super().__init__(SimpleNamespace(chat=None), Sampling(), seed=0)
        self.texts, self.asked = asyncio.Queue(), asyncio.Event()
        for text in texts:
            self.texts.put_nowait(text)

    async def chat(self, messages):
        self.asked.set()
        text = await self.texts.get()
        return Reply(text, [], [], "stop", 1, answer=text)


def count_up(messages):
    return f"<think>Hm.</think> {sum(each['role'] == 'assistant' for each in messages)}"


def test_the_guide_runs(url):
    def replies(messages):
        assert [each["content"] for each in messages[:2]] == ["Reply with a number.", "Guess."]
        return count_up(messages)

    page = run_block(blocks("OpenEnv")[0].replace("http://127.0.0.1:8000", url))
    rewards = [each.reward for each in trained(page["env"], page["rows"], replies)]
    assert sorted(rewards) == [0.25, 0.25, 0.5, 0.5, 0.75, 0.75, 1, 1]


def test_episodes_wait_for_a_server_with_one_session():
    with serving(SERVER, "1") as (_, url):
        trajectories = trained(OpenEnv(url, "guess"), [{"seed": 1, "unused": 0}] * 12, count_up)
    assert {each.reward for each in trajectories} == {0.75}


def test_an_invalid_action_goes_back_to_the_model_and_a_limit_keeps_the_rewards(url):
    seen = []

    def replies(messages):
        seen[:] = [each["content"] for each in messages if each["role"] == "user"]
        return ["one", '{"guess": "one"}', '{"guess": 5}', '{"guess": 6}'][len(seen) - 1]

    trajectory, _ = trained(OpenEnv(url, json.loads), [{"seed": 1}], replies, limits=Limits(turns=4))
    assert (trajectory.reward, trajectory.truncated, trajectory.info["invalid_actions"]) == (-0.5, True, 2)
    assert seen[0] == '{"hint": "Guess."}'
    assert seen[1].startswith("Error: Expecting value")
    assert seen[2:] == ["Error: that is not a valid action", '{"hint": "No."}']


async def test_json_that_is_no_object_is_an_invalid_action(url):
    policy = Saying("1", '"one"', "[1]", "null", '{"guess": 1}')
    assert await OpenEnv(url, json.loads).rollout({"seed": 1}, policy) == 1
    assert policy.info["invalid_actions"] == 4


async def test_reasoning_that_the_prompt_opened_is_no_action(url):
    turns = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    template = turns + "{{ '<think>' * add_generation_prompt }}"
    async with canned("1", "No, 2.</think>1", template=template) as engine:
        assert await OpenEnv(url, "guess").rollout({"seed": 1}, engine.policy) == 1
    assert engine.policy.info["invalid_actions"] == 1


class Seeing(Saying):
    """Keeps its last conversation as text, with each image as its colour."""

    def __init__(self, *texts):
        super().__init__(*texts)
        self._engine.chat = SimpleNamespace(images=self.process)

    def process(self, image, digest):
        return Processed(digest, "", 1, image.tobytes(), b"")

    async def chat(self, messages):
        self.seen = []
        for each in await self._with_marks(messages):
            colours = [self._images.by_number[n].pixels[:3].hex() for n in numbers_in(each["content"])]
            self.seen.append(" ".join([replace_marks(each["content"], ""), *colours]).strip())
        return await super().chat(messages)


def screenshot(colour):
    Image.new("RGB", (8, 8), colour).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize("prefix", ["", "data:image/png;base64,"])
async def test_a_field_that_holds_a_screenshot_is_shown_as_an_image(url, prefix):
    row = {"seed": 1, "screenshots": [prefix + screenshot(colour) for colour in ("red", "blue")]}
    env, policy = OpenEnv(url, "guess", "screenshot"), Seeing("0", "one", "1")
    await env.try_out([row])
    assert await env.rollout(row, policy) == 0.75
    assert policy.seen == ["ff0000", "0", "0000ff", "one", "Error: that is not a valid action"]


async def test_a_function_may_save_each_screenshot_over_the_last(url, tmp_path):
    def show(observation):
        (path := tmp_path / "screen.png").write_bytes(base64.b64decode(observation["screenshot"]))
        parts = [{"type": "text", "text": observation["hint"]}, {"type": "image", "path": path}]
        return [{"role": "user", "content": parts}]

    row, policy = {"seed": 1, "screenshots": [screenshot("red"), screenshot("blue")]}, Seeing("0", "1")
    assert await OpenEnv(url, "guess", show).rollout(row, policy) == 0.75
    assert policy.seen == ["Guess. ff0000", "0", "No. 0000ff"]


async def test_a_step_that_hangs_or_fails_costs_only_its_episode(url):
    await OpenEnv(url, "guess").try_out([{}])  # the server has started
    env = OpenEnv(url, "guess", lambda observation: observation["hint"], timeout=2)
    episodes = (env.rollout({"seed": 3}, Saying(text)) for text in ("-1", "-2", "3"))
    hung, failed, reward = await asyncio.gather(*episodes, return_exceptions=True)
    assert (type(hung), "a bug" in str(failed), reward) == (TimeoutError, True, 1)


async def test_an_episode_does_not_go_on_in_a_restarted_server():
    from websockets.exceptions import ConnectionClosed

    with serving(SERVER, "2") as (_, url):
        env = OpenEnv(url, "guess")
        episode = asyncio.create_task(env.rollout({"seed": 3}, policy := Saying()))
        await policy.asked.wait()
    with serving(SERVER, "2", port=int(url.rpartition(":")[2])):
        assert await env.rollout({"seed": 3}, Saying("3")) == 1
        policy.texts.put_nowait("0")  # it would win in an environment that was not reset
        with pytest.raises(ConnectionClosed):
            await episode


async def test_a_wrong_server_or_field_is_refused(url):
    with pytest.raises(ConfigError, match="action has no field 'move'; it has metadata, guess"):
        await OpenEnv(url, "move").try_out([{}])
    with pytest.raises(ConfigError, match="observation has no field 'text'; it has metadata, hint"):
        await OpenEnv(url, "guess", "text").try_out([{}])
    with (
        refusing() as nowhere,
        pytest.raises(ConfigError, match=r"cannot start an episode.*Failed to connect"),
    ):
        await OpenEnv(nowhere, json.loads).try_out([{}])
    with pytest.raises(ConfigError, match="takes a server's URL"):
        OpenEnv("echo_env", "guess")
