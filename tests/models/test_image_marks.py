"""Text that looks like an image's placeholder stays text."""

import pytest

from asyncrl.models.chat import Chat, load_tokenizer
from asyncrl.models.image_marks import make_mark
from asyncrl.models.image_processor import ImageProcessor
from tests.helpers.vision import picture

PAD = "<|image_pad|>"
TOOLS = [{"type": "function", "function": {"name": "zoom", "parameters": {}}}]


@pytest.mark.parametrize(
    ("said", "arguments"),
    [(f"I see {PAD}.", {}), (f"<think>\nI see {PAD}.\n</think>\n\n", {}), ("", {"on": f"I see {PAD}."})],
    ids=["answer", "reasoning", "arguments"],
)
def test_a_placeholder_that_the_model_wrote_is_not_taken_for_an_image(tiny_vlm, said, arguments):
    images = ImageProcessor(folder := tiny_vlm("qwen3_5"), {}, {})
    chat, image = Chat(load_tokenizer(folder, {}), images=images), images(picture(0), "")
    call = {"id": "1", "type": "function", "function": {"name": "zoom", "arguments": arguments}}
    messages = [
        {"role": "user", "content": make_mark(-1, image.expansion)},
        {"role": "assistant", "content": said, "tool_calls": [call]},
        {"role": "tool", "content": "Done."},
    ]
    text = chat.render(messages, TOOLS)
    tokens = chat.start(text)
    assert f"I see {PAD}." in text
    assert (tokens.count(-1), tokens.count(images.syntax.token_id)) == (image.count, 1)
