"""A run, or several side by side, as one page that needs nothing else."""

from asyncrl.report.page import write_report

__all__ = ["write_report"]
