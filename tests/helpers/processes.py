"""Finding the worker processes that a test started."""

import psutil


def workers():
    return [p for p in psutil.Process().children() if "asyncrl.utils.worker_process" in " ".join(p.cmdline())]


def gone(pid):
    try:
        alive = psutil.wait_procs([psutil.Process(pid)], timeout=5)[1]
        return all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    except psutil.NoSuchProcess:
        return True
