"""The HTTP routes. The SDK retries 408, 409, 429 and 5xx, so a permanent error must not use those."""

import asyncio
import hmac
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from asyncrl.errors import ConfigError, one_line, require
from asyncrl.tinker_api import protobuf, responses, schemas
from asyncrl.tinker_api.futures import Busy, Missing, Value
from asyncrl.tinker_api.responses import Json
from asyncrl.tinker_api.service import Service
from asyncrl.tinker_api.training_client import TrainingClient
from asyncrl.utils.json_depth import check_depth

T = TypeVar("T")
Handler = Callable[[web.Request], Awaitable[Any]]

MAX_BODY = 32 << 20  # the SDK splits a batch into 5 MB chunks
POLL_SECONDS = 30.0  # the SDK's poll times out after 45

# In parallel, the SDK sends a batch's first chunk last, so a full queue would wait for it forever.
CLIENT_CONFIG = {"parallel_fwdbwd_chunks": False}


def application(service: Service, key: str | None) -> web.Application:
    app = web.Application(client_max_size=MAX_BODY, middlewares=[web.middleware(partial(_guard, key))])
    routes = _Routes(service)
    posts: dict[str, Handler] = {
        "client/config": _always(CLIENT_CONFIG),
        "client/dynamic_config": _always({}),
        "telemetry": _always({"status": "accepted"}),  # accepted and discarded
        "create_session": routes.create_session,
        "session_heartbeat": routes.heartbeat,
        "sessions/{session}/finish": routes.finish,
        "create_model": routes.create_model,
        "load_weights": routes.load_weights,
        "get_info": routes.get_info,
        "forward_backward": routes.forward_backward,
        "optim_step": partial(routes.call, TrainingClient.optim_step, schemas.OptimStep),
        "save_weights": partial(routes.call, TrainingClient.save_state, schemas.Save),
        "save_weights_for_sampler": partial(routes.call, TrainingClient.save_for_sampler, schemas.Save),
        "save_weights_external": partial(routes.call, _save_external, schemas.Save),
        "create_sampling_session": routes.create_sampler,
        "asample": routes.sample,
        "retrieve_future": routes.poll,
        "weights_info": routes.weights_info,
    }
    gets: dict[str, Handler] = {
        "healthz": routes.health,
        "get_server_capabilities": _always(responses.capabilities(service.base)),
        "samplers/{sampler}": routes.sampler,
        "checkpoints": routes.checkpoints,
        "training_runs/{model}": routes.training_run,
        "training_runs/{model}/checkpoints": routes.checkpoints,
    }
    deletes: dict[str, Handler] = {"training_runs/{model}/checkpoints/{kind}/{name}": routes.delete}
    for method, handlers in {"POST": posts, "GET": gets, "DELETE": deletes}.items():
        for path, handler in handlers.items():
            app.router.add_route(method, f"/api/v1/{path}", handler)
    return app


