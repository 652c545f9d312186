import numpy as np
import pandas as pd
import pytest

from lensvllm import open_trace
from lensvllm.errors import LensWarning, UsageError
from tests.support.traces import random_sites, request, write_trace


@pytest.fixture
def trace(tmp_path):
    """Two prompts with two samples each, of two rows."""
    requests = [request("ab", prompt_index=i // 2, sample=i % 2) for i in range(4)]
    return write_trace(tmp_path / "t", requests, random_sites(8))


def gaps_as_none(values):
    return [None if pd.isna(value) else value for value in values]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (list("wxyz"), list("wxyz")),
        (["p", "q"], list("ppqq")),
        (np.array([0.5, 2]), [0.5, 0.5, 2, 2]),
        ("all", ["all"] * 4),
        ([True, None, False, True], [True, None, False, True]),
        ({3: "z", 0: "w"}, ["w", None, None, "z"]),
        (pd.Series([7, 8], [2, 1]).rename_axis("request"), [None, 8, 7, None]),
    ],
)
def test_labels_are_stored_by_request_or_by_prompt(trace, given, expected):
    trace.label(kind=given)
    assert gaps_as_none(open_trace(trace.path).requests.kind) == expected
    assert gaps_as_none(trace.dataset.kind.values[::2]) == expected


def test_labelling_a_selection_leaves_other_requests_alone(trace):
    part = trace.label(kind="old").select(sample=1)
    part.label(kind=["p", "q"])
    assert trace.requests.kind.tolist() == ["old", "p", "old", "q"]
    assert part.requests.kind.tolist() == ["p", "q"]


def test_a_selection_keeps_its_rows_when_its_label_changes(trace):
    part = trace.label(kind=["p", "q"]).select(kind="p")
    trace.label(kind="r")
    assert part.requests.kind.to_dict() == {0: "r", 1: "r"}


def test_none_selects_what_has_no_label(trace):
    assert trace.label(kind={0: "p"}).select(kind=None).requests.index.tolist() == [1, 2, 3]


def test_rows_take_a_value_each_one_for_all_or_single_ones(trace):
    trace.label_tokens(late=trace.dataset.position > 0)
    assert trace.select(late=True).dataset.token_text.values.tolist() == ["b"] * 4
    part = trace.select(request=[1, 3])
    part.label_tokens(part="rest").label_tokens(part={(3, 1): "it"})
    expected = [None, None, "rest", "rest", None, None, "rest", "it"]
    assert gaps_as_none(open_trace(trace.path).dataset.part.values) == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.label(), "No label was given"),
        (lambda t: t.label(kind=[1, 2, 3]), "4 requests from 2 prompts"),
        (lambda t: t.label(kind={4: "p"}), "request 4, which this trace lacks"),
        (lambda t: t.label(kind=pd.Series(["p", "q"])), r"list\(series\)"),
        (lambda t: t.label(kind=pd.Series(["p", "q"], [1, 1])), "twice"),
        (lambda t: t.label(kind={"p", "q"}), "in order"),
        (lambda t: t.label(kind=["p", 1]), "all text, all numbers"),
        (lambda t: t.label(kind=[[1], [2]]), "all text, all numbers"),
        (lambda t: t.label(kind=np.ones((4, 2))), "flat list"),
        (lambda t: t.label(kind="p", role="user"), "cannot be called 'role'"),
        (lambda t: t.label(prompt="p"), "cannot be called 'prompt'"),
        (lambda t: t.label(expert="p"), "cannot be called 'expert'"),
        (lambda t: t.label_tokens(kind=[1, 2]), "has 8 rows"),
        (lambda t: t.label_tokens(kind={(0, 2): "p"}), "no such row"),
        (lambda t: t.label_tokens(kind={0: "p"}), r"\(request, position\) pairs"),
    ],
)
def test_a_bad_label_says_what_to_do_and_stores_nothing(trace, call, message):
    with pytest.raises(UsageError, match=message):
        call(trace)
    assert "kind" not in open_trace(trace.path).dataset.coords


def test_a_shuffled_series_warns_of_both_readings_and_either_can_be_chosen(trace, recwarn):
    shuffled = pd.Series(list("wxyz"), [2, 0, 3, 1])
    trace.label(by_order=shuffled.tolist(), by_index=shuffled.rename_axis("request"))
    trace.label(in_order=shuffled.sort_index())
    assert not [one for one in recwarn if one.category is LensWarning]
    with pytest.warns(LensWarning, match=r"matched by that index.*tolist\(\).*rename_axis"):
        trace.label(unnamed=shuffled)
    assert trace.requests.by_order.tolist() == list("wxyz")
    for name in ("by_index", "in_order", "unnamed"):
        assert trace.requests[name].tolist() == list("xzwy")


def test_a_shuffled_mask_warns_and_is_read_in_order(trace):
    mask = pd.Series([True] + [False] * 7, range(7, -1, -1))
    with pytest.warns(LensWarning, match=r"out of order.*to_numpy\(\).*sort_index\(\)"):
        part = trace.select(where=mask)
    assert (*part.dataset.request.values, *part.dataset.position.values) == (0, 0)
