"""Reading, saving, exporting and drawing ranges, on a case small enough to work by hand."""

import json
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr

from lensvllm import LensError, LensWarning, open_ranges, open_trace
from lensvllm.errors import DamagedStoreError
from lensvllm.ranges.result import Ranges
from lensvllm.store.range_table import InputRange, RangeTable
from tests.support.traces import random_trace

EXPERTS = "model.layers.1.mlp.experts.down_proj"


def _dense(low, layer):
    values = np.array([low, [1, 2, 2], [0, 0, 1], [1, 2, 3]], np.float32)
    return InputRange(values, np.array(5), layer)


def make(model="org/tiny"):
    by_expert = np.stack([_dense([0, -9, 0], 1).values, np.full((4, 3), np.nan, np.float32)], 1)
    each = EXPERTS.replace("experts", "experts.{expert}")
    inputs = {
        "model.layers.0.self_attn.q_proj": _dense([-40, 0, 0], 0),
        "model.layers.0.mlp.down_proj": _dense([0, 0, 0], 0),
        "model.layers.1.self_attn.q_proj": _dense([0, 0, -8], 1),
        EXPERTS: InputRange(by_expert, np.array([5, 0]), 1, each),
        "lm_head": _dense([0, 0, 0], None),
    }
    missing = {"model.layers.2.mlp.experts.down_proj": "its weights are packed"}
    attributes = {"model": model, "tokens": "prompt", "rows": 5, "aborted_rows": 0}
    table = RangeTable(inputs, attributes | {"missing": missing})
    return Ranges(lambda: table)


def test_a_name_may_be_a_unique_ending_or_one_experts():
    ranges = make()
    assert ranges.absmax("0.self_attn.q_proj").values.tolist() == [40, 2, 2]
    assert ranges.absmax(EXPERTS).dims == ("expert", "channel")
    assert ranges.absmax("layers.1.mlp.experts.0.down_proj").values.tolist() == [1, 9, 2]
    assert not ranges["experts.1.down_proj"].observed
    assert ranges.count(EXPERTS).values.tolist() == [5, 0]
    statistics = (ranges.min, ranges.max, ranges.mean, ranges.variance)
    assert [float(read("lm_head")[2]) for read in statistics] == [0, 2, 1, 3]
    assert ("lm_head" in ranges, "q_proj" in ranges, 3 in ranges) == (True, False, False)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("q_proj", "ending of 2 names"),
        ("model.layers.0.self_attn.q_prj", "Did you mean 'model.layers.0.self_attn.q_proj'"),
        ("head", "no ranges for 'head'"),
        ("experts.7.down_proj", "experts are 0 to 1"),
        ("layers.2.mlp.experts.0.down_proj", "weights are packed"),
        (3, "is text"),
    ],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(LensError, match=message):
        make().absmax(name)


def test_changing_a_result_changes_nothing_that_is_read_later():
    ranges = make()
    ranges.max("lm_head")[:] = 99
    ranges.attrs["missing"].clear()
    assert ranges.max("lm_head").values.tolist() == [1, 2, 2]
    assert "1 of 2 experts saw no row\n  ranges.missing names 1" in repr(ranges)


def test_save_returns_the_copy_as_a_traces_does(tmp_path):
    assert make().save(tmp_path / "r.zarr").table.equals(make().table)


def test_the_summary_passes_over_unobserved_experts():
    lines = make().table[["absmax", "peak_channel", "ratio"]]
    assert lines.iloc[0].tolist() == [40, 0, 20]
    assert lines.loc[EXPERTS].tolist() == [9, 1, 4.5]


def test_act_scales_has_a_torch_vector_for_each_projection_that_saw_a_row(tmp_path):
    import torch

    with pytest.warns(LensWarning, match="experts.1.down_proj"):
        torch.save(make().act_scales(), tmp_path / "scales.pt")
    scales = torch.load(tmp_path / "scales.pt")
    assert scales["model.layers.1.mlp.experts.0.down_proj"].tolist() == [1, 9, 2]
    assert len(scales) == 5
    assert {(v.dtype, v.shape) for v in scales.values()} == {(torch.float32, (3,))}


