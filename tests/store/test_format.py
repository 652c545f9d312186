import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from lensvllm import open_trace
from lensvllm.store import schema
from tests.support.stores import add, assert_holds, assert_rows, numbered, text, writer
from tests.support.traces import END, random_sites, request, write_trace

PLAIN_READER = """
import json, sys, warnings
import xarray as xr, zarr, pandas
warnings.simplefilter("error")
groups = [None, "requests", "steps", "vocabulary", "routing"]
root, requests, *_ = [xr.open_zarr(sys.argv[1], group=group).load() for group in groups]
labels = {
    group.attrs["name"]: group["value"][:][group["code"][:]].tolist()
    for _, group in zarr.open_group(sys.argv[1], mode="r")["labels"].groups()
}
xr.open_datatree(sys.argv[1], engine="zarr", group="requests").load()
assert not {"lensvllm", "torch", "vllm"} & set(sys.modules)
print(json.dumps({
    "sites": sorted(root.data_vars), "coords": sorted(root.coords), "labels": labels,
    "text": "".join(root.token_text.values), "prompts": requests.prompt.values.tolist(),
    "types": [str(root[name].dtype) for name in ("next_token_id", "expert_ids", "special")],
}))
"""


def test_plain_xarray_opens_every_group_without_a_warning(tmp_path):
    trace = numbered(tmp_path / "t", range(40)).label(parity=["even", "odd"] * 20)
    seen = json.loads(subprocess.check_output([sys.executable, "-c", PLAIN_READER, trace.path]))
    assert seen["sites"] == ["expert_ids", "expert_weights", "resid_post", "router_logits"]
    assert {*schema.ROW_COORDINATES, "layer", "moe_layer"} <= set(seen["coords"])
    assert seen["prompts"] == [text(n) for n in range(40)]
    assert seen["text"] == "".join(seen["prompts"])
    assert seen["labels"] == {"parity": ["even", "odd"] * 20}
    assert seen["types"] == ["int32", "int16", "bool"]


def test_zarr_reads_what_many_commits_and_appends_wrote(tmp_path):
    for start in range(0, 18, 6):
        with writer(tmp_path / "t", "a") as out:
            for number in range(start, start + 6):
                add(out, [number])
                out.commit()
    for consolidated in (True, False):
        assert_rows(xr.open_zarr(tmp_path / "t", consolidated=consolidated, chunks=None), range(18))
    assert_holds(open_trace(tmp_path / "t"), range(18))


def test_any_index_reads_what_zarr_reads(tmp_path):
    stored = numbered(tmp_path / "t", range(12))._snapshot.stored
    root = zarr.open_group(tmp_path / "t", mode="r")
    truth = {name: root[name][:] for name in ("resid_post", "expert_ids", "token_text", "layer")}

    @settings(max_examples=300, deadline=None, derandomize=True, database=None)
    @given(st.data(), st.sampled_from(sorted(truth)))
    def compare(data, name):
        key, expected = [], truth[name]
        for size in expected.shape:
            one = st.integers(-size, size - 1)
            many = st.lists(one, max_size=9).map(lambda picks: np.array(picks, int))
            key.append(data.draw(one | st.slices(size) | many))
        for axis, part in reversed(list(enumerate(key))):
            expected = expected[(*[slice(None)] * axis, part)]
        found = stored.read(name, tuple(key))
        assert (found.shape, found.tolist()) == (np.shape(expected), np.array(expected).tolist())

    compare()


