"""Our shard code beside zarr-python, zarrs and tensorstore: CPU time, and damage that is noticed.

    python -m benchmarks.shard_libraries [--gigabytes 0.5] [--rounds 3] [--folder out]

All write the same float32 array, with the store's chunks and codecs, from the same bfloat16 rows.
The libraries get a whole shard in each call, which is their best case, and write no coordinates.
A write is flushed. All then read the array that we wrote, a layer at a time, from the page cache.
"""

from __future__ import annotations

import argparse
import json
import pkgutil
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from benchmarks.capture.__main__ import spread
from benchmarks.peers import peer_folder
from benchmarks.storage import LAYERS, ROOT, activations, flush, timed, write_store
from lensvllm import open_trace
from lensvllm.plan.half_floats import BFLOAT16, widened

SITE = "resid_post"


def with_zarr(array: Path, pipeline: str) -> Any:
    zarr.registry.register_pipeline(kind := pkgutil.resolve_name(pipeline))
    with zarr.config.set({"codec_pipeline.path": zarr.registry.fully_qualified_name(kind)}):
        return zarr.open_array(array, mode="r+")


def with_tensorstore(array: Path) -> Any:
    import tensorstore

    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(array)}}
    return tensorstore.open(spec).result()


LIBRARIES: dict[str, Callable[[Path], Any]] = {
    "zarr-python": partial(with_zarr, pipeline="zarr.core.codec_pipeline.BatchedCodecPipeline"),
    "zarrs": partial(with_zarr, pipeline="zarrs.ZarrsCodecPipeline"),
    "tensorstore": with_tensorstore,
}
READERS = {"lensvllm": lambda array: open_trace(array.parent).dataset[SITE], **LIBRARIES}


def write_with(name: str, store: Path, rows: np.ndarray, repeats: int, document: str) -> None:
    if name == "lensvllm":
        write_store(store, rows, repeats)
    else:
        (store / SITE).mkdir(parents=True)
        (store / SITE / "zarr.json").write_text(document)
        array = LIBRARIES[name](store / SITE)
        assert json.loads(document)["chunk_grid"]["configuration"]["chunk_shape"][0] == len(rows)
        for start in range(0, repeats * len(rows), len(rows)):
            array[start : start + len(rows)] = widened(rows)
    flush(store)


def read_with(name: str, store: Path) -> list[np.ndarray]:
    array = READERS[name](store / SITE)
    return [np.asarray(array[:, layer]) for layer in range(LAYERS)]


def flip_a_bit(file: Path, _: Path) -> None:
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


DAMAGES: dict[str, Callable[[Path, Path], object]] = {
    "A flipped bit": flip_a_bit,
    "A file cut short": lambda file, _: file.write_bytes(file.read_bytes()[:-1000]),
    "A missing file": lambda file, _: file.unlink(),
    "A file of another trace": lambda file, other: shutil.copy(other, file),
}


def outcome(name: str, store: Path) -> str:
    try:
        read_with(name, store)
    except Exception:
        return "raises"
    return "unnoticed"


def damage_lines(folder: Path, rows: np.ndarray) -> dict[str, list[str]]:
    lines, store, other = {}, folder / "damaged", folder / "other"
    write_store(other, rows[::-1], 1)
    for title, damage in DAMAGES.items():
        write_store(store, rows, 1)
        assert {outcome(name, store) for name in READERS} == {"unnoticed"}
        damage(*(next((one / SITE).glob("c.*")) for one in (store, other)))
        lines[title] = [outcome(name, store) for name in READERS]
        shutil.rmtree(store)
    return lines


def speed_lines(folder: Path, rows: np.ndarray, repeats: int, rounds: int) -> dict[str, list[str]]:
    ours, store = folder / "ours", folder / "written"
    write_store(ours, rows, repeats)
    document, expected = (ours / SITE / "zarr.json").read_text(), widened(rows)
    times: dict[str, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    # The first round loads the libraries.
    for _ in range(rounds + 1):
        for name in READERS:
            write = partial(write_with, name, store, rows, repeats, document)
            times["Write"][name].append(timed(write))
            written = LIBRARIES["zarr-python"](store / SITE)[-len(rows) :]
            np.testing.assert_array_equal(written, expected)
            shutil.rmtree(store)
            times["Read"][name].append(timed(partial(read_with, name, ours)))
    return {
        f"{job}, {clock} against ours": [
            spread((np.array(theirs) / by_name["lensvllm"])[1:, column])
            for theirs in by_name.values()
        ]
        for job, by_name in times.items()
        for column, clock in ((1, "CPU time"), (0, "time"))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=0.5, help="of bfloat16")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=ROOT / "out", help="on the disk to measure")
    arguments = parser.parse_args()
    sys.path.append(str(peer_folder("zarr-libraries")))
    rows = (activations("bfloat16").view("u4") >> 16).astype("u2").view(BFLOAT16)
    repeats = max(round(arguments.gigabytes * 1e9 / rows.nbytes), 1)
    arguments.folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        lines = speed_lines(Path(folder), rows, repeats, arguments.rounds)
        lines |= damage_lines(Path(folder), rows)
    print(f"\n| | {' | '.join(READERS)} |\n{'|---' * (len(READERS) + 1)}|")
    for title, cells in lines.items():
        print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