@pytest.mark.parametrize("place", ["{}/deep/ranges.zarr", "memory://{}/ranges.zarr"])
def test_saved_ranges_reopen_as_they_were_and_are_replaced_only_if_asked(tmp_path, place):
    ranges, store = make(), place.format(tmp_path)
    make("old").save(store)
    with pytest.raises(FileExistsError, match="mode='w'"):
        ranges.save(store)
    ranges.save(store, mode="w")
    again = open_ranges(store)
    assert (again.names, again.attrs) == (ranges.names, ranges.attrs)
    for name in (*ranges, "experts.0.down_proj"):
        xr.testing.assert_identical(again[name], ranges[name])
    assert not list(tmp_path.glob("deep/.*"))


def test_a_store_opens_in_plain_xarray(tmp_path):
    make().save(tmp_path / "r")
    experts = xr.open_zarr(tmp_path / "r")[EXPERTS]
    np.testing.assert_array_equal(experts.sel(statistic="min"), [[0, -9, 0], [np.nan] * 3])
    assert experts.attrs["count"] == [5, 0]


def test_saving_harms_nothing_else(tmp_path):
    random_trace(tmp_path / "trace", ["kept"])
    (tmp_path / "file").write_text("kept")
    make().save(tmp_path / "mixed")
    (tmp_path / "mixed" / "notes.txt").write_text("kept")
    for name in ("trace", "file", "mixed"):
        with pytest.raises(FileExistsError, match="something other than"):
            make().save(tmp_path / name, mode="w")
    with pytest.raises(LensError, match="mode='a'"):
        make().save(tmp_path / "new", mode="a")
    assert len(open_trace(tmp_path / "trace")) == 1
    with pytest.raises(LensError, match="open_trace"):
        open_ranges(tmp_path / "trace")
    with pytest.raises(FileNotFoundError, match="no activation ranges"):
        open_ranges(tmp_path / "new")


def test_a_failed_save_leaves_the_old_ranges_or_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    make("old").save(tmp_path / "old")
    monkeypatch.setattr("lensvllm.store.manifest.Manifest.write", full)
    for name in ("old", "new"):
        with pytest.raises(LensError, match="no room"):
            make().save(tmp_path / name, mode="w")
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    assert open_ranges(tmp_path / "old").attrs["model"] == "old"


@pytest.mark.parametrize("damage", ["is missing", "fails its checksum"])
def test_a_damaged_file_is_an_error_and_not_nan(tmp_path, damage):
    make().save(tmp_path / "r")
    chunk = tmp_path / "r" / "lm_head" / "c.0.0"
    chunk.unlink() if damage == "is missing" else chunk.write_bytes(chunk.read_bytes()[::-1])
    with pytest.raises(DamagedStoreError, match=f"lm_head/c.0.0 {damage}"):
        open_ranges(tmp_path / "r")


def test_a_later_format_is_refused(tmp_path):
    make().save(tmp_path / "r")
    root = json.loads((tmp_path / "r" / "zarr.json").read_text())
    root["attributes"]["lensvllm_ranges_format"] += 1
    (tmp_path / "r" / "zarr.json").write_text(json.dumps(root))
    with pytest.raises(LensError, match="Upgrade"):
        open_ranges(tmp_path / "r")


def test_the_figure_ranks_channels_by_their_ratio_to_the_median():
    figure = make("<b>$x$").plot.outlier_channels(n=2)
    (heatmap,) = figure.data
    assert (list(heatmap.x), list(heatmap.y)) == ([0, 2], [0, 1])
    np.testing.assert_allclose(10**heatmap.z, [[20, 1], [1, 4]], rtol=1e-6)
    assert "<b>" not in figure.layout.title.subtitle.text


def test_the_figure_of_a_layers_experts_leaves_the_unobserved_blank():
    plot = make().plot
    figure = plot.outlier_channels(EXPERTS)
    assert np.isnan(figure.data[0].z).all(1).tolist() == [False, True]
    assert "1 expert that saw no token" in figure.layout.title.subtitle.text
    with pytest.raises(LensError, match=r"'mlp.down_proj', 'mlp.experts.down_proj'"):
        plot.outlier_channels("down_proj")
    with pytest.raises(LensError, match="more than the 64"):
        plot.outlier_channels(n=65)


def test_saved_ranges_need_neither_torch_nor_vllm(tmp_path):
    make().save(tmp_path / "r")
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["vllm", "torch", "transformers"]))
import lensvllm
ranges = lensvllm.open_ranges({str(tmp_path / "r")!r})
ranges.plot.outlier_channels(), ranges.table
try:
    ranges.act_scales()
except lensvllm.LensError as error:
    print(error)
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "torch is not installed" in run.stdout, run.stderr
