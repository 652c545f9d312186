"""The roles and parts of a chat's tokens, against cases worked by hand and vLLM's parsers."""

import json
import re
from itertools import groupby

import numpy as np
import pytest

from lensvllm.plan.chat_roles import chat_labels
from lensvllm.plan.conversation import Chat, outline
from lensvllm.plan.message_parts import parts_of_completion
from lensvllm.plan.vocabulary import Vocabulary

END = "<|end|>"
TAGS = [END, "<think>", "</think>", "<tool_call>", "</tool_call>"]


class Tokenizer:
    """A token for each byte, and one for each of ``words``."""

    def __init__(self, words=()):
        self.words = list(words)
        pieces = [bytes([byte]) for byte in range(256)] + [word.encode() for word in words]
        special = [256 + n for n, word in enumerate(words) if word.startswith("<|")]
        self.vocabulary = Vocabulary.from_pieces(pieces, special)

    def __call__(self, text):
        parts = re.split(f"({'|'.join(map(re.escape, self.words)) or '(?!)'})", text)
        each = ([256 + self.words.index(p)] if p in self.words else p.encode() for p in parts)
        return np.array([token for some in each for token in some], int)

    def runs(self, labels, ids):
        groups = groupby(zip(labels, ids, strict=True), lambda pair: pair[0])
        return [(label, self.vocabulary.decode([i for _, i in run])) for label, run in groups]


def labels_of(messages, render, output="!", words=(), prompt=None, **facts):
    encode = Tokenizer(words)
    conversation, marked = outline(messages, stops=encode(END).tolist()[:1], **facts)
    ids = encode(prompt or render(messages)), encode(output)
    labels = chat_labels(
        encode.vocabulary, Chat(conversation, encode(render(marked)).tolist()), *ids
    )
    return labels, encode.runs(labels["parts"], np.concatenate(ids))


def roles_of(messages, render, **options):
    labels = labels_of(messages, render, **options)[0]
    marks = ({"template": ".", "unknown": "?"}.get(role, role[0]) for role in labels["roles"])
    return "".join(marks), labels["turns"].tolist()


def parts_of(messages, render, output="", words=TAGS, **facts):
    labels, runs = labels_of(messages, render, output, words, **facts)
    assert ((labels["roles"] == "assistant") == (labels["parts"] != "none")).all()
    return [run for run in runs if run[0] != "none"]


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
    words = ["<user", ">h"]
    assert roles_of([{"role": "user", "content": "hi"}], tagged(), words=words)[0] == ".uu.a"


def test_a_prompt_that_does_not_fit_its_template_has_unknown_roles():
    roles, turns = roles_of([{"role": "user", "content": "hi"}], tagged(), prompt="r>hi|")
    assert (roles, turns) == ("?????a", [-1] * 5 + [1])


def test_a_continued_message_keeps_its_role_and_turn():
    roles, turns = roles_of([{"role": "user", "content": "a"}], tagged(), continues=True)
    assert (roles[-1], turns[-1]) == ("u", 0)


def thinking(opening="", call="<tool_call>{}</tool_call>"):
    """Keeps only the last message's reasoning, and writes it anew."""

    def render(messages):
        text = ""
        for message in messages:
            thought, _, content = message["content"].rpartition("</think>")
            thought = message.get("reasoning") or thought.removeprefix("<think>")
            if message["role"] == "assistant" and message is messages[-1]:
                content = f"<think>\n{thought.strip()}\n</think>\n{content.lstrip()}"
            calls = (call.format(json.dumps(c["function"])) for c in message.get("tool_calls", ()))
            text += f"<|start|>{message['role']}\n{content.strip()}{''.join(calls)}{END}"
        return text + opening

    return render


def said(content, role="assistant", **more):
    return {"role": role, "content": content, **more}


ASKED, CALL = said("Why?", "user"), {"name": "look", "arguments": {"at": "sky"}}
CALLED = json.dumps(CALL)


@pytest.mark.parametrize("last", [said("<think>Hm.</think> So."), said("So.", reasoning="Hm.")])
def test_reasoning_that_a_template_drops_or_rewrites(last):
    assert parts_of([ASKED, said("<think>Old</think>First."), ASKED, last], thinking()) == [
        ("answer", "First."),
        ("reasoning", "<think>\nHm.\n</think>"),
        ("answer", "\nSo."),
    ]


