"""What a store costs as it grows: bytes written for small commits, files for wide rows, flushes.

    python -m benchmarks.store_growth [--commits 200] [--folder out]

Bytes are all that the process hands to the system, so metadata and columns count. Linux only.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
import tracemalloc
from contextlib import closing, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.storage import ROOT, VOCABULARY
from lensvllm.plan.layout import Layout
from lensvllm.store.header import Header
from lensvllm.store.labels import Label
from lensvllm.store.location import Location
from lensvllm.store.request import Request
from lensvllm.store.writer import Writer

SHAPES = ((30, 576, 2), (4, 256, 28), (32, 4096, 1))
"""Layers, width, and the rows of a request."""
RUN = {"engine": "x" * 600}
"""About as long as a capture's account of itself."""


def open_writer(store: Path, layers: int, width: int) -> closing[Writer]:
    header = Header(Layout(("resid_post",), width, tuple(range(layers))), {}, VOCABULARY)
    return closing(Writer(Location.parse(store), header, "a", RUN))


def add(writer: Writer, number: int, rows: int, layers: int, width: int) -> None:
    random = np.random.default_rng(number)
    ids = random.integers(32, 127, rows)
    writer.append({"resid_post": random.standard_normal((rows, layers, width), "f4")})
    request = Request(ids, ids[:0], number)
    writer.append(request.columns(number, range(rows), np.zeros(rows, int), VOCABULARY))
    writer.seal()


def appends(store: Path, count: int, layers: int, width: int, rows: int) -> None:
    for number in range(count):
        with open_writer(store, layers, width) as writer:
            add(writer, number, rows, layers, width)
            writer.commit(complete=True)


def labels(store: Path, count: int, layers: int, width: int, rows: int) -> None:
    with open_writer(store, layers, width) as writer:
        for number in range(count):
            add(writer, number, rows, layers, width)
            writer.commit()
            writer.commit_labels({"n": Label.encode("n", "request", np.arange(number + 1))})
        writer.commit(complete=True)


def written() -> int:
    lines = Path("/proc/self/io").read_text().splitlines()
    return int(dict(line.split(": ") for line in lines)["wchar"])


def size(store: Path) -> int:
    return sum(path.stat().st_size for path in store.rglob("*") if path.is_file())


def small_commits(folder: Path, count: int) -> None:
    print(f"{count} commits: MB of rows, MB written, their ratio, and the files' lengths in MB")
    for layers, width, rows in SHAPES:
        for job in (appends, labels):
            with tempfile.TemporaryDirectory(dir=folder) as store:
                start = written()
                job(Path(store), count, layers, width, rows)
                total, held = (written() - start) / 1e6, count * rows * layers * width * 4 / 1e6
                figures = (
                    f"{held:7.1f} {total:8.1f} {total / held:6.1f} {size(Path(store)) / 1e6:7.1f}"
                )
            print(f"{job.__name__:8} {rows:3} rows of {layers:2} x {width:<5} {figures}")


def wide_rows(folder: Path, rows: int = 256, layers: int = 80, width: int = 8192) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as store:
        tracemalloc.start()
        with open_writer(Path(store), layers, width) as writer:
            for number in range(rows):
                add(writer, number, 1, layers, width)
            writer.commit(complete=True)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        files = len(list(Path(store).glob("resid_post/c.*")))
    print(
        f"{layers} layers of width {width:,}: {files} files for {rows} rows, so "
        f"{files * 1e6 / rows:,.0f} for a million; the writer's peak is {peak / 1e6:.0f} MB"
    )


def flushes(folder: Path, pairs: int = 15) -> None:
    """A small commit with and without its flushes, in turn."""
    times: dict[bool, list[float]] = {True: [], False: []}
    layers, width, rows = SHAPES[0]
    with open_writer(folder / "flushes", layers, width) as writer:
        for number in range(2 * pairs):
            add(writer, number, rows, layers, width)
            with nullcontext() if number % 2 else mock.patch("os.fsync", os.fstat):
                start = time.perf_counter()
                writer.commit()
                times[bool(number % 2)].append(time.perf_counter() - start)
    flushed, bare = (1e3 * statistics.median(times[side]) for side in (True, False))
    print(f"A small commit takes {flushed:.0f} ms, and {bare:.0f} ms without its flushes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--commits", type=int, default=200)
    parser.add_argument("--folder", type=Path, default=ROOT / "out", help="on the disk to measure")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        flushes(Path(folder))
        # Flushes change neither bytes nor files.
        with mock.patch("os.fsync", os.fstat):
            wide_rows(Path(folder))
            small_commits(Path(folder), arguments.commits)


if __name__ == "__main__":
    main()