class _Routes:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def health(self, _: web.Request) -> Json | web.Response:
        if faults := await self._service.faults():
            return web.json_response({"status": "unhealthy", "detail": "\n".join(faults)}, status=503)
        return {"status": "ok"}

    async def create_session(self, _: web.Request) -> Json:
        return {"session_id": self._service.begin_session()}

    async def heartbeat(self, request: web.Request) -> Json | web.Response:
        try:
            self._service.touch((await _read(request, schemas.OfSession)).session_id)
        except Missing as error:
            return _refusal(410, error)  # 410 makes the SDK stop its heartbeat
        return {}

    async def finish(self, request: web.Request) -> Json:
        self._service.end_session(request.match_info["session"])
        return {}

    async def create_model(self, request: web.Request) -> Json:
        return {"request_id": self._service.create_model(await _read(request, schemas.CreateModel))}

    async def load_weights(self, request: web.Request) -> Json:
        return {"request_id": self._service.load_model(await _read(request, schemas.LoadWeights))}

    async def get_info(self, request: web.Request) -> Json:
        model = self._service.model((await _read(request, schemas.OfModel)).model_id)
        return responses.model_info(self._service.base, model.id, model.lora)

    async def forward_backward(self, request: web.Request) -> Json:
        message = protobuf.parse_pass(body := await request.read())
        require(message.seq_id >= 1, "seq_id counts from 1")
        model = self._service.model(message.model_id)
        return {"request_id": model.submit(message.seq_id, len(body), partial(model.compute, message))}

    async def call(
        self, method: Callable[[TrainingClient, T], Awaitable[Value]], kind: type[T], request: web.Request
    ) -> Json:
        """Queues a call, decoding its body only when it runs: a refused call still uses its seq_id."""
        call, body = await _read(request, schemas.Call), await request.read()
        model = self._service.model(call.model_id)
        request_id = model.submit(call.seq_id, len(body), lambda: method(model, _decode(body, kind)))
        return {"request_id": request_id}

    async def create_sampler(self, request: web.Request) -> Json:
        body = await _read(request, schemas.CreateSampler)
        return {"sampling_session_id": self._service.create_sampler(body)}

    async def sampler(self, request: web.Request) -> Json:
        target = self._service.samplers.find(name := request.match_info["sampler"])
        return {"sampler_id": name, "base_model": self._service.base.name, "model_path": target.path}

    async def sample(self, request: web.Request) -> Json:
        body = await _read(request, schemas.Sample)
        self._service.touch(body.sampling_session_id.partition(":")[0])
        name = self._service.samplers.submit(body)
        return {"request_id": name, "sample_sequence_ids": [f"{name}:{n}" for n in range(body.num_samples)]}

    async def poll(self, request: web.Request) -> Json | web.Response:
        try:
            body = await _read(request, schemas.Poll)
            value = await self._service.futures.fetch(body.request_id, POLL_SECONDS)
        except Missing as error:
            return {"error": str(error), "category": "server"}
        if value is None:
            return web.json_response({"queue_state": "active"}, status=408)
        if isinstance(value, bytes):
            return web.Response(body=value, content_type="application/x-protobuf")
        return value

    async def weights_info(self, request: web.Request) -> Json:
        saved = self._service.store.read((await _read(request, schemas.OfPath)).tinker_path)
        return responses.weights_info(self._service.base, saved)

    async def training_run(self, request: web.Request) -> Json:
        return await asyncio.to_thread(responses.training_run, self._service, request.match_info["model"])

    async def checkpoints(self, request: web.Request) -> Json:
        saved = await asyncio.to_thread(self._service.store.list, request.match_info.get("model"))
        page = msgspec.convert(dict(request.query), schemas.Page, strict=False)
        limit = len(saved) if page.limit is None else page.limit
        cursor = {"offset": page.offset, "limit": limit, "total_count": len(saved)}
        return {"checkpoints": [*map(responses.checkpoint, saved[page.offset :][:limit])], "cursor": cursor}

    async def delete(self, request: web.Request) -> Json:
        path = "tinker://{model}/{kind}/{name}".format_map(request.match_info)
        await asyncio.to_thread(self._service.store.delete, path)
        return {}


async def _guard(key: str | None, request: web.Request, handler: Handler) -> web.StreamResponse:
    given = request.headers.get("X-API-Key", "").encode(errors="replace")
    if key and not hmac.compare_digest(given, key.encode()):
        return _refusal(401, "the API key is wrong; set TINKER_API_KEY to the server's ASYNCRL_API_KEY")
    if "Origin" in request.headers:  # any web page can make a browser send requests to localhost
        return _refusal(403, "requests from web pages are refused")
    try:
        answer = await handler(request)
    except (ConfigError, msgspec.DecodeError) as error:
        return _refusal(400, error)
    except Missing as error:
        return _refusal(404, error)
    except Busy as error:
        return _refusal(429, error)
    except web.RequestPayloadError as error:
        return _refusal(400, f"the body cannot be read: {one_line(error)}")
    except web.HTTPRequestEntityTooLarge:
        return _refusal(413, f"a request may have at most {MAX_BODY >> 20} MiB; send less at a time")
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed):
        route = f"{request.method} {request.path}"
        return _refusal(404, f"asyncrl does not serve {route}; docs/tinker.md lists what it does")
    except Exception as error:
        logging.getLogger(__name__).exception("%s failed", request.path)
        return _refusal(424, one_line(error))
    return answer if isinstance(answer, web.Response) else web.json_response(answer)


async def _save_external(_model: TrainingClient, _body: schemas.Save) -> Value:
    advice = "save_weights_for_sampler writes a PEFT adapter to the server's folder"
    raise ConfigError(f"save_weights_external is not supported; {advice}")


async def _read(request: web.Request, kind: type[T]) -> T:
    return _decode(await request.read(), kind)


def _decode(body: bytes, kind: type[T]) -> T:
    check_depth(body, "the request")
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.DecodeError as error:
        raise ConfigError(f"the request is malformed: {error}") from None


def _always(answer: Json) -> Handler:
    async def handle(_: web.Request) -> Json:
        return answer

    return handle


def _refusal(status: int, cause: object) -> web.Response:
    return web.json_response({"detail": str(cause)}, status=status)
