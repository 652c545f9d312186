"""Reading the settings out of ``SamplingParams`` or ``PoolingParams``."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

import numpy as np

_COMMON = ("n", "temperature", "top_p", "top_k", "min_p", "seed", "max_tokens")
_PLAIN = frozenset({bool, int, float, str, type(None)})
_NOT_SETTINGS = ("output_kind", "skip_clone", "skip_reading_prefix_cache")


def changed_settings(params: Any) -> dict[str, Any]:
    """Those that are not at vLLM's default."""
    return {
        name: value
        for name, default in _defaults(params.__class__).items()
        if (value := getattr(params, name)) is not default
        and (isinstance(value, np.ndarray) or value != default)
    }


def request_settings(params: Any) -> dict[str, Any]:
    """The common settings, and every other one that was changed, as plain data."""
    common = {name: getattr(params, name) for name in _COMMON if hasattr(params, name)}
    settings = (common | changed_settings(params)).items()
    return {name: value if type(value) in _PLAIN else _plain(value) for name, value in settings}


def _plain(value: Any) -> Any:
    """Numbers stay numbers in JSON. What has no such form is stored as its ``repr``."""
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufU":
        return value.tolist()
    if is_dataclass(value):
        value = {f.name: getattr(value, f.name) for f in fields(value) if f.name[0] != "_"}
    if isinstance(value, Mapping):
        keys = (key.item() if isinstance(key, np.generic) else key for key in value)
        return dict(zip(keys, map(_plain, value.values()), strict=True))
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


@cache
def _defaults(kind: Any) -> dict[str, Any]:
    names = (n for n in kind.__struct_fields__ if n[0] != "_" and n not in _NOT_SETTINGS)
    plain = kind()
    return {name: getattr(plain, name) for name in names}
