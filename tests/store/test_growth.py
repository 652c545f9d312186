"""Shards that grow in place: what is written, and that every state on the way can be read."""

import os
import shutil
import tracemalloc
from contextlib import closing

import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numcodecs import CRC32C, Blosc, VLenUTF8

from lensvllm import open_trace
from lensvllm.errors import DamagedStoreError
from lensvllm.plan.layout import Layout
from lensvllm.store import schema
from lensvllm.store.array_writer import ArrayWriter
from lensvllm.store.arrays import StoredArrays
from lensvllm.store.growing_chunks import enclose, growing_chunk
from lensvllm.store.location import LocalFile, Location
from lensvllm.store.manifest import Manifest
from lensvllm.store.shards import Grid
from lensvllm.store.writer import Writer
from tests.support.stores import add, assert_holds, assert_rows, files, numbered, writer
from tests.support.traces import append_requests, header, random_sites, request

ROWS = np.random.default_rng(0).standard_normal((400, 3, 16), np.float32)
SPEC = schema.ArraySpec(("token", "layer", "x"), "float32", (32, 1, 16), (128, 3, 16), (3, 16))


def stored(folder, rows, spec=SPEC):
    """One array, ``a``, with no store around it."""
    nodes = {"a": spec.document(rows)}
    arrays = StoredArrays(Location.parse(folder), Manifest({"trace_id": "0" * 32}, nodes))
    vars(arrays)["columns"] = {}
    return arrays


def plain_zarr(folder, rows):
    path = zarr.storage.StorePath(zarr.storage.LocalStore(folder), "a")
    return zarr.Array.from_dict(path, SPEC.document(rows))[:]


