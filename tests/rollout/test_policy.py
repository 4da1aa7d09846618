import asyncio
import threading

import pytest

from asyncrl.engines import Sample
from tests.helpers.canned import CannedEngine, conversation
from tests.helpers.tiny_models import BOS, EOS, TEMPLATE, make_tokenizer

ID = make_tokenizer().convert_tokens_to_ids


async def test_version_boundaries_are_placed_in_the_text_across_turns_and_inside_a_character():
    class Updated(CannedEngine):
        async def sample(self, request):
            tokens, spans = self.turns.pop(0)
            return Sample(tokens, [-0.5] * len(tokens), spans, "stop")

    engine = Updated(
        (ID(["he"]), ((0, 1),)),
        (ID(["llo", "a", "Ã", "©", "he"]), ((0, 1), (1, 2), (2, 2))),
        ([*ID(["a", "he", "llo"]), EOS], ((2, 1), (3, 2), (4, 1))),
    )
    await engine.policy.chat("hi")
    assert engine.policy.trajectory().text_versions == ()
    await engine.policy.chat("hi")
    await engine.policy.chat("hi", stop=["h"])
    trajectory = engine.policy.trajectory()
    assert trajectory.text == "he\nlloaéhe\nah"
    assert trajectory.text_versions == ((0, len("he\nllo")), (1, len("a")), (2, len("éhe\na")), (3, len("h")))


@pytest.mark.parametrize(
    "pieces", [["he", "llo"], ["a", "Ã"]], ids=["two tokens for one", "half a character"]
)
async def test_sampled_tokens_are_never_encoded_again(pieces):
    said = [*ID(pieces), EOS]
    engine = CannedEngine(said, [EOS])
    reply = await engine.policy.chat("hi")
    assert list(engine.chat.encode(reply.text)) != said[:-1]
    await engine.policy.chat(conversation("hi", reply.text, "more"))

    [sequence] = engine.policy.trajectory().sequences
    assert sequence.tokens[sequence.mask].tolist() == [*said, EOS]
    assert sequence.tokens.tolist() == [*engine.requests[1].prompt, EOS]
    assert sequence.versions == ((1, 3), (2, 1))
    assert engine.requests[0].seed != engine.requests[1].seed


async def test_only_a_sampled_end_token_carries_loss():
    engine = CannedEngine(ID(["a"]), [EOS])
    await engine.policy.chat("hi")
    await engine.policy.chat(conversation("hi", "a", "more"))
    [sequence] = engine.policy.trajectory().sequences
    ends = sequence.tokens == EOS
    assert sequence.mask[ends].tolist() == [False, False, False, True]
    assert sequence.logprobs[ends].tolist() == [0, 0, 0, -0.5]


@pytest.mark.parametrize("template", [TEMPLATE, None])
@pytest.mark.parametrize("prompt", ["why?", conversation("why?")])
async def test_a_prompt_has_one_bos_and_its_question(template, prompt):
    engine = CannedEngine([EOS], template=template)
    await engine.policy.chat(prompt)
    tokens = engine.requests[0].prompt
    assert tokens[0] == BOS
    assert tokens.count(BOS) == 1
    assert "why?" in engine.chat.decode(tokens)


async def test_a_template_that_rewrites_history_starts_a_new_sequence():
    forgetful = TEMPLATE.replace("m.content", "m.content.split('#')[-1]") + "{{ mood }}"
    engine = CannedEngine([*ID(list("x#y")), EOS], [EOS], template=forgetful, mood="!")
    reply = await engine.policy.chat("hi")
    await engine.policy.chat(conversation("hi", reply.text, "more"))
    sequences = engine.policy.trajectory().sequences
    assert [sequence.mask.sum() for sequence in sequences] == [4, 1]
    assert all(engine.chat.decode(request.prompt).endswith("[assistant]!") for request in engine.requests)


