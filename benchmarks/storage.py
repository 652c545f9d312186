"""The writer and the shuffled reader, alone, as a share of raw file speed in the same run.

    python -m benchmarks.storage [--gigabytes 1] [--pairs 5] [--folder out]

Raw speed is that of the same float32 bytes in plain 32 MiB files. Writing includes the time to
flush them, as a commit does. "On disk" reads after the files were dropped from the page cache.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from lensvllm import open_trace
from lensvllm.plan.layout import Layout
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.store.header import Header
from lensvllm.store.location import Location
from lensvllm.store.request import Request
from lensvllm.store.writer import Writer

ROOT = Path(__file__).resolve().parent.parent
LAYERS, HIDDEN, REQUEST_ROWS, FILE_BYTES = 2, 4096, 128, 32 << 20
VOCABULARY = Vocabulary.from_pieces([bytes([i]) for i in range(256)])


def activations(dtype: str) -> np.ndarray:
    """One raw file's worth, with channels of unequal scale as in a residual stream."""
    random = np.random.default_rng(0)
    values = random.standard_normal((FILE_BYTES // (LAYERS * HIDDEN * 4), LAYERS, HIDDEN), "f4")
    values *= random.lognormal(size=HIDDEN).astype("f4")
    return values if dtype == "float32" else (values.view("u4") & 0xFFFF0000).view("f4")


def write_raw(folder: Path, values: np.ndarray, repeats: int) -> None:
    folder.mkdir()
    for number in range(repeats):
        values.tofile(folder / str(number))


def write_store(folder: Path, values: np.ndarray, repeats: int) -> None:
    """Request by request, with their coordinates, from creation to the last commit."""
    layout = Layout(("resid_post",), HIDDEN, tuple(range(LAYERS)))
    ids, steps = np.arange(REQUEST_ROWS), np.zeros(REQUEST_ROWS, int)
    with closing(Writer(Location.parse(folder), Header(layout, {}, VOCABULARY), "w-")) as writer:
        for number, rows in enumerate(np.split(values, len(values) // REQUEST_ROWS) * repeats):
            request = Request(ids, ids[:0], number)
            writer.require_space(rows.nbytes)
            writer.append({"resid_post": rows})
            writer.append(request.columns(number, range(REQUEST_ROWS), steps, VOCABULARY))
            writer.seal()
        writer.commit(complete=True)


def read_raw(folder: Path) -> None:
    for path in folder.iterdir():
        np.fromfile(path, np.float32)


def read_shuffled(folder: Path) -> None:
    """An epoch of each layer, so every byte once, in batches of 4,096 rows."""
    trace = open_trace(folder)
    for layer in range(LAYERS):
        for _ in trace.batches("resid_post", layer=layer, size=4096):
            pass


def flush(folder: Path, drop: bool = False) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            if drop:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def timed(work: Callable[[], None]) -> np.ndarray:
    """Seconds on the clock, and of all threads on the CPU."""
    start = np.array([time.perf_counter(), time.process_time()])
    work()
    return np.array([time.perf_counter(), time.process_time()]) - start


def one_side(folder: Path, write: Callable[[Path], None], read: Callable[[Path], None]) -> dict:
    times = {"write": timed(partial(write, folder)) + timed(partial(flush, folder))}
    times["read, cached"] = timed(partial(read, folder))
    flush(folder, drop=True)
    times["read, on disk"] = timed(partial(read, folder))
    times["bytes"] = sum(path.stat().st_size for path in folder.rglob("*"))
    shutil.rmtree(folder)
    return times


def measure(dtype: str, gigabytes: float, pairs: int, folder: Path) -> None:
    values, repeats = activations(dtype), max(round(gigabytes * 1e9 / FILE_BYTES), 1)
    volume = repeats * FILE_BYTES / 1e9
    sides = {"raw": (write_raw, read_raw), "ours": (write_store, read_shuffled)}
    runs: dict[str, list[dict]] = {name: [] for name in sides}
    for pair in range(pairs):
        for name in sorted(sides, reverse=bool(pair % 2)):
            write, read = sides[name]
            write = partial(write, values=values, repeats=repeats)
            runs[name].append(one_side(folder / name, write, read))
    size = runs["ours"][0]["bytes"] / runs["raw"][0]["bytes"]
    print(f"\n{dtype} values, {volume:.2f} GB as float32, stored in {size:.2f} of that")
    print(f"{'':15} {'share of raw (range)':>22} {'GB/s':>6} {'raw GB/s':>9} {'CPU s/GB':>9}")
    for work in ("write", "read, cached", "read, on disk"):
        raw, ours = (np.array([run[work] for run in runs[name]]) for name in ("raw", "ours"))
        shares = raw[:, 0] / ours[:, 0]
        share = f"{statistics.median(shares):.2f} ({shares.min():.2f} to {shares.max():.2f})"
        (wall, cpu), raw_wall = np.median(ours, 0), np.median(raw[:, 0])
        speeds = f"{volume / wall:6.2f} {volume / raw_wall:9.2f} {cpu / volume:9.2f}"
        print(f"{work:15} {share:>22} {speeds}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=ROOT / "out", help="on the disk to measure")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for dtype in ("bfloat16", "float32"):
            measure(dtype, arguments.gigabytes, arguments.pairs, Path(folder))


if __name__ == "__main__":
    main()
