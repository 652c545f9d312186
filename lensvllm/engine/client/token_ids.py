"""Turning prompts and answers into the token ids that a job must know beforehand."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lensvllm.engine.client.connect import AnyClient
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.monkeypatch import require
from lensvllm.errors import UnsupportedError, UsageError, WrongTypeError
from lensvllm.plan.arguments import integers, numbers_below, plain, short, valid_text
from lensvllm.plan.prompt_arguments import Purpose, chat_options, one_prompt
from lensvllm.plan.token_texts import token_with_text

_TEXTS = {"text", "refusal", "thinking"}
"""The keys under which a part of a message holds text."""


def prompt_ids(client: Client, prompt: Any, argument: str, purpose: Purpose) -> list[int]:
    """The tokens that ``llm.generate`` makes of a text or ``llm.chat`` of a chat, or the given ids.

    They are checked, and nothing runs. ``named_prompts`` takes a list of prompts apart.
    """
    prompt = one_prompt(prompt, argument)
    if isinstance(prompt, str):
        ids = _encode(client, prompt, argument) if prompt else []
    elif isinstance(prompt, Mapping):
        ids = _ids(client, prompt["prompt_token_ids"], argument, "a list of token ids")
    else:
        ids = _render(client, prompt, argument, purpose)
    longest = client.config.model_config.max_model_len - 1
    if not ids:
        raise UsageError(f"{argument} is empty. Give a text, a list of token ids or a chat.")
    if len(ids) > longest:
        raise UsageError(
            f"{argument} has {len(ids):,} tokens, and this LLM reads at most {longest:,}. "
            "Shorten it, or build the LLM with a larger max_model_len."
        )
    return ids


def has_media(chat: Any) -> bool:
    """Whether it is a chat with a part that is no text."""
    messages = chat if isinstance(chat, list | tuple) else ()
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    parts = [part for content in contents if isinstance(content, list | tuple) for part in content]
    return any(isinstance(part, Mapping) and not _TEXTS & part.keys() for part in parts)


def single_token(client: AnyClient, token: Any, argument: str) -> int:
    """The id of the token with exactly this text, or the given id; checked."""
    if isinstance(token := plain(token), str):
        return token_with_text(client.tokenizer, client.vocabulary, token, argument)
    if len(ids := _ids(client, token, argument, "a token's text or id")) != 1:
        raise UsageError(f"{argument} must be one token, not {short(ids)}. Give one id or text.")
    return ids[0]


def _ids(client: AnyClient, given: Any, argument: str, wanted: str) -> list[int]:
    try:
        ids = integers(given, argument, empty=True)
    except WrongTypeError:
        raise WrongTypeError(f"{argument} must be {wanted}, not {short(given)}.") from None
    size = client.vocabulary_size
    return numbers_below(ids, size, argument, f"the token ids of {client.model} are")


def _encode(client: Client, text: str, argument: str) -> list[int]:
    if (tokenizer := client.engine.tokenizer) is None:
        raise UsageError(f"{argument} is text, and this LLM has no tokenizer. Give token ids.")
    return list(tokenizer.encode(valid_text(text, argument), add_special_tokens=True))


def _render(client: Client, chat: list[Any], argument: str, purpose: Purpose) -> list[int]:
    require(client.llm, "_preprocess_chat_one")
    # Before vLLM sees them: it would fetch an image, and its tokens alone do not carry it.
    if has_media(chat):
        raise UnsupportedError(
            f"{argument} holds an image, video or sound, and this call runs token ids alone. Give "
            "a chat of text, or call llm.chat inside capture()."
        )
    try:
        rendered = client.llm._preprocess_chat_one(chat, **chat_options(chat, purpose))
    except Exception as error:
        raise UsageError(
            f"vLLM refuses the chat {argument} ({type(error).__name__}: {error!s:.300}). Mend it, "
            "or give a text or token ids."
        ) from error
    return list(rendered["prompt_token_ids"])
