import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from lensvllm import LensWarning
from lensvllm.errors import UsageError
from lensvllm.plan.vocabulary import Vocabulary
from tests.support.traces import random_sites, random_trace, request, row_count, write_trace


def marked(path, pieces, text, span):
    """The places of the pieces that a span of the prompt ``text`` labels."""
    pieces = [piece.encode() if isinstance(piece, str) else piece for piece in pieces]
    special = [i for i, piece in enumerate(pieces) if piece == b"<s>"]
    item = replace(request(range(len(pieces))), prompt=text)
    vocabulary = Vocabulary.from_pieces(pieces, special)
    trace = write_trace(path, [item], random_sites(len(pieces)), vocabulary=vocabulary)
    return np.flatnonzero(trace.label_spans("it", [(0, *span)]).dataset.it).tolist()


@pytest.mark.parametrize(
    ("pieces", "text", "span", "expected"),
    [
        pytest.param(["the", " cat", " sat"], "the cat sat", (4, 7), [1], id="plain"),
        pytest.param(["the", " cat", " sat"], "the cat sat", (2, 4), [0, 1], id="overlap"),
        pytest.param(["<s>", "a", "b"], "ab", (0, 1), [1], id="added BOS"),
        pytest.param(["<s>", "a", "b"], "<s>ab", (3, 4), [1], id="written BOS"),
        pytest.param(["<s>", "<s>", "a"], "<s>a", (0, 3), [1], id="doubled BOS"),
        pytest.param(["a", "<s>", "b"], "ab", (0, 2), [0, 2], id="skipped special"),
        pytest.param(["<s>", " Hi", " you"], "Hi you", (1, 2), [1], id="added space"),
        pytest.param(["<s>", " ", "1", "2"], "12", (0, 1), [2], id="added lone space"),
        pytest.param(["<s>", " a", "b"], "<s>\nab", (5, 6), [2], id="stripped newline"),
        pytest.param(
            [b"\xe7\x8c", b"\xab\xe7", b"\x8a\xac", "!"], "猫犬!", (1, 2), [1, 2], id="split"
        ),
        pytest.param(["<s>", b"\xf0\x9f", b"\x98\x80a", "b"], "😀ab", (1, 2), [2], id="emoji"),
        pytest.param(["caf", "é", " x"], "cafe\u0301 x", (6, 7), [2], id="normalized"),
        pytest.param(["a", b"\xe7\x8c", "b"], "a\ufffdb", (2, 3), [2], id="broken character"),
        pytest.param(["a", "b.c", "d"], "ab", (1, 2), [1], id="stop string"),
    ],
)
def test_a_span_labels_the_tokens_that_spell_it(tmp_path, pieces, text, span, expected):
    assert marked(tmp_path / "t", pieces, text, span) == expected


def test_tokens_that_do_not_spell_the_text_are_refused_and_not_guessed(tmp_path):
    assert marked(tmp_path / "a", ["ab", "xy"], "abcdxy", (0, 2)) == [0]
    with pytest.raises(UsageError, match="from character 2 on"):
        marked(tmp_path / "b", ["ab", "xy"], "abcdxy", (4, 6))


@pytest.mark.parametrize(
    "spans",
    [
        [(0, 0, 2, "p"), (1, 1, 2, "q")],
        {0: [(0, 2, "p")], 1: [(1, 2, "q")]},
        pd.DataFrame({"request": [0, 1], "start": [0, 1], "stop": [2, 2], "value": ["p", "q"]}),
    ],
)
def test_spans_with_values_leave_other_rows_unlabelled(tmp_path, spans):
    trace = random_trace(tmp_path / "t", ["abc", "de"]).label_spans("part", spans)
    assert "".join(trace.dataset.part.fillna("-").values) == "pp--q"


def test_marks_in_prompt_and_output_add_up_on_a_selection(tmp_path):
    requests = [request("11"), request("é1b", "c23", prompt_index=1)]
    trace = write_trace(tmp_path / "t", requests, random_sites(sum(map(row_count, requests))))
    part, digits = trace.select(request=1, position=slice(1, None)), re.compile(r"\d+")
    part.label_spans("digit", digits).label_spans("digit", digits, text="output")
    assert trace.dataset.digit.values.tolist() == [None] * 3 + [False, True, False, False, True]


def test_new_spans_replace_the_old_ones_in_the_texts_that_they_name(tmp_path):
    trace = random_trace(tmp_path / "t", ["ab", "cd"]).label_spans("it", re.compile("[ac]"))
    assert trace.label_spans("it", [(0, 1, 2)]).dataset.it.values.tolist() == [0, 1, 1, 0]
    assert trace.label_spans("it", re.compile("d")).dataset.it.values.tolist() == [0, 0, 0, 1]


def test_spans_whose_tokens_have_no_row_give_a_warning(tmp_path):
    trace = write_trace(tmp_path / "t", [request("a", "b")], random_sites(1))
    with pytest.warns(LensWarning, match="cover no row"):
        trace.label_spans("it", [(0, 0, 1)], text="output")


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([(0, 1, 9)], "has 3 characters"),
        ([(0, 2, 2)], "empty or out of range"),
        ([(5, 0, 1)], "request 5, which this trace lacks"),
        ([(0, 1)], "is not a span"),
        ("abc", r"re\.compile"),
        (7, "cannot be read"),
        (re.compile("z"), "no span"),
    ],
)
def test_bad_spans_say_what_to_give(tmp_path, spans, message):
    with pytest.raises(UsageError, match=message):
        random_trace(tmp_path / "t", ["abc"]).label_spans("it", spans)
