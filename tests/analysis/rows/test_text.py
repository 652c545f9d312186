import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lensvllm.analysis.rows.text import display_texts, in_context
from lensvllm.plan.vocabulary import Vocabulary
from tests.support.traces import BYTES


def test_a_split_character_goes_to_the_token_that_completes_it():
    assert display_texts(BYTES, "a猫😀".encode()) == ["a", "", "", "猫", "", "", "", "😀"]
    assert display_texts(BYTES, "a猫".encode(), repeat=True) == ["a", "猫", "猫", "猫"]


def test_a_stray_byte_is_an_escape_on_its_own_token():
    assert display_texts(BYTES, b"\xab<\xe7\x8c") == ["\\xab", "<", "\\xe7", "\\x8c"]


def test_no_tokens_and_unknown_ids_give_no_text():
    assert display_texts(BYTES, []) == []
    assert display_texts(BYTES, np.array([97, -1, 9999, 98])) == ["a", "", "", "b"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(), st.lists(st.integers(0, 40)))
def test_the_strings_join_to_the_text_wherever_it_is_cut(text, cuts):
    data, edges = text.encode(), [0, *sorted(cuts), None]
    pieces = [data[edges[i] : edges[i + 1]] for i in range(len(cuts) + 1)]
    texts = display_texts(Vocabulary.from_pieces(pieces), range(len(pieces)))
    assert len(texts) == len(pieces)
    assert "".join(texts) == text


def test_context_has_whole_characters_at_its_edges():
    ids = np.array(list("一😀猫犬二".encode()))
    assert in_context(BYTES, ids, position=8, context=2) == ("😀", "猫", "犬")
