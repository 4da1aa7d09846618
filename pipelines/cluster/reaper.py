"""A script that outlives the driver, to end whatever an embedded Ray leaves behind.

When the driver is killed, Ray's servers die with it, but its agents spend a minute trying to report that.
Every process of that Ray inherits a mark in its environment. Once this script's input closes, it kills
those that still have it.
"""

import sys
from contextlib import suppress

import psutil

MARK = "ASYNCRL_EMBEDDED_RAY"


def sweep(mark: str) -> bool:
    """Returns whether any process was left."""
    found = False
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(MARK) == mark:
                found = True
                process.kill()
    return found


if __name__ == "__main__":
    sys.stdin.read()
    for _ in range(100):  # one may have started another meanwhile
        if not sweep(sys.argv[1]):
            break
