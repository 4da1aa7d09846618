"""A real server in a thread, with the real engine and trainer but no Ray, for the real SDK to call."""

import asyncio
import json
import os
import threading
import urllib.error
import urllib.request
from concurrent.futures import Future
from contextlib import contextmanager

import numpy as np
import peft  # noqa: F401 (two threads that import it and transformers at once spoil each other)
import pytest
import torch.distributed as dist

from asyncrl.models.hub import read_shape
from asyncrl.pipelines.cli.serve import ServeFlags, listen, running
from asyncrl.pipelines.cluster.host import Host
from asyncrl.pipelines.cluster.placement import Hardware
from asyncrl.testing.local_host import LocalActor

os.environ["TINKER_TELEMETRY"] = "0"
tinker = pytest.importorskip("tinker")

PROMPT, TEXT = list(range(10, 20)), list(range(30, 50))
HEALTHY = 200, {"status": "ok"}


class Server(Host):
    def __init__(self, flags, key):
        self.flags, self.key, self.model = flags, key, flags.model
        self.actors, self.warnings, self.clients = [], [], []
        self.listener = listen(flags.host, 0, key)
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"

    def spawn(self, spec):
        self.actors.append(actor := LocalActor(spec.kind(*spec.arguments)))
        return actor

    def kill(self, actor):
        actor.die()
        if actor in self.actors:
            self.actors.remove(actor)
            if hasattr(actor, "_trainer") and dist.is_initialized():
                dist.destroy_process_group()  # it would end with a real process

    def actor(self, kind):
        return next(each for each in self.actors if isinstance(each.actor, kind))

    def do(self, function, *arguments):
        """On the server's loop."""

        async def call():
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(call(), self.loop).result()

    def client(self):
        self.clients.append(tinker.ServiceClient(base_url=self.url, api_key=self.key or "tml-test"))
        return self.clients[-1]

    def trainer(self, **lora):
        return self.client().create_lora_training_client(self.model, **{"rank": 4, "seed": 0} | lora).result()

    def close_clients(self):
        while self.clients:
            self.clients.pop().close("success").result()

    async def main(self, ready):
        self.loop, self.stop = asyncio.get_running_loop(), asyncio.Event()
        placement = self.flags.place(read_shape(self.model, {}), Hardware(cores=2))
        try:
            async with running(
                self.flags, placement, self, self.listener, self.key, self.warnings.append
            ) as self.service:
                ready.set_result(None)
                await self.stop.wait()
        except Exception as error:
            ready.set_exception(error)


@contextmanager
def serving(model, out, key=None, **flags):
    server, ready = Server(ServeFlags(model=model, out=str(out), dtype="float32", **flags), key), Future()
    thread = threading.Thread(target=asyncio.run, args=(server.main(ready),))
    thread.start()
    ready.result()
    try:
        yield server
    finally:
        server.close_clients()
        server.loop.call_soon_threadsafe(server.stop.set)
        thread.join()


def post(server, route, body, **headers):
    """Gives the status and the answer."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    try:
        answer = urllib.request.urlopen(urllib.request.Request(f"{server.url}/api/v1/{route}", data, headers))
    except urllib.error.HTTPError as error:
        answer = error
    with answer:
        content = answer.read()
        return answer.status, json.loads(content) if "json" in answer.headers["Content-Type"] else content


def health(url):
    """Gives the status and the answer."""
    try:
        answer = urllib.request.urlopen(f"{url}/api/v1/healthz")
    except urllib.error.HTTPError as error:
        answer = error
    with answer:
        return answer.status, json.load(answer)


def datum(tokens, targets=None, **inputs):
    """By default each token's target is the next, and has weight 1."""
    tokens, targets = (tokens[:-1], tokens[1:]) if targets is None else (tokens, targets)
    inputs = {
        name: np.asarray(each, np.float32)
        for name, each in (inputs or {"weights": [1] * len(tokens)}).items()
    }
    return tinker.Datum(
        tinker.ModelInput.from_ints(list(tokens)), {"target_tokens": np.asarray(targets), **inputs}
    )


def logprobs(trainer, tokens):
    return (
        trainer.forward([datum(tokens)], "cross_entropy").result().loss_fn_outputs[0]["logprobs"].to_numpy()
    )


def scores(sampler, tokens):
    first, *rest = sampler.compute_logprobs(tinker.ModelInput.from_ints(list(tokens))).result()
    assert first is None
    return np.array(rest)


def sample(sampler, prompt=PROMPT, count=1, **parameters):
    parameters = tinker.SamplingParams(**{"max_tokens": 8} | parameters)
    return sampler.sample(tinker.ModelInput.from_ints(prompt), count, parameters).result().sequences


def step(trainer, data, loss="cross_entropy", lr=1e-2):
    passed, stepped = (
        trainer.forward_backward(data, loss),
        trainer.optim_step(tinker.AdamParams(learning_rate=lr)),
    )
    stepped.result()
    return passed.result()


def snapshot(trainer, **options):
    return trainer.save_weights_and_get_sampling_client(**options).result()


def close(first, second, tolerance=1e-4):
    np.testing.assert_allclose(first, second, atol=tolerance, rtol=0)
