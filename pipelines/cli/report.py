from collections.abc import Sequence

from asyncrl.pipelines.flag_parser import Parser
from asyncrl.report import write_report


def main(argv: Sequence[str]) -> None:
    parser = Parser("asyncrl report", "RUN [RUN...]", "Draw one or more runs as a self-contained page.")
    parser.add_argument("runs", metavar="RUN", nargs="+", help="folders; report.html goes into the first")
    print(write_report(parser.parse_args(argv).runs))
