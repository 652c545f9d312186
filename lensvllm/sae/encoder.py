"""The arithmetic of SAEs and transcoders, in float32: half precision would flip features."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch.nn.functional import embedding_bag, linear

from lensvllm.plan.features import Encoding

_CELLS = 1 << 24
"""How many pre-activations are held at a time."""
WORKING_BYTES = 4 * 4 * _CELLS


class Encoded(NamedTuple):
    """In the order of ``FeatureArrays``, each with a line for each row."""

    ids: torch.Tensor
    values: torch.Tensor
    count_: torch.Tensor
    error: torch.Tensor


def _centred(rows: torch.Tensor) -> torch.Tensor:
    return rows - rows.mean(-1, keepdim=True)


class Encoder:
    def __init__(self, encoding: Encoding, weights: Mapping[str, torch.Tensor]) -> None:
        self.encoding, self._weights = encoding, weights

    def encode(self, rows: torch.Tensor, targets: torch.Tensor | None, slots: int) -> Encoded:
        """The strongest features of each row. ``targets`` are what a transcoder is to predict."""
        own = rows if targets is None else targets
        parts = [self._encode(rows[at], own[at], slots) for at in self._pieces(len(rows))]
        return Encoded(*map(torch.cat, zip(*parts, strict=True)))

    def activations(self, rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """(row, id): the values of some features."""
        parts = (self.dense(rows[at]).index_select(1, ids) for at in self._pieces(len(rows)))
        return torch.cat(list(parts))

    def dense(self, rows: torch.Tensor) -> torch.Tensor:
        """(row, feature)."""
        values, ids = self._candidates(rows)
        if ids is None:
            return values
        return values.new_zeros(len(rows), self.encoding.size).scatter_(1, ids, values)

    def output_scale(self, rows: torch.Tensor) -> torch.Tensor | float:
        """What the decoder's output is multiplied by, to undo the normalization of these rows."""
        return self._normalized(rows)[1]

    def as_trained(self, rows: torch.Tensor) -> torch.Tensor:
        """A site's rows as the library's own ``encode`` expects them."""
        rows = _centred(rows) if self.encoding.center else rows
        if self.encoding.normalization == "rms":
            return rows * (rows.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return rows

    def _candidates(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The values of the k features that each row chooses, with their ids; or those of all."""
        weights, selection, k = self._weights, self.encoding.selection, self.encoding.k
        inputs = self._normalized(rows)[0]
        pre = linear(inputs - weights["b_in"] if "b_in" in weights else inputs, weights["W_enc"])
        is_shut = pre + weights["b_gate"] <= 0 if "b_gate" in weights else None
        pre = (pre.mul_(weights["gain"]) if "gain" in weights else pre).add_(weights["b_enc"])
        if "threshold" in weights:
            is_shut = pre <= weights["threshold"]
        if is_shut is not None:
            pre.masked_fill_(is_shut, 0)
        if selection == "relu":
            return pre.relu_(), None
        if selection == "groupmax":
            first = torch.arange(0, pre.shape[1], pre.shape[1] // k, device=pre.device)
            ids = pre.unflatten(1, (k, -1)).argmax(-1) + first
        else:
            ids = (pre.abs() if selection == "abstopk" else pre).topk(k, sorted=False).indices
        values = pre.gather(1, ids)
        return values if selection == "abstopk" else values.relu_(), ids

    def _encode(self, rows: torch.Tensor, targets: torch.Tensor, slots: int) -> Encoded:
        weights, (every, among) = self._weights, self._candidates(rows)
        best = (every.abs() if self.encoding.selection == "abstopk" else every).topk(slots).indices
        ids = best if among is None else among.gather(1, best)
        values, (_, scale, shift) = every.gather(1, best), self._normalized(rows)
        targets = _centred(targets) if self.encoding.center_target else targets
        wanted = targets - (weights["b_dec"] * scale + shift)
        written = embedding_bag(ids, weights["W_dec"], per_sample_weights=values, mode="sum")
        left = wanted - written * scale
        if "W_skip" in weights:
            left -= linear(self.as_trained(rows), weights["W_skip"])
        # At a wrong site, the bias may be a worse guess than zero, and would flatter the features.
        without = torch.minimum(wanted.norm(dim=-1), targets.norm(dim=-1))
        error = (left.norm(dim=-1) / without).square()[:, None]
        # A row that has overflowed keeps its NaN values and error, and has no active feature.
        # Summing in place saves a copy in int64, and float32 counts exactly to MOST_FEATURES.
        count = every.abs_().gt_(0).sum(-1, keepdim=True)
        ids.masked_fill_((values == 0) | values.isnan(), -1)
        return Encoded(ids.int(), values, count.int(), error)

    def _normalized(
        self, rows: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | float, torch.Tensor | float]:
        """The rows, and the scale and shift that undo it. A transcoder's output needs neither."""
        rows, how = self.as_trained(rows), self.encoding.normalization
        scale: torch.Tensor | float = 1.0
        shift: torch.Tensor | float = 0.0
        if how == "constant_norm_rescale":
            lengths = rows.norm(dim=-1, keepdim=True) / rows.shape[1] ** 0.5
            rows = rows / (scale := lengths.masked_fill(lengths == 0, 1))
        elif how == "layer_norm":
            scale, shift = rows.std(-1, keepdim=True), rows.mean(-1, keepdim=True)
            rows = (rows - shift) / (scale + 1e-5)
        return (rows, 1.0, 0.0) if self.encoding.is_transcoder else (rows, scale, shift)

    def _pieces(self, rows: int) -> Iterator[slice]:
        step = max(_CELLS // self.encoding.size, 1)
        return (slice(at, at + step) for at in range(0, max(rows, 1), step))
