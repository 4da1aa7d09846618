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
_ANALYSIS = re.compile(r"(?s)((<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>.*?(<\|end\|>|\Z))+")
_CHANNELS = re.compile(r"<\|start\|>assistant|<\|channel\|>\w+<\|message\|>|<\|end\|>|<\|return\|>")
_AROUND = re.compile(rf"\A\s*({_START.pattern})|({_END.pattern})\Z")

# A key of `Trajectory.info`, if the last prompt opened the reasoning: whether the reply closed it.
REASONING_ENDED = "reasoning_ended"


def after_reasoning(text: str) -> str:
    """Returns what follows the last block of reasoning, or "" if that block does not end."""
    rest = _END.split(text)[-1]
    return "" if _START.search(rest) else rest


def split_reasoning(text: str, opener: str = "") -> tuple[str, str]:
    """Cuts a turn in two, after the reasoning that it starts with, or that the prompt's `opener` started."""
    if channels := _ANALYSIS.match(text):
        return channels[0], text[channels.end() :]
    opener = opener or (start[0] if (start := _START.match(text.lstrip())) else "")
    if not opener or opener.startswith("<|channel|>"):
        return "", text
    thoughts, end, said = text.partition(_MARKERS[opener])
    return thoughts + end, said


def is_closed(thoughts: str) -> bool:
    return thoughts.endswith((*_MARKERS.values(), "<|end|>"))


def without_markers(thoughts: str) -> str:
    return _AROUND.sub("", without_channels(thoughts.replace("<|end|>", "\n"))).strip()


def without_channels(text: str) -> str:
    return _CHANNELS.sub("", text) if "<|" in text else text


def opener_in(prompt: str, prefill: str = "") -> str:
    """Returns the marker that opens the reasoning of the turn that this prompt starts, if there is one."""
    before = prompt.removesuffix(prefill).rstrip()
    in_prefill = start[0] if (start := _START.search(prefill)) else ""
    return next(filter(before.endswith, _MARKERS), in_prefill)


def opener_closed_in(text: str, among: str) -> str:
    """Returns the marker whose closing one is in both texts, if there is one."""
    return next((start for start, end in _MARKERS.items() if end in text and end in among), "")


def opens_reasoning(prompt: str, prefill: str = "") -> bool:
    """Whether the reply to this rendered prompt, which ends with `prefill`, starts inside reasoning."""
    before = prompt.removesuffix(prefill).rstrip()
    in_template = before.endswith(tuple(_MARKERS)) and not ends_reasoning(prefill)
    return in_template or bool(_START.search(_END.split(prefill)[-1]))


def ends_reasoning(text: str) -> bool:
    return bool(_END.search(text))
