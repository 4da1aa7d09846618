"""What the tests on a real Ray share."""

import psutil

from tests.helpers.runs import audit, pipeline
from tests.helpers.tiny_models import GPU


def processes(title, parent=None):
    found = []
    for process in psutil.Process(parent).children(recursive=True):
        try:
            if title in "".join(process.cmdline()[:1]) and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
        except psutil.NoSuchProcess:
            continue
    return found


def assert_no_actor_is_left():
    _, alive = psutil.wait_procs(processes("Actor") + processes("VLLM::"), timeout=30)
    assert not alive


def real(tiny, architecture="llama", stages=(), **settings):
    """Large updates in fp32, so that a fault in the weights' way would show in the logprob gap."""
    learner = {"lr": 1e-2, "warmup_steps": 0, "dtype": "auto" if GPU else "float32"} | settings.pop(
        "learner", {}
    )
    return pipeline(40, *stages, model=tiny(architecture), learner=learner, **settings)


def assert_parity(result):
    audit(result.out)
    assert len(result.metrics) == 4
    assert all(line["grad_norm"] > 0 for line in result.metrics)
    assert max(line["logprob_gap_max"] for line in result.metrics) < (0.3 if GPU else 1e-4)
