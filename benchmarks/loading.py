"""Measures the time and memory to load and check a million rows, for each file format."""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WRITE_PARQUET = """import sys, pyarrow.csv, pyarrow.parquet
pyarrow.parquet.write_table(pyarrow.csv.read_csv(sys.argv[1]), sys.argv[2])"""


def write(folder: Path, count: int) -> None:
    with (folder / "rows.jsonl").open("w") as lines, (folder / "rows.csv").open("w", newline="") as file:
        (table := csv.writer(file)).writerow(["question", "answer"])
        for n in range(count):
            question = (
                f"A shop has {n} apples, and gets 3 more. " + "It is a fine day. " * 8 + "How many now?"
            )
            table.writerow([question, n + 3])
            print(json.dumps({"question": question, "answer": n + 3}), file=lines)
    subprocess.run(
        [sys.executable, "-c", WRITE_PARQUET, folder / "rows.csv", folder / "rows.parquet"], check=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), parser.parse_args().rows)
        for path in sorted(Path(folder).iterdir()):
            command = [
                sys.executable,
                "-m",
                "asyncrl",
                "train",
                "--preset",
                "laptop",
                "--dry-run",
                "--data",
                path,
            ]
            began = time.monotonic()
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            assert status == 0
            seconds, peak = time.monotonic() - began, usage.ru_maxrss / 1024
            print(f"{path.suffix}: {path.stat().st_size / 1e6:.0f} MB, {seconds:.1f} s, peak {peak:.0f} MB")


if __name__ == "__main__":
    main()
