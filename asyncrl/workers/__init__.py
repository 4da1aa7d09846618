"""Worker processes for the user's synchronous code."""

from asyncrl.workers.pool import StartError, Workers
from asyncrl.workers.process import WorkerError

__all__ = ["StartError", "WorkerError", "Workers"]
