"""Python functions as tools, and the environment in which a model may call them."""

import asyncio
import copyreg
import dataclasses
import inspect
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from msgspec import structs

from asyncrl.data.image_parts import Part, mixed_parts, text_of, text_part
from asyncrl.envs.base import SingleTurn
from asyncrl.envs.mcp_tools import Mcp, ServerLost, ToolError
from asyncrl.envs.prompts import Prompt
from asyncrl.errors import ConfigError, first_few, one_line, require, require_count, require_positive
from asyncrl.models.chat import as_messages
from asyncrl.models.tool_calls import ToolCall, Tools, function_of
from asyncrl.rewards import RewardError, RewardSpec
from asyncrl.rollout.policy import Policy
from asyncrl.types import Row, Score, Trajectory
from asyncrl.utils.process_pool import ProcessPool, StartError
from asyncrl.utils.user_code import guarded, is_async
from asyncrl.utils.worker_process import WorkerError

WORKERS = 8
_BROKEN = "the call cannot be read; check its syntax"
_NOT_SHOWN = "a tool returned an image, which the model sees only as [image]; see --images"

Content = str | list[Part]


def _missing() -> Any:
    return dataclasses.MISSING


# A script's dataclasses are pickled by value, and a copy of MISSING would look like a field's default.
copyreg.pickle(type(dataclasses.MISSING), lambda _: (_missing, ()))


class ToolUse(SingleTurn):
    """The model may call `tools` until it answers without a call, or the generator's limits are reached.

    A tool's name, docstring and annotations describe it to the model. Errors are returned to the model as
    the call's result. A tool that is not async runs in a worker process, which is killed after `timeout`.
    An `Mcp` stands for its server's tools, which are listed when this is created.
    """

    def __init__(
        self,
        tools: Sequence[Callable[..., Any] | Mcp],
        reward: RewardSpec = None,
        *,
        prompt: Prompt | None = None,
        answer_column: str | None = None,
        timeout: float = 30.0,
        max_result_length: int = 4000,
    ) -> None:
        super().__init__(reward, prompt=prompt, answer_column=answer_column)
        valid = isinstance(tools, list | tuple) and tools
        require(valid, f"tools must be a list of functions, not {tools!r}")
        require_positive(timeout=timeout)
        require_count(1, max_result_length=max_result_length)
        given = [tool if isinstance(tool, Mcp) else _Tool(tool) for tool in tools]
        self._functions = [each for each in given if isinstance(each, _Tool)]
        self._servers = [each for each in given if isinstance(each, Mcp)]
        offered = [(schema, each) for each in given for schema in _schemas_of(each)]
        names = [schema["function"]["name"] for schema, _ in offered]
        repeated = [name for name, count in Counter(names).items() if count > 1]
        require(not repeated, f"tools need names of their own, and these repeat: {first_few(repeated)}")
        self._tools = {name: each for name, (_, each) in zip(names, offered, strict=True)}
        self.tool_schemas = [schema for schema, _ in offered]
        self._timeout, self._max_result_length = timeout, max_result_length
        self._settings_ |= {"tools": list(self._tools)}
        self._shows_images = any(tool.returns_images for tool in self._functions)

    async def rollout(self, row: Row, policy: Policy) -> Score:
        try:
            return await super().rollout(row, policy)
        finally:
            for server in self._servers:
                server._release(policy)

    async def _play(self, row: Row, policy: Policy) -> None:
        messages, tools = await policy._with_marks(as_messages(self.prompt(row))), self._tools_for(row)
        policy.info |= {"tool_calls": 0, "tool_errors": 0}
        with policy.until_limit():
            while True:
                reply = await policy.chat(messages, tools=tools)
                results = await asyncio.gather(*(self._result(call, policy) for call in reply.tool_calls))
                for result, call in zip(results, reply.message.get("tool_calls", ()), strict=True):
                    result["tool_call_id"] = call["id"]
                if reply.broken_call:
                    policy.info["tool_calls"] += 1
                    policy.info["tool_errors"] += 1
                    results.append({"role": "tool", "content": f"Error: {_BROKEN}"})
                if not results:
                    policy.info["answer"] = reply.text
                    return
                messages += [reply.message, *results]

    def _tools_for(self, row: Row) -> Tools:
        more = [tool for tool in super()._tools_for(row) if function_of(tool)["name"] not in self._tools]
        return [*self.tool_schemas, *more]

    async def _score(self, trajectories: Sequence[Trajectory], row: Row) -> Sequence[Score | RewardError]:
        """Scores only the last reply, so that a tool call's arguments cannot pass for an answer."""
        answers = [structs.replace(each, text=each.info.get("answer", "")) for each in trajectories]
        return await super()._score(answers, row)

    async def try_out(self, rows: Sequence[Row]) -> None:
        try:
            for tool in self._functions:
                await tool.check()
            await super().try_out(rows)
        finally:
            await self.aclose()

    async def _result(self, call: ToolCall, policy: Policy) -> dict[str, Any]:
        policy.info["tool_calls"] += 1
        try:
            if call.name not in self._tools:
                raise LookupError(f"there is no tool {call.name!r}; there are {', '.join(self._tools)}")
            if isinstance(tool := self._tools[call.name], Mcp):
                content = await tool._call(policy, call.name, call.arguments, self._timeout)
            else:
                content = await tool(call.arguments, self._timeout)
        except (StartError, ServerLost):  # not the model's fault
            raise
        except Exception as error:
            policy.info["tool_errors"] += 1
            content = f"Error: {_cause(error)}"
        try:
            return await self._message(call, content, policy)
        except ConfigError as error:  # an image cannot be shown, such as a crop with no pixels
            policy.info["tool_errors"] += 1
            return await self._message(call, f"Error: {error}", policy)

    async def _message(self, call: ToolCall, content: Content, policy: Policy) -> dict[str, Any]:
        if not isinstance(content, str) and not policy._engine.chat.images:
            policy._warnings.add(_NOT_SHOWN)
            content = text_of(content, "[image]")
        message = {"role": "tool", "name": call.name, "content": _cut(content, self._max_result_length)}
        return dict((await policy._with_marks([message]))[0])

    async def aclose(self) -> None:
        await super().aclose()
        for tool in self._functions:
            await tool.workers.close()
        await asyncio.gather(*(server._close() for server in self._servers))


