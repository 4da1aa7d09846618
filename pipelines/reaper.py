"""A script that outlives the driver, to end whatever an embedded Ray leaves behind.

When the driver is killed, Ray's servers die with it, but its agents spend a minute trying to report that.
This notes the descendants of the driver's raylet, and kills those that are left once its own input closes.
"""

import select
import sys
from contextlib import suppress

import psutil


def main(driver: psutil.Process) -> None:
    family: set[psutil.Process] = set()
    while not select.select([sys.stdin], [], [], 0.5)[0]:
        with suppress(psutil.Error):
            for raylet in (child for child in driver.children() if child.name() == "raylet"):
                family = {*raylet.children(recursive=True), *filter(psutil.Process.is_running, family)}
    for process in family:
        with suppress(psutil.Error):
            process.kill()  # psutil sees to it that the id is still that process's


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess):
        main(psutil.Process(int(sys.argv[1])))
