"""A run with a fake engine and trainer, on GPUs that are only Ray's bookkeeping."""

import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from unittest import mock

from asyncrl.models.hub import ModelShape
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines import preflight
from asyncrl.pipelines.cluster import nodes, ray_cluster
from asyncrl.pipelines.cluster.placement import Hardware
from asyncrl.testing.fakes import ScriptedEngine
from tests.helpers.runs import pipeline


@contextmanager
def fake_gpus():
    with (
        mock.patch.object(preflight, "check_model", lambda graph: ModelShape(2, 64, 128, 32, 320, 10**5)),
        mock.patch.object(ray_cluster, "survey", lambda: Hardware(1, nodes.count_gpus(), 80 << 30)),
    ):
        yield


class Watched:
    """Runs until it is told to end, while `script` changes the cluster from another thread."""

    def __init__(self, out):
        self.out, self.warnings, self._ended = out, [], threading.Event()

    def run(self, script, generator, learner, **options):
        """With a fake engine and trainer."""
        engines = {"engine": partial(ScriptedEngine, seconds=lambda _: 0.1)} | generator
        graph_of = partial(pipeline, generator=engines, learner=learner, step_seconds=0.1, retries=0)
        with fake_gpus():
            return self.run_graph(script, graph_of, max_restarts=0, **options)

    def run_graph(self, script, graph_of_rows, prompts=None, **options):
        outcome = Future()

        def follow():
            try:
                outcome.set_result(script())
            except BaseException as error:
                outcome.set_exception(error)
            self._ended.wait()  # a node ends with the thread that started it

        def rows():
            number = 0
            while not outcome.done():
                yield prompts[number % len(prompts)] if prompts else {"prompt": f"row {number}"}
                number += 1

        threading.Thread(target=follow, daemon=True).start()
        try:
            with mock.patch.object(Progress, "warn", self.warnings.append):
                result = graph_of_rows(rows()).run(out=self.out, quiet=True, **options)
        finally:
            self._ended.set()
        outcome.result()
        return result

    def until(self, condition, seconds=400):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.warnings
            assert not self._ended.wait(0.1)

    def until_engines(self, count):
        """Waits for a new step at whose end the run had this many."""
        seen = len(self._lines())
        self.until(
            lambda: any(f'"generators":{count},' in line.replace(" ", "") for line in self._lines()[seen:])
        )

    def _lines(self):
        path = self.out / "metrics.jsonl"
        return path.read_text().splitlines() if path.exists() else []
