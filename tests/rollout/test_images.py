"""Images in episodes: from `policy.chat`, tools, environments and the endpoint."""

import sys
from types import SimpleNamespace

import anthropic
import numpy as np
import openai
import pytest
from PIL import Image

from asyncrl import ConfigError, Stepwise, ToolUse
from asyncrl.data import image_files
from asyncrl.envs import Mcp
from asyncrl.rollout.images import GroupImages
from tests.helpers.canned import serving
from tests.helpers.libraries import tool_call
from tests.helpers.paths import ROOT
from tests.helpers.vision import data_url, picture, pixels, saved, seeing, shown, user

FIRST, SECOND = picture(0), picture(1, 96, 64)


@pytest.fixture
def model(tiny_vlm):
    return tiny_vlm("qwen3_vl")


def base64_of(image):
    return data_url(image).partition(",")[2]


async def test_a_history_with_another_image_is_another_sequence(model):
    async with seeing(model, "a", "b") as engine:
        reply = await engine.policy.chat([user(FIRST, "?")])
        await engine.policy.chat([user(picture(2), "?"), reply.message, user("!")])
        sequences = engine.policy.trajectory().sequences
        assert [each.images[0].pixels for each in sequences] == pixels(engine, FIRST, picture(2))


async def test_a_file_that_is_overwritten_is_read_again(model, tmp_path):
    async with seeing(model, "a", "b") as engine:
        for each in (FIRST, SECOND):
            each.save(path := str(tmp_path / "screen.png"))
            await engine.policy.chat([{"role": "user", "content": [{"type": "image", "path": path}]}])
        assert [each.images[0].pixels for each in engine.requests] == pixels(engine, FIRST, SECOND)


async def test_each_url_is_fetched_once_and_gives_its_own_image(model, monkeypatch):
    images = {f"http://127.0.0.1:1/{seed}.png": picture(seed) for seed in range(8)}
    fetched = []
    monkeypatch.setattr(image_files, "_download", lambda url, _: fetched.append(url) or saved(images[url]))
    async with seeing(model, *"a" * 16) as engine:
        engine.policy._images = GroupImages(fetch=True)
        for url in [*images] * 2:
            await engine.policy.chat([user({"bytes": None, "path": url})])  # as `datasets` stores it
        assert [each.images[0].pixels for each in engine.requests] == pixels(engine, *images.values()) * 2
    assert fetched == [*images]


async def test_a_model_that_was_started_without_images_says_so():
    async with serving() as engine:
        with pytest.raises(ConfigError, match="pass --images"):
            await engine.policy.chat([user(FIRST)])


def alone() -> Image.Image:
    return picture(1, 96, 64)


async def with_text():
    return ["Here.", SECOND]


async def in_data():
    return {"screen": SECOND}


@pytest.mark.parametrize(("tool", "text"), [(alone, ""), (with_text, "Here."), (in_data, '"screen"')])
async def test_a_tool_returns_an_image(model, tool, text):
    env = ToolUse([tool])
    async with seeing(model, tool_call(tool.__name__), "Done.") as engine:
        await env.rollout({"prompt": "?", "image": FIRST}, engine.policy)
        await env.aclose()
        assert shown(engine) == pixels(engine, FIRST, SECOND)
        assert text in engine.chat.decode(engine.requests[-1].prompt)


@pytest.mark.parametrize(("height", "cause"), [(0, "has no pixels"), (1, "refuses an image of 300 by 1")])
async def test_a_tools_image_that_cannot_be_shown_is_an_error_for_the_model(model, height, cause):
    async def crop(height: int):
        return FIRST.crop((0, 0, 300, height))

    async with seeing(model, tool_call("crop", height=height), "Done.") as engine:
        await ToolUse([crop]).rollout({"prompt": "?"}, engine.policy)
        assert cause in engine.chat.decode(engine.requests[-1].prompt)
        assert engine.policy.info["tool_errors"] == 1


def test_a_tool_with_no_signature_is_refused():
    with pytest.raises(ConfigError, match="the tool max cannot be described"):
        ToolUse([max])


async def test_an_mcp_server_returns_an_image(model):
    env = ToolUse([Mcp([sys.executable, ROOT / "tests/helpers/mcp_server.py"])])
    async with seeing(model, tool_call("picture", png=base64_of(FIRST)), "Done.") as engine:
        await env.rollout({"prompt": "?"}, engine.policy)
        await env.aclose()
        assert shown(engine) == pixels(engine, FIRST)


async def test_an_environment_may_draw_over_its_last_frame(model):
    class Screen:
        def __init__(self, row):
            self.frame, self.steps = np.array(FIRST), 0

        def reset(self):
            return self.frame, {}

        def step(self, text):
            self.frame[:], self.steps = picture(2), self.steps + 1
            return ["Now:", self.frame], 1.0, self.steps == 2

    async with seeing(model, "left", "right") as engine:
        assert await Stepwise(Screen).rollout({}, engine.policy) == 2
        assert shown(engine) == pixels(engine, FIRST, picture(2))


