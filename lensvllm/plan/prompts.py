"""Prompts as users give them: texts, token ids or chats."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lensvllm.errors import WrongTypeError
from lensvllm.plan.arguments import require_valid_texts, short

_FORMS = "a text, a list of token ids, a list of chat messages, or a dict with one of those"


def plain_prompt(prompt: Any, name: str) -> Any:
    """One spelling for each kind of prompt.

    >>> plain_prompt((5, 6), "Prompt 0"), plain_prompt({"prompt": "Hi"}, "Prompt 1")
    ({'prompt_token_ids': [5, 6]}, 'Hi')
    """
    given = prompt
    if isinstance(prompt, Mapping) and len(prompt) == 1:
        keys = ("prompt", "prompt_token_ids", "messages")
        prompt = next((prompt[key] for key in keys if key in prompt), prompt)
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    require_valid_texts(prompt, name)
    if isinstance(prompt, str):
        return str(prompt)
    if isinstance(prompt, list | tuple):
        if all(isinstance(p, int | np.integer) and not isinstance(p, bool) for p in prompt):
            return {"prompt_token_ids": [int(token) for token in prompt]}
        if all(isinstance(message, Mapping) and "role" in message for message in prompt):
            return [dict(message) for message in prompt]
    raise WrongTypeError(
        f"{name} is {short(given)}. A prompt is {_FORMS} as its only entry, under "
        "'prompt', 'prompt_token_ids' or 'messages'."
    )
