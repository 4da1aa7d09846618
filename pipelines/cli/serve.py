"""`asyncrl serve`: its flags, and starting and stopping the server."""

import asyncio
import ipaddress
import os
import socket
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from asyncrl.actors import Generator, Learner
from asyncrl.actors.base import describe_path
from asyncrl.config.job import Job
from asyncrl.config.lora import Lora
from asyncrl.errors import ConfigError, require, require_count
from asyncrl.models.hub import ModelShape, fingerprint_model, read_shape
from asyncrl.pipelines.cluster.engine_choice import require_installed
from asyncrl.pipelines.cluster.host import Host
from asyncrl.pipelines.cluster.placement import TURNS, Hardware, Placement, place
from asyncrl.pipelines.cluster.split import with_parallel
from asyncrl.pipelines.flag_parser import Parser, flags_of
from asyncrl.pipelines.flags import Flags
from asyncrl.storage.run_folder import RunFolder
from asyncrl.utils.event_loop import run_to_end
from asyncrl.utils.schema import COUNT, POSITIVE, Setting, check_all, declared
from asyncrl.utils.signals import on_stop_signal

if TYPE_CHECKING:
    from asyncrl.tinker_api.service import Service

KEY = "ASYNCRL_API_KEY"  # not a flag, which other users of the machine could read
_SHARED = "engine generators learners tensor_parallel dtype take_turns address".split()
_FAULTS = "max_restarts restart_window freeze_timeout".split()
_Declared: Any = flags_of(Flags, only=_SHARED + _FAULTS)


class ServeFlags(_Declared, frozen=True, kw_only=True):  # type: ignore[misc,call-arg]
    model: Annotated[str, Setting("server", "the base model: a hub name or a folder")] = ""
    port: Annotated[int, Setting("server", "0 takes any that is free")] = 8000
    host: Annotated[str, Setting("server", f"any but loopback needs a key in {KEY}")] = "127.0.0.1"
    out: Annotated[str, Setting("server", "the folder for what clients save")] = "runs/tinker"
    max_lora_rank: Annotated[int, Setting("limits", "the highest that a client may ask for")] = 32
    max_models: Annotated[int, Setting("limits", "in training at once", COUNT)] = 4
    max_length: Annotated[int, Setting("limits", "tokens in a sequence, if the model has room")] = 8192
    session_timeout: Annotated[float, Setting("limits", "idle seconds that end a session", POSITIVE)] = 600

    def __post_init__(self) -> None:
        check_all(self)
        require(self.model, "--model is needed: the base model to serve")
        require(0 <= self.port < 1 << 16, f"--port must be from 0 to 65535, not {self.port}")
        require_count(2, max_length=self.max_length)
        self.nodes()

    def nodes(self) -> tuple[Generator, Learner]:
        options = with_parallel({}, self.tensor_parallel)
        lora, turns = Lora(self.max_lora_rank), TURNS[self.take_turns]
        generator = Generator(self.model, replicas=self.generators, engine=self.engine, options=options)
        return generator, Learner(self.model, self.learners, lora, dtype=self.dtype, take_turns=turns)

    def place(self, shape: ModelShape, hardware: Hardware) -> Placement:
        longest = min(self.max_length, shape.context or self.max_length)
        placement = place(*self.nodes(), 0, shape, hardware, longest, adapters=max(self.max_models, 4))
        require_installed(placement.engine)
        return placement


def main(argv: Sequence[str]) -> None:
    parser = Parser("asyncrl serve", "--model MODEL [flags]", "Serve a model to Tinker SDK scripts.")
    flags = ServeFlags(**parser.parse(argv, declared(ServeFlags)))
    require(find_spec("tinker"), "the server needs the Tinker SDK; install asyncrl[tinker]")
    from asyncrl.pipelines.cluster import ray_cluster  # Ray is slow to import
    from asyncrl.pipelines.cluster.actor_logs import actor_logs

    key = os.environ.get(KEY) or None
    with ExitStack() as held:
        listener = held.enter_context(listen(flags.host, flags.port, key))
        shape = read_shape(flags.model, {}, flags.nodes()[1].lora)
        held.enter_context(RunFolder(flags.out).locked())
        held.enter_context(ray_cluster.connect(flags.address))
        held.enter_context(actor_logs(RunFolder(flags.out)))
        placement = flags.place(shape, ray_cluster.survey())
        ranks = placement.ranks(flags.nodes()[1])
        print(f"starting {flags.model}: {placement.summary(ranks)}", flush=True)
        host = held.enter_context(ray_cluster.host(ranks * int(placement.learner_gpus), 60))
        run_to_end(_until_signalled(flags, placement, host, listener, key))


def listen(host: str, port: int, key: str | None) -> socket.socket:
    """Bound at once, so that a port in use is known before the model loads."""
    require(not key or key.startswith("tml-"), f"{KEY} must start with tml-, or the SDK will not send it")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        fault = f"other machines could reach {host}, so it needs a key: set {KEY} to tml- and a secret"
        require(key or ipaddress.ip_address(address[0]).is_loopback, fault)
        return socket.create_server(address, family=family, backlog=4096)
    except OSError as error:
        raise ConfigError(f"cannot listen on {host}, port {port}: {error}") from None


@asynccontextmanager
async def running(
    flags: ServeFlags,
    placement: Placement,
    host: Host,
    listener: socket.socket,
    key: str | None,
    warn: Callable[[str], None],
) -> AsyncIterator["Service"]:
    from aiohttp import web

    from asyncrl.pipelines.runtime.tinker_backend import TinkerBackend
    from asyncrl.tinker_api.base_model import BaseModelInfo
    from asyncrl.tinker_api.routes import application
    from asyncrl.tinker_api.service import Service
    from asyncrl.tinker_api.store import Store

    async with AsyncExitStack() as held:
        job = Job(**{name: getattr(flags, name) for name in _FAULTS})
        backend = TinkerBackend(*flags.nodes(), placement, host, job, warn)
        held.push_async_callback(backend.close)
        layers, (context, vocabulary) = await backend.start()
        print(describe_path("learner", backend.path.why_plain), flush=True)
        base = BaseModelInfo(
            name=flags.model,
            fingerprint=fingerprint_model(flags.model, {}),
            vocabulary=vocabulary,
            max_length=min(flags.max_length, context),
            max_rank=flags.max_lora_rank,
            layers=layers,
        )
        store = Store(Path(flags.out).resolve())
        service = Service(base, backend, store, flags.max_models, flags.session_timeout)
        runner = web.AppRunner(application(service, key), access_log=None, shutdown_timeout=1)
        await runner.setup()
        held.push_async_callback(runner.cleanup)
        held.push_async_callback(service.close)  # first, so that clients still get their last answers
        held.callback(asyncio.create_task(service.run()).cancel)
        await web.SockSite(runner, listener, backlog=4096).start()
        yield service


async def _until_signalled(
    flags: ServeFlags, placement: Placement, host: Host, listener: socket.socket, key: str | None
) -> None:
    """The first Ctrl-C or SIGTERM lets the accepted training calls end. A second ends the process."""
    address, port = listener.getsockname()[:2]
    url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
    stop = asyncio.Event()
    with ExitStack() as handlers:  # they stay until the server has shut down
        async with running(flags, placement, host, listener, key, _warn):
            handlers.enter_context(on_stop_signal(lambda _: stop.set()))
            export = f"export TINKER_BASE_URL={url} TINKER_API_KEY={f'${KEY}' if key else 'tml-local'}"
            print(f"ready; saving to {flags.out}. For a client:\n  {export}", flush=True)
            await stop.wait()


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr, flush=True)
