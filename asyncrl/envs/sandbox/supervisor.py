"""A script that runs one program under limits. It reads a request from stdin, and answers on stdout.

In bubblewrap it is process 1: the program cannot signal it, and all that the program started ends with it.
It keeps the time itself, so a busy caller takes none from the program. It runs for every test case, so it
imports only what loads quickly.
"""
# ruff: noqa: PTH108, PTH123

import ctypes
import errno
import marshal
import os
import resource
import select
import sys
import time

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

# With -S, since the .pth files of installed packages can take longer than the program. This restores exit().
_RUN = "import site; site.setquit(); exec(compile(open(__file__:='main.py', 'rb').read(), __file__, 'exec'))"
_MB = 1 << 20
_MAX_FILES = 10_000  # empty files take memory, but do not count toward the size of a tmpfs
_SIGINT, _SIGKILL = 2, 9
_REFUSED_CALLS = (
    "unshare setns clone3 mount fsopen "  # a user namespace could mount a tmpfs of any size
    "memfd_create memfd_secret shmget msgget semget mq_open io_uring_setup bpf "  # memory outside RLIMIT_AS
    "ptrace process_vm_readv process_vm_writev pidfd_getfd perf_event_open "  # the memory of the tests
    "add_key keyctl request_key syslog"  # the caller's keyring and the kernel's log
)
_ALLOW, _ERRNO, _NOT_EQUAL, _MASKED_EQUAL = 0x7FFF0000, 0x50000, 1, 7  # from seccomp.h
_CLONE_NEWUSER, _AF_VSOCK = 0x10000000, 40


def main() -> None:
    os.closerange(3, 1 << 16)  # bwrap leaves its own pipes open
    request = marshal.loads(sys.stdin.buffer.read())
    if "processes" in request:  # only in bubblewrap
        for user in sys.argv[1:]:
            _become(int(user))
        _limit_processes(request["processes"])
        _filter_system_calls()
        ctypes.CDLL(None).signal(_SIGINT, None)  # process 1 only gets the signals that it handles
    pid, outputs = _start(request)
    try:
        status, limit = _watch(pid, outputs, request)
    finally:
        _kill(pid)
    stdout, stderr = (bytes(output[: request["output_mb"] * _MB]) for output in outputs.values())
    marshal.dump((stdout, stderr, status, limit), sys.stdout.buffer)


def _become(user: int) -> None:
    os.setgroups([])
    os.setresgid(user, user, user)
    os.setresuid(user, user, user)


def _limit_processes(count: int) -> None:
    """Linux exempts the machine's root from this limit under any user id, so see that it holds."""
    resource.setrlimit(resource.RLIMIT_NPROC, (1, count + 1))
    try:
        pid = os.fork()
    except BlockingIOError:
        resource.setrlimit(resource.RLIMIT_NPROC, (count + 1, count + 1))  # one is this process
        return
    sys.exit("the limit on processes does not hold, as for root with no other user to become" if pid else 0)


def _filter_system_calls() -> None:
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(_ALLOW))

    def refuse(name: str, *first_argument: int) -> None:
        # A scmp_arg_cmp is the argument's index and an operator in 32 bits each, and then two operands.
        test = first_argument and (ctypes.c_uint64 * 3)(first_argument[0] << 32, *first_argument[1:])
        call = seccomp.seccomp_syscall_resolve_name(name.encode())
        if seccomp.seccomp_rule_add_array(rules, _ERRNO | errno.ENOSYS, call, bool(test), test or None):
            sys.exit(f"libseccomp cannot filter {name}")

    for name in _REFUSED_CALLS.split():
        refuse(name)
    refuse("clone", _MASKED_EQUAL, _CLONE_NEWUSER, _CLONE_NEWUSER)
    refuse("socket", _MASKED_EQUAL, 0xFFFFFFFF, _AF_VSOCK)  # a network namespace does not confine it
    refuse("prlimit64", _NOT_EQUAL, 0)  # on another process, such as this one
    if seccomp.seccomp_load(rules):
        sys.exit("the kernel refused the seccomp filter")


def _start(request: dict[str, "Any"]) -> tuple[int, dict[int, bytearray]]:
    """Returns the program's process id, and an empty buffer for each of the pipes that it writes to."""
    for name in ("main.py", "stdin"):
        with open(name, "wb") as file:
            file.write(request[name])
    stdin = os.open("stdin", os.O_RDONLY)  # a file, since programs ask for its size to read it at once
    os.unlink("stdin")
    stdout, stderr, failure = os.pipe(), os.pipe(), os.pipe()
    if not (pid := os.fork()):
        try:
            os.setsid()
            for number, file_number in enumerate((stdin, stdout[1], stderr[1])):
                os.dup2(file_number, number)
            limits = {
                "AS": request["memory_mb"] * _MB,
                "FSIZE": request["disk_mb"] * _MB,
                "NOFILE": 256,
                "CORE": 0,
            }
            for name, value in limits.items():
                resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (value, value))
            os.execv(sys.executable, [sys.executable, "-S", "-c", _RUN])
        except BaseException as error:
            os.write(failure[1], repr(error).encode())
        os._exit(1)
    for pipe in (stdout, stderr, failure):
        os.close(pipe[1])
    if cause := os.read(failure[0], 1000):  # exec closes this pipe
        sys.exit(f"cannot start the program: {cause.decode()}")
    return pid, {stdout[0]: bytearray(), stderr[0]: bytearray()}


def _watch(pid: int, outputs: dict[int, bytearray], request: dict[str, "Any"]) -> tuple[int, str | None]:
    """Collects output until the program ends. Returns its exit code, and the limit that stopped it."""
    deadline, status = time.monotonic() + request["seconds"], None
    events = select.poll()
    events.register(sys.stdout, 0)  # reports only that the caller has closed it, or died
    for pipe in outputs:
        events.register(pipe, select.POLLIN)
    while True:
        if status is None and (ended := os.waitpid(-1, os.WNOHANG))[0] == pid:  # orphans are reaped too
            status = os.waitstatus_to_exitcode(ended[1])
        ready = events.poll(3 if status is None else 0)
        if status is not None and not ready:
            return status, None
        for pipe, _ in ready:
            if pipe not in outputs:
                sys.exit("cancelled")
            if data := os.read(pipe, 1 << 16):
                outputs[pipe] += data
            else:
                events.unregister(pipe)
        if sum(map(len, outputs.values())) > request["output_mb"] * _MB:
            return -_SIGKILL, "output"
        if "processes" in request and (disk := os.statvfs("/tmp")).f_files - disk.f_ffree > _MAX_FILES:
            return -_SIGKILL, "disk"
        if status is None and time.monotonic() > deadline:
            return -_SIGKILL, "time"


def _kill(pid: int) -> None:
    try:
        os.killpg(pid, _SIGKILL)
    except ProcessLookupError:
        return


if __name__ == "__main__":
    main()