def test_empty_reasoning_is_the_assistants_only_if_it_wrote_it():
    assert parts_of([ASKED, said("So.")], thinking()) == [("answer", "So.")]
    written = parts_of([said("<think>\n</think> So.")], tagged())
    assert written == [("reasoning", "<think>\n</think>"), ("answer", " So.")]


def test_a_users_delimiters_start_nothing():
    assert parts_of([said("<think>Hm</think><tool_call>", "user")], tagged()) == []


@pytest.mark.parametrize("call", ["<tool_call>{}</tool_call>", "{}"])
@pytest.mark.parametrize("content", ["", "Wait."])
def test_tool_calls_with_and_without_delimiters(call, content):
    calling = said(content, tool_calls=[{"function": CALL}] * 2)
    messages, words = [ASKED, calling, said("look: blue", "tool")], [*TAGS, "<|start|>"]
    found = parts_of(messages, thinking(call=call), words=words)
    assert found == [("answer", content)] * bool(content) + [("tool_call", call.format(CALLED) * 2)]


@pytest.mark.parametrize(
    ("opening", "output", "parts"),
    [
        ("", "<think>a</think>b", [("reasoning", "<think>a</think>"), ("answer", "b")]),
        ("<think>\n", "a</think>b", [("reasoning", "a</think>"), ("answer", "b")]),
        ("<think>\n", "cut off", [("reasoning", "cut off")]),
        ("<think>\n</think>\n", "a</think>b", [("answer", "a</think>b")]),
        ("<think>", "a<tool_call>{", [("reasoning", "a"), ("tool_call", "<tool_call>{")]),
        ("<think>", "a<tool_call></think>", [("reasoning", "a<tool_call></think>")]),
        (
            "",
            "a<tool_call>{}</tool_call>b",
            [("answer", "a"), ("tool_call", "<tool_call>{}</tool_call>"), ("answer", "b")],
        ),
    ],
)
def test_generated_text_in_a_chat_and_after_a_plain_prompt(opening, output, parts):
    assert parts_of([ASKED], thinking(opening), output) == parts
    encode = Tokenizer(TAGS)
    found = parts_of_completion(encode.vocabulary, encode(f"Why?{opening}"), encode(output))
    assert encode.runs(found, encode(output)) == parts


def test_a_plain_completion_has_no_parts():
    encode = Tokenizer(TAGS)
    assert parts_of_completion(encode.vocabulary, encode("<think>a</think>b"), encode("c")) is None


def test_reasoning_goes_on_in_a_continued_message():
    found = parts_of(
        [said("<think>Well")], lambda m: m[0]["content"], ",</think>No", continues=True
    )
    assert found == [("reasoning", "<think>Well,</think>"), ("answer", "No")]


def test_a_delimiter_that_is_no_token_counts_only_at_the_start():
    quoted = "Write <think> or <tool_call>."
    assert parts_of([ASKED], tagged(), quoted, words=[]) == [("answer", quoted)]
    assert parts_of([ASKED], tagged(), " <think>Hm", words=[]) == [("reasoning", " <think>Hm")]
    found = parts_of([ASKED], tagged(), "a((b))", words=[], reasoning=("((", "))"))
    assert found == [("answer", "a"), ("reasoning", "((b))")]


def test_what_may_be_a_call_or_reasoning_in_another_format_is_unknown():
    def part(output, **options):
        return set(labels_of([ASKED], tagged(), output, **options)[0]["parts"][-1:])

    assert part("look(at='sky')", has_tools=True) == {"unknown"}
    assert part(CALLED, words=TAGS, has_tools=True) == {"unknown"}
    assert part("<|thought|>Hm", words=["<|thought|>"]) == {"unknown"}
    assert part(CALLED, words=TAGS) == part("Blue", words=TAGS, has_tools=True) == {"answer"}


def test_the_channels_of_gpt_oss():
    parts = [
        ("reasoning", "<|channel|>analysis<|message|>Hm, to=do<|end|>"),
        ("answer", "<|start|>assistant<|channel|>final<|message|>An analysis<|end|>"),
        ("tool_call", "<|start|>assistant<|channel|>commentary to=functions.look<|message|>{}"),
    ]
    words = [END, "<|start|>", "<|channel|>", "<|message|>"]
    output = "".join(text for _, text in parts)
    assert parts_of([ASKED], tagged(), output, words, has_tools=True) == parts
