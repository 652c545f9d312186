"""How the time and memory of reading a prompt file grow: ten times the rows, against the rows.

    python -m benchmarks.prompt_files [--rows 5000]

A file is read as the command reads it: once to check it, and once for its prompts. A ratio of 10 is
linear. Times are CPU seconds. Memory is the most that Python and Arrow hold at once.
"""

from __future__ import annotations

import argparse
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from lensvllm.corpus.prompt_files import read_prompt_file

PROMPT_BYTES = 1000
WRITERS: dict[str, Callable[[pd.DataFrame, Path], object]] = {
    ".csv": lambda table, path: table.to_csv(path, index=False),
    ".json": lambda table, path: table.to_json(path, orient="records"),
    ".jsonl.gz": lambda table, path: table.to_json(path, orient="records", lines=True),
    ".parquet": lambda table, path: table.to_parquet(path),
}


def make_table(rows: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    texts = [random.bytes(PROMPT_BYTES // 2).hex() for _ in range(rows)]
    return pd.DataFrame({"text": texts, "domain": random.choice(["code", "prose"], rows)})


def cpu_seconds(path: Path) -> float:
    start = time.process_time()
    for _ in read_prompt_file(path):
        pass
    return time.process_time() - start


def peak_bytes(path: Path) -> int:
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    in_arrow = max(pa.total_allocated_bytes() - before for _ in read_prompt_file(path))
    in_python = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return int(in_arrow + in_python)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=5000)
    rows = parser.parse_args().rows
    table = make_table(10 * rows)
    with tempfile.TemporaryDirectory() as scratch:
        for ending, write in WRITERS.items():
            small, large = (Path(scratch, name + ending) for name in ("small", "large"))
            write(table[:rows], small)
            write(table, large)
            pairs = [(cpu_seconds(small), cpu_seconds(large)) for _ in range(3)]
            least, middle, most = sorted(whole / tenth for tenth, whole in pairs)
            print(
                f"{ending}, {10 * rows:,} against {rows:,} rows: {middle:.1f} "
                f"({least:.1f} to {most:.1f}); {sorted(whole for _, whole in pairs)[1]:.2f} s and "
                f"{peak_bytes(large) / 1e6:.1f} MB for the larger"
            )


if __name__ == "__main__":
    main()
