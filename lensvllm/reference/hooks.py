"""Finding a Transformers model's layers, and noting what passes through its modules."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from lensvllm.errors import UnsupportedError


@dataclass
class Call:
    """Copies of the tensors that went into one module and came out of it."""

    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


def unsupported(model: Any, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"Reference sites cannot be read from {type(model).__name__}: {reason}. "
        "Compare this model by its logprobs, or with hooks of your own."
    )


def decoder_layers(model: Any) -> list[Any]:
    """The shallowest list, inside the text decoder, that is as long as the config says."""
    from torch import nn

    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [
        (name.count("."), module)
        for name, module in model.get_decoder().named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == count
    ]
    found = [module for depth, module in lists if depth == min(d for d, _ in lists)]
    if len(found) != 1:
        raise unsupported(model, f"it has {len(found)} lists of {count} layers, not one")
    return list(found[0])


def arrays(value: Any) -> Iterator[np.ndarray]:
    import torch

    if isinstance(value, torch.Tensor):
        exact = value.float() if value.is_floating_point() else value
        # Some layers add to their input in place.
        yield exact.cpu().numpy().copy()
    elif isinstance(value, tuple | list):
        for item in value:
            yield from arrays(item)


def watch(module: Any, hooks: ExitStack, keep: int | None = None) -> list[Call]:
    """Note each call of a module, with at most `keep` tensors in and as many out."""
    calls: list[Call] = []

    def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = [*args, *kwargs.values()]
        calls.append(Call(list(islice(arrays(given), keep)), []))

    def after(_: Any, args: tuple[Any, ...], output: Any) -> None:
        calls[-1].outputs = list(islice(arrays(output), keep))

    hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
    hooks.enter_context(module.register_forward_hook(after))
    return calls


def once(model: Any, calls: list[Call]) -> Call:
    if len(calls) != 1:
        raise unsupported(model, f"a layer or a part of one ran {len(calls)} times, not once")
    return calls[0]
