"""A run, or several side by side, as one page that needs nothing else."""

from asyncrl.report.page import write_report
from asyncrl.report.timeline import timeline_svg

__all__ = ["timeline_svg", "write_report"]
