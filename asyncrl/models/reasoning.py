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

# A key of `Trajectory.info`, if the last prompt opened the reasoning: whether the reply closed it.
REASONING_ENDED = "reasoning_ended"


def after_reasoning(text: str) -> str:
    """Returns what follows the last block of reasoning, or "" if that block does not end."""
    rest = _END.split(text)[-1]
    return "" if _START.search(rest) else rest


def opens_reasoning(prompt: str, prefill: str = "") -> bool:
    """Whether the reply to this rendered prompt, which ends with `prefill`, starts inside reasoning."""
    before = prompt.removesuffix(prefill).rstrip()
    in_template = before.endswith(tuple(_MARKERS)) and not ends_reasoning(prefill)
    return in_template or bool(_START.search(_END.split(prefill)[-1]))


def ends_reasoning(text: str) -> bool:
    return bool(_END.search(text))
