"""Token texts and chat roles, from real tokenizers."""

import pytest

from lensvllm import capture
from lensvllm.engine.client.vocabulary import read_vocabulary
from tests.support.fleet import GRANITE, LLAMAS, SMOLLM
from tests.support.truth import generate, greedy

TEXT = "Café <b> 今天 🌸\n\tend"
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "user"},
    {"role": "assistant", "content": [{"type": "text", "text": "assistant 今天"}]},
    {"role": "user", "content": "Why?"},
]


@pytest.mark.engine(LLAMAS[0], SMOLLM, GRANITE)
def test_the_stored_vocabulary_spells_the_prompt(llm):
    end = llm.get_tokenizer().eos_token
    with capture(llm, layers=0) as trace:
        generate(llm, TEXT + end + "x", 1)
    rows = trace[0]
    assert trace.vocabulary.decode(rows.token_id.values) == TEXT + end + "x"
    assert rows.token_text.values[rows.special.values].tolist() == [end]


@pytest.mark.engine(*LLAMAS, SMOLLM, GRANITE)
def test_chat_rows_carry_their_role_and_turn(llm):
    with capture(llm, layers=0) as trace:
        output, _ = llm.chat([CHAT, CHAT[1:2]], greedy(3), use_tqdm=False)
        generate(llm, "Not a chat", 2)
    rows, spell = trace[0], trace.vocabulary.decode
    texts = ["Be brief.", "user", "assistant 今天", "Why?", spell(output.outputs[0].token_ids[:2])]
    for turn, role in enumerate([*(message["role"] for message in CHAT), "assistant"]):
        own = rows.turn.values == turn
        assert (spell(rows.token_id.values[own]), set(rows.role.values[own])) == (
            texts[turn],
            {role},
        )
    assert set(rows.role.values[rows.turn.values == -1]) == {"template"}
    assert spell(trace.select(request=1, role="user").dataset.token_id.values) == "user"
    assert set(trace[2].role.values) == {"unknown"}


def test_sentencepiece_tokens_and_their_byte_fallback_are_read():
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    tokens = ["<s>", "▁caf", "<0xC3>", "<0xA9>"]
    backend = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
    vocabulary = read_vocabulary(tokenizer, 4)
    assert vocabulary.decode([0, 1, 2, 3, 99]) == "<s> café"
    assert vocabulary.texts([2]) == ["\\xc3"]
    assert vocabulary.special.tolist() == [True, False, False, False]
    assert read_vocabulary(None, 4).texts([3]) == ["<3>"]
