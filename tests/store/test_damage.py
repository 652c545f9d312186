import json
import shutil

import numpy as np
import pytest
import xarray as xr

from lensvllm import Trace, open_trace
from lensvllm.errors import DamagedStoreError, StoreError, StoreNotFoundError
from lensvllm.store.schema import FORMAT
from tests.support.stores import add, assert_holds, files, numbered, writer

FILES = ["resid_post/c.1.0.0", "expert_ids/c.0.0.0", "token_text/c.1", "generated/c.0"]
FILES += ["requests/prompt/c.0", "requests/token_ids/c.2", "vocabulary/end/c.0"]
HARMS = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "halved": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "beheaded": lambda path: path.write_bytes(path.read_bytes()[5:]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}


@pytest.fixture
def store(tmp_path):
    numbered(tmp_path / "t", range(12))
    return tmp_path / "t"


def read_all(trace):
    trace.dataset.load()
    return [trace.vocabulary.decode(trace.token_ids(number)) for number in trace.requests.index]


@pytest.mark.parametrize("harm", HARMS)
def test_a_harmed_file_is_an_error_that_names_it(store, harm):
    for name in FILES:
        whole = (store / name).read_bytes()
        HARMS[harm](store / name)
        for read in (read_all, Trace.verify):
            with pytest.raises(DamagedStoreError, match=name):
                read(open_trace(store))
        (store / name).write_bytes(whole)


@pytest.mark.parametrize("name", ["resid_post/c.4.0.0", "special/c.2", "layer/c.0"])
def test_a_bit_flipped_in_any_byte_is_an_error(store, name):
    whole, stored = (store / name).read_bytes(), open_trace(store)._snapshot.stored
    # Every byte of the stamp and the index, and some of each chunk.
    for place in [p for p in range(len(whole)) if p % 17 == 0 or p > len(whole) - 260]:
        flipped = bytearray(whole)
        flipped[place] ^= 1 << place % 8
        (store / name).write_bytes(flipped)
        with pytest.raises(DamagedStoreError):
            stored.load(name.partition("/")[0])


def test_an_older_version_of_any_file_is_an_error_not_fill(tmp_path):
    before = files(numbered(tmp_path / "t", range(5))._snapshot.stored.location.folder)
    trace = numbered(tmp_path / "t", [5], "a")
    after = files(tmp_path / "t")
    stale = [name for name in before if "/c." in name and before[name] != after[name]]
    assert {"resid_post/c.1.0.0", "generated/c.0", "requests/rows/c.0"} <= set(stale)
    for name in stale:
        (tmp_path / "t" / name).write_bytes(before[name])
        with pytest.raises(DamagedStoreError, match=f"{name} is an older version"):
            trace.verify()
        (tmp_path / "t" / name).write_bytes(after[name])


def test_a_file_from_another_place_or_trace_is_an_error(store, tmp_path):
    numbered(tmp_path / "other", range(1, 13))
    for source in (store / "resid_post/c.1.0.0", tmp_path / "other/resid_post/c.0.0.0"):
        shutil.copy(source, store / "resid_post/c.0.0.0")
        with pytest.raises(DamagedStoreError, match="belongs to another"):
            open_trace(store)[0].resid_post.compute()


def test_verify_names_every_damaged_file_and_the_rest_can_be_read(store):
    for name in ("resid_post/c.3.0.0", "step/c.1"):
        (store / name).unlink()
    with pytest.raises(DamagedStoreError) as error:
        open_trace(store).verify()
    assert sorted(str(error.value).splitlines()[1:-1]) == [
        "  resid_post/c.3.0.0 is missing",
        "  step/c.1 is missing",
    ]
    assert_holds(open_trace(store).select(request=[0, 1]), [0, 1])


def test_appending_to_a_damaged_tail_is_refused_and_does_not_hide_it(store):
    (store / "resid_post/c.4.0.0").unlink()
    before = files(store)
    with pytest.raises(DamagedStoreError, match="missing"):
        numbered(store, [12], "a")
    assert files(store) == before


def test_a_trace_does_not_read_the_store_that_replaced_it(store):
    old = open_trace(store)
    lazy = old.dataset.resid_post
    numbered(store, range(1, 13), "w")
    for read in (lazy.compute, lambda: old.vocabulary, old.verify):
        with pytest.raises(DamagedStoreError, match="was replaced"):
            read()
    shutil.rmtree(store)
    with pytest.raises(DamagedStoreError, match="was removed"):
        lazy.compute()


def test_a_reader_outlives_a_label_that_is_given_again(store):
    open_trace(store).label(kind="old")
    reader = open_trace(store)
    open_trace(store).label(kind="new")
    reader.verify()
    assert set(reader.requests.kind) == {"new"}


def test_a_lost_label_file_is_an_error(store):
    open_trace(store).label(kind="a")
    next(store.glob("labels/*/code/c.0")).unlink()
    with pytest.raises(DamagedStoreError, match="missing"):
        open_trace(store).select(kind="a")


def test_a_writer_whose_store_is_removed_stops(tmp_path):
    with writer(tmp_path / "t") as out:
        add(out, range(5))
        shutil.rmtree(tmp_path / "t")
        with pytest.raises(StoreError, match="changed or removed"):
            out.commit(complete=True)


def test_a_newer_format_asks_for_an_upgrade_and_is_never_written_to(store):
    root = json.loads((store / "zarr.json").read_text())
    root["attributes"]["lensvllm_format"] = FORMAT + 1
    (store / "zarr.json").write_text(json.dumps(root))
    before = files(store)
    for use in (open_trace, lambda s: numbered(s, [], "a"), lambda s: numbered(s, [], "w")):
        with pytest.raises(StoreError, match="Upgrade lensvllm"):
            use(store)
    assert files(store) == before


@pytest.mark.parametrize("root", ["", "{", "[]", '{"attributes": {"lensvllm_format": 1}}'])
def test_a_broken_root_is_called_damaged(store, root):
    (store / "zarr.json").write_text(root)
    with pytest.raises(DamagedStoreError, match=r"zarr\.json"):
        open_trace(store)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_what_is_no_trace_says_what_it_is(store, tmp_path):
    (tmp_path / "file").write_text("notes")
    for place, said in (("none", "nothing is there"), ("file", "no zarr.json"), ("", "no zarr")):
        with pytest.raises(StoreNotFoundError, match=said):
            open_trace(tmp_path / place)
    xr.Dataset({"x": ("i", np.arange(3))}).to_zarr(tmp_path / "plain")
    with pytest.raises(StoreError, match="zarr store but not a lensvllm trace"):
        open_trace(tmp_path / "plain")
    xr.Dataset(attrs=open_trace(store).dataset.attrs).assign(x=1).to_zarr(tmp_path / "export")
    with pytest.raises(StoreError, match=r"use trace\.save"):
        open_trace(tmp_path / "export")
