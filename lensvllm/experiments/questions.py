"""The prompts, answers and completions that experiments take, as token ids."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from lensvllm.engine.client.chat_templates import ChatTemplates, Rendered, chat_of
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.token_ids import prompt_ids, single_token
from lensvllm.engine.monkeypatch import wrap
from lensvllm.errors import UsageError, WrongTypeError, warn
from lensvllm.plan.arguments import is_several, items, plain, short, valid_text
from lensvllm.plan.conversation import Chat
from lensvllm.plan.prompt_arguments import MOST_PROMPTS, Purpose, named_prompts, one_prompt

_TOKENS_BEFORE = 8


@dataclass(frozen=True)
class Prompt:
    name: str
    """What an error calls it."""
    ids: list[int]
    chat: Chat | None


def tokenized_prompts(client: Client, given: Any, argument: str, purpose: Purpose) -> list[Prompt]:
    """From one prompt or several: texts, token ids or chats."""
    templates, rendered = ChatTemplates(client.engine), Rendered()

    def render(*args: Any, **kwargs: Any) -> Any:
        result, rendered[:] = templates.render(*args, **kwargs)
        return result

    prompts = []
    with ExitStack() as undo:
        wrap(undo, client.engine.renderer, "render_chat", render)
        for name, prompt in named_prompts(given, argument).items():
            rendered.clear()
            ids = prompt_ids(client, prompt, name, purpose)
            prompts.append(Prompt(name, ids, chat_of(rendered, ids)))
    return prompts


def prompt_coordinates(client: Client, prompts: Sequence[Prompt]) -> dict[str, Any]:
    texts = np.array([client.vocabulary.decode(prompt.ids) for prompt in prompts], object)
    return {"prompt": np.arange(len(prompts)), "prompt_text": ("prompt", texts)}


def answer_pairs(client: Client, answers: Any, count: int) -> np.ndarray:
    """(prompt, 2): the right and the wrong token, from one pair or a pair for each prompt."""
    wanted = "a pair, as in (' Mary', ' John'): the right next token, then the wrong one"
    given = items(answers, "answers", wanted, most=MOST_PROMPTS, ordered=True)
    is_each = bool(given) and all(is_several(one) and np.size(one) != 1 for one in given)
    if is_each and len(given) not in (1, count):
        raise UsageError(
            f"answers has {len(given):,} pairs, and there are {count:,} prompts. Give one pair for "
            "all, or one for each."
        )
    pairs = []
    for place, pair in enumerate(given if is_each else [given]):
        name = f"answers[{place}]" if is_each else "answers"
        if len(own := items(pair, name, wanted, most=MOST_PROMPTS, ordered=True)) != 2:
            raise UsageError(f"{name}={short(own)} must be {wanted}.")
        pairs.append([single_token(client, one, f"{name}[{n}]") for n, one in enumerate(own)])
        if pairs[-1][0] == pairs[-1][1]:
            raise UsageError(f"Both {name} are token {pairs[-1][0]}. Give a right and a wrong one.")
    return np.broadcast_to(pairs, (count, 2))


def with_completions(
    client: Client, prompts: list[Prompt], completions: Any
) -> tuple[list[Prompt], list[list[int]]]:
    """As many of each. One prompt may have several completions, and several prompts one."""
    given = list(named_prompts(completions, "completions").items())
    if 1 not in (len(prompts), len(given)) and len(prompts) != len(given):
        raise UsageError(
            f"There are {len(prompts):,} prompts and {len(given):,} completions. Give one of "
            "either, or as many of each."
        )
    count = max(len(prompts), len(given))
    prompts, given = prompts * (count // len(prompts)), given * (count // len(given))
    found = [_completion(client, prompt, *one) for prompt, one in zip(prompts, given, strict=True)]
    if joined := [name for (name, _), (_, joins) in zip(given, found, strict=True) if joins]:
        warn(
            f"{len(joined):,} completions, first {joined[0]}, would share a token with the end of "
            "their prompt. They are tokenized apart, which models rarely see. Move a space from "
            "the prompt's end to the completion's start."
        )
    return prompts, [ids for ids, _ in found]


def _completion(client: Client, prompt: Prompt, name: str, given: Any) -> tuple[list[int], bool]:
    """Its tokens, and whether the tokenizer would have joined the first with the prompt's last."""
    if not isinstance(given := plain(given), str):
        given = list(given) if is_several(given) else given
        if not isinstance(one_prompt(given, name), dict | str):
            raise WrongTypeError(
                f"{name} is a chat. A completion is a text or a list of token ids."
            )
        return prompt_ids(client, given, name, "read"), False
    if (tokenizer := client.tokenizer) is None or not given:
        raise UsageError(f"{name} is empty, or this LLM has no tokenizer. Give token ids.")
    # After the prompt's end, since SentencePiece would put a space before a text on its own.
    before = client.vocabulary.decode(prompt.ids[-_TOKENS_BEFORE:])
    forms = {valid_text(given, name), unicodedata.normalize("NFC", given)}
    for start in (before, "", "\n"):
        head, both = (tokenizer.encode(t, add_special_tokens=False) for t in (start, start + given))
        ids = list(both[len(head) :])
        if both[: len(head)] == head and client.vocabulary.decode(ids) in forms:
            return ids, start != before
    raise UsageError(f"This tokenizer does not keep {name} as it is written. Give its token ids.")