async def test_tokenizing_a_rewritten_history_blocks_no_other_task_and_keeps_the_order_of_calls():
    engine, others_ran = CannedEngine(*[[EOS]] * 4), threading.Event()
    await engine.policy.chat("hi")
    start = engine.chat.start
    engine.chat.start = lambda text: start(text) if "fast" in text or others_ran.wait(5) else ()
    asyncio.get_running_loop().call_later(0.05, others_ran.set)
    await asyncio.gather(engine.policy.chat("slow"), engine.policy.chat("fast"), engine.policy.sample([BOS]))
    prompts = [engine.chat.decode(request.prompt) for request in engine.requests[1:]]
    assert prompts == ["<s>[user]slow[assistant]", "<s>[user]fast[assistant]", "<s>"]


async def test_a_stop_string_may_end_inside_a_token():
    said = ID(["4", "<", "a", ">."])
    engine = CannedEngine(said)
    reply = await engine.policy.chat("hi", stop=["<a>"])
    assert reply.text == "4<a>"
    assert reply.tokens == said


async def test_the_context_bounds_the_prompt_and_the_reply():
    engine = CannedEngine([EOS])
    await engine.policy.sample([310] * 60)
    assert engine.requests[0].sampling.max_new_tokens == 4
    for tokens, cause in [([5] * 64, "has 64 tokens"), ([], "has 0 tokens"), ([320], "outside the model's")]:
        with pytest.raises(ValueError, match=cause):
            await engine.policy.sample(tokens)


async def test_a_conversation_goes_on_from_the_tokens_after_a_stop_string():
    said = ID(["4", "<", "a", ">."])
    engine = CannedEngine(said, [EOS])
    reply = await engine.policy.chat("hi", stop=["<a>"])
    await engine.policy.chat(conversation("hi", reply.text, "more"))
    [sequence] = engine.policy.trajectory().sequences
    assert sequence.tokens[sequence.mask].tolist() == [*said, EOS]
    assert engine.chat.decode(sequence.tokens, special=True).endswith(
        "4<a>.</s>[user]more</s>[assistant]</s>"
    )


@pytest.mark.parametrize(
    "said",
    [[*ID(["Ġ", "a", "Ġ"]), EOS], [ID("a"), 310, EOS], [ID("a"), 3], [EOS]],
    ids=["trimmed by the template", "outside the tokenizer", "another end token", "empty"],
)
async def test_a_later_turn_keeps_what_was_sampled_and_adds_no_bos(said):
    engine = CannedEngine(said, [EOS], template=TEMPLATE.replace("m.content", "m.content | trim"))
    reply = await engine.policy.chat("hi")
    await engine.policy.chat(conversation("hi", reply.text, "more"))
    [sequence] = engine.policy.trajectory().sequences
    assert sequence.tokens[sequence.mask].tolist() == [*said, EOS]
    assert (sequence.tokens == BOS).sum() == 1
    assert (sequence.tokens == EOS).sum() == 4


async def test_a_template_that_knows_tools_is_given_them():
    template = (
        "{% for t in tools %}<{{ t.function.name }}>{% endfor %}"
        "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}"
        "{% for c in m.tool_calls %}({{ c.function.name }}){% endfor %}{{ eos_token }}{% endfor %}[a]"
    )
    said = [*make_tokenizer().encode('{"name":"f"}', add_special_tokens=False), EOS]
    engine, tools = (
        CannedEngine(said, [EOS], template=template),
        [{"type": "function", "function": {"name": "f"}}],
    )
    reply = await engine.policy.chat("hi", tools=tools)
    await engine.policy.chat(
        [*conversation("hi"), reply.message, {"role": "tool", "content": "7"}], tools=tools
    )
    [sequence] = engine.policy.trajectory().sequences
    assert (
        engine.chat.decode(sequence.tokens, special=True) == '<f>[u]hi</s>[a]{"name":"f"}</s>[t]7</s>[a]</s>'
    )
