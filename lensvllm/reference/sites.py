"""Read the recording sites from one forward pass of a Transformers model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from lensvllm.engine.client.doubled_bos import warn_of_doubled_bos
from lensvllm.errors import UnsupportedError, UsageError, WrongTypeError
from lensvllm.plan.arguments import flag, integer, numbers_below, short, valid_text
from lensvllm.plan.prompt_arguments import chat_options, one_prompt
from lensvllm.plan.sites import (
    LOGITS,
    READ_OUT,
    ROUTER,
    resolve_sites,
    site_names,
    with_logit_sites,
)
from lensvllm.plan.token_texts import LogitTokens, logit_token_ids
from lensvllm.reference.hooks import decoder_layers, once, unsupported, watch
from lensvllm.reference.loading import checkpoint_token_id, load_tokenizer
from lensvllm.reference.predictions import Predictions
from lensvllm.reference.routing import Routers
from lensvllm.reference.sublayer_sites import SublayerSites
from lensvllm.units import format_bytes


def reference_sites(
    model: Any,
    token_ids: Sequence[Any] | np.ndarray | Mapping[str, Any],
    *,
    sites: str | Iterable[str] = (),
    routing: bool = True,
    candidates: int = 5,
    logit_tokens: LogitTokens = None,
) -> dict[str, np.ndarray]:
    """Run one sequence through a model from `load_model`, and return its sites.

    In the place of ``token_ids`` it takes a text or a chat, for which it loads the tokenizer of the
    model's checkpoint.

    Every model gives ``embed`` (token, hidden), ``resid_post`` (token, layer, hidden) and
    ``next_logprob`` (token), which is NaN for the last token. An MoE model adds
    ``router_logits`` (token, moe_layer, expert), ``expert_ids`` and ``expert_weights`` (token,
    moe_layer, slot; heaviest first, ties by id), and ``moe_layer``, the real layer numbers;
    ``routing=False`` leaves those out.

    ``sites`` adds others, with ``candidates`` and ``logit_tokens`` as for ``capture``: sites,
    groups, or modules by their whole names in Transformers. They have a trace's dimensions, with
    every layer; one that lacks the site, as an MoE layer lacks ``mlp_hidden``, holds NaN.

    >>> reference_sites(gpt2, [464, 3139, 286], sites="q")["q"].shape
    (3, 12, 12, 64)
    """
    import torch

    if not hasattr(model, "get_input_embeddings"):
        raise WrongTypeError(
            f"model must be a Transformers model, as load_model gives, not {short(model)}."
        )
    ids, layers = _checked_ids(model, token_ids), decoder_layers(model)
    _require_room(model, len(ids))
    asked = _asked(sites, logit_tokens)
    predictions = _predictions(model, asked, candidates, logit_tokens)
    needs_routers = not {*ROUTER, "shared_expert_out"}.isdisjoint(asked)
    routing = flag(routing, "routing") or needs_routers
    with ExitStack() as hooks, torch.no_grad():
        # A layer's other tensors are masks and attention maps, which grow with the length squared.
        calls = [watch(layer, hooks, keep=1) for layer in layers]
        routers = Routers(model, layers if routing else [], hooks)
        others = set(asked) - {"embed", "resid_post", "deepstack", *ROUTER, *READ_OUT}
        inner = SublayerSites(model, layers, others, hooks)
        tokens = torch.as_tensor(ids, device=model.device)
        # PaliGemma would count from 1, which turns its queries and keys and changes nothing else.
        positions = {"position_ids": torch.arange(len(ids), device=model.device)[None]}
        more = positions if model.config.model_type == "paligemma" else {}
        try:
            logits = model(input_ids=tokens[None], use_cache=False, **more).logits[0].float()
        except (ValueError, TypeError, RuntimeError) as error:
            raise unsupported(model, f"its forward pass fails ({error})") from error
        logprobs = logits[:-1].gather(1, tokens[1:, None])[:, 0] - logits[:-1].logsumexp(1)

    streams = [once(model, calls[0]).inputs[0], *(once(model, c).outputs[0] for c in calls)]
    if any(stream.shape[:-1] != (1, len(ids)) for stream in streams):
        raise unsupported(model, "its layers do not pass on one residual stream")
    stream = np.stack([one[0] for one in streams], axis=1)
    found = {
        "embed": stream[:, 0],
        "resid_post": stream[:, 1:],
        "next_logprob": np.append(logprobs.cpu().numpy(), np.float32("nan")),
        **routers.sites(len(ids)),
    }
    if "moe_layer" not in found and needs_routers:
        raise unsupported(model, "it has no routers")
    if "deepstack" in asked:
        given = np.stack([once(model, one).inputs[0][0] for one in calls], axis=1)
        found["deepstack"] = given - stream[:, :-1]
        found["deepstack"][:, [n not in _deepstack_layers(model) for n in range(len(layers))]] = (
            np.nan
        )
    found |= inner.sites(stream, found.get("moe_layer", ()))
    return found | predictions.sites(logits, layers[-1], found["resid_post"], ids)


def _deepstack_layers(model: Any) -> range:
    vision = getattr(model.config, "vision_config", None)
    return range(1, len(getattr(vision, "deepstack_visual_indexes", ())) + 1)


def _require_room(model: Any, length: int) -> None:
    """Eager attention holds a score and a weight for each head and pair of tokens."""
    import psutil

    config = model.config.get_text_config()
    if model.device.type != "cpu" or config._attn_implementation != "eager":
        return
    needed = 2 * getattr(config, "num_attention_heads", 0) * length**2 * model.dtype.itemsize
    if needed > (available := psutil.virtual_memory().available):
        raise UnsupportedError(
            f"Attention over {length:,} tokens takes {format_bytes(needed)} of memory in "
            f"Transformers, and {format_bytes(available)} is free. Give a shorter sequence."
        )


def _asked(sites: str | Iterable[str], logit_tokens: Any) -> list[str]:
    asked = resolve_sites(names) if (names := site_names(sites)) else ()
    return with_logit_sites(asked, logit_tokens)


def _predictions(model: Any, asked: Sequence[str], candidates: Any, tokens: Any) -> Predictions:
    size = model.get_input_embeddings().num_embeddings
    count = integer(candidates, "candidates", 1, size)
    if tokens is None and not LOGITS.isdisjoint(asked):
        raise UsageError("Logits are given for named tokens. Name them with logit_tokens=.")
    token_id = checkpoint_token_id(model.name_or_path)
    named = [] if tokens is None else logit_token_ids(tokens, token_id)
    ids = numbers_below(named, size, "logit_tokens", "the model has")
    wanted = [site for site in asked if site in READ_OUT and site != "next_logprob"]
    return Predictions(model, wanted, count, list(dict.fromkeys(ids)))


def _tokenized(model: Any, prompt: str | list[Any]) -> list[int]:
    tokenizer = load_tokenizer(model.name_or_path) if model.name_or_path else None
    if tokenizer is None:
        raise UsageError("This model's checkpoint has no tokenizer. Give token ids.")
    if isinstance(prompt, str):
        ids = tokenizer.encode(valid_text(prompt, "The prompt"))
    else:
        try:
            text = tokenizer.apply_chat_template(
                prompt, tokenize=False, **chat_options(prompt, "read")
            )
            ids = tokenizer.encode(text, add_special_tokens=False)
        except Exception as error:
            raise UsageError(
                f"Transformers refuses the chat ({type(error).__name__}: {error!s:.300}). Mend "
                "it, or give a text or token ids."
            ) from error
    warn_of_doubled_bos(ids, tokenizer.bos_token_id)
    return list(ids)


def _checked_ids(model: Any, token_ids: Any) -> np.ndarray:
    prompt = one_prompt(token_ids, "token_ids")
    is_ids = isinstance(prompt, dict)
    ids = np.asarray(prompt["prompt_token_ids"] if is_ids else _tokenized(model, prompt), object)
    if not ids.size:
        raise UsageError("token_ids is empty. Give one non-empty sequence of integers, or a text.")
    size = model.get_input_embeddings().num_embeddings
    if len(outside := ids[(ids < 0) | (ids >= size)]):
        raise UsageError(
            f"Token id {short(outside[0])} is out of range: the model has 0 to {size - 1}."
        )
    return ids.astype(np.int64)
