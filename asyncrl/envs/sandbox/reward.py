"""The reward that runs a row's tests against the code in a completion."""

import json
import math
import re
from pathlib import Path

from asyncrl.envs.answers import cut_off_in_reasoning
from asyncrl.envs.sandbox.bubblewrap import Bubblewrap
from asyncrl.envs.sandbox.cases import Asserts, InputOutput, tests_in
from asyncrl.envs.sandbox.local import NoSandbox
from asyncrl.envs.sandbox.protocol import Execution, Sandbox, SandboxError, execute, require_working
from asyncrl.errors import require_positive
from asyncrl.models.reasoning import after_reasoning
from asyncrl.types import Row, Trajectory

_SECONDS = 10.0
_HARNESS = Path(__file__).with_name("harness.py").read_text()
_BLOCK = re.compile(
    r"(?ms)^(?P<before>(?:(?!```)[^\n])*+)`{3,}(?P<language>[^`\n]*)\n(?P<code>.*?)"
    # It ends where another block opens, at its closing fence, or with the reply.
    r"(?:(?=^ *`{3,}\w+[ \r]*\n)|(?P<fence>^ *`{3,}|`{3,}[ \r]*$)|\Z)"
)
_DECIMAL = re.compile(r"-?\d+(\.\d+)?([eE][+-]?\d+)?")
_TOLERANCE = 1e-6


class CodeReward:
    """1 if the completion's code passes all of the row's tests, and 0 if not.

    `seconds` is for all of a row's asserts, or for each input. A sandbox that does not work is refused.
    """

    __name__ = "code"

    def __init__(self, sandbox: Sandbox | None = None, *, seconds: float = _SECONDS) -> None:
        require_positive(seconds=seconds or 0)
        self._sandbox, self._seconds = Bubblewrap() if sandbox is None else sandbox, seconds
        self._settings_ = {"sandbox": self._sandbox, "seconds": seconds}
        require_working(self._sandbox)

    def check(self, row: Row) -> None:
        tests_in(row)

    async def __call__(self, completion: str, row: Row, trajectory: Trajectory | None = None) -> float:
        tests = tests_in(row)
        reply = "" if cut_off_in_reasoning(trajectory) else after_reasoning(completion)
        code = _code_in(reply, tests.names if isinstance(tests, Asserts) else [])
        if not code.strip():
            passed, last = False, Execution("")
        elif isinstance(tests, Asserts):
            passed, last = await self._run_asserts(code, tests)
        else:
            passed, last = await self._run_cases(code, tests)
        if trajectory is not None:
            trajectory.info["code_timed_out"] = last.limit == "time"
        return float(passed and not (last.exit_code or last.limit))

    async def _run_asserts(self, code: str, tests: Asserts) -> tuple[bool, Execution]:
        first_line = next(filter(str.strip, code.splitlines()))
        is_body = first_line.startswith(("  ", "\t"))  # of the function that the prompt begins
        solution = [f"{tests.starter}\n{code}"] if is_body else [tests.starter, code.lstrip()]
        request = {"solution": solution, "names": tests.names, "setup": tests.setup, "tests": tests.tests}
        ran = await execute(self._sandbox, _HARNESS, json.dumps(request), self._seconds)
        if not (ran.stdout.startswith("ready\n") or ran.limit):
            cause = ran.stderr.strip().rpartition("\n")[2] or f"exit code {ran.exit_code}"
            raise SandboxError(f"the tests could not start: {cause}")
        return ran.stdout == "ready\npassed\n", ran

    async def _run_cases(self, code: str, tests: InputOutput) -> tuple[bool, Execution]:
        for given, expected in tests.cases:
            ran = await execute(self._sandbox, code.lstrip(), given, self._seconds)
            if ran.exit_code or ran.limit or not _same_output(ran.stdout, expected):
                return False, ran
        return True, ran


def named(name: str, seconds: float | None) -> CodeReward:
    """The reward for `--reward code` or `--reward unsandboxed-code`."""
    return CodeReward(NoSandbox() if name == "unsandboxed-code" else None, seconds=seconds or _SECONDS)


def _code_in(reply: str, names: list[str]) -> str:
    """The last Python block. One that defines one of `names` is preferred to a later example of its use."""
    blocks = [
        (language.strip().lower(), _unindented(code, before, fence))
        for before, language, code, fence in _BLOCK.findall(reply)
        if code.strip() and (fence or language.strip())
    ]
    python = [code for language, code in blocks if language in ("python", "python3", "py")]
    codes = python or [code for language, code in blocks if not language]
    defining = [c for c in codes if any(re.search(rf"\b(def|class) {name}\b", c) for name in names)]
    # With no block, the prompt may have opened one.
    return (defining or codes or [reply.partition("```")[0]])[-1]


def _unindented(code: str, before: str, fence: str) -> str:
    """A block in a list is indented as far as both of its fences."""
    closing = fence or before
    indent = min(len(before), len(closing) - len(closing.lstrip(" ")))
    return re.sub(rf"(?m)^ {{0,{indent}}}", "", code)


def _same_output(output: str, expected: str) -> bool:
    lines, wanted = output.strip().splitlines(), expected.strip().splitlines()
    return len(lines) == len(wanted) and all(map(_same_line, lines, wanted))


def _same_line(line: str, expected: str) -> bool:
    words, wanted = line.split(), expected.split()
    return words == wanted or (len(words) == len(wanted) and all(map(_same_word, words, wanted)))


def _same_word(word: str, expected: str) -> bool:
    if "." in expected and _DECIMAL.fullmatch(expected) and _DECIMAL.fullmatch(word):
        return math.isclose(float(word), float(expected), rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return word == expected
