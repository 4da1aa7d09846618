"""Chooses how weights travel from the learner to an engine."""

from typing import Any

from asyncrl.errors import require
from asyncrl.weights import Device


def needs_cpu_copy(lora: object, takes_turns: bool) -> bool:
    """vLLM reads an adapter from CPU memory, and a GPU used in turns has no room for a second model."""
    return bool(lora or takes_turns)


def resolve_transport(asked: str, lora: Any, takes_turns: bool = False, colocated: bool | None = None) -> str:
    """Raises ConfigError if `asked` cannot work. `colocated` is None until the actors are placed."""
    if needs_cpu_copy(lora, takes_turns):
        what = "an adapter travels" if lora else "while they take turns, weights travel"
        require(asked in ("auto", "object_store"), f"{what} through the object store, not by {asked!r}")
        return "object_store"
    require(asked != "ipc" or colocated is not False, "the transport 'ipc' needs all models on one GPU")
    require(asked != "collective" or not colocated, "the transport 'collective' needs separate GPUs")
    return asked


def choose_transport(learner: Device, engine: Device) -> str:
    """What "auto" stands for, once both have started."""
    if learner.gpu is None or engine.gpu is None:
        return "object_store"
    return "ipc" if learner.gpu == engine.gpu else "collective"
