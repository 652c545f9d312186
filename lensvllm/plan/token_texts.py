"""Tokens that the user names by id or by text, as in ``logit_tokens=[" Mary", 50256]``."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.plan.arguments import is_integer, is_several, items, plain, short, valid_text
from lensvllm.plan.vocabulary import Vocabulary, ids_with_text

LogitTokens = int | str | Iterable[int | str] | None
TokenId = Callable[[str, str], int]
"""Takes a token's text and the argument's name."""

_LONGEST_TOKEN = 4096


def named_tokens(given: Any) -> list[int | str]:
    """What ``logit_tokens=`` names, maybe nothing.

    >>> named_tokens(" Mary"), named_tokens((" John", 5))
    ([' Mary'], [' John', 5])
    """
    wanted = "a token's id or text, or a list of them"
    tokens = items(given, "logit_tokens", wanted) if is_several(given) else [given]
    if set(map(type, tokens)) <= {int}:
        return tokens
    tokens = [plain(token) for token in tokens]
    if not all(is_integer(token) or isinstance(token, str) for token in tokens):
        raise WrongTypeError(f"logit_tokens={short(given)} must be {wanted}.")
    return tokens


def logit_token_ids(given: Any, token_id: TokenId) -> list[int]:
    """``logit_tokens=``, with an id in the place of each text."""
    name, tokens = "Each text in logit_tokens", dict.fromkeys(named_tokens(given))
    return [token_id(token, name) if isinstance(token, str) else token for token in tokens]


def token_with_text(tokenizer: Any, vocabulary: Vocabulary, text: str, argument: str) -> int:
    """The id of the token with exactly this text."""
    if tokenizer is None:
        raise UsageError(f"{argument} needs a tokenizer, and this model has none. Give token ids.")
    start = valid_text(text, argument)[:_LONGEST_TOKEN]
    encoded = list(tokenizer.encode(start, add_special_tokens=False))
    # Encoding alone would not do: SentencePiece puts a space of its own before a text.
    if same := ids_with_text(vocabulary, text):
        return int(next((i for i in encoded if i in same), same[-1]))
    raise UsageError(
        f"{argument} must be one token, and the model reads {short(text)} as "
        f"{short(vocabulary.texts(encoded))}. A word usually needs its leading space. Choose "
        "another, or one of those: for answers, the first in which they differ."
    )
