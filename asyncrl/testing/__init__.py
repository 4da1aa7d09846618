"""Property-test your own pipeline, with no model and no Ray."""

from asyncrl.storage.audit import Violation, check_history, check_run
from asyncrl.testing.runner import run_scripted
from asyncrl.testing.strategies import groups, leases, samplings, token_sequences, trajectories

__all__ = [
    "Violation",
    "check_history",
    "check_run",
    "groups",
    "leases",
    "run_scripted",
    "samplings",
    "token_sequences",
    "trajectories",
]
