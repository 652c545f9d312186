"""Reasoning, tool calls and answers in what an engine reads and writes."""

import pytest

from lensvllm import capture, replay
from tests.server.fleet import on_one
from tests.support.engines import Engine
from tests.support.fleet import LLAMA
from tests.support.servers import KEY, NAME
from tests.support.truth import greedy

TEMPLATE = (
    "{% if tools %}Call with <tool_call></tool_call>.{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}"
    "{{ (m.content or '').split('</think>')[-1] }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}<|im_start|>assistant\n"
)
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"up": 1}'}}
CHAT = [
    {"role": "user", "content": "Why"},
    {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [CALL]},
    {"role": "tool", "content": "blue", "tool_call_id": "1"},
    {"role": "assistant", "content": "<think>Old</think>Because"},
    {"role": "user", "content": "Again"},
]
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
REPLY = '<think>Once more</think>Wait<tool_call>{"name": "look", "arguments": {}}</tool_call>'


def forced(text):
    from vllm.sampling_params import StructuredOutputsParams

    return greedy(120, ignore_eos=False, structured_outputs=StructuredOutputsParams(choice=[text]))


def text_of(trace, **conditions):
    return "".join(trace.select(**conditions).dataset.token_text.values)


@pytest.mark.engine(LLAMA)
def test_each_part_of_a_chat_and_of_its_reply_can_be_selected(llm):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.tool_parsers import ToolParserManager

    with capture(llm, layers=0) as trace:
        llm.chat(CHAT, forced(REPLY), use_tqdm=False, chat_template=TEMPLATE, tools=TOOLS)
        llm.generate("Why?<think>", forced("Hm</think>So"), use_tqdm=False)
    for one in (trace, replay(llm, trace, progress=False)):
        read, written = (one.select(request=0, generated=flag) for flag in (False, True))
        assert text_of(read, message_part="reasoning") == "<think>Hm</think>"
        assert text_of(read, message_part="answer") == "Because"
        call = '<tool_call>{"name": "look", "arguments": {"up": 1}}</tool_call>'
        assert text_of(read, message_part="tool_call") == call
        assert text_of(read, role="assistant") == f"<think>Hm</think>{call}Because"
        assert text_of(read, role="tool", message_part="none") == "blue"
        assert text_of(written, message_part="reasoning") == "<think>Once more</think>"
        assert text_of(one, request=1, message_part="answer") == "So"
    parser = ToolParserManager.get_tool_parser("hermes")(llm.get_tokenizer())
    parsed = parser.extract_tool_calls(REPLY, ChatCompletionRequest(messages=[], tools=TOOLS))
    assert [call.function.name for call in parsed.tool_calls] == ["look"]
    assert text_of(written, message_part=["reasoning", "answer"]) == parsed.content


_OWN = {"reasoning_start_str": "((", "reasoning_end_str": "))"}


@pytest.mark.engine(Engine("llama", options={"reasoning_config": _OWN}))
def test_the_engines_own_delimiters_are_used(llm):
    with capture(llm, layers=0) as trace:
        llm.chat(CHAT[:1], forced("((Hm))So"), use_tqdm=False)
    assert text_of(trace, message_part="reasoning") == "((Hm))"


@on_one
def test_a_servers_reply_has_its_parts(server):
    with capture(server.url, layers=0, api_key=KEY) as trace:
        server.openai(trace.base_url).chat.completions.create(
            model=NAME,
            messages=CHAT[3:],
            max_tokens=60,
            extra_body={"structured_outputs": {"choice": ["<think>New</think>So"]}},
        )
    assert text_of(trace, message_part="reasoning") == "<think>Old</think><think>New</think>"
    assert text_of(trace, message_part="answer") == "BecauseSo"