class Watched:
    """A file that calls ``look`` halfway through each write, and after each change."""

    def __init__(self, file, look):
        self._file, self._look = file, look

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._file.close()

    def write(self, data):
        for half in (data[: len(data) // 2], data[len(data) // 2 :]):
            self._file.write(half)
            self._file.flush()
            self._look(len(half))

    def writelines(self, pieces):
        self.write(b"".join(map(bytes, pieces)))

    def truncate(self, size):
        self._file.truncate(size)
        self._look(0)


def watch(monkeypatch, look):
    edit = Location.edit
    monkeypatch.setattr(Location, "edit", lambda *a, **k: Watched(edit(*a, **k), look))


@pytest.mark.parametrize("dtype", ["float32", "int64", "bool", "string"])
def test_blosc_reads_each_version_of_a_growing_chunk(dtype):
    grid = Grid.of(schema.column("token", dtype).document())
    numbers = np.random.default_rng(0).integers(0, 3, 64) * np.arange(64)
    values = numbers.astype(str).astype(object) if dtype == "string" else numbers.astype(dtype)
    chunk, old = np.full(64, grid.fill, grid.dtype), b""
    for rows in (1, 2, 9, 10, 40, 63):
        chunk[:rows] = values[:rows]
        if old:
            front, back = enclose(grid, chunk, old)
            old = front + old + back
        else:
            old = b"".join(growing_chunk(grid, chunk))
        data = Blosc().decode(CRC32C(location="end").decode(old))
        found = VLenUTF8().decode(data) if dtype == "string" else np.frombuffer(data, dtype)
        np.testing.assert_array_equal(found, chunk)
    assert enclose(grid, chunk, old[:-1] + bytes([old[-1] ^ 1])) is None
    assert enclose(grid, chunk, b"".join(grid.encode(chunk))) is None


def test_a_kill_within_any_write_leaves_what_was_committed(tmp_path, monkeypatch):
    folder, committed, looks = tmp_path / "t", 0, []

    def look(_):
        looks.append(committed)
        assert np.array_equal(stored(folder, committed).load("a"), ROWS[:committed])
        if len(looks) % 7 == 0:
            assert np.array_equal(plain_zarr(folder, committed), ROWS[:committed])

    watch(monkeypatch, look)
    location, inodes = Location.parse(folder), []
    for session in ([9], [1], [1], [1, 1, 2, 20, 1], [1], [30, 1, 1], [70, 1, 1, 1], [1]):
        array = ArrayWriter("a", stored(folder, committed))
        for place, count in enumerate(session, 1):
            array.append(location, ROWS[committed : committed + count])
            array.flush(location, array.rows, last=place == len(session))
            committed += count
            inodes.append((folder / "a/c.0.0.0").stat().st_ino)
    assert np.array_equal(plain_zarr(folder, committed), ROWS[:committed])
    assert np.count_nonzero(np.diff(inodes)) < len(inodes) / 2


def test_any_run_of_appends_commits_and_crashes_keeps_the_committed_rows(tmp_path):
    counts = st.integers(0, 3) | st.integers(0, 70)
    ends = st.sampled_from(["commit", "commit", "last", "unsealed", "crash", "crash after flush"])

    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(st.lists(st.tuples(counts, ends), min_size=8, max_size=25))
    def run(steps):
        shutil.rmtree(folder := tmp_path / "t", ignore_errors=True)
        location, truth, committed = Location.parse(folder), ROWS[:0], 0
        array = ArrayWriter("a", stored(folder, 0))
        for number, (count, end) in enumerate(steps):
            # Rows that a crash dropped differ from those that later take their place.
            array.append(location, ROWS[:count] + number)
            truth = np.concatenate([truth, ROWS[:count] + number])
            sealed = len(truth) - (count // 2 if end == "unsealed" else 0)
            if end != "crash":
                array.flush(location, sealed, last=end == "last")
            committed = committed if "crash" in end else sealed
            assert np.array_equal(stored(folder, committed).load("a"), truth[:committed])
            if end == "last" or "crash" in end:
                array, truth = ArrayWriter("a", stored(folder, committed)), truth[:committed]
        assert np.array_equal(plain_zarr(folder, committed), truth[:committed])

    run()


def test_a_reader_whose_index_is_outdated_by_a_commit_reads_on(tmp_path, monkeypatch):
    location, spans, cuts = Location.parse(tmp_path), LocalFile.spans, []
    array = ArrayWriter("a", stored(tmp_path, 0))
    for rows in np.split(ROWS[:62], [50, 60]):
        array.append(location, rows)
        array.flush(location, array.rows)

    def after_a_commit(file, wanted):
        if not cuts:
            cuts.append(file.size)
            array.append(location, ROWS[62:66])
            array.flush(location, 66)
        cuts.append(os.fstat(file.file.fileno()).st_size)
        return spans(file, wanted)

    monkeypatch.setattr(LocalFile, "spans", after_a_commit)
    assert np.array_equal(stored(tmp_path, 62).load("a"), ROWS[:62])
    assert len(cuts) == 3
    assert cuts[1] < cuts[0]


@pytest.mark.parametrize("sessions", [1, 60])
def test_small_commits_write_a_small_multiple_of_the_store(tmp_path, monkeypatch, sessions):
    """Metadata and columns count. Rewriting the unfinished band each time would give 30."""
    monkeypatch.undo()
    sites, written = random_sites(240, layers=8, hidden=1024), []
    watch(monkeypatch, written.append)
    for numbers in np.split(np.arange(60), sessions):
        with closing(Writer(Location.parse(tmp_path), header(sites), "a")) as out:
            for n in numbers.tolist():
                rows = {"resid_post": sites["resid_post"][4 * n : 4 * n + 4]}
                append_requests(out, [request("abcd", prompt_index=n)], rows)
                out.commit(complete=n == int(numbers[-1]))
    size = sites["resid_post"].nbytes
    assert size < sum(written) < 6 * size
    # The last commit of a long run gives up the room that it kept.
    assert sum(map(len, files(tmp_path).values())) < (1.05 if sessions == 1 else 2.5) * size
    for dataset in (open_trace(tmp_path).dataset, xr.open_zarr(tmp_path, chunks=None)):
        assert np.array_equal(dataset.resid_post, sites["resid_post"])


def test_full_bands_are_written_once_though_commits_fall_between_them(tmp_path, monkeypatch):
    location, written = Location.parse(tmp_path), []
    array = ArrayWriter("a", stored(tmp_path, 0))
    array.append(location, ROWS[:128])
    array.flush(location, 128)
    watch(monkeypatch, written.append)
    for rows in np.split(ROWS[128:384], 8):
        array.append(location, rows)
        array.flush(location, array.rows)
    assert 1 < sum(written) / ROWS[128:384].nbytes < 1.1


def test_wide_rows_go_128_to_a_file_and_the_writer_holds_two_bands(tmp_path, monkeypatch):
    monkeypatch.undo()
    layout = Layout(("resid_post",), 8192, tuple(range(80)))
    spec, row = schema.growing_arrays(layout)["resid_post"], random_sites(1, 80, 8192)["resid_post"]
    location = Location.parse(tmp_path)
    tracemalloc.start()
    array = ArrayWriter("a", stored(tmp_path, 0, spec))
    for _ in range(129):
        array.append(location, row)
    array.flush(location, 129)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sorted(os.listdir(tmp_path / "a")) == ["c.0.0.0", "c.1.0.0"]
    assert peak < 48 << 20
    assert (stored(tmp_path, 129, spec).read("a", (slice(None), 79)) == row[0, 79]).all()
    assert (stored(tmp_path, 129, spec).read("a", (slice(110, None),)) == row).all()
    shutil.rmtree(tmp_path / "a")


def test_a_store_behind_fsspec_has_small_files_and_can_extend_large_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(schema, "_WIDE_SHARD_ROWS", 128)
    fs = fsspec.filesystem("memory")
    numbered("memory://growth/own", range(9))
    numbered(tmp_path / "t", range(5))
    fs.put(str(tmp_path / "t"), "/growth/moved", recursive=True)
    assert_holds(numbered("memory://growth/moved", range(5, 9), "a"), range(9))
    counts = [len(fs.glob(f"/growth/{name}/resid_post/c.*")) for name in ("own", "moved")]
    assert counts == [4, 1]
    fs.rm("/growth", recursive=True)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_appending_leaves_a_linked_copy_alone(tmp_path, link):
    location = Location.parse(tmp_path / "t")
    for rows in range(10, 14):
        array = ArrayWriter("a", stored(tmp_path / "t", 0 if rows == 10 else rows - 1))
        array.append(location, ROWS[array.rows : rows])
        array.flush(location, rows, last=True)
    shutil.copytree(tmp_path / "t", tmp_path / "copy", copy_function=link)
    before, array = files(tmp_path / "t"), ArrayWriter("a", stored(tmp_path / "copy", 13))
    array.append(Location.parse(tmp_path / "copy"), ROWS[13:14])
    array.flush(Location.parse(tmp_path / "copy"), 14)
    assert files(tmp_path / "t") == before
    assert np.array_equal(plain_zarr(tmp_path / "copy", 14), ROWS[:14])


def test_damage_in_a_full_band_is_still_an_error_after_an_append(tmp_path):
    numbered(tmp_path / "t", [0, 1, 2])
    shard = tmp_path / "t/resid_post/c.0.0.0"
    shard.write_bytes(shard.read_bytes()[:30] + b"rot!" + shard.read_bytes()[34:])
    with pytest.raises(DamagedStoreError, match=r"resid_post/c\.0\.0\.0 fails its checksum"):
        numbered(tmp_path / "t", [3], "a").verify()


def test_a_run_that_ends_early_leaves_no_draft(tmp_path):
    with writer(tmp_path / "t") as out:
        add(out, range(3))
        out.commit()
        add(out, range(3, 9))
    assert not list(tmp_path.rglob("*.partial"))
    assert_rows(xr.open_zarr(tmp_path / "t", chunks=None), range(3))
