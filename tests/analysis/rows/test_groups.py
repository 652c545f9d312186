import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from lensvllm import LensWarning
from lensvllm.analysis import arguments
from lensvllm.analysis.rows import blockwise
from lensvllm.errors import UsageError
from lensvllm.store.arrays import StoredArrays
from tests.support.traces import random_trace

MEASURES = {
    "counts": lambda t, by: t.experts.counts(by),
    "weighted": lambda t, by: t.experts.utilization(by, weighted=True),
    "max_violation": lambda t, by: t.experts.max_violation(by),
    "balance_loss": lambda t, by: t.experts.balance_loss(by),
    "agreement": lambda t, by: t.experts.agreement(by),
    "entropy": lambda t, by: t.experts.entropy(by),
    "margin": lambda t, by: t.experts.margin(by),
    "vocabulary": lambda t, by: t.experts.vocabulary_specialization(token_ids=[97, 99], by=by),
    "coactivation": lambda t, by: t.experts.coactivation(by=by),
    "transitions": lambda t, by: t.experts.transitions(by=by),
    "repetition": lambda t, by: t.experts.repetition(by).any_expert,
    "rank_load": lambda t, by: t.experts.rank_load(4, by=by),
    "balancedness": lambda t, by: t.experts.balancedness(4, by=by),
    "norms": lambda t, by: t.activations.norms(by=by),
    "layer_similarity": lambda t, by: t.activations.layer_similarity(by=by),
    "project": lambda t, by: t.activations.project(np.arange(16), by=by),
}


@pytest.mark.parametrize("measure", MEASURES.values(), ids=MEASURES)
def test_a_group_s_result_is_that_of_selecting_the_group(uniform, measure):
    grouped, alone = measure(uniform, "domain"), measure(uniform.select(domain="b"), None)
    assert {"chance", "description"} <= grouped.attrs.keys() & alone.attrs.keys()
    assert_allclose(
        grouped.sel(domain="b"), alone.mean("token") if "token" in alone.dims else alone
    )


@pytest.mark.parametrize("by", ["position", "token_text", "prompt_index", ["request", "token_id"]])
def test_grouped_counts_agree_with_pandas(uniform, by):
    part = uniform.select(where=np.arange(20_000) % 7 > 0)
    table = part.dataset.expert_ids.reset_coords().to_dataframe().reset_index()
    table["prompt_index"] = table["request"]
    names = [by] if isinstance(by, str) else by
    expected = table.groupby([*names, "moe_layer", "expert_ids"]).size()
    counts = part.experts.counts(by).to_series()
    assert counts[counts > 0].to_dict() == expected.to_dict()


def test_rows_without_a_label_are_left_out_with_a_warning_at_the_caller(tmp_path):
    trace = random_trace(tmp_path / "t", ["ab", "cde", "f"]).label(level=[2, None, 1])
    with pytest.warns(LensWarning, match="leaves out 3 of 6 rows") as caught:
        counts = trace.experts.counts(by="level")
    assert caught[0].filename == __file__
    assert counts.level.dtype.kind == "i"
    assert counts.sum("expert").isel(moe_layer=0).to_series().to_dict() == {1: 2, 2: 4}
    assert counts.unlabelled_tokens == 3
    with pytest.raises(UsageError, match="leaves no row"):
        trace.select(request=1).experts.counts(by="level")


def test_a_row_that_lacks_one_of_two_labels_is_in_no_group(tmp_path):
    trace = random_trace(tmp_path / "t", ["a", "bc", "def"])
    trace.label(one=["p", "q", "q"], two=["r", None, "s"])
    with pytest.warns(LensWarning, match="leaves out 2 of 6 rows"):
        assert trace.experts.counts(["one", "two"]).tokens.values.tolist() == [[1, 0], [0, 3]]


def test_a_request_without_rows_makes_no_group_and_no_pooled_vector(tmp_path):
    trace = random_trace(tmp_path / "t", ["a", "", "bc"]).label(kind=["p", "q", "r"])
    assert trace.experts.counts("kind").tokens.to_series().to_dict() == {"p": 1, "r": 2}
    assert np.array_equal(trace.pool(how="last").sel(request=2), trace[2].resid_post[-1])
    assert trace.pool().request.values.tolist() == [0, 2]


def test_a_combination_without_rows_is_nan_and_not_zero(small):
    shares = small.experts.utilization(by=["domain", "generated"])
    assert shares.sel(domain="y", generated=True).isnull().all()
    assert shares.sel(domain="x", generated=True, moe_layer=1).values.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("by", "message"),
    [
        ("domian", "Did you mean 'domain'"),
        (["domain", "domain"], "twice"),
        ("moe_layer", "not needed"),
        (pd.Series(["x", "y"]), r"trace\.label"),
    ],
)
def test_a_bad_by_says_what_to_do(uniform, by, message):
    with pytest.raises(UsageError, match=message):
        uniform.experts.counts(by=by)


def test_too_many_groups_are_refused_before_any_site_is_read(uniform, monkeypatch):
    monkeypatch.setattr(blockwise, "each_block", None)
    with pytest.raises(UsageError, match=f"limit is {arguments.MOST_CELLS:,}. Group by something"):
        uniform.experts.counts(by=["request", "position", "token_id", "next_token_id"])


@pytest.mark.parametrize("measure", MEASURES.values(), ids=MEASURES)
def test_no_measure_reads_more_of_a_site_than_a_block_at_once(uniform, measure, monkeypatch):
    lengths, read = [], StoredArrays.read

    def spy(self, path, key):
        values = read(self, path, key)
        if values.ndim > 1:
            lengths.append(len(values))
        return values

    monkeypatch.setattr(StoredArrays, "read", spy)
    monkeypatch.setattr(blockwise, "LONGEST_BLOCK", 1024)
    measure(uniform, "domain")
    assert max(lengths) <= 1024 < sum(lengths)


def test_blocks_whose_results_are_large_go_out_two_at_a_time(monkeypatch):
    waves = []

    def scheduler(graph, keys, **options):
        waves.append(len(keys))
        return dask.get(graph, keys)

    monkeypatch.setattr(blockwise, "LONGEST_BLOCK", 1)
    with dask.config.set(scheduler=scheduler):
        assert blockwise.each_row(np.negative, np.arange(18)).tolist() == list(range(0, -18, -1))
        assert waves == [2, 16]
        monkeypatch.setattr(blockwise, "_WAVE_BYTES", 8)
        blockwise.each_row(np.negative, np.arange(6))
        assert waves[2:] == [2, 2, 2]


def test_measures_run_in_other_processes(uniform):
    part = uniform.select(request=range(20), moe_layer=[0, 2])
    here = [measure(part, "domain") for measure in MEASURES.values()]
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        dask.config.set(scheduler="processes", pool=pool),
    ):
        for measure, expected in zip(MEASURES.values(), here, strict=True):
            xr.testing.assert_allclose(measure(part, "domain"), expected)