@pytest.mark.parametrize("mask", [0xFFFF0000, 0xFFFFFFFF], ids=["bfloat16", "float32"])
def test_values_are_exact_and_16_bit_ones_take_half_the_room(tmp_path, monkeypatch, mask):
    monkeypatch.undo()
    values = random_sites(2500, layers=4, hidden=1024)["resid_post"]
    values[0, 0, :5] = 1e5, np.inf, np.nan, -0.0, 1e-40
    bits = values.view("u4") & np.uint32(mask)
    trace = write_trace(tmp_path / "t", [request("x" * 2500)], {"resid_post": bits.view("f4")})
    for dataset in (xr.open_zarr(tmp_path / "t"), trace.dataset):
        assert np.array_equal(dataset.resid_post.values.view("u4"), bits)
    size = sum(path.stat().st_size for path in (tmp_path / "t/resid_post").iterdir())
    assert size / bits.nbytes < (0.5 if mask == 0xFFFF0000 else 1.01)


def test_rows_that_equal_the_fill_value_are_stored_too(tmp_path):
    values = np.full((70, 1, 8), np.nan, np.float32)
    trace = write_trace(tmp_path / "t", [request("x" * 70)], {"resid_post": values})
    trace.verify()
    assert np.isnan(trace.dataset.resid_post.values).all()


def test_the_file_count_follows_bytes_not_requests_times_layers(tmp_path, monkeypatch):
    monkeypatch.undo()
    counts = []
    for prompts in (1, 1000):
        requests = [request("short", prompt_index=i) for i in range(prompts)]
        write_trace(tmp_path / str(prompts), requests, random_sites(5 * prompts, 12, 64))
        counts.append(sum(path.is_file() for path in (tmp_path / str(prompts)).rglob("*")))
    nodes = sum(1 for _ in (tmp_path / "1000").rglob("zarr.json"))
    assert counts[0] == counts[1] < 2 * nodes


def test_writing_four_times_the_tokens_takes_the_same_memory(tmp_path, monkeypatch):
    monkeypatch.undo()
    peaks, rows = [], random_sites(1000, 1, 256)["resid_post"]
    # Both runs fill a chunk of the columns, which is most of what the writer holds.
    for tokens in (40_000, 160_000):
        requests = (request("x" * 100, prompt_index=i) for i in range(tokens // 100))
        sites = {"resid_post": np.tile(rows, (tokens // 1000, 1, 1))}
        write_trace(tmp_path / "warm-up", [], sites, "w")
        tracemalloc.start()
        write_trace(tmp_path / str(tokens), requests, sites)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_skipping_special_tokens_drops_the_one_between_two_documents(tmp_path):
    sites = random_sites(6)
    trace = write_trace(tmp_path / "t", [request([END, 97, 98, END, 99, 100])], sites)
    rows = trace.select(special=False).dataset
    assert rows.position.values.tolist() == [1, 2, 4, 5]
    assert np.array_equal(rows.resid_post, sites["resid_post"][[1, 2, 4, 5]])


def test_any_text_comes_back_as_it_was(tmp_path):
    texts = ["a\0b", "\r\n", "é日本😀", " ", "nan"]
    requests = [request(t, prompt_index=i) for i, t in enumerate(texts)]
    trace = write_trace(tmp_path / "t", requests, random_sites(len("".join(texts).encode())))
    assert trace.label(copy=texts).requests.prompt.tolist() == texts
    assert open_trace(tmp_path / "t").requests["copy"].tolist() == texts


def test_a_store_without_stamps_can_be_read_and_extended(tmp_path, monkeypatch):
    def unsharded(dim, dtype, **attributes):
        return schema.ArraySpec((dim,), dtype, (64,), attributes=attributes)

    with monkeypatch.context() as patch:
        patch.setattr(schema, "column", unsharded)
        numbered(tmp_path / "t", range(9))
    for _, array in zarr.open_group(tmp_path / "t", mode="r+").arrays():
        array.with_config({"write_empty_chunks": True})[:] = array[:]
    assert b"lensvllm" not in (tmp_path / "t/resid_post/c.0.0.0").read_bytes()
    assert_holds(open_trace(tmp_path / "t"), range(9))
    assert_holds(numbered(tmp_path / "t", range(9, 20), "a"), range(20))
    assert_rows(xr.open_zarr(tmp_path / "t"), range(20))
