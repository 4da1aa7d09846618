"""An environment on an OpenEnv server."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from asyncrl.data.image_parts import image_part, is_encoded
from asyncrl.envs.extras import needs_extra
from asyncrl.envs.stepwise import observed
from asyncrl.errors import ConfigError, one_line, require, require_positive
from asyncrl.rollout.policy import Policy
from asyncrl.types import Row, Score

CONNECTING = 8  # episodes that may ask for a session at once
RETRY_SECONDS = 0.1


class OpenEnv:
    """Each episode has a session on the server at `url`, and is reset with the row's columns as arguments.

    `action` names the action's field that takes the model's reply, or is a function from the reply to the
    action. `observation` names the field to show the model, or is a function from the observation to text,
    images or messages; by default the model sees JSON. The episode's reward is the sum of its steps' rewards.
    If the named field holds an image in base64, such as a screenshot, the model is shown that image.
    """

    def __init__(
        self,
        url: str,
        action: str | Callable[[str], dict[str, Any]],
        observation: str | Callable[[dict[str, Any]], Any] | None = None,
        *,
        system: str | None = None,
        timeout: float = 60.0,
    ) -> None:
        is_url = isinstance(url, str) and url.startswith(("http://", "https://"))
        require(is_url, f"OpenEnv takes a server's URL, with http:// or https://, not {url!r}")
        for name, value in {"action": action, "observation": observation or ""}.items():
            valid = isinstance(value, str) or callable(value)
            require(valid, f"{name} must be a field's name or a function, not {value!r}")
        require_positive(timeout=timeout)
        _client_class()
        self._url, self._action, self._observation = url.rstrip("/"), action, observation
        self._system = [{"role": "system", "content": system}] if system else []
        self._timeout = timeout
        self._connecting = asyncio.Semaphore(CONNECTING)
        self._settings_ = {"action": action, "observation": observation, "system": system}

    async def rollout(self, row: Row, policy: Policy) -> Score:
        policy.info["invalid_actions"] = 0
        async with self._session() as client:
            result, total = await client.reset(**row), 0.0
            messages, new = [*self._system], self._messages(result.observation)
            with policy.until_limit():
                while not result.done:
                    messages += await policy._with_marks(new)  # so that each image is read once
                    reply = await policy.chat(messages)
                    try:
                        result = await self._step(client, reply.answer.strip())
                    except _InvalidAction as error:
                        policy.info["invalid_actions"] += 1
                        new = [{"role": "user", "content": f"Error: {error}"}]
                    else:
                        total += result.reward or 0
                        new = [] if result.done else self._messages(result.observation)
                    messages.append(reply.message)
            return total

    async def try_out(self, rows: Sequence[Row]) -> None:
        try:
            if isinstance(self._action, str):
                _require_field("action", self._action, await self._action_fields())
            async with asyncio.timeout(self._timeout), self._session() as client:
                self._messages((await client.reset(**rows[0])).observation)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(f"cannot start an episode on the OpenEnv server: {one_line(error)}") from error
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        self._connecting = asyncio.Semaphore(CONNECTING)  # a used one belongs to its event loop

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[Any]:
        """Waits while the server is full. By default a server has only one session."""
        make = await asyncio.to_thread(_client_class)  # the first import takes seconds
        async with AsyncExitStack() as stack:
            async with self._connecting:
                while True:
                    client = make(self._url, connect_timeout_s=self._timeout, message_timeout_s=self._timeout)
                    await stack.enter_async_context(client)
                    # Or it would replace a broken connection, and step an environment that was never reset.
                    client._ensure_connected = lambda: asyncio.sleep(0)
                    if await _has_session(client):
                        break
                    await stack.aclose()
                    await asyncio.sleep(RETRY_SECONDS)
            yield client

    async def _step(self, client: Any, text: str) -> Any:
        try:
            action = {self._action: text} if isinstance(self._action, str) else self._action(text)
        except ValueError as error:
            raise _InvalidAction(error) from error
        if isinstance(action, str | int | float | list | None):  # json.loads gives these too
            raise _InvalidAction("an action must be an object with named fields")
        try:
            return await client.step(action)
        except RuntimeError as error:
            if _has_code(error, "VALIDATION_ERROR"):
                raise _InvalidAction("that is not a valid action") from error
            raise

    def _messages(self, observation: dict[str, Any]) -> list[Any]:
        if callable(self._observation):
            return observed(self._observation(observation))
        shown: Any = {name: value for name, value in observation.items() if name != "metadata"}
        if self._observation:
            _require_field("observation", self._observation, list(observation))
            shown = observation[self._observation]
        if is_encoded(shown):  # a screenshot
            return [{"role": "user", "content": [image_part(shown)]}]
        return observed(shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False))

    async def _action_fields(self) -> list[str]:
        import aiohttp

        url, timeout = f"{self._url}/schema", aiohttp.ClientTimeout(self._timeout)
        async with aiohttp.request("GET", url, timeout=timeout, raise_for_status=True) as response:
            return list((await response.json())["action"]["properties"])


class _InvalidAction(Exception):
    """The model's reply is not an action. The model is told so, and may try again."""


def _client_class() -> Any:
    with needs_extra("openenv"):
        from openenv import GenericEnvClient
    return GenericEnvClient


async def _has_session(client: Any) -> bool:
    """A full server accepts the connection, and then answers its first request with an error."""
    try:
        await client.state()
    except RuntimeError as error:
        return not _has_code(error, "CAPACITY_REACHED")  # some environments have no state before a reset
    return True


def _has_code(error: RuntimeError, code: str) -> bool:
    return str(error).endswith(f"(code: {code})")


def _require_field(kind: str, name: str, fields: Sequence[str]) -> None:
    require(name in fields, f"the OpenEnv server's {kind} has no field {name!r}; it has {', '.join(fields)}")
