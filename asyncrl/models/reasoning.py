"""Tells a model's reasoning from its answer, by the markers that each family puts around it."""

import re

_MARKERS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",  # Mistral
    "◁think▷": "◁/think▷",  # Kimi
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<|channel|>analysis": "<|channel|>final<|message|>",  # gpt-oss
    "<|START_THINKING|>": "<|END_THINKING|>",  # Cohere
    "<|begin_of_thought|>": "<|end_of_thought|>",
}
_START = re.compile("|".join(map(re.escape, _MARKERS)))
_END = re.compile("|".join(map(re.escape, _MARKERS.values())))
# gpt-oss writes a turn as several messages, each in a channel.
_ANALYSIS = re.compile(r"<\|channel\|>analysis<\|message\|>.*?(<\|end\|>|\Z)", re.DOTALL)
_CHANNELS = re.compile(r"<\|start\|>assistant|<\|channel\|>\w+<\|message\|>|<\|end\|>|<\|return\|>")

# A key of `Trajectory.info`, if the last prompt opened the reasoning: whether the reply closed it.
REASONING_ENDED = "reasoning_ended"


def after_reasoning(text: str) -> str:
    """Returns what follows the last block of reasoning, or "" if that block does not end."""
    rest = _END.split(text)[-1]
    return "" if _START.search(rest) else rest


def split_reasoning(text: str, *, opened: bool = False) -> tuple[str, str]:
    """Cuts a turn in two, after its reasoning, which the prompt may have `opened`."""
    if end := _ANALYSIS.match(text) or (not text.startswith("<|channel|>") and _END.search(text)):
        return text[: end.end()], text[end.end() :]
    return (text, "") if opened or _START.match(text.lstrip()) else ("", text)


def without_markers(text: str, *, reasoning: bool = True) -> str:
    text = _CHANNELS.sub("", text) if "<|" in text else text
    return _END.sub("", _START.sub("", text, 1), 1) if reasoning else text


def opens_reasoning(prompt: str, prefill: str = "") -> bool:
    """Whether the reply to this rendered prompt, which ends with `prefill`, starts inside reasoning."""
    before = prompt.removesuffix(prefill).rstrip()
    in_template = before.endswith(tuple(_MARKERS)) and not ends_reasoning(prefill)
    return in_template or bool(_START.search(_END.split(prefill)[-1]))


def ends_reasoning(text: str) -> bool:
    return bool(_END.search(text))
