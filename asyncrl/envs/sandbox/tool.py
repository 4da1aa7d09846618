"""A tool that runs the model's Python code."""

from collections.abc import Awaitable, Callable

from asyncrl.envs.sandbox.bubblewrap import Bubblewrap
from asyncrl.envs.sandbox.protocol import Sandbox, execute, require_working
from asyncrl.errors import require_positive

_TRACEBACK_LENGTH = 1000


def python_tool(sandbox: Sandbox | None = None, *, seconds: float = 10.0) -> Callable[[str], Awaitable[str]]:
    """Returns a tool named `python` for `ToolUse`. Raises ConfigError if the sandbox does not work."""
    require_positive(seconds=seconds or 0)
    chosen = Bubblewrap() if sandbox is None else sandbox
    require_working(chosen)

    async def python(code: str) -> str:
        """Run a Python program and return what it prints. No variable or file is kept between calls."""
        ran = await execute(chosen, code, "", seconds)
        if not (ran.limit or ran.exit_code):
            return ran.stdout + ran.stderr or "The program printed nothing."
        cause = f"stopped at the {ran.limit} limit" if ran.limit else f"exit code {ran.exit_code}"
        # The error comes first, since a long result is cut at its end.
        output = f"Output:\n{ran.stdout}" if ran.stdout else ""
        return f"Error: {cause}\n{ran.stderr[-_TRACEBACK_LENGTH:]}{output}"

    vars(python)["_limits_its_time"] = True  # ToolUse's timeout would count the wait for a core
    return python
