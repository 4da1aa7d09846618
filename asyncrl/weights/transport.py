"""Chooses how weights travel from the learner to an engine."""

from typing import Any, Literal

from asyncrl.errors import require

Transport = Literal["ipc", "tcp", "object_store"]


def resolve_transport(asked: str, lora: Any, takes_turns: bool = False, colocated: bool = True) -> Transport:
    """Raises ConfigError if `asked` cannot work."""
    # vLLM reads an adapter from CPU memory, and a GPU used in turns has no room for a second model.
    obstacles = {"an adapter travels": lora, "while they take turns, weights travel": takes_turns}
    if asked == "ipc":
        for what, holds in obstacles.items():
            require(not holds, f"{what} through CPU memory, not by 'ipc'")
        require(colocated, "the transport 'ipc' needs all models on one GPU")
    if asked == "ipc" or (asked == "auto" and colocated and not any(obstacles.values())):
        return "ipc"
    return "object_store" if asked == "object_store" else "tcp"
