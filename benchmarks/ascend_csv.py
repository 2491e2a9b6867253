"""CPU time of reading Ascend CSV files, as a ratio to only splitting them with `csv.reader`."""

import csv
import sys
import tempfile
import time
from pathlib import Path

from opscope.formats.registry import read

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from ascend_files.generated import Profile, random_dump, write_csv


def best_of_three(work, path):
    seconds = []
    for _ in range(3):
        start = time.process_time()
        work(path)
        seconds.append(time.process_time() - start)
    return min(seconds)


def split(path):
    with path.open(encoding="utf-8") as file:
        for _ in csv.reader(file):
            pass


def main():
    makers = {
        "memscope_dump.csv": lambda: random_dump(0, operators=40_000).rows(),
        "kernel_details.csv": lambda: Profile(operators=200_000).kernel_rows(),
        "memory_record.csv": lambda: Profile(operators=100_000).level_rows(),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, make in makers.items():
            path = write_csv(Path(folder, name), make())
            seconds, megabytes = best_of_three(read, path), path.stat().st_size / 1e6
            ratio = seconds / best_of_three(split, path)
            print(f"{name:20}{megabytes:4.0f} MB {megabytes / seconds:4.0f} MB/s {ratio:5.1f}x")


if __name__ == "__main__":
    main()
