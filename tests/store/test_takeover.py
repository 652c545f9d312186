"""Job 1's store is deleted, and job 2 completes at that path."""

import uuid

import fsspec
import numpy as np
import pytest

from lensvllm import open_trace
from lensvllm.errors import StoreError
from lensvllm.store import copy, range_files, replacing
from lensvllm.store.header import Header
from lensvllm.store.labels import Label
from lensvllm.store.location import Location
from lensvllm.store.range_table import InputRange, RangeTable
from lensvllm.store.schema import group_document
from tests.support.stores import add, assert_holds, numbered, writer

STOPS = pytest.raises(StoreError, match="changed or removed by someone else")


class Place:
    def __init__(self, url):
        self.url, self.left = url, None
        self.fs, self.path = fsspec.core.url_to_fs(url)

    def files(self):
        return {path: self.fs.cat_file(path) for path in self.fs.find(self.path)}

    def take_over(self):
        self.fs.rm(self.path, recursive=True)
        numbered(self.url, range(20, 26))
        self.left = self.files()

    def assert_untouched(self):
        assert self.files() == self.left
        assert_holds(open_trace(self.url), range(20, 26))

    def take_over_before(self, monkeypatch, owner, name):
        original = getattr(owner, name)

        def late(*arguments):
            monkeypatch.setattr(owner, name, original)
            self.take_over()
            return original(*arguments)

        monkeypatch.setattr(owner, name, late)


@pytest.fixture(params=["disk", "fsspec"])
def place(request, tmp_path):
    root = tmp_path if request.param == "disk" else f"memory://{uuid.uuid4().hex}"
    yield (place := Place(f"{root}/t"))
    place.fs.rm(place.path.removesuffix("/t"), recursive=True)


ACTS = {
    "rows": lambda out: add(out, range(5, 12)),
    "commit": lambda out: out.commit(),
    "last commit": lambda out: out.commit(complete=True),
    "labels": lambda out: out.commit_labels({"a": Label.encode("a", "request", np.arange(4))}),
    "nodes": lambda out: out.add_nodes({"corpus": group_document()}),
}


@pytest.mark.parametrize("act", ACTS)
def test_the_first_job_stops_before_it_changes_a_file(place, act):
    numbered(place.url, range(3))
    with writer(place.url, "a") as out:
        add(out, [3])
        out.commit()
        add(out, [4])
        place.take_over()
        with STOPS:
            ACTS[act](out)
    place.assert_untouched()


def test_a_job_that_was_to_replace_a_trace_does_not_replace_the_next_one(place, monkeypatch):
    numbered(place.url, range(3))
    with writer(place.url, "w") as out:
        add(out, [3])
        # The second job would otherwise remove the first one's new store, which stops it too.
        monkeypatch.setattr(replacing, "clear_siblings", lambda target: None)
        place.take_over()
        with STOPS:
            out.commit(complete=True)
    place.assert_untouched()
    assert len(place.fs.ls(place.path.removesuffix("/t"))) == 1


def test_a_job_that_fails_while_starting_does_not_clear_the_next_one(place, monkeypatch):
    place.take_over_before(monkeypatch, Header, "create")
    with STOPS:
        numbered(place.url, [0])
    place.assert_untouched()


def test_a_save_that_fails_does_not_clear_the_next_job(place, tmp_path, monkeypatch):
    trace = numbered(tmp_path / "source", range(5))
    place.take_over_before(monkeypatch, copy, "_write_sites")
    with STOPS:
        trace.save(place.url, progress=False)
    place.assert_untouched()


def test_a_label_does_not_reach_the_next_job(place, monkeypatch):
    trace = numbered(place.url, range(3))
    place.take_over_before(monkeypatch, Label, "updated")
    with STOPS:
        trace.label(kind="a")
    place.assert_untouched()


@pytest.mark.parametrize("mode", ["w-", "w"])
def test_ranges_do_not_reach_the_next_job(place, monkeypatch, mode):
    table = RangeTable({"x": InputRange(np.ones((4, 2), "f4"), np.array(1), 0)}, {})
    location = Location.parse(place.url)
    if mode == "w":
        range_files.write_ranges(table, location, "w-")
    elif not location.folder:
        place.fs.mkdir(place.path)
    place.take_over_before(monkeypatch, range_files, "_write")
    with STOPS:
        range_files.write_ranges(table, location, mode)
    place.assert_untouched()
