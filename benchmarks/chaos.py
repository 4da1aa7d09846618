"""Kills, freezes and signals the processes of its own runs and fills their disk, at random.

Each run must finish with every row settled once and no process left. The last line is JSON.
A driver that a fault has ended is started again. The disk is a tmpfs in a mount namespace, which needs Linux.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from chaos_run import FREEZE_TIMEOUT

from asyncrl.storage.audit import check_run

FAULTS_A_RUN, SECONDS_A_RUN = 10, 1800
ACTORS = ("GeneratorActor", "StageActor", "BufferActor", "LearnerActor", "BroadcasterActor", "engine-child")
KILLS = [("kill", victim) for victim in (*ACTORS, "driver")]
OTHERS = [("freeze", victim) for victim in ACTORS]
OTHERS += [("SIGTERM", "all"), ("fill", "disk")] * 2 + [("SIGUSR1", "all"), ("suspend", "all")]

Fault = tuple[str, str]


class Run:
    def __init__(self, seed: int, folder: Path, model: str | None) -> None:
        self.rows = 60 if model else 240
        self._rng, self._log, self._disk = random.Random(seed), folder / "log", folder / "disk"
        self._out = self._disk / "run"
        script = Path(__file__).with_name("chaos_run.py")
        self._command = [sys.executable, script, self._out, str(seed), str(self.rows), *filter(None, [model])]
        self._descendants: set[psutil.Process] = set()
        self._deadline = time.monotonic() + SECONDS_A_RUN
        self._start()

    def survive(self, faults: list[Fault]) -> list[Fault]:
        """Returns the faults that happened before the run ended."""
        done = []
        self._wait(self._rng.uniform(4, 12))
        for fault in faults:
            if self._rng.random() < 0.7:  # the others may fall in a start-up, or in the last fault's repair
                self._wait_for_a_step()
            while self._driver.poll() is None and not (victims := self._find(fault[1])):
                self._wait(0.2)
            if self._driver.poll() is not None:
                break
            self._cause(fault, victims)
            done.append(fault)
            self._wait(self._rng.uniform(0.2, 2))
        self._wait(SECONDS_A_RUN)
        self._expect(self._driver.returncode == 0, "the run failed")
        self._audit()
        left = psutil.wait_procs(self._descendants, timeout=15)[1]
        self._expect(
            all(each.status() == psutil.STATUS_ZOMBIE for each in left), f"processes were left: {left}"
        )
        return done

    def end(self) -> None:
        _send(signal.SIGKILL, [self._driver])

    def _start(self) -> None:
        with self._log.open("a") as log:
            self._log_start = log.tell()
            self._driver = psutil.Popen(self._command, stdout=log, stderr=subprocess.STDOUT)

    def _output(self) -> str:
        return self._log.read_bytes()[self._log_start :].decode(errors="replace")

    def _wait(self, seconds: float) -> None:
        """Or until the driver ends."""
        end = time.monotonic() + seconds
        while self._driver.poll() is None and time.monotonic() < end:
            self._expect(time.monotonic() < self._deadline, "the run hangs")
            with suppress(psutil.NoSuchProcess):
                self._descendants.update(self._driver.children(recursive=True))
            time.sleep(0.2)

    def _wait_for_a_step(self) -> None:
        steps = self._output().count("\nstep ")
        while self._driver.poll() is None and self._output().count("\nstep ") == steps:
            self._wait(0.2)

    def _find(self, victim: str) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            children = self._driver.children(recursive=True)
            titles = {each: "".join(each.cmdline()[:1]) for each in children}
            if victim in ACTORS:
                found = [each for each in children if victim in titles[each]]
                return found and [self._rng.choice(found)]
            if any("Actor" in title for title in titles.values()):
                return [self._driver, *(children if victim == "all" else ())]
        return []

    def _cause(self, fault: Fault, victims: list[psutil.Process]) -> None:
        with self._log.open("a") as log:
            print("FAULT:", *fault, file=log)
        match fault:
            case "kill", victim:
                _send(signal.SIGKILL, victims)
                if victim == "driver":
                    self._driver.wait()
                    self._start()
            case "freeze", _:
                _send(signal.SIGSTOP, victims)
            case "suspend", _:
                _send(signal.SIGSTOP, victims)
                time.sleep(FREEZE_TIMEOUT + 1)
                _send(signal.SIGCONT, victims)
            case "SIGUSR1", _:
                _send(signal.SIGUSR1, victims)
            case "SIGTERM", _:
                self._terminate(victims)
            case "fill", _:
                self._fill_disk()

    def _terminate(self, victims: list[psutil.Process]) -> None:
        _send(signal.SIGTERM, victims)
        self._wait(120)
        self._expect(self._driver.poll() is not None, "the run ignores SIGTERM")
        last_attempt = self._output().rpartition("ready after")[2]
        if "\nstep " in last_attempt and "warning" not in last_attempt.replace("warning: saving", ""):
            steps = len((self._out / "metrics.jsonl").read_bytes().splitlines())
            finished_first = self._driver.returncode == 0
            saved = (self._out / f"checkpoints/step-{steps:06}").exists()
            self._expect(saved or finished_first or "could not save" in last_attempt, "the run did not save")
        self._start()

    def _fill_disk(self) -> None:
        with suppress(OSError), (filler := self._disk / "filler").open("wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))
        self._wait(30)
        filler.unlink()
        if self._driver.poll():
            error = self._output().strip().splitlines()[-1]
            self._expect("the disk is full" in error, "the run does not say that the disk is full")
            self._expect(not list(self._out.rglob("*draft")), "a draft was left")
            self._start()

    def _audit(self) -> None:
        check_run(self._out)
        logs = ((self._out / f"{log}.jsonl").read_text().splitlines() for log in ("metrics", "groups"))
        metrics, groups = ([*map(json.loads, lines)] for lines in logs)
        assert [line["step"] for line in metrics] == list(range(1, len(metrics) + 1))
        assert sorted(line["row"] for line in groups) == list(range(self.rows)), (
            "a row is missing or repeated"
        )
        assert {line["outcome"] for line in groups} <= {"trained", "filtered", "stale"}
        for line in (line for line in groups if line["outcome"] == "trained"):
            lags = [line["step"] - 1 - version for t in line["trajectories"] for version, _ in t["versions"]]
            assert min(lags) >= 0 and max(lags) <= metrics[line["step"] - 1]["max_staleness"]

    def _expect(self, condition: bool, fault: str) -> None:
        assert condition, f"{fault}:\n{self._log.read_text(errors='replace')}"


def _send(number: int, processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def one_run(seed: int, faults: list[Fault], model: str | None) -> list[Fault]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (disk := folder / "disk").mkdir()
        if ("fill", "disk") in faults:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "tmpfs", disk], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
        stack.callback((run := Run(seed, folder, model)).end)
        return run.survive(faults)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=270)
    parser.add_argument("--kills", type=int, help="this many kills, and no other fault")
    parser.add_argument("--model", help="a real one, which trains with LoRA")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if not (flags.kills or flags.in_namespace):
        unshare = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid())]
        os.execvp("unshare", [*unshare, sys.executable, *sys.argv, "--in-namespace"])
    kinds = KILLS if flags.kills else KILLS + OTHERS
    kinds = [kind for kind in kinds if not (flags.model and kind[1] == "engine-child")]
    total, runs = flags.kills or flags.faults, 0
    done: list[Fault] = []
    while len(done) < total:
        seed = flags.seed + runs
        faults = one_run(
            seed,
            random.Random(seed).sample(kinds, min(len(kinds), FAULTS_A_RUN, total - len(done))),
            flags.model,
        )
        print(f"seed {seed} survived:", ", ".join(map(" ".join, faults)), flush=True)
        done, runs = done + faults, runs + 1
    actions = Counter(action for action, _ in done)
    print(json.dumps({"runs": runs, "faults": len(done), "kills": actions.pop("kill", 0), **actions}))


if __name__ == "__main__":
    main()
