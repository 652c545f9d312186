"""Interventions that are aimed at the messages of one role."""

import pytest

from lensvllm import LensError, Steer, intervene
from tests.support.fleet import MIXTRAL
from tests.support.treated import REPORTED, adding, assert_logprobs, vector
from tests.support.truth import generate, greedy

ADDED = vector(128)
CHAT = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": "The cat sat"},
    {"role": "assistant", "content": "Where"},
    {"role": "user", "content": "On the mat"},
]


def positions_of(tokenizer, text, contents):
    """By the tokenizer's own offsets."""
    offsets = tokenizer(text, return_offsets_mapping=True)["offset_mapping"]
    spans = [range(start := text.index(one), start + len(one)) for one in contents]
    return [n for n, (start, _) in enumerate(offsets) if any(start in span for span in spans)]


@pytest.mark.engine(MIXTRAL)
@pytest.mark.parametrize("role", ["user", "assistant"])
def test_only_the_roles_tokens_are_changed(llm, engine, role):
    with intervene(llm, Steer(1, ADDED, positions=role)):
        (output,) = llm.chat(CHAT, greedy(3, **REPORTED), use_tqdm=False)
    contents = [message["content"] for message in CHAT if message["role"] == role]
    rows, length = (
        positions_of(llm.get_tokenizer(), output.prompt, contents),
        len(output.prompt_token_ids),
    )
    rows += [length, length + 1] * (role == "assistant")
    assert_logprobs(engine.path, output, [adding("resid_post", 1, ADDED, rows)])


@pytest.mark.engine(MIXTRAL)
def test_a_prompt_that_is_no_chat_is_refused(llm):
    with intervene(llm, Steer(1, ADDED, positions="user")):
        with pytest.raises(LensError, match="needs the roles of a chat"):
            generate(llm, "The cat sat")
        assert llm.chat(CHAT, greedy(1), use_tqdm=False)
    with pytest.raises(LensError, match="known only once its message has ended"):
        intervene(llm, Steer(1, ADDED, positions="reasoning")).__enter__()
