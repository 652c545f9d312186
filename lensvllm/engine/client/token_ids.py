"""Turning texts into the token ids that a job must know beforehand."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.vocabulary import engine_vocabulary
from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.plan.arguments import integers, numbers_below


def prompt_ids(client: Client, prompt: Any, argument: str) -> list[int]:
    """The tokens that ``llm.generate`` would make of a text, or the given ids; checked."""
    if isinstance(prompt, Mapping) and set(prompt) == {"prompt_token_ids"}:
        prompt = prompt["prompt_token_ids"]
    if isinstance(prompt, str):
        ids = _encode(client, prompt, argument, special=True) if prompt else []
    elif isinstance(prompt, Iterable) and not isinstance(prompt, Mapping | bytes):
        ids = _ids(client, prompt, argument, "one text or one list of token ids")
    else:
        raise WrongTypeError(
            f"{argument} must be a text or a list of token ids, not {prompt!r:.80}."
        )
    longest = client.config.model_config.max_model_len - 1
    if not ids:
        raise UsageError(f"{argument} is empty. Give a text or a list of token ids.")
    if len(ids) > longest:
        raise UsageError(
            f"{argument} has {len(ids):,} tokens, and this LLM reads at most {longest:,}. "
            "Shorten it, or build the LLM with a larger max_model_len."
        )
    return ids


def single_token(client: Client, token: Any, argument: str) -> int:
    """The id of the token with exactly this text, or the given id; checked."""
    vocabulary = engine_vocabulary(client.engine)
    if not isinstance(token, str):
        ids = _ids(client, token, argument, "a token's text or id")
        if len(ids) == 1:
            return ids[0]
    else:
        ids = _encode(client, token, argument, special=False)
        # Encoding alone would not do: SentencePiece puts a space of its own before a text.
        pieces, wanted = vocabulary.pieces(range(len(vocabulary))), token.encode()
        if token and (same := [i for i, piece in enumerate(pieces) if piece == wanted]):
            return next((i for i in ids if i in same), same[-1])
    raise UsageError(
        f"{argument} must be one token, and {client.model} reads {token!r:.80} as "
        f"{vocabulary.texts(ids)!r:.200}. A word usually needs its leading space. Choose another, "
        "or give the first token in which the answers differ, and end the prompts just before it."
    )


def _ids(client: Client, given: Any, argument: str, wanted: str) -> list[int]:
    try:
        ids = integers(given, argument, empty=True)
    except WrongTypeError:
        raise WrongTypeError(f"{argument} must be {wanted}, not {given!r:.80}.") from None
    size = client.config.model_config.get_vocab_size()
    return numbers_below(ids, size, argument, f"the token ids of {client.model} are")


def _encode(client: Client, text: str, argument: str, special: bool) -> list[int]:
    if (tokenizer := client.engine.tokenizer) is None:
        raise UsageError(f"{argument} is text, and this LLM has no tokenizer. Give token ids.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{argument} is not valid Unicode ({error}). Mend the text.") from None
    return list(tokenizer.encode(text, add_special_tokens=special))
