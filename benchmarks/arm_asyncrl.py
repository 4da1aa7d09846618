"""asyncrl's whole pipeline, asynchronous or synchronous."""

import json
import tempfile
import time
from typing import Any

from workload import BLOCK, Workload, curve, speed

from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.pipelines import Pipeline


def run(work: Workload, steps: int, settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` has keywords for the "generator", "buffer" and "learner". All else is at its default.

    Steps in which the pipeline fills or drains are not measured.
    """
    is_synchronous = settings.get("buffer", {}).get("max_staleness") == 0
    first, drain = (1, 0) if is_synchronous else (work.warm_up, BLOCK)
    rows, graph = work.rows(first + steps + drain), Pipeline()
    generator = graph.add(Generator(work.model, work.env(), **settings.get("generator", {})))
    batch = work.groups_per_step, work.group_size, work.sampling
    buffer = graph.add(Buffer(rows, *batch, shuffle=False, **settings.get("buffer", {})))
    learner = graph.add(Learner(work.model, lr=work.lr, checkpoint_every=0, **settings.get("learner", {})))
    graph.chain(buffer.leases, generator, buffer, learner, graph.add(Broadcaster()), generator.weights)
    with tempfile.TemporaryDirectory() as out:
        began = time.time()
        result = graph.run(out=out, max_restarts=0)
        # This log is made when the actors are ready, and left empty.
        ready = (result.out / "evals.jsonl").stat().st_mtime
        placement = json.loads((result.out / "run.json").read_text())["settings"]["placement"]
    lines = result.metrics
    measured = lines[first : first + steps]
    reasons = {reason for line in measured for reason in line["wait_seconds"]}
    return speed(measured, 1 if is_synchronous else BLOCK) | {
        "startup_seconds": ready - began,
        "lag_max": max(line["lag_max"] for line in lines),
        "wait_seconds": {
            r: sum(line["wait_seconds"].get(r, 0) for line in measured) / steps for r in reasons
        },
        "learner_peak_gib": (lines[-1]["learner_peak_bytes"] or 0) / 2**30,
        "placement": placement,
        "curve": curve(lines),
    }