class _Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        named = callable(function) and getattr(function, "__name__", "").isidentifier()
        require(named, f"a tool must be a function with a name, not {function!r}")
        self.name: str = function.__name__
        self.workers = ProcessPool(partial(_call, function), WORKERS)
        self._function = function
        parameters, description = _schema(function), inspect.getdoc(function) or ""
        described = {"name": self.name, "description": description, "parameters": parameters}
        self.schema = {"type": "function", "function": described}
        self.returns_images = "Image" in str(inspect.signature(function).return_annotation)

    async def check(self) -> None:
        try:
            if not is_async(self._function):
                await self.workers.start()
        except StartError as error:
            cause = error.last_line
            raise ConfigError(f"the tool {self.name} cannot be sent to a worker: {cause}") from error

    async def __call__(self, arguments: dict[str, Any], seconds: float) -> Content:
        if is_async(self._function):
            seconds = math.inf if hasattr(self._function, "_limits_its_time") else seconds
            with _short_validation_errors():
                return _content(await guarded(_validated(self._function)(**arguments), seconds))
        content: Content = await self.workers.call(arguments, seconds=seconds)
        return content


def _schemas_of(tool: _Tool | Mcp) -> list[dict[str, Any]]:
    return tool._list_tools() if isinstance(tool, Mcp) else [tool.schema]


def _cause(error: Exception) -> str:
    if isinstance(error, ToolError):
        return str(error)
    return error.last_line if isinstance(error, WorkerError) else one_line(error)


def _schema(function: Any) -> dict[str, Any]:
    import pydantic

    try:
        schema: dict[str, Any] = pydantic.TypeAdapter(function).json_schema()
    except (pydantic.PydanticUserError, NameError) as error:
        cause = one_line(error)
        raise ConfigError(f"the tool {function.__name__} cannot be described in JSON: {cause}") from None
    for each in schema.get("properties", {}).values():
        each.pop("title", None)  # it only repeats the name
    return schema


@lru_cache(maxsize=256)
def _validated(function: Callable[..., Any]) -> Callable[..., Any]:
    import pydantic

    return pydantic.validate_call(function)


@contextmanager
def _short_validation_errors() -> Iterator[None]:
    import pydantic

    try:
        yield
    except pydantic.ValidationError as error:
        faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise TypeError("; ".join(faults)) from None


def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> Content:
    with _short_validation_errors():
        return _content(_validated(function)(**arguments))


def _content(result: Any) -> Content:
    """A dict or a list becomes JSON, followed by any images that it holds."""
    if parts := mixed_parts(result):
        return parts
    if not isinstance(result, dict | list):
        return str(result)
    images: list[Part] = []

    def other(value: Any) -> str:
        images.extend(found := mixed_parts(value) or ())
        return "[image]" if found else str(value)

    text = json.dumps(result, default=other, ensure_ascii=False)
    return [text_part(text), *images] if images else text


def _cut(content: Content, length: int) -> Content:
    if isinstance(content, str):
        return content[:length]
    parts = []
    for part in content:
        parts.append(part | {"text": part["text"][:length]} if "text" in part else part)
        length -= len(parts[-1].get("text", ""))
    return parts
