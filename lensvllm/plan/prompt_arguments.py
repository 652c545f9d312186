"""The prompts of a call that runs them itself: one or several, each a text, ids or a chat."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from lensvllm.errors import UsageError
from lensvllm.plan.arguments import is_integer, is_several, items, plain
from lensvllm.plan.prompts import plain_prompt

Purpose = Literal["generate", "predict", "read"]
"""What a call does with its prompts. It matters only to a chat that ends with the assistant.

To generate, another answer is opened, as by ``llm.chat``. To predict the next token, the last
message goes on. To read, that message is closed and nothing follows, as in ``collect``.
"""

MOST_PROMPTS = 100_000


def one_prompt(given: Any, argument: str) -> Any:
    """A text, ``{"prompt_token_ids": ...}`` or a list of messages, from any spelling of one.

    >>> one_prompt(range(3), "clean")
    {'prompt_token_ids': [0, 1, 2]}
    """
    if isinstance(given, Mapping) and set(given) == {"prompt_token_ids"}:
        given = given["prompt_token_ids"]
    if is_several(given):
        wanted = "a text, a list of token ids or a chat"
        given = [plain(part) for part in items(given, argument, wanted, ordered=True)]
    return plain_prompt(given, argument)


def named_prompts(given: Any, argument: str) -> dict[str, Any]:
    """Each of a list of prompts, or the only one, by what an error calls it.

    >>> named_prompts(["Hi", [5, 6]], "prompts"), named_prompts([5, 6], "prompts")
    ({'prompts[0]': 'Hi', 'prompts[1]': [5, 6]}, {'prompts': [5, 6]})
    """
    if isinstance(plain(given), str | Mapping):
        return {argument: given}
    some = items(given, argument, "a prompt or a list of prompts", most=MOST_PROMPTS)
    if not some:
        raise UsageError(f"{argument} has no prompts. Give at least one.")
    if is_integer(plain(some[0])) or (isinstance(some[0], Mapping) and "role" in some[0]):
        return {argument: given if isinstance(given, set | frozenset) else some}
    return {f"{argument}[{place}]": prompt for place, prompt in enumerate(some)}


def chat_options(chat: list[Any], purpose: Purpose) -> dict[str, bool]:
    """How the template is to end the chat, under the names that vLLM and Transformers share."""
    opens = purpose == "generate" or chat[-1]["role"] != "assistant"
    return {
        "add_generation_prompt": opens,
        "continue_final_message": not opens and purpose == "predict",
    }