@pytest.mark.parametrize("last", [FIRST, {"score": 1}, [1, 2]], ids=["image", "dict", "list"])
async def test_the_last_observation_is_not_read(last):
    def make(row):
        return SimpleNamespace(reset=lambda: "?", step=lambda text: (last, 1.0, True))

    async with serving("a") as engine:
        assert await Stepwise(make).rollout({}, engine.policy) == 1


async def test_a_list_of_parts_needs_no_image():
    def make(row):
        return SimpleNamespace(reset=lambda: ["No screen", " yet."], step=lambda text: ("", 1.0, True))

    async with serving("a") as engine:
        await Stepwise(make).rollout({}, engine.policy)
        assert "No screen yet." in engine.chat.decode(engine.requests[0].prompt)


async def chat_completions(url, messages, source):
    messages.append({"role": "user", "content": [{"type": "image_url", "image_url": {"url": source}}]})
    async with openai.AsyncOpenAI(base_url=url, api_key="x", max_retries=0) as client:
        answer = await client.chat.completions.create(model="m", messages=messages)
    messages.append(answer.choices[0].message)


async def responses(url, messages, source):
    messages.append({"role": "user", "content": [{"type": "input_image", "image_url": source}]})
    async with openai.AsyncOpenAI(base_url=url, api_key="x", max_retries=0) as client:
        messages += (await client.responses.create(model="m", input=messages)).output


async def anthropic_messages(url, messages, source):
    encoded = {"type": "base64", "media_type": "image/png", "data": source.partition(",")[2]}
    block = {"type": "image", "source": encoded if encoded["data"] else {"type": "url", "url": source}}
    messages.append({"role": "user", "content": [block]})
    async with anthropic.AsyncAnthropic(base_url=url, api_key="x", max_retries=0) as client:
        counted = await client.messages.count_tokens(model="m", messages=messages)
        answer = await client.messages.create(model="m", messages=messages, max_tokens=99)
    assert counted.input_tokens == answer.usage.input_tokens
    messages.append({"role": "assistant", "content": answer.content})


APIS = [chat_completions, responses, anthropic_messages]


@pytest.mark.parametrize("ask", APIS)
async def test_the_endpoint_takes_images(model, ask):
    async with seeing(model, "One.", "Two.") as engine:
        messages = []
        for each in (FIRST, SECOND):
            await ask(engine.policy.base_url, messages, data_url(each))
        assert shown(engine) == pixels(engine, FIRST, SECOND)


@pytest.mark.parametrize("ask", APIS)
async def test_a_request_names_no_file_and_gets_the_cause_of_a_bad_image(model, tmp_path, ask):
    FIRST.save(path := tmp_path / "a.png")
    causes = {
        str(path): "must be a URL, a data URL or base64",
        path.as_uri(): "must be a URL, a data URL or base64",
        "http://127.0.0.1:1/a.png": "--fetch-images",
        "data:image/png;base64,AAAA": "no format that can be read",
    }
    async with seeing(model) as engine:
        for source, cause in causes.items():
            with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match=cause):
                await ask(engine.policy.base_url, [], source)


@pytest.mark.parametrize("api", ["responses", "anthropic"])
async def test_a_clients_tool_returns_an_image(model, api):
    asked, options = [{"role": "user", "content": "?"}], {"api_key": "x", "max_retries": 0}
    async with seeing(model, tool_call("look"), "Done.") as engine:
        if api == "responses":
            async with openai.AsyncOpenAI(base_url=engine.policy.base_url, **options) as client:
                request = {"model": "m", "tools": [{"type": "function", "name": "look", "parameters": {}}]}
                [call] = (await client.responses.create(input=asked, **request)).output
                image = {"type": "input_image", "image_url": data_url(FIRST)}
                result = {"type": "function_call_output", "call_id": call.call_id, "output": [image]}
                await client.responses.create(input=[*asked, call, result], **request)
        else:
            async with anthropic.AsyncAnthropic(base_url=engine.policy.base_url, **options) as client:
                request = {"model": "m", "max_tokens": 99, "tools": [{"name": "look", "input_schema": {}}]}
                [call] = (await client.messages.create(messages=asked, **request)).content
                image = {"type": "image", "source": {"type": "base64", "data": base64_of(FIRST)}}
                result = {"type": "tool_result", "tool_use_id": call.id, "content": [image]}
                turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
                await client.messages.create(messages=[*asked, *turns], **request)
        assert shown(engine) == pixels(engine, FIRST)
