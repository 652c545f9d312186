"""``replay``: run a trace's tokens through a model, into a trace of its own."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial
from typing import Any

from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.token_ids import single_token
from lensvllm.errors import StoreExistsError, UsageError, WrongTypeError
from lensvllm.experiments.compare import snapshot_of
from lensvllm.experiments.replay.on_transformers import TransformersBackend
from lensvllm.experiments.replay.on_vllm import Backend, VllmBackend
from lensvllm.experiments.replay.plan import ReplayPlan
from lensvllm.experiments.replay.storing import store_replay
from lensvllm.plan.argument_aliases import NOT_GIVEN, one_spelling
from lensvllm.plan.arguments import flag
from lensvllm.plan.images import Images
from lensvllm.plan.layers import Layers
from lensvllm.plan.token_texts import LogitTokens, TokenId
from lensvllm.recording.options import CaptureOptions
from lensvllm.reference.loading import checkpoint_token_id
from lensvllm.store.location import Location, StoreLike
from lensvllm.store.write_access import check_mode, existing_trace
from lensvllm.trace import Trace


def replay(
    model: Any,
    trace: Trace,
    store: StoreLike | None = None,
    *,
    sites: str | Iterable[str] | None = None,
    layers: Layers = None,
    moe_layers: Layers | str = None,
    tokens: str | None = None,
    mode: str = "w-",
    progress: bool = True,
    candidates: int | None = None,
    logit_tokens: LogitTokens = None,
    layer: Layers = NOT_GIVEN,
    moe_layer: Layers | str = NOT_GIVEN,
    images: Images = None,
) -> Trace:
    """Run each request's prompt and output through a model, and return the new ``Trace``.

    Nothing is sampled, so the result has the original's tokens whatever the model would have said,
    and ``compare`` goes on past the first changed word. It keeps the request numbers, the split
    between prompt and output, and the labels.

    Args:
        model: A ``vllm.LLM``; a loaded Transformers model; or a checkpoint's name or folder, which
            Transformers then loads on the CPU in float32.
        trace: The original: a trace, a selection or a join.
        store: A path or fsspec URL. ``None`` is a temporary store.
        mode: ``"w-"`` refuses an existing store, ``"w"`` replaces a trace.
        images: The prompts' images or their files, in any order. They are found by their hashes.

    The other arguments are as for ``capture``. By default each is as in the original.

    >>> compare(replay(trainer_model, rollouts), rollouts).errors.next_logprob
    """
    layers = one_spelling(layers, layer)
    moe_layers = one_spelling(moe_layers, moe_layer, "moe_layer")
    snapshot = snapshot_of(trace, "replay(model, trace)")
    backend_type, progress = _backend_type(model), flag(progress, "progress")
    if candidates is None:
        candidates = snapshot.layout.widths.get("candidate", CaptureOptions.candidates)
    asked = CaptureOptions(
        sites, layers, moe_layers, candidates=candidates, logit_tokens=logit_tokens
    ).with_token_ids(_token_id(model))
    plan = ReplayPlan(snapshot, asked, tokens, images)
    check_mode(mode)
    if mode == "a":
        raise UsageError("replay cannot append. Use mode='w-' for a new store or 'w' to replace.")
    target = Location.temporary() if store is None else Location.parse(store)
    for source in snapshot.stored.locations:
        if f"{target}/".startswith(f"{source}/"):
            raise UsageError(f"The original is read from {source}. Replay it into another store.")
    # Before a checkpoint is loaded, which may take minutes.
    if existing_trace(target, "a" if mode == "w-" else mode) and mode == "w-":
        raise StoreExistsError(
            f"{target} already holds a trace. Pass mode='w' to replace it, or choose another path."
        )
    backend: Backend = backend_type(model, plan)
    plan.warn_of_changes()
    return Trace(store_replay(plan, backend, target, mode, progress))


def _token_id(model: Any) -> TokenId:
    if hasattr(model, "llm_engine"):
        return partial(single_token, Client(model))
    return checkpoint_token_id(getattr(model, "name_or_path", model))


def _backend_type(model: Any) -> Any:
    if isinstance(model, str | os.PathLike) or hasattr(model, "get_input_embeddings"):
        return TransformersBackend
    if hasattr(model, "llm_engine"):
        return VllmBackend
    raise WrongTypeError(
        "replay needs a vllm.LLM, a Transformers model, or a checkpoint's name or folder, and got "
        f"a {type(model).__name__}. Unwrap a model from its trainer first, as with model.module."
    )
