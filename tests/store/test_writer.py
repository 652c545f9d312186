import errno
import os
import threading
from dataclasses import replace

import pytest

from lensvllm import open_trace
from lensvllm.errors import (
    DiskFullError,
    StoreError,
    StoreExistsError,
    StorePermissionError,
    UsageError,
)
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.store import replacing
from lensvllm.store.location import Location
from lensvllm.store.writer import Writer
from tests.support.stores import HEADER, RULE, add, assert_holds, files, numbered, values, writer


@pytest.fixture
def store(tmp_path):
    numbered(tmp_path / "t", range(5))
    return tmp_path / "t"


def test_only_what_was_sealed_is_committed(tmp_path):
    with writer(tmp_path / "t") as out:
        add(out, range(3))
        for _ in range(5):
            out.append(values(13))
        out.commit()
    trace = open_trace(tmp_path / "t")
    assert not trace.complete
    assert_holds(trace, range(3))
    assert_holds(numbered(tmp_path / "t", [3], "a"), range(4))
    assert sorted(os.listdir(tmp_path / "t/resid_post")) == ["c.0.0.0", "c.1.0.0", "zarr.json"]


def test_appending_continues_after_the_largest_prompt_index(tmp_path):
    numbered(tmp_path / "t", [0, 7, 3])
    with writer(tmp_path / "t", "a") as out:
        assert (out.next_request, out.next_prompt) == (3, 8)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"layout": replace(HEADER.layout, layers=(0, 1, 5))}, "layers="),
        ({"layout": replace(HEADER.layout, tokens="prompt")}, "tokens="),
        ({"provenance": HEADER.provenance | {"model": "other"}}, "model="),
        ({"provenance": HEADER.provenance | {"dtype": "bfloat16"}}, "dtype="),
        ({"rules": dict.fromkeys(range(3), replace(RULE, scale=2.0))}, "routing rules"),
        ({"vocabulary": Vocabulary.from_pieces([b"a"])}, "tokenizers"),
    ],
)
def test_appending_rows_of_another_meaning_is_refused_and_changes_nothing(store, change, said):
    before = files(store)
    with pytest.raises(UsageError, match=said):
        Writer(Location.parse(store), replace(HEADER, **change), "a")
    assert files(store) == before


def test_an_existing_trace_is_refused_by_default(store):
    with pytest.raises(StoreExistsError, match="mode='w'"):
        numbered(store, [0])


@pytest.mark.parametrize("mode", ["w-", "a", "w"])
@pytest.mark.parametrize("names", [["notes"], ["zarr.json"], ["requests"], [".creating", "notes"]])
def test_no_mode_touches_what_is_not_a_trace(tmp_path, mode, names):
    for name in names:
        (tmp_path / name).write_text("{}")
    for place in (tmp_path, tmp_path / names[-1]):
        with pytest.raises(StoreExistsError, match="left as it is"):
            numbered(place, [0], mode)
    assert files(tmp_path) == dict.fromkeys(names, b"{}")


def test_replacing_spares_files_that_were_put_in_the_trace_before_or_meanwhile(store):
    with writer(store, "w") as out:
        add(out, [9])
        (store / "notes.txt").write_text("mine")
        with pytest.raises(StoreExistsError, match=r"notes\.txt"):
            out.commit()
    with pytest.raises(StoreExistsError, match=r"notes\.txt"):
        numbered(store, [9], "w")
    assert_holds(open_trace(store), range(5))


@pytest.mark.parametrize("can_exchange", [True, False])
def test_the_old_trace_stays_until_the_first_commit(store, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(replacing, "_exchange", lambda *paths: False)
    with writer(store, "w") as out:
        out.commit()
        add(out, range(20, 30))
    assert_holds(open_trace(store), range(5))
    with writer(store, "w") as out:
        add(out, [20])
        out.commit()
        assert_holds(open_trace(store), [20])
        with pytest.raises(StoreError, match="Another capture"):
            numbered(store, [], "a")
        add(out, [21])
        out.commit(complete=True)
    assert_holds(open_trace(store), [20, 21])
    assert os.listdir(store.parent) == ["t"]


@pytest.mark.parametrize("name", ["run[1]*", "ünï côde", "a/b/c"])
def test_any_path_can_be_written_labelled_and_replaced(tmp_path, name):
    numbered(tmp_path / "run1", [7])
    numbered(tmp_path / name, [1]).label(kind="a").label(kind="b")
    assert len(list((tmp_path / name / "labels").iterdir())) == 2
    assert_holds(numbered(tmp_path / name, [2], "w"), [2])
    assert_holds(open_trace(tmp_path / "run1"), [7])
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("first", ["a", "w"])
def test_a_second_writer_is_refused_and_harms_nothing(store, first):
    with writer(store, first) as out:
        for mode in ("a", "w"):
            with pytest.raises(StoreError, match="Another capture"):
                numbered(store, [], mode)
        with pytest.raises(StoreError, match="Another capture"):
            open_trace(store).label(kind="a")
        add(out, [5])
        out.commit(complete=True)
    assert_holds(open_trace(store), range(6) if first == "a" else [5])


def test_a_reader_sees_whole_commits_while_one_writes(store):
    def write():
        with writer(store, "a") as out:
            for number in range(5, 45):
                add(out, [number])
                out.commit()
                seen.wait(5)
                seen.clear() if number % 8 == 0 else seen.set()

    seen, counts, early = threading.Event(), set(), open_trace(store)
    thread = threading.Thread(target=write)
    thread.start()
    while thread.is_alive():
        trace = open_trace(store)
        seen.set()
        assert_holds(trace, range(len(trace)))
        counts.add(len(trace))
    assert len(counts) > 3
    assert_holds(early, range(5))


def fail_writes(monkeypatch, number, after=0):
    original, calls = os.replace, iter(range(after))

    def failing(*paths):
        if next(calls, None) is None:
            raise OSError(number, os.strerror(number))
        original(*paths)

    monkeypatch.setattr(os, "replace", failing)


@pytest.mark.parametrize("after", [0, 3, 20, 40])
def test_a_full_disk_keeps_the_last_commit(store, monkeypatch, after):
    with writer(store, "a") as out, monkeypatch.context() as patch:
        fail_writes(patch, errno.ENOSPC, after)
        with pytest.raises(DiskFullError):  # noqa: PT012 (either may be the one to fail)
            add(out, range(5, 9))
            out.commit()
    assert_holds(open_trace(store), range(5))
    assert_holds(numbered(store, range(5, 9), "a"), range(9))


def test_an_unwritable_place_is_a_clear_error_and_leaves_nothing(store, monkeypatch):
    with pytest.raises(StoreError, match="Cannot write to"):
        numbered(store / "zarr.json" / "t", [0])
    # Permission bits would not stop a test that runs as root.
    fail_writes(monkeypatch, errno.EROFS)
    with pytest.raises(StorePermissionError, match="where you may write"):
        numbered(store.parent / "new" / "t", [0])
    with pytest.raises(StorePermissionError, match="Label a copy"):
        open_trace(store).label(kind="a")
    assert os.listdir(store.parent) == ["t"]
