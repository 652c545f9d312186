"""Routing rules and chat roles, against cases worked by hand."""

import numpy as np
import pytest

from lensvllm.plan.chat_roles import align_roles, outline
from lensvllm.plan.routing import RoutingRule, heaviest_first


def test_bias_and_groups_choose_the_experts_but_do_not_weigh_them():
    scores = np.array([0.9, 0.1, 0.6, 0.5, 0.3, 0.2])
    # With the bias the groups rate 1.0, 1.1 and 1.2, so the best single expert is out.
    rule = RoutingRule(6, 2, "sigmoid", True, 2.5, 3, 2, bias=(0, 0, 0, 0, 0, 0.7))
    ids, weights = rule.choose(np.log(scores / (1 - scores)))
    assert ids.tolist() == [2, 5]
    assert weights == pytest.approx([2.5 * 0.6 / 0.8, 2.5 * 0.2 / 0.8])


def test_equal_weights_are_ordered_by_id():
    ids, weights = heaviest_first(np.array([7, 2, 5]), np.array([0.25, 0.25, 0.5]))
    assert (ids.tolist(), weights.tolist()) == ([5, 2, 7], [0.5, 0.25, 0.25])


def roles_of(messages, render, pieces=None, continues=False):
    conversation, marked = outline(messages, continues)
    pieces = pieces or [bytes([byte]) for byte in render(messages).encode()]
    roles, turns = align_roles(conversation, marked and render(marked).encode(), pieces, 1)
    return "".join({"template": ".", "unknown": "?"}.get(r, r[0]) for r in roles), turns.tolist()


def tagged(change=lambda text: text):
    return lambda messages: "".join(f"<{m['role']}>{change(m['content'])}|" for m in messages)


def test_a_text_that_repeats_the_templates_words_is_still_found():
    messages = [{"role": "user", "content": "user|"}, {"role": "tool", "content": "é"}]
    roles, turns = roles_of(messages, tagged())
    assert roles == "......uuuuu.......tt.a"
    assert [turn for turn in turns if turn >= 0] == [0] * 5 + [1, 1, 2]


def test_a_template_may_trim_or_cut_a_text():
    messages = [{"role": "user", "content": "  hm; ok "}]
    assert roles_of(messages, tagged(str.strip))[0] == "......uuuuuu.a"
    assert roles_of(messages, tagged(lambda text: text.split(";")[-1]))[0] == "......uuuu.a"


def test_a_token_that_straddles_template_and_text_belongs_to_the_text():
    pieces = [b"<user", b">h", b"i", b"|"]
    assert roles_of([{"role": "user", "content": "hi"}], tagged(), pieces)[0] == ".uu.a"


def test_a_prompt_that_does_not_fit_its_template_has_unknown_roles():
    roles, turns = roles_of([{"role": "user", "content": "hi"}], tagged(), [b"ser>hi|"])
    assert (roles, turns) == ("?a", [-1, 1])


def test_a_continued_message_keeps_its_role_and_turn():
    roles, turns = roles_of([{"role": "user", "content": "a"}], tagged(), continues=True)
    assert (roles[-1], turns[-1]) == ("u", 0)
