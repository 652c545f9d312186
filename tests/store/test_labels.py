"""A label keeps its type and value on every way through a store, or is refused."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pytest
import zarr

from lensvllm import open_trace
from lensvllm.corpus.prompts import Corpus
from lensvllm.errors import UsageError
from lensvllm.store import joined, labels, snapshot, source
from tests.support.stores import numbered

A, B = 1234567890123456789, 1234567890123456790
DAYS = np.array(["2024-01-01", "2024-01-02", "2024-01-03"], "datetime64[ns]")


def typed(values):
    """Python's own values with their types, so that 1, 1.0 and True differ."""
    return [None if pd.isna(value) else (type(value), value) for value in values]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("labels") / "t", range(3))


@pytest.mark.parametrize("values", [(A, B), (2**64 - 1, 2**64 - 2), (-(2**63), 1 - 2**63)])
def test_large_integers_stay_exact_beside_gaps_on_every_way(tmp_path, values):
    first, second = values
    trace = numbered(tmp_path / "t", [0, 1]).label(id=values)
    trace.label_tokens(mark={(0, 0): first, (1, 0): second})
    trace.label_spans("span", [(0, 0, 1, first), (1, 0, 1, second)])
    appended = numbered(tmp_path / "t", [2], "a")
    saved = appended.save(tmp_path / "saved")
    halves = [appended.select(request=n).save(tmp_path / str(n)).path for n in (0, [1, 2])]
    for trace in (appended, saved, open_trace(halves)):
        assert typed(trace.requests.id.tolist()) == typed([first, second, None])
        starts = trace.dataset.position.values == 0
        (batch,) = trace.batches(layer=0)
        in_order = np.lexsort([batch["request"], batch["position"]])[:3]
        for name in ("id", "mark", "span"):
            assert typed(trace.dataset[name].values[starts]) == typed([first, second, None])
            assert typed(batch[name][in_order]) == typed([first, second, None])
            assert trace.select(**{name: [second, 0.5]}).requests.index.tolist() == [1]
    counts = appended.select(request=[0, 1]).experts.counts(by="id")
    assert typed(counts.id.values.tolist()) == typed(sorted(values))
    assert typed(appended.pool().id.values) == typed([first, second, None])
    groups = zarr.open_group(saved.path, mode="r")["labels"].groups()
    assert {tuple(group["value"][:].tolist()) for _, group in groups} == {values}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([A, None, B], [A, None, B]),
        ([np.int64(A), np.nan, np.uint64(B)], [A, None, B]),
        (pd.Series([A, None, B], dtype="Int64"), [A, None, B]),
        (pd.Series([A, None, B], dtype="int64[pyarrow]"), [A, None, B]),
        (pd.Categorical.from_codes([0, -1, 1], [A, B]), [A, None, B]),
        (np.ma.array([A, 0, B], mask=[0, 1, 0]), [A, None, B]),
        (np.array([2**63, 1, 2**64 - 1], np.uint64), [2**63, 1, 2**64 - 1]),
        (np.array([1, 2, 3], np.uint8), [1, 2, 3]),
        (pd.Series([True, None, False], dtype="boolean"), [True, None, False]),
        (np.array([0.5, np.inf, np.nan], np.float16), [0.5, np.inf, None]),
        (["a\0b", "a\0c", "a"], ["a\0b", "a\0c", "a"]),
        ("a\0", ["a\0"] * 3),
        # Floats hold these exactly.
        ([1, None, 2**53], [1.0, None, 2.0**53]),
        ([1, 2.5, 2**60], [1.0, 2.5, 2.0**60]),
    ],
)
def test_label_and_collect_keep_every_kind_of_value(shared, given, expected):
    shared.label(kind=given)
    assert typed(open_trace(shared.path).requests.kind.tolist()) == typed(expected)
    first = shared.select(kind=expected[0]).requests.kind.tolist()
    assert first == [expected[0]] * expected.count(expected[0])
    collected = Corpus(["a", "b", "c"], {"kind": given}).labels["kind"]
    assert typed(collected.decode().tolist()) == typed(expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (DAYS, "dates"),
        (list(DAYS), "dates"),
        (DAYS[0], "dates"),
        (DAYS - DAYS[0], "dates"),
        (pd.Series(DAYS), "dates"),
        (datetime.date(2024, 1, 1), "dates"),
        ([1, True, 0], "all text, all numbers"),
        ([1j, 1, 2], "all text, all numbers"),
        (decimal.Decimal("0.1"), "all text, all numbers"),
        ([A, B, 0.5], "would be rounded"),
        ([float(2**53), np.int64(2**53 + 1), 0.5], "would be rounded"),
        ([2**64, 1, 2], "would be rounded"),
        ([2**63, -1, 2], "would be rounded"),
        ([10**400, 1.5, 2], "would be rounded"),
        ("\ud83d", "surrogate"),
    ],
)
def test_what_cannot_be_kept_exactly_is_refused(shared, given, message):
    with pytest.raises(UsageError, match=message):
        shared.label(refused=given)
    with pytest.raises(UsageError, match=message):
        Corpus(["a", "b", "c"], {"refused": given})


def test_a_later_call_or_a_join_never_rounds_earlier_values(tmp_path):
    trace = numbered(tmp_path / "t", [0, 1]).label(id=[A, B], flag=[1, 0])
    with pytest.raises(UsageError, match="would be rounded"):
        trace.label(id={1: 0.5})
    with pytest.raises(UsageError, match="all text, all numbers"):
        trace.label(flag={1: True})
    other = numbered(tmp_path / "u", [2]).label(id=0.5)
    with pytest.raises(UsageError, match=f"integers for requests in {trace.path}; numbers for"):
        open_trace([trace.path, other.path])
    assert open_trace(trace.path).requests.id.tolist() == [A, B]


def test_labelling_reads_no_other_label_and_joining_encodes_each_value_once(tmp_path, monkeypatch):
    paths = [numbered(tmp_path / str(n), [n]).label(id=f"id {n}").path for n in range(6)]
    read, encoded, encode = [], [], labels.Label.encode

    def counted_read(stored, group):
        read.append(stored.manifest.nodes[group]["attributes"]["name"])
        return labels.read_label(stored, group)

    def counted_encode(name, over, values):
        encoded.extend(values)
        return encode(name, over, values)

    for module in (joined, snapshot, source):
        monkeypatch.setattr(module, "read_label", counted_read)
    monkeypatch.setattr(labels.Label, "encode", counted_encode)
    whole = open_trace(paths)
    assert encoded == [f"id {n}" for n in range(6)]
    for trace in (whole, open_trace(paths[0])):
        read.clear()
        trace.label(a=1).label_tokens(b=2).label_spans("c", [(0, 0, 1)])
        assert set(read) == {"a", "b", "c"}
    assert whole.requests.id.tolist() == [f"id {n}" for n in range(6)]
