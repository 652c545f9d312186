"""Reading vectors as tokens in a worker, through the model's own final norm and head."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from lensvllm.engine.discovery.model import DiscoveredModel
from lensvllm.engine.discovery.structure import as_items

_MOST_LOGITS = 1 << 24


def read_out(
    model: DiscoveredModel,
    worker: Any,
    vectors: np.ndarray,
    targets: np.ndarray,
    candidates: int,
    logit_tokens: list[int],
    norm: bool,
) -> dict[str, np.ndarray]:
    """A summary of each vector's prediction, from the first rank. All of the stage take part."""
    parts = defaultdict(list)
    with outside_a_step():
        for rows, logits in _logits(model, worker, vectors, norm):
            wanted = torch.tensor(targets[rows], device=logits.device)
            for name, values in _summary(logits, wanted, candidates, logit_tokens).items():
                parts[name].append(values)
    return {name: torch.cat(values).cpu().numpy() for name, values in parts.items()}


def divergence(
    model: DiscoveredModel, worker: Any, first: np.ndarray, second: np.ndarray
) -> np.ndarray | None:
    """KL(first, second) between the predictions of each pair of vectors, from the first rank."""
    # Side by side, so that every rank makes the same calls in the same order.
    pairs, parts = np.stack([first, second], 1).reshape(-1, first.shape[1]), []
    with outside_a_step():
        for _, logits in _logits(model, worker, pairs, norm=True):
            logprobs = logits.log_softmax(-1, dtype=torch.float32)
            own, other = logprobs[::2], logprobs[1::2]
            parts.append(torch.where(own.isinf(), 0, own.exp() * (own - other)).sum(-1))
    return torch.cat(parts).clamp(min=0).cpu().numpy() if parts else None


@contextmanager
def outside_a_step() -> Iterator[None]:
    with torch.inference_mode(), torch.compiler.set_stance("force_eager"):
        yield


def _logits(
    model: DiscoveredModel, worker: Any, vectors: np.ndarray, norm: bool
) -> Iterator[tuple[slice, torch.Tensor]]:
    """An even number of rows at a time. Only the first rank is given them."""
    from vllm.distributed import get_tp_group

    config, device = worker.vllm_config.model_config, worker.model_runner.device
    count = max(_MOST_LOGITS // config.get_vocab_size() // 2, 1) * 2
    for start in range(0, len(vectors), count):
        rows = torch.tensor(vectors[start : start + count]).to(device, config.dtype)
        rows = as_items(model.final_norm(rows))[0] if norm else rows
        logits = model.structure.model.compute_logits(rows)
        if get_tp_group().rank_in_group == 0:
            yield slice(start, start + count), logits


def _summary(
    logits: torch.Tensor, targets: torch.Tensor, candidates: int, logit_tokens: list[int]
) -> dict[str, Any]:
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    top, is_known = logprobs.topk(candidates), targets >= 0
    own = logprobs.gather(1, targets.clamp(min=0).long()[:, None])
    return {
        "token_ids": top.indices.int(),
        "logprobs": top.values,
        "entropy": torch.special.entr(logprobs.exp()).sum(-1),
        "logprob": torch.where(is_known, own[:, 0], torch.nan),
        "rank": torch.where(is_known, (logprobs > own).sum(-1), -1).int(),
        "logits": logits[:, logit_tokens].float(),
    }
