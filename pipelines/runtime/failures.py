"""Turns an actor's exception into the error that the user sees."""

from asyncrl.actors.peers import PeerLost
from asyncrl.errors import RunError
from asyncrl.scheduling.collapse import Collapsed
from asyncrl.storage import disk
from asyncrl.utils.terminal import escape_control_chars, uncoloured
from asyncrl.utils.user_code import explain


class Crash(RunError):
    """An actor has died or frozen, and only a checkpoint can restore its state."""


def failure(name: str, error: BaseException, frozen: str | None = None) -> RunError:
    text = uncoloured(f"{name} {f'froze: {frozen}' if frozen else _what_happened(error)}")
    return RunError(escape_control_chars(text))  # it may quote the model


def for_supervisor(error: BaseException) -> BaseException | None:
    """Returns the cause if it is a collapse or a full disk. The supervisor handles those."""
    cause = _unwrapped(error)
    return cause if isinstance(cause, Collapsed) or disk.is_full(cause) else None


def _what_happened(error: BaseException) -> str:
    if isinstance(error, PeerLost):
        return f"died: {error}"
    if isinstance(cause := _unwrapped(error), RunError):
        return f"ended the run: {cause}"
    return f"failed: {explain(error) if cause is error else error}"


def _unwrapped(error: BaseException) -> BaseException:
    """Ray wraps an error for each actor that it passes, and keeps the traceback in its text."""
    cause = getattr(error, "cause", None)
    return _unwrapped(cause) if isinstance(cause, BaseException) else error
