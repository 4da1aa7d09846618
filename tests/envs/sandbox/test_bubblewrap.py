"""Each program is bounded, so a limit that does not hold fails its test and harms nothing."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
import uuid

import psutil
import pytest

from asyncrl import ConfigError, Reward
from asyncrl.envs.sandbox import Bubblewrap, CodeReward, Execution, NoSandbox, python_tool
from asyncrl.envs.sandbox.protocol import SandboxError
from tests.helpers.processes import gone

SMALL = Bubblewrap(memory_mb=64, disk_mb=1, output_mb=1, processes=3)
both = pytest.mark.parametrize(
    "sandbox", [SMALL, NoSandbox(memory_mb=64, output_mb=1)], ids=["bwrap", "none"]
)

ATTEMPT = """
import os
def attempt(function, *arguments):
    try:
        function(*arguments)
        print("done")
    except OSError:
        print("refused")
"""


def sleeper(name, *, detached):
    """A program whose child sleeps, with `name` in its command line."""
    command = f"[sys.executable, '-Sc', 'import time; time.sleep(20)', {name!r}]"
    return f"import subprocess, sys; child = subprocess.Popen({command}, start_new_session={detached})\n"


def named(name):
    return [each for each in psutil.process_iter(["cmdline"]) if name in (each.info["cmdline"] or ())]


async def running(name):
    """Waits for the process of this name, and returns it with its ancestors below this process."""
    async with asyncio.timeout(30):
        while not (found := named(name)):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    family = [found[0], *found[0].parents()]
    return family[: family.index(psutil.Process())]


@both
async def test_a_program_gets_its_input_and_its_streams_and_exit_code_come_back(sandbox):
    code = (
        "import os, sys; os.write(1, os.read(0, os.fstat(0).st_size) + b'\\xff'); os.write(2, b'no'); exit(3)"
    )
    assert await sandbox.run(code, "é" * 100_000) == Execution("é" * 100_000 + "\ufffd", "no", 3)


async def test_installed_packages_threads_and_multiprocessing_work():
    code = "import msgspec, multiprocessing\nwith multiprocessing.Pool(2) as pool: print(pool.map(abs, [-1]))"
    assert await Bubblewrap().run(code) == Execution("[1]\n")


async def test_there_is_no_network():
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"{ATTEMPT}import socket; attempt(socket.create_connection, {server.getsockname()})"
        assert (await NoSandbox().run(code)).stdout == "done\n"
        assert (await SMALL.run(code)).stdout == "refused\n"


async def test_the_callers_files_variables_and_descriptors_are_out_of_reach(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_SECRET", "1")
    (tmp_path / "rows.jsonl").touch()
    paths = [str(tmp_path / "rows.jsonl"), __file__, "/proc"]
    code = f"import os; print([*filter(os.path.exists, {paths} + [*range(3, 200)])], os.getenv('MY_SECRET'))"
    assert (await SMALL.run(code)).stdout == "[] None\n"


async def test_only_tmp_is_writable_and_it_starts_empty():
    code = """
import os
for folder in "/", "/dev", os.path.dirname(os.__file__), "/tmp":
    print(os.statvfs(folder).f_flag & os.ST_RDONLY, end=" ")
print(os.path.exists("kept"))
open("kept", "w")
"""
    assert [await SMALL.run(code) for _ in range(2)] == [Execution("1 1 1 0 False\n")] * 2


@both
async def test_time_memory_and_output_are_limited(sandbox):
    assert (await sandbox.run("import time; time.sleep(10)", "", 0.1)).limit == "time"
    assert (await sandbox.run("bytearray(100 << 20)")).stderr.endswith("MemoryError\n")
    flood = await sandbox.run("print('x' * (3 << 20))")
    assert (flood.limit, len(flood.stdout)) == ("output", 1 << 20)


async def test_the_disk_is_limited_in_bytes_and_in_files():
    filled = await SMALL.run("for n in range(4): open(f'/dev/shm/{n}', 'wb').write(bytes(1 << 19))")
    assert "No space left" in filled.stderr
    many = await SMALL.run("import os, time\nfor n in range(10_100): os.mkdir(str(n))\ntime.sleep(5)")
    assert many.limit == "disk"


async def test_processes_are_limited_for_each_program_even_under_root():
    code = (
        f"{ATTEMPT}import time\nfor _ in range(4): attempt(lambda: os.fork() or time.sleep(5) or os._exit(0))"
    )
    for ran in await asyncio.gather(SMALL.run(code), SMALL.run(code)):
        assert ran.stdout.split() == ["done", "done", "refused", "refused"]


async def test_a_program_cannot_lift_its_limits_or_end_its_supervisor():
    code = f"""{ATTEMPT}
