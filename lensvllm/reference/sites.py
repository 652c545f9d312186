"""Read the recording sites from one forward pass of a Transformers model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from lensvllm.errors import UnsupportedError, UsageError


@dataclass
class _Call:
    """Copies of the tensors that went into one module and came out of it."""

    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


def reference_sites(
    model: Any, token_ids: Sequence[int] | np.ndarray, *, routing: bool = True
) -> dict[str, np.ndarray]:
    """Run one sequence through a model from `load_model`, and return its sites.

    Every model gives ``embed`` (token, hidden), ``resid_post`` (token, layer, hidden) and
    ``logprobs`` (token), the log-probability of each next token, with NaN last. An MoE model adds
    ``router_logits`` (token, moe_layer, expert), ``expert_ids`` and ``expert_weights`` (token,
    moe_layer, slot; heaviest first, ties by id), and ``moe_layer``, the real layer numbers;
    ``routing=False`` leaves those out.

    Example::

        sites = reference_sites(load_model("openai-community/gpt2"), [464, 3139, 286])
        sites["resid_post"].shape  # (3, 12, 768)
    """
    import torch

    ids = _checked_ids(model, token_ids)
    layers = _decoder_layers(model)
    blocks = {i: b for i, layer in enumerate(layers) if routing and (b := _moe_block(model, layer))}
    with ExitStack() as hooks, torch.no_grad():
        # A layer's other tensors are masks and attention maps, which grow with the length squared.
        calls = {layer: _watch(layer, hooks, keep=1) for layer in layers}
        calls |= {part: _watch(part, hooks) for block in blocks.values() for part in block}
        tokens = torch.as_tensor(ids, device=model.device)
        try:
            logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1].float()
        except (ValueError, TypeError, RuntimeError) as error:
            raise _unsupported(model, f"its forward pass fails ({error})") from error
        logprobs = logits.gather(1, tokens[1:, None])[:, 0] - logits.logsumexp(1)

    if any(len(seen) != 1 for seen in calls.values()):
        raise _unsupported(model, "a layer or router did not run exactly once")
    streams = [calls[layers[0]][0].inputs[0], *(calls[layer][0].outputs[0] for layer in layers)]
    if any(stream.shape[:-1] != (1, len(ids)) for stream in streams):
        raise _unsupported(model, "its layers do not pass on one residual stream")
    sites = {
        "embed": streams[0][0],
        "resid_post": np.stack([stream[0] for stream in streams[1:]], axis=1),
        "logprobs": np.append(logprobs.cpu().numpy(), np.float32("nan")),
    }
    if blocks:
        routed = [
            _routing(model, calls[gate][0], calls[experts][0], _expert_count(experts), len(ids))
            for gate, experts in blocks.values()
        ]
        for index, name in enumerate(("router_logits", "expert_ids", "expert_weights")):
            sites[name] = np.stack([layer[index] for layer in routed], axis=1)
        sites["moe_layer"] = np.array(list(blocks))
    return sites


def _unsupported(model: Any, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"Reference sites cannot be read from {type(model).__name__}: {reason}. "
        "Compare this model by its logprobs, or with hooks of your own."
    )


def _checked_ids(model: Any, token_ids: Sequence[int] | np.ndarray) -> np.ndarray:
    ids = np.asarray(token_ids)
    if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
        raise UsageError(
            f"token_ids must be one non-empty sequence of integers, not {ids.dtype} values of "
            f"shape {ids.shape}. Call once for each sequence."
        )
    size = model.get_input_embeddings().num_embeddings
    if len(outside := ids[(ids < 0) | (ids >= size)]):
        raise UsageError(f"Token id {outside[0]} is out of range: the model has 0 to {size - 1}.")
    return ids.astype(np.int64)


def _decoder_layers(model: Any) -> list[Any]:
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
        raise _unsupported(model, f"it has {len(found)} lists of {count} layers, not one")
    return list(found[0])


def _expert_count(module: Any) -> int:
    """How many experts a module holds, as stacked matrices or as a list of MLPs. Else 0."""
    from torch import nn

    if isinstance(module, nn.ModuleList):
        return len(module)
    # Transformers stacks each projection of all experts; a convolution has only one such tensor.
    stacked = [len(p) for p in module.parameters(recurse=False) if p.ndim == 3]
    return stacked[0] if len(stacked) > 1 and len(set(stacked)) == 1 else 0


def _moe_block(model: Any, layer: Any) -> tuple[Any, Any] | None:
    """A layer's (gate, experts): siblings, the gate's one matrix having a row for each expert."""
    found = []
    for parent in layer.modules():
        for experts in parent.children():
            if count := _expert_count(experts):
                gates = [
                    child
                    for child in parent.children()
                    if [len(p) for p in child.parameters() if p.ndim > 1] == [count]
                ]
                found.append((gates, experts))
    if not found:
        return None
    if len(found) > 1 or len(found[0][0]) != 1:
        raise _unsupported(model, "a layer does not have one set of experts with one gate")
    (gate,), experts = found[0]
    # A gate around a linear layer may return probabilities; the layer gives the raw scores.
    linear = [child for child in gate.children() if getattr(child, "out_features", None)]
    return (linear or [gate])[0], experts


def _arrays(value: Any) -> Iterator[np.ndarray]:
    import torch

    if isinstance(value, torch.Tensor):
        exact = value.float() if value.is_floating_point() else value
        # Some layers add to their input in place.
        yield exact.cpu().numpy().copy()
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _arrays(item)


def _watch(module: Any, hooks: ExitStack, keep: int | None = None) -> list[_Call]:
    """Note each call of a module, with at most `keep` tensors in and as many out."""
    calls: list[_Call] = []

    def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = [*args, *kwargs.values()]
        calls.append(_Call(list(islice(_arrays(given), keep)), []))

    def after(_: Any, args: tuple[Any, ...], output: Any) -> None:
        calls[-1].outputs = list(islice(_arrays(output), keep))

    hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
    hooks.enter_context(module.register_forward_hook(after))
    return calls


def _routing(
    model: Any, gate: _Call, experts: _Call, count: int, tokens: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One layer's raw scores, and the ids and weights that its experts were handed."""
    ids = [a for a in experts.inputs[1:] if a.dtype.kind == "i" and a.shape[:-1] == (tokens,)]
    floats = [a for a in experts.inputs[1:] if a.dtype.kind == "f"]
    if len(ids) != 1 or [a.shape for a in floats] != [ids[0].shape]:
        raise _unsupported(model, "its experts are not handed one set of ids and weights")
    scores = [a for a in gate.outputs if a.dtype.kind == "f" and a.size == tokens * count]
    # When every expert is used, the weights have the scores' shape.
    scores = [a for a in scores if not np.array_equal(a, floats[0])]
    if len(scores) != 1:
        raise _unsupported(model, "its gate does not return one raw score for each expert")
    order = np.lexsort((ids[0], -floats[0]))
    return (
        scores[0].reshape(tokens, count),
        np.take_along_axis(ids[0], order, 1),
        np.take_along_axis(floats[0], order, 1),
    )
