import numpy as np
import pytest
from numpy.testing import assert_allclose

from lensvllm.errors import UsageError
from lensvllm.plan.routing import RoutingRule
from tests.support.traces import request, write_trace


def test_vocabulary_specialization_matches_the_hand_count(small):
    shares = small.experts.vocabulary_specialization(layer=1, min_count=2)
    assert shares.dims == ("token_id", "expert")
    assert shares.token_string.values.tolist() == ["a", "b"]
    assert shares.tokens.values.tolist() == [3, 2]
    assert shares.values.tolist() == [[1, 1, 0, 0], [1, 0, 1, 0]]


def test_next_tokens_leave_out_the_row_that_has_none(small):
    shares = small.experts.vocabulary_specialization(layer=3, of="next", min_count=1)
    assert shares.token_string.values.tolist() == ["b", "a", "c", "d"]
    assert shares.sel(token_id=ord("b")).values.tolist() == [0.5] * 4


def test_random_routing_has_vocabulary_specialization_at_chance(uniform):
    shares = uniform.experts.vocabulary_specialization()
    assert shares.shape == (10, 3, 16)
    assert_allclose(shares, shares.chance, atol=0.04)
    assert_allclose(uniform.experts.top_tokens(0, 3).share, shares.chance, atol=0.04)


def test_top_tokens_match_the_hand_count(small):
    table = small.experts.top_tokens(layer=3, expert=2)
    assert table[["text", "visits", "tokens"]].values.tolist() == [["b", 2, 2], ["a", 2, 3]]
    assert_allclose(table.evidence, [0.3424, 0.2077], atol=1e-4)
    assert small.experts.top_tokens(3, 2, n=1, of="next", order="visits").text.tolist() == ["a"]


def test_evidence_ranks_a_regular_above_a_single_visit_and_a_common_token(tmp_path):
    ids = np.array([0] + [0] * 9 + [1] + [0] * 20 + [1] * 180).reshape(-1, 1, 1)
    requests = [request("s" + "r" * 10 + "c" * 200)]
    experts = write_trace(
        tmp_path / "t", requests, {"expert_ids": ids}, rule=RoutingRule(2, 1)
    ).experts
    firsts = [experts.top_tokens(0, 0, order=o).text[0] for o in ("evidence", "share", "visits")]
    assert firsts == ["r", "s", "c"]


def test_examples_are_the_heaviest_rows_in_context(small):
    table = small.experts.examples(layer=1, expert=0, n=4, context=1)
    assert table[["request", "position", "slot", "before", "text", "after"]].values.tolist() == [
        [0, 2, 0, "b", "a", "c"],
        [0, 0, 0, "", "a", "b"],
        [0, 1, 0, "a", "b", "a"],
        [1, 1, 1, "a", "b", ""],
    ]
    assert_allclose(table.weight, [0.9, 0.75, 0.6, 0.45], 1e-6)
    assert table.attrs["chance"] == pytest.approx(0.5)
    assert small.experts.examples(1, 0, distinct="token_id").index.tolist() == [2, 1]


def test_context_comes_from_the_whole_request_even_in_a_selection(small):
    table = small.select(generated=True).experts.examples(layer=-1, expert=0)
    assert table[["before", "text", "after"]].values.tolist() == [["aba", "c", "d"]]


def test_a_dead_expert_has_empty_tables(small):
    assert small.experts.top_tokens(1, 3).empty
    assert list(small.experts.examples(1, 3).text) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.top_tokens(7, 0), "MoE layers 0 to 2"),
        (lambda e: e.top_tokens(0, 16), "experts are 0 to 15"),
        (lambda e: e.examples(0, -1), "experts are 0 to 15"),
        (lambda e: e.examples("0", 1), "must be a layer's number"),
        (lambda e: e.examples(0, 1, n=0), "at least 1"),
        (lambda e: e.top_tokens(0, 1, of="nxt"), "Did you mean 'next'"),
        (lambda e: e.vocabulary_specialization(min_count=10**6), "Lower min_count"),
        (lambda e: e.vocabulary_specialization(token_ids=[97, 5]), r"names \[5\]"),
        (lambda e: e.vocabulary_specialization(token_ids=["a"]), "list of integers"),
    ],
)
def test_bad_arguments_say_what_is_true(uniform, call, message):
    with pytest.raises(UsageError, match=message):
        call(uniform.experts)
