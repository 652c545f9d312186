"""Reading the settings out of ``SamplingParams`` or ``PoolingParams``."""

from __future__ import annotations

from functools import cache
from typing import Any

_COMMON = ("n", "temperature", "top_p", "top_k", "min_p", "seed", "max_tokens")
_NOT_SETTINGS = ("output_kind", "skip_clone", "skip_reading_prefix_cache")


def changed_settings(params: Any) -> dict[str, Any]:
    """Those that are not at vLLM's default."""
    defaults = _defaults(params.__class__)
    return {n: value for n, unset in defaults.items() if (value := getattr(params, n)) != unset}


def request_settings(params: Any) -> dict[str, Any]:
    """The common settings, and every other one that was changed."""
    common = {name: getattr(params, name) for name in _COMMON if hasattr(params, name)}
    return common | changed_settings(params)


@cache
def _defaults(kind: Any) -> dict[str, Any]:
    names = (n for n in kind.__struct_fields__ if n[0] != "_" and n not in _NOT_SETTINGS)
    plain = kind()
    return {name: getattr(plain, name) for name in names}
