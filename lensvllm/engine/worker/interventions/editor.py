"""Carrying out interventions in a worker. Every rank makes the same changes, in the same order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from lensvllm.engine.protocol import Edit, TappedSite
from lensvllm.engine.worker.block import WorkerBlock
from lensvllm.engine.worker.interventions.routing_rule import TorchRule, must_choose_again
from lensvllm.engine.worker.interventions.target_rows import TargetRows, find_target_rows
from lensvllm.engine.worker.interventions.user_hooks import HookRunner
from lensvllm.engine.worker.model_runners import Batch
from lensvllm.engine.worker.sae_weights import SAEWeights
from lensvllm.engine.worker.site_access import Ranks, SiteAccess
from lensvllm.errors import UsageError
from lensvllm.plan.routing import MASKED, UNKNOWN, RoutingRule
from lensvllm.spool.transfer import to_device

View = tuple[TappedSite, SiteAccess, list[torch.Tensor]]
"""A site, and its tensors in this step."""

_AFTER_THE_CHOICE = ("force", "scale")
NOT_FINITE = (
    "Intervention {number} gave NaN, an infinity or more than the model's dtype holds "
    "at {edit.place}. Use a smaller scale, or mend the hook."
)
UNMASKED = (
    "Layer {edit.layer} used an expert that MaskExperts forbids. Leave it out of ForceRouting and "
    "of later changes to the logits, or mask fewer experts."
)


class Editor:
    def __init__(
        self,
        block: WorkerBlock,
        ranks: Ranks,
        edits: list[Edit],
        hooks: dict[int, Any],
        saes: SAEWeights,
    ) -> None:
        self.hooks = HookRunner(block, ranks, hooks)
        self._block, self._saes = block, saes
        self._features: dict[int, tuple[torch.Tensor, torch.Tensor | float]] = {}
        """By intervention: its features' values in this step, and the scale of what they write."""
        self._edits: dict[tuple[str, int | None], list[Edit]] = defaultdict(list)
        for edit in edits:
            self._edits[edit.site, edit.layer].append(edit)
        self._targets: dict[int, TargetRows] = {}
        self._on_device: dict[tuple[int, str], torch.Tensor] = {}
        self._logits: dict[int | None, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self._checks: list[tuple[torch.Tensor, str, Edit]] = []
        """Whether each failed. They are read at the step's end, so that the device waits once."""

    def changes(self, tap: TappedSite) -> bool:
        if tap.point is None:
            sites = ("router_logits", "expert_ids")
            return any((site, tap.layer) in self._edits for site in sites)
        return (tap.site, tap.layer) in self._edits

    def begin(self, batch: Batch) -> None:
        if self._edits:
            self._targets, self._logits, self._checks, self._features = {}, {}, [], {}
            self.hooks.begin()
            self._targets = find_target_rows(self._block.schedule, batch, self._block.device)

    def change(self, views: Sequence[View]) -> None:
        """Change the sites that lie in one module's input or output, and may overlap."""
        due = [(*one, view) for view in views for one in self._due(view[0].site, view[0].layer)]
        tap, _, (first, *_) = views[0]
        before = first.clone() if due and tap.site == "router_logits" else None
        for edit, targets, (_, access, tensors) in sorted(due, key=lambda d: d[0].intervention):
            old = access.read(tensors, targets.rows).float()
            new = self._changed(edit, targets, old)
            if edit.columns is not None:
                columns = self._constant(edit, "columns")
                new = old.index_copy(1, columns, new.index_select(1, columns))
            if edit.site == "router_logits":
                new = new.clamp(min=MASKED)
            # NaN must not reach the KV cache: a block's next user would multiply it by 0.
            spoils = access.holds(tensors, old) & ~access.holds(tensors, new)
            self._checks.append((spoils.any(), NOT_FINITE, edit))
            access.write(tensors, targets.rows, old, torch.where(spoils, old, new))
        if tap.site == "router_logits":
            changed = None if before is None else (first != before).any(-1, keepdim=True)
            self._logits[tap.layer] = first.to(torch.float32, copy=True), changed

    def router(
        self, layer: int, rule: RoutingRule, scale: float, sees_logits: bool
    ) -> Callable[[torch.Tensor, torch.Tensor], None] | None:
        """What changes the layer's chosen weights and ids in place, if anything does."""
        if not any((site, layer) in self._edits for site in ("router_logits", "expert_ids")):
            return None
        own = None if rule.scoring == UNKNOWN else TorchRule(rule, self._block.device)
        return partial(
            self._reroute, layer, own, scale, sees_logits, must_choose_again(rule, sees_logits)
        )

    def end(self) -> None:
        if self._checks and (failed := torch.stack([c[0] for c in self._checks]).cpu()).any():
            _, message, edit = self._checks[int(failed.int().argmax())]
            raise UsageError(message.format(edit=edit, number=edit.intervention))

    def _due(self, site: str, layer: int | None) -> list[tuple[Edit, TargetRows]]:
        edits, targets = self._edits.get((site, layer), ()), self._targets
        return [(e, targets[e.intervention]) for e in edits if e.intervention in targets]

    def _changed(self, edit: Edit, targets: TargetRows, old: torch.Tensor) -> torch.Tensor:
        if edit.kind == "hook":
            return self.hooks.call(edit, old, targets)
        if edit.kind == "mask":
            return torch.full_like(old, MASKED)
        if edit.kind == "set":
            return self._values(edit, targets).expand_as(old)
        if edit.features is not None:
            self._block.unless_failed(self._encode, edit, old)
            return old
        values = self._constant(edit, "values")
        if edit.kind == "decode":
            # After a fault the block has failed, but other ranks still wait for this one.
            if (found := self._features.get(edit.intervention)) is None:
                self._block.unless_failed(_refuse_early_output, edit)
                return old
            return old + (found[0] @ values[:-1] + values[-1]) * found[1]
        if edit.kind == "project_out":
            return old - old @ values.T @ values
        if edit.bounds is not None:
            along = old @ values.T
            return old + (along.clamp(*edit.bounds) - along) * values
        if targets.factors is not None:
            values = values * targets.factors
        return old + values * (old.norm(dim=-1, keepdim=True) if edit.kind == "add_normed" else 1)

    def _encode(self, edit: Edit, rows: torch.Tensor) -> None:
        assert edit.features is not None
        encoder = self._saes.encoder(edit.features.sae)
        ids = to_device(np.array(edit.features.ids), self._block.device)
        self._features[edit.intervention] = (
            encoder.activations(rows, ids),
            encoder.output_scale(rows),
        )

    def _reroute(
        self,
        layer: int,
        rule: Any,
        scale: float,
        sees_logits: bool,
        chooses_again: bool,
        weights: torch.Tensor,
        ids: torch.Tensor,
    ) -> None:
        logits: Any
        logits, changed = self._logits.get(layer, (None, None))
        if changed is not None and chooses_again:
            rule.choose_again(logits, changed, weights, ids, scale, sees_logits)
        due = self._due("expert_ids", layer)
        for edit, targets in sorted(due, key=lambda one: _AFTER_THE_CHOICE.index(one[0].kind)):
            rows, count = targets.rows, ids.shape[1]
            if edit.kind == "scale":
                weights[rows] *= self._constant(edit, "values")[0, ids[rows].long()]
                continue
            given = self._values(edit, targets).expand(len(rows), -1)
            forced, own = given[:, :count].long(), given[:, count:]
            own = own if own.numel() else rule.weights(logits[rows], forced)
            ids[rows], weights[rows] = forced.to(ids.dtype), (own / scale).to(weights.dtype)
        for edit, targets in self._due("router_logits", layer):
            if edit.kind == "mask":
                used = torch.isin(ids[targets.rows].long(), self._constant(edit, "columns"))
                self._checks.append((used.any(), UNMASKED, edit))

    def _values(self, edit: Edit, targets: TargetRows) -> torch.Tensor:
        """A patch may be far larger than a step, so only the step's rows go to the device."""
        assert edit.values is not None
        if len(edit.values) == 1:
            return self._constant(edit, "values")
        return to_device(edit.values[targets.value_rows], self._block.device)

    def _constant(self, edit: Edit, name: str) -> torch.Tensor:
        if (key := (id(edit), name)) not in self._on_device:
            self._on_device[key] = to_device(np.asarray(getattr(edit, name)), self._block.device)
        return self._on_device[key]


def _refuse_early_output(edit: Edit) -> None:
    raise UsageError(
        f"The transcoder of intervention {edit.intervention} writes to {edit.place}, which the "
        "model computes before what the transcoder reads. Check its site= and output_site=."
    )
