"""Requests that finish before their turn: in a cut-off store, for its readers, and at the end."""

import random
import shutil
from contextlib import closing, contextmanager

import numpy as np
import pytest
import xarray as xr

from lensvllm import open_trace
from lensvllm.errors import DamagedStoreError, StoreError
from lensvllm.store import request_writer
from lensvllm.store.request_writer import PlacedRequest, RequestWriter
from lensvllm.store.saved import Kind
from tests.support.stores import HEADER, assert_holds, numbered, text, values, writer
from tests.support.traces import request

KIND = Kind("mark", "resid_post", "int64", ())


def item(number):
    return request(text(number), prompt_index=number)


def finished(number):
    """A hook has saved 100 * number + position, of every second request."""
    at = np.arange(len(text(number)))
    table = {"position": at, "token_id": at, "layer": 0 * at, "values": 100 * number + at}
    return PlacedRequest(item(number), range(len(at)), at, {KIND: table} if number % 2 else {})


def append(requests, *numbers, is_their_turn=True):
    requests.append(list(map(finished, numbers)), map(values, numbers), is_their_turn)


def assert_all(trace, numbers):
    assert_holds(trace, numbers)
    assert trace.requests.index.tolist() == list(range(len(numbers)))
    marks = [
        (place, 100 * number + at)
        for place, number in enumerate(numbers)
        for at in range(len(text(number)) * (number % 2))
    ]
    saved = trace.saved["mark"].squeeze("layer") if marks else None
    assert (list(zip(saved.request.values, saved.values, strict=True)) if marks else []) == marks


@contextmanager
def requests_of(store, mode="w-"):
    with writer(store, mode) as out, closing(RequestWriter(out, HEADER)) as requests:
        yield requests


def cut_off(store, placed=(0, 1), waiting=(7, 3, 4), mode="w-"):
    with requests_of(store, mode) as requests:
        for number in (*placed, *waiting):
            append(requests, number, is_their_turn=number in placed)
        requests.commit()
    return open_trace(store)


@pytest.mark.parametrize("seed", range(3))
def test_every_commit_opens_with_all_finished_requests_and_stays_readable(
    tmp_path, monkeypatch, seed
):
    monkeypatch.setattr(request_writer, "PART_BYTES", 6000)
    monkeypatch.setattr(request_writer, "_MOVED_AT_ONCE", 4)
    monkeypatch.setattr(request_writer, "_READ_BYTES", 4096)
    rng, store = random.Random(seed), tmp_path / "t"
    order = sorted(range(18), key=lambda number: number + rng.uniform(0, 14))
    turn, seen, most_parts = 0, [], 0
    with requests_of(store) as requests:
        for start in range(0, 18, 3):
            done = order[: start + 3]
            while turn in done:
                stop = next(n for n in range(turn, 19) if not requests.is_waiting(item(n)))
                list(requests.move([item(n) for n in range(turn, stop)]))
                if stop in done:
                    append(requests, stop)
                turn = stop + (stop in done)
            for number in done[start:]:
                if number > turn:
                    append(requests, number, is_their_turn=False)
            requests.commit(complete=len(done) == 18)
            seen.append((open_trace(store), sorted(done)))
            assert_all(open_trace(store), sorted(done))
            most_parts = max(most_parts, len(list(store.glob("waiting/*"))))
    assert most_parts > 1
    assert not (store / "waiting").exists()
    assert "waiting" not in xr.open_zarr(store).attrs
    for trace, numbers in seen:
        assert_all(trace, numbers)
        trace.verify()


def test_a_cut_off_store_is_selected_saved_and_joined_like_any_other(tmp_path):
    trace = cut_off(tmp_path / "t")
    assert not trace.complete
    assert "3 requests finished behind" in repr(trace)
    assert_all(trace, [0, 1, 3, 4, 7])
    assert (
        sum(len(batch["request"]) for batch in trace.batches(layer=0)) == trace.requests.rows.sum()
    )
    copy = trace.save(tmp_path / "copy")
    assert_all(copy, [0, 1, 3, 4, 7])
    assert xr.open_zarr(copy.path).request.values[-1] == 4
    other = cut_off(tmp_path / "other", placed=(), waiting=(9,))
    assert_all(open_trace([other.path, trace.path]), [9, 0, 1, 3, 4, 7])
    some = trace.select(request=[1, 4], position=slice(1, None)).save(tmp_path / "some")
    assert some.saved["mark"].values.ravel().tolist() == [*range(101, 109), *range(701, 705)]


def test_plain_xarray_opens_the_waiting_requests_in_their_own_folder(tmp_path):
    cut_off(tmp_path / "t")
    (part,) = (tmp_path / "t").glob("waiting/*")
    assert xr.open_zarr(part, group="requests").prompt_index.values.tolist() == [7, 3, 4]
    truth = np.concatenate([values(number)["resid_post"] for number in (7, 3, 4)])
    np.testing.assert_array_equal(xr.open_zarr(part).resid_post, truth)


def test_labelling_gives_waiting_requests_their_places_for_good(tmp_path):
    trace = cut_off(tmp_path / "t").label(n={0: "a", 4: "e"})
    for one in (trace, open_trace(trace.path)):
        assert_all(one, [0, 1, 3, 4, 7])
        assert one.select(n="e").requests.prompt_index.tolist() == [7]
    assert not (tmp_path / "t" / "waiting").exists()


def test_labels_are_refused_once_the_numbers_have_moved(tmp_path):
    trace = cut_off(tmp_path / "t")
    with requests_of(tmp_path / "t", "a") as requests:
        append(requests, 2)
        requests.move_all()
        requests.commit(complete=True)
    with pytest.raises(StoreError, match="other numbers"):
        trace.label(n={2: "three"})
    assert_all(open_trace(trace.path), [0, 1, 2, 3, 4, 7])
    assert "n" not in open_trace(trace.path).requests


def test_a_lost_part_is_damage(tmp_path):
    trace = cut_off(tmp_path / "t")
    next((tmp_path / "t").glob("waiting/*/resid_post/c.*")).unlink()
    with pytest.raises(DamagedStoreError, match="resid_post"):
        trace.verify()
    with pytest.raises(DamagedStoreError, match="is missing"):
        trace.dataset.resid_post.load()
    shutil.rmtree(tmp_path / "t" / "waiting")
    with pytest.raises(DamagedStoreError, match="held finished requests"):
        open_trace(tmp_path / "t")


def test_waiting_requests_replace_an_old_trace_and_are_replaced_themselves(tmp_path):
    numbered(tmp_path / "t", [5, 6])
    with requests_of(tmp_path / "t", "w") as requests:
        for number in (1, 2):
            append(requests, number, is_their_turn=False)
            requests.commit()
        assert_all(open_trace(tmp_path / "t"), [1, 2])
        append(requests, 0)
        list(requests.move([item(1)]))
        requests.commit()
    assert_all(open_trace(tmp_path / "t"), [0, 1, 2])
    assert_holds(numbered(tmp_path / "t", [8], "w"), [8])
    assert [path.name for path in tmp_path.iterdir()] == ["t"]
