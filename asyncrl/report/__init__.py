"""A self-contained HTML report of one run, or of several side by side."""

from asyncrl.report.page import write_report
from asyncrl.report.timeline import timeline_svg

__all__ = ["timeline_svg", "write_report"]
