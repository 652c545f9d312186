"""Carrying out interventions in a worker. Every rank makes the same changes, in the same order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from lensvllm.engine.access import Access, Ranks
from lensvllm.engine.hooks import HookRunner
from lensvllm.engine.rerouting import TorchRule
from lensvllm.engine.runners import Batch
from lensvllm.engine.stage import Tap
from lensvllm.engine.steps import StepWatcher
from lensvllm.plan.edits import Edit
from lensvllm.plan.routing import MASKED, UNKNOWN, RoutingRule
from lensvllm.staging.transfer import to_device

_AFTER_THE_CHOICE = ("force", "scale")


@dataclass(frozen=True)
class _Targets:
    """The rows of a step that one intervention changes."""

    rows: torch.Tensor
    value_rows: np.ndarray
    request_ids: list[str]
    labels: np.ndarray
    """(row, 3): the request's number, the position and the token."""


class Editor:
    def __init__(
        self, watcher: StepWatcher, ranks: Ranks, edits: list[Edit], hooks: dict[int, Any]
    ) -> None:
        self.hooks = HookRunner(watcher, ranks, hooks)
        self._watcher = watcher
        self._edits: dict[tuple[str, int | None], list[Edit]] = defaultdict(list)
        for edit in edits:
            self._edits[edit.site, edit.layer].append(edit)
        self._targets: dict[int, _Targets] = {}
        self._on_device: dict[tuple[int, str], torch.Tensor] = {}
        self._logits: dict[int | None, tuple[torch.Tensor, torch.Tensor]] = {}
        self._unmasked: list[tuple[int, torch.Tensor]] = []

    def changes(self, tap: Tap) -> bool:
        if tap.point is None:
            sites = ("router_logits", "expert_ids")
            return any((site, tap.layer) in self._edits for site in sites)
        return (tap.site, tap.layer) in self._edits

    def begin(self, batch: Batch) -> None:
        schedule = self._watcher.schedule
        self._targets, self._logits, self._unmasked = {}, {}, []
        if not schedule.edited:
            return
        # Only the device knows the positions after a draft, so this one copy waits for it.
        owner, position, token = batch.index().cpu().numpy().T
        bounds = pairwise(np.searchsorted(owner, np.arange(len(batch.request_ids) + 1)).tolist())
        found = defaultdict(list)
        for request_id, (first, end) in zip(batch.request_ids, bounds, strict=True):
            if (request := schedule.requests.get(request_id)) is None:
                continue
            for intervention, start, stop, step, value_row, value_step in request.runs:
                count, rest = np.divmod(position[first:end] - start, step)
                (at,) = np.nonzero((count >= 0) & (rest == 0) & (position[first:end] < stop))
                if len(at):
                    columns = first + at, value_row + count[at] * value_step
                    found[intervention].append(np.stack([*columns, at * 0 + request.number]))
        for intervention, parts in found.items():
            rows, value_rows, numbers = np.concatenate(parts, 1)
            self._targets[intervention] = _Targets(
                to_device(rows, self._watcher.device),
                value_rows,
                [batch.request_ids[place] for place in owner[rows]],
                np.stack([numbers, position[rows], token[rows]], 1),
            )

    def change(self, tap: Tap, access: Access, tensors: list[torch.Tensor]) -> None:
        due = self._due(tap.site, tap.layer)
        before = tensors[0].clone() if due and tap.site == "router_logits" else None
        for edit, targets in due:
            old = access.read(tensors, targets.rows).float()
            new = self._changed(edit, targets, old)
            if edit.columns is not None:
                columns = self._constant(edit, "columns")
                new = old.index_copy(1, columns, new.index_select(1, columns))
            access.write(tensors, targets.rows, old, new)
        if tap.site == "router_logits":
            changed = None if before is None else (tensors[0] != before).any(-1, keepdim=True)
            self._logits[tap.layer] = tensors[0].float().clone(), changed

    def router(
        self, layer: int, rule: RoutingRule, scale: float, sees_logits: bool
    ) -> Callable[[torch.Tensor, torch.Tensor], None] | None:
        """What changes the layer's chosen weights and ids in place, if anything does."""
        kinds = {edit.kind for edit in self._edits.get(("router_logits", layer), ())}
        if not kinds and ("expert_ids", layer) not in self._edits:
            return None
        own = None if rule.scoring == UNKNOWN else TorchRule(rule, self._watcher.device)
        # A correction bias can lift a masked expert, and some routers never see the logits.
        chooses = bool(kinds) and (not sees_logits or ("mask" in kinds and rule.bias is not None))
        return partial(self._reroute, layer, own, scale, chooses)

    def end(self) -> None:
        if self._unmasked and (failed := torch.stack([f for _, f in self._unmasked]).cpu()).any():
            layer = self._unmasked[int(failed.int().argmax())][0]
            raise RuntimeError(
                f"layer {layer} used an expert that MaskExperts forbids. Leave it out of "
                "ForceRouting and later changes to the logits, or mask fewer experts."
            )

    def _due(self, site: str, layer: int | None) -> list[tuple[Edit, _Targets]]:
        edits, targets = self._edits.get((site, layer), ()), self._targets
        return [(e, targets[e.intervention]) for e in edits if e.intervention in targets]

    def _changed(self, edit: Edit, targets: _Targets, old: torch.Tensor) -> torch.Tensor:
        if edit.kind == "hook":
            return self.hooks.call(edit, old, targets.request_ids, targets.labels)
        if edit.kind == "mask":
            return torch.full_like(old, MASKED)
        if edit.kind == "set":
            return self._values(edit, targets).expand_as(old)
        values = self._constant(edit, "values")
        if edit.kind == "project_out":
            return old - old @ values.T @ values
        return old + values * (old.norm(dim=-1, keepdim=True) if edit.kind == "add_normed" else 1)

    def _reroute(
        self, layer: int, rule: Any, scale: float, chooses: bool, weights: Any, ids: Any
    ) -> None:
        logits, changed = self._logits.get(layer, (None, None))
        if chooses and changed is not None:
            chosen = rule.choose(logits)
            ids.copy_(torch.where(changed, chosen, ids))
            weights.copy_(torch.where(changed, rule.weights(logits, chosen) / scale, weights))
        due = self._due("expert_ids", layer)
        for edit, targets in sorted(due, key=lambda one: _AFTER_THE_CHOICE.index(one[0].kind)):
            rows, count = targets.rows, ids.shape[1]
            if edit.kind == "scale":
                weights[rows] *= self._constant(edit, "values")[0, ids[rows].long()]
                continue
            given = self._values(edit, targets).expand(len(rows), -1)
            forced, own = given[:, :count].long(), given[:, count:]
            own = own if own.numel() else rule.weights(logits[rows], forced)  # type: ignore[index]
            ids[rows], weights[rows] = forced.to(ids.dtype), (own / scale).to(weights.dtype)
        for edit, targets in self._due("router_logits", layer):
            if edit.kind == "mask":
                used = torch.isin(ids[targets.rows].long(), self._constant(edit, "columns"))
                self._unmasked.append((layer, used.any()))

    def _values(self, edit: Edit, targets: _Targets) -> torch.Tensor:
        """A patch may be far larger than a step, so only the step's rows go to the device."""
        assert edit.values is not None
        if len(edit.values) == 1:
            return self._constant(edit, "values")
        return to_device(edit.values[targets.value_rows], self._watcher.device)

    def _constant(self, edit: Edit, name: str) -> torch.Tensor:
        if (key := (id(edit), name)) not in self._on_device:
            self._on_device[key] = to_device(np.asarray(getattr(edit, name)), self._watcher.device)
        return self._on_device[key]