import ctypes, resource, signal
attempt(os.setuid, 1)
attempt(os.memfd_create, "unlimited")
attempt(resource.prlimit, 1, resource.RLIMIT_NOFILE, (0, 0))
libc = ctypes.CDLL(None)
print(libc.unshare(0x10000000), libc.shmget(0, 4096, 0o600), libc.ptrace(0, 0, 0, 0), flush=True)
if os.getppid() == 1:
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGKILL:
        attempt(os.kill, 1, number)
attempt(os.chmod, "/tmp", 0)
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
"""
    ran = await SMALL.run(code)
    assert ran.stdout.split()[:6] == ["refused"] * 3 + ["-1"] * 3
    assert "not allowed to raise" in ran.stderr


async def test_programs_wait_their_turn_and_lose_no_time_by_it():
    sandbox = Bubblewrap(concurrency=1)
    first = sandbox.run("import time; time.sleep(1.5); print(time.monotonic())")
    slow, quick = await asyncio.gather(first, sandbox.run("import time; print(time.monotonic())", "", 1.4))
    assert quick.limit is None
    assert float(quick.stdout) > float(slow.stdout)


@both
async def test_what_a_program_starts_ends_with_it(sandbox):
    name = uuid.uuid4().hex
    assert await sandbox.run(sleeper(name, detached=sandbox is SMALL)) == Execution("")
    assert all(gone(process.pid) for process in named(name))


@both
async def test_cancelling_leaves_no_process(sandbox):
    name = uuid.uuid4().hex
    call = asyncio.create_task(sandbox.run(sleeper(name, detached=sandbox is SMALL) + "child.wait()", "", 30))
    family = await running(name)
    call.cancel()
    await asyncio.wait([call])
    assert all(gone(process.pid) for process in family)


async def test_the_callers_death_leaves_no_process():
    name = uuid.uuid4().hex
    code = sleeper(name, detached=True) + "child.wait()"
    main = f"import asyncio, asyncrl.envs.sandbox as s; asyncio.run(s.Bubblewrap().run({code!r}, '', 30))"
    caller = await asyncio.create_subprocess_exec(sys.executable, "-c", main)
    try:
        family = await running(name)
    finally:
        caller.kill()
        await caller.wait()
    assert all(gone(process.pid) for process in family)


def test_the_callers_death_before_bwrap_starts_leaves_no_process(tmp_path):
    name = uuid.uuid4().hex
    late = f'#!/bin/sh\nkill -9 $PPID; /bin/sleep 0.2; exec {shutil.which("bwrap")} --unsetenv {name} "$@"'
    (tmp_path / "bwrap").write_text(late)
    (tmp_path / "bwrap").chmod(0o755)
    main = "import asyncrl.envs.sandbox as s; s.python_tool()"
    path = f"{tmp_path}:{os.environ['PATH']}"
    caller = subprocess.run([sys.executable, "-c", main], env=os.environ | {"PATH": path})
    assert caller.returncode == -signal.SIGKILL
    assert all(gone(process.pid) for process in named(str(tmp_path / "bwrap")))
    assert all(gone(process.pid) for process in named(name))


async def test_a_sandbox_that_is_killed_is_an_error():
    name = uuid.uuid4().hex
    call = asyncio.create_task(SMALL.run(sleeper(name, detached=True) + "child.wait()"))
    *_, supervisor, _bwrap = await running(name)
    supervisor.kill()
    with pytest.raises(SandboxError, match="ended with code"):
        await call


def test_without_a_working_sandbox_only_the_opt_out_is_accepted(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for make in (python_tool, CodeReward, lambda: Reward("code", trial=False)):
        with pytest.raises(ConfigError, match=r"bwrap is not on the PATH.*--reward unsandboxed-code"):
            make()
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no namespaces here' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(ConfigError, match="does not work: bwrap: no namespaces here"):
        python_tool()
    assert Reward("unsandboxed-code").name == "code"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Bubblewrap(processes=1), "processes must be"),
        (lambda: Bubblewrap(disk_mb=0), "disk_mb must be"),
        (lambda: NoSandbox(memory_mb=None), "cannot be None"),
        (lambda: python_tool(seconds=-1), "seconds must be"),
        (lambda: CodeReward(Bubblewrap), "must be an object with a run method"),
        (lambda: CodeReward(Bubblewrap(memory_mb=1)), "does not work"),
    ],
)
def test_a_bad_setting_is_refused_in_one_line(make, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        make()
    assert "\n" not in str(refusal.value)
