"""Python functions as tools, and the environment in which a model may call them."""

import asyncio
import inspect
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_type_hints

import msgspec

from asyncrl.envs.base import SingleTurn
from asyncrl.envs.prompts import Prompt
from asyncrl.errors import ConfigError, brief, require, require_count, require_positive
from asyncrl.messages import Row
from asyncrl.policy import Policy
from asyncrl.rewards import RewardSpec
from asyncrl.toolcalls import ToolCall
from asyncrl.usercode import guarded, is_async
from asyncrl.workers import WorkerError, Workers

WORKERS = 8


class ToolUse(SingleTurn):
    """The model may call `tools` until it answers without a call, or the generator's limits are reached.

    A tool's name, docstring and annotations tell the model about it. Whatever goes wrong in a call is the
    model's to read. A tool that is not async runs in a worker process, which is killed after `timeout`.
    """

    def __init__(
        self,
        tools: Sequence[Callable[..., Any]],
        reward: RewardSpec = None,
        *,
        prompt: Prompt | None = None,
        answer_column: str | None = None,
        timeout: float = 30.0,
        max_result_length: int = 4000,
    ) -> None:
        super().__init__(reward, prompt=prompt, answer_column=answer_column)
        require(
            isinstance(tools, list | tuple) and tools, f"tools must be a list of functions, not {tools!r}"
        )
        require_positive(timeout=timeout)
        require_count(1, max_result_length=max_result_length)
        self._tools = {tool.name: tool for tool in map(_Tool, tools)}
        require(len(self._tools) == len(tools), "tools need names of their own")
        self.tools = [tool.schema for tool in self._tools.values()]
        self._timeout, self._max_result_length = timeout, max_result_length
        self._settings_ |= {"tools": list(self._tools)}

    async def _play(self, row: Row, policy: Policy) -> None:
        prompt = self.prompt(row)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        policy.info |= {"tool_calls": 0, "tool_errors": 0}
        with policy.until_limit():
            while (reply := await policy.chat(messages, tools=self.tools)).tool_calls:
                results = await asyncio.gather(*(self._result(call, policy) for call in reply.tool_calls))
                messages += [reply.message, *results]

    async def _result(self, call: ToolCall, policy: Policy) -> dict[str, Any]:
        policy.info["tool_calls"] += 1
        try:
            if call.name not in self._tools:
                raise LookupError(f"there is no tool {call.name!r}; there are {', '.join(self._tools)}")
            text = await self._tools[call.name](call.arguments, self._timeout)
        except Exception as error:
            policy.info["tool_errors"] += 1
            text = f"Error: {error.last_line if isinstance(error, WorkerError) else brief(error)}"
        return {"role": "tool", "name": call.name, "content": text[: self._max_result_length]}

    async def _close(self) -> None:
        await super()._close()
        for tool in self._tools.values():
            await tool.workers.close()


class _Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        named = callable(function) and getattr(function, "__name__", "").isidentifier()
        require(named, f"a tool must be a function with a name, not {function!r}")
        self.name: str = function.__name__
        self.workers = Workers(partial(_call, function), WORKERS)
        self._function = function
        try:
            self._types = get_type_hints(function, include_extras=True)
            parameters = inspect.signature(function).parameters.values()
            kept = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            properties = {p.name: msgspec.json.schema(self._types.get(p.name, Any)) for p in kept}
        except (TypeError, NameError, ValueError) as error:
            raise ConfigError(f"the tool {self.name} cannot be described in JSON: {error}") from None
        required = [p.name for p in kept if p.default is p.empty]
        described = {
            "name": self.name,
            "description": inspect.getdoc(function) or "",
            "parameters": {"type": "object", "properties": properties, "required": required},
        }
        self.schema = {"type": "function", "function": described}

    async def __call__(self, given: dict[str, Any], seconds: float) -> str:
        arguments = {}
        for name, value in given.items():
            try:
                arguments[name] = msgspec.convert(value, self._types.get(name, Any), strict=False)
            except msgspec.ValidationError as error:
                raise TypeError(f"{name}: {error}") from None
        if is_async(self._function):
            return _text(await guarded(self._function(**arguments), seconds))
        text: str = await self.workers.call(arguments, seconds=seconds)
        return text


def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> str:
    return _text(function(**arguments))


def _text(result: Any) -> str:
    return (
        json.dumps(result, default=str, ensure_ascii=False)
        if isinstance(result, dict | list)
        else str(result)
    )
