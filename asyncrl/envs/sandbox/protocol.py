"""What the Python tool and the code reward need from a sandbox."""

from typing import Protocol

from msgspec import Struct

from asyncrl.errors import ConfigError, one_line, require
from asyncrl.utils.event_loop import run_to_end
from asyncrl.utils.process_pool import StartError

_TRIAL_SECONDS = 30.0


class Execution(Struct, frozen=True):
    """How a program ended. `limit` names the limit at which it was stopped, such as "time"."""

    stdout: str
    stderr: str = ""
    exit_code: int = 0
    limit: str | None = None


class Sandbox(Protocol):
    async def run(self, code: str, stdin: str, seconds: float) -> Execution:
        """Runs a Python program from a fresh state, for up to `seconds` from its start.

        Raises only if the sandbox itself fails, and never for something that the program did.
        """


class SandboxError(StartError):
    """The sandbox failed. As a StartError, `ToolUse` does not pass it off as the model's mistake."""


async def execute(sandbox: Sandbox, code: str, stdin: str, seconds: float) -> Execution:
    try:
        return await sandbox.run(code, stdin, seconds)
    except SandboxError:
        raise
    except Exception as error:
        raise SandboxError(one_line(error)) from error


def require_working(sandbox: Sandbox) -> None:
    valid = hasattr(sandbox, "run") and not isinstance(sandbox, type)
    require(valid, f"a sandbox must be an object with a run method, not {sandbox!r}")
    failed = f"the sandbox {type(sandbox).__name__} does not work"
    advice = "to run the model's code unprotected, pass NoSandbox() or --reward unsandboxed-code"
    try:
        ran = run_to_end(execute(sandbox, "print(input()[::-1])", "olleh\n", _TRIAL_SECONDS))
    except SandboxError as error:
        raise ConfigError(f"{failed}: {error}; {advice}") from error
    works = isinstance(ran, Execution) and ran.stdout == "hello\n" and not (ran.exit_code or ran.limit)
    require(works, f"{failed}: a program that prints 'hello' gave {ran!r:.300}")
