"""A power cut leaves only what was flushed. These tests keep that image of the disk."""

import os
import stat
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from lensvllm.store import replacing
from lensvllm.store.location import Location
from lensvllm.store.range_files import write_ranges
from lensvllm.store.range_table import InputRange, RangeTable
from lensvllm.store.writer import Writer
from tests.support.stores import HEADER, add, files, numbered, writer

pytestmark = pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")


class Disk:
    """Each file's content and each folder's names, as of its last flush."""

    def __init__(self, top, monkeypatch):
        self.top, self.flushed, self.commits, self.faults = top, {}, 0, []
        self._replace = os.replace
        monkeypatch.setattr(os, "fsync", self.fsync)
        monkeypatch.setattr(os, "replace", self.replace)

    def fsync(self, descriptor):
        found, path = os.fstat(descriptor), Path(f"/proc/self/fd/{descriptor}")
        if stat.S_ISDIR(found.st_mode):
            self.flushed[found.st_ino] = {entry.name: entry.inode() for entry in os.scandir(path)}
        else:
            self.flushed[found.st_ino] = path.read_bytes()

    def replace(self, source, target):
        source, target = Path(source), Path(target)
        if self.flushed.get(source.stat().st_ino) != source.read_bytes():
            self.faults.append(f"{target} is named before it is flushed")
        if b"consolidated_metadata" in source.read_bytes():
            self.commits += 1
            self.faults += self.lost(target.parent)
        self._replace(source, target)

    def lost(self, folder):
        """The files in a folder that a power cut would lose or change."""
        return [
            f"{folder}/{name}"
            for name, content in files(folder).items()
            if not name.endswith(".partial") and self._after_cut(folder, name) != content
        ]

    def _after_cut(self, folder, path):
        node = self.flushed.get(folder.stat().st_ino)
        for name in Path(path).parts:
            node = self.flushed.get(node.get(name)) if isinstance(node, dict) else None
        return node

    def assert_safe(self, commits):
        assert (self.faults, self.lost(self.top), self.commits) == ([], [], commits)
        self.commits = 0


@pytest.fixture
def disk(tmp_path, monkeypatch):
    return Disk(tmp_path, monkeypatch)


def test_rows_are_flushed_before_each_commit_and_the_commit_after(disk):
    store = disk.top / "new" / "folders" / "t"
    with writer(store) as out:
        disk.assert_safe(1)
        for numbers in ([0], [1], [2], range(3, 9), [9], [10]):
            add(out, numbers)
            out.commit()
            disk.assert_safe(1)
    numbered(store, [23], "a")
    disk.assert_safe(2)


def test_a_shard_s_new_end_is_flushed_before_the_old_one_is_cut_off(disk, monkeypatch):
    ends, fsync = [], disk.fsync

    def checking(descriptor):
        before = disk.flushed.get(os.fstat(descriptor).st_ino)
        fsync(descriptor)
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith("resid_post/c.0.0.0"):
            after = disk.flushed[os.fstat(descriptor).st_ino]
            if len(after) != len(before):
                ends.append(before.startswith(after))

    monkeypatch.setattr(os, "fsync", checking)
    with writer(disk.top / "t") as out:
        for number in (1, 0, 0, 0, 0, 0):
            add(out, [number])
            out.commit()
    assert ends
    assert all(ends)


def test_labels_copies_and_ranges_are_flushed(disk):
    trace = numbered(disk.top / "t", range(4))
    disk.assert_safe(2)
    for value in ("a", "b"):
        trace.label(kind=value)
        disk.assert_safe(1)
    trace.save(disk.top / "copy", progress=False)
    disk.assert_safe(3)
    table = RangeTable({"x": InputRange(np.ones((4, 2), "f4"), np.array(1), 0)}, {})
    for mode in ("w-", "w"):
        write_ranges(table, Location.parse(disk.top / "ranges"), mode)
        disk.assert_safe(1)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_swap_is_flushed_before_the_old_trace_is_removed(disk, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(replacing, "_exchange", lambda *paths: False)
    numbered(disk.top / "t", [0])
    remove, lost = Location.remove, []

    def checking(location, key=""):
        if not key:
            lost.append([path for path in disk.lost(disk.top) if "/t/" in path])
        remove(location, key)

    monkeypatch.setattr(Location, "remove", checking)
    numbered(disk.top / "t", [1], "w")
    assert lost == [[]]
    disk.assert_safe(4)


def test_a_temporary_store_is_not_flushed(monkeypatch):
    flushed = []
    monkeypatch.setattr(os, "fsync", flushed.append)
    with closing(Writer(Location.temporary(), HEADER, "w-")) as out:
        add(out, range(9))
        out.commit(complete=True)
    assert not flushed
