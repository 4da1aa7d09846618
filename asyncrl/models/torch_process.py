"""Runs a check that needs torch, without importing torch into the driver, where it would stay in memory."""

from collections.abc import Callable
from typing import TypeVar

from asyncrl.errors import ConfigError
from asyncrl.utils.event_loop import run_to_end
from asyncrl.utils.process_pool import ProcessPool
from asyncrl.utils.worker_process import WorkerError

T = TypeVar("T")
_SECONDS = 3600


def call_in_subprocess(check: Callable[[], T], fault: str) -> T:
    """`fault` starts the message for any error but a ConfigError."""

    def attempt() -> T | ConfigError:
        try:
            return check()
        except ConfigError as error:
            return error

    async def call() -> T | ConfigError:
        worker = ProcessPool(attempt, 1)
        try:
            return await worker.call(seconds=_SECONDS)  # type: ignore[no-any-return]
        except WorkerError as error:
            raise ConfigError(f"{fault}: {error.last_line}") from error
        finally:
            await worker.close()

    if isinstance(result := run_to_end(call()), ConfigError):
        raise result
    return result
