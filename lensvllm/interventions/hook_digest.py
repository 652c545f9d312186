"""Telling a ``Hook``'s function from another of the same name, in any process."""

from __future__ import annotations

import dis
import hashlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np


def hook_digest(function: Any) -> str:
    """Of its code, and of the numbers, texts, arrays and functions of its module that it uses.

    Lists, dicts and sets are left out, since a hook may use them to count or to collect.
    """
    import torch

    digest, module = hashlib.blake2b(digest_size=8), None
    waiting, seen = deque([function]), {}
    while waiting:
        value = waiting.popleft()
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu().double().numpy()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            digest.update(value.tobytes())
        elif value is None or isinstance(value, str | bytes | int | float | complex | np.generic):
            digest.update(repr(value).encode())
        elif id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, FunctionType):
                module = module or value.__module__
                waiting += _used_by(value) if value.__module__ == module else ()
            else:
                waiting += _contents(value, is_hook=module is None)
    return digest.hexdigest()


def _contents(value: Any, is_hook: bool) -> list[Any]:
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, partial):
        return [value.func, *value.args, *sorted(value.keywords.items())]
    if isinstance(value, MethodType):
        return [value.__func__, *getattr(value.__self__, "__dict__", {}).values()]
    if hasattr(type(value), "state_dict") and hasattr(value, "forward"):
        return [value.forward, *value.state_dict().values()]
    return [value.__call__] if is_hook and callable(value) and hasattr(value, "__dict__") else []


def _used_by(function: FunctionType) -> list[Any]:
    found = [function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        # A cell is empty until its name is assigned.
        with suppress(ValueError):
            found.append(cell.cell_contents)
    return found + [function.__globals__.get(name) for name in _globals(function.__code__)]


def _globals(code: CodeType) -> Iterator[str]:
    yield from (one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals(constant)
