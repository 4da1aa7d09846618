import sys
from collections.abc import Sequence

from asyncrl.pipelines.flag_parser import Parser
from asyncrl.storage.audit import Violation, check_run


def main(argv: Sequence[str]) -> None:
    about = "Check a run's staleness bound, and that each row was settled once. Exits 1 at a violation."
    parser = Parser("asyncrl audit", "RUN", about)
    parser.add_argument("run", metavar="RUN", help="the run's folder")
    try:
        outcomes = check_run(parser.parse_args(argv).run)
    except Violation as violation:
        sys.exit(f"violation: {violation}")
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()) or "none yet"
    print(f"the bound holds, and each row is settled once: {counts}")
