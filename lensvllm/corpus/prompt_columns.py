"""Which columns of a row hold its prompt, and the prompt that they make."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lensvllm.corpus.formats.rows import BadRowError
from lensvllm.errors import UsageError, did_you_mean
from lensvllm.plan.arguments import is_several, items, short, valid_text
from lensvllm.plan.prompts import plain_prompt

Column = str | Sequence[str] | None

_USUAL = ("prompt", "text", "messages", "prompt_token_ids")
_CHATS = ("conversations", "conversation")
"""These hold the prompts only where none of the usual columns is there."""
_BELONG_WITH = {
    "instruction": ("input", "context"),
    "input": ("instruction",),
    "question": ("context",),
    **dict.fromkeys(("messages", *_CHATS), ("system", "tools")),
}
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
    "system": "system",
}
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_MOST_COLUMNS = 100


class PromptColumns:
    def __init__(self, column: Column, option: str) -> None:
        """``option`` is how the user spells the argument: ``--column`` or ``column=``."""
        self._option, wanted = option, "a column's name or a list of names"
        given = [] if column is None else [column]
        if is_several(column):
            given = items(column, "column", wanted, most=_MOST_COLUMNS, ordered=True)
            if not given:
                raise UsageError(f"column is empty. Give {wanted}, or leave it out.")
        self._asked = [valid_text(name, "A column's name") for name in given]

    def choose(self, names: list[str]) -> list[str]:
        """The prompt's columns, for rows like one with these names. Some may be lacking in it."""
        if self._asked:
            found: list[str] = []
            for one in self._asked:
                found += [one] if one in names else map(str.strip, one.split(","))
            if set(found).isdisjoint(names):
                raise self.lacking(found[0], names)
            return list(dict.fromkeys(found))
        for known in (_USUAL, _CHATS):
            found = list(dict.fromkeys(name for name in names if name.lower() in known))
            if len(found) > 1:
                raise BadRowError(f"{found} could each be the prompt. Choose with {self._option}")
            if found:
                return found
        raise self.lacking("prompt", names)

    def lacking(self, wanted: str, names: list[str]) -> BadRowError:
        is_alpaca = {"instruction", "input"} <= set(names)
        example = f", as in {self.spelled(['instruction', 'input'])}" * is_alpaca
        return BadRowError(
            f"no column is called {short(wanted)}; there are {short(names)}."
            f"{did_you_mean(wanted, names)} {self._option} chooses the prompts' columns{example}"
        )

    def spelled(self, names: list[str]) -> str:
        is_flag = self._option.startswith("-")
        return f"{self._option} {','.join(names)}" if is_flag else f"{self._option}{names}"

    def unseen_parts(self, chosen: list[str], labels: Sequence[str]) -> list[str]:
        """A warning for each label that is usually a part of such a prompt."""
        warnings = []
        for name in labels:
            if any(name.lower() in _BELONG_WITH.get(own.lower(), ()) for own in chosen):
                whole = [name, *chosen] if name.lower() == "instruction" else [*chosen, name]
                fix = f"To make it part of each prompt, pass {self.spelled(whole)}"
                if name.lower() in _BELONG_WITH["messages"]:
                    fix = "To make it part of each prompt, put it into the messages"
                warnings.append(f"The model does not see the column {name!r}, a label. {fix}.")
        return warnings


def is_empty(value: Any) -> bool:
    return value is None or (not value.strip() if isinstance(value, str) else value == [])


def prompt_from(cells: Mapping[str, Any]) -> Any:
    """One column's prompt, or the texts of several with a blank line between them.

    >>> prompt_from({"instruction": "Add 1 to this.", "context": "", "input": 4})
    'Add 1 to this.\\n\\n4'
    >>> prompt_from({"conversations": [{"from": "human", "value": "Hi"}]})
    [{'role': 'user', 'content': 'Hi'}]
    """
    if len(cells) == 1:
        ((name, value),) = cells.items()
        value = from_sharegpt(_parsed(name, value))
        if name and _is_column(value):
            raise BadRowError(
                f"{name!r} holds several texts: {short(value)}. Give each a record of its own, as "
                "pandas does with to_json(orient='records')"
            )
    else:
        parts = {name: part for name, part in cells.items() if not is_empty(part)}
        for name, part in parts.items():
            if type(part) not in (str, int, float):
                raise BadRowError(f"{name!r} is {short(part)}. Only texts can be put together")
        value = "\n\n".join(map(str, parts.values()))
    try:
        return plain_prompt(value, "the prompt")
    except UsageError as error:
        raise BadRowError(str(error).rstrip(".")) from None


def _is_column(value: Any) -> bool:
    """As in a table that was saved by columns: texts in a list, or by their row's number."""
    if isinstance(value, dict) and str(next(iter(value), "")).isdigit():
        value = list(value.values())
    return isinstance(value, list) and bool(value) and isinstance(value[0], str)


def _parsed(name: str, value: Any) -> Any:
    """A CSV file can hold a list only as JSON text, and other tables often do the same."""
    if not isinstance(value, str):
        return value
    is_chat = name.lower() in ("messages", *_CHATS) and _LIST_OF_OBJECTS.match(value)
    if not is_chat and name.lower() != "prompt_token_ids":
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise BadRowError(f"{name!r} must hold a JSON list, as json.dumps writes it") from None


def from_sharegpt(turns: Any) -> Any:
    """Chat messages for turns of ``from`` and ``value``. Anything else is returned as it is."""
    first = turns[0] if isinstance(turns, list) and turns else None
    if not isinstance(first, dict) or "from" not in first or "role" in first:
        return turns
    messages = []
    for turn in turns:
        if not isinstance(turn, dict) or not isinstance(turn.get("value"), str):
            raise BadRowError(f"the turn {short(turn)} has no text under 'value'. Fill it in")
        if (role := _SHAREGPT_ROLES.get(str(turn.get("from")).strip().lower())) is None:
            raise BadRowError(
                f"a turn is from {short(turn.get('from'))}, whose role in a chat is not known. "
                "Use human, gpt, system or tool"
            )
        messages.append({"role": role, "content": turn["value"]})
    return messages
