"""The block that taps the planned sites, changes them, and records them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from lensvllm.engine.discovery.model import DiscoveredModel
from lensvllm.engine.discovery.structure import as_items
from lensvllm.engine.protocol import Point, StagePlan, TappedSite
from lensvllm.engine.taps import ModuleTap, RouterTap, Tap
from lensvllm.engine.worker.block import WorkerBlock
from lensvllm.engine.worker.expert_math import ExpertMath
from lensvllm.engine.worker.interventions.editor import Editor
from lensvllm.engine.worker.model_runners import Batch
from lensvllm.engine.worker.ranges.linear_inputs import InputFinder
from lensvllm.engine.worker.ranges.observer import RangeObserver
from lensvllm.engine.worker.recorder import Recorder
from lensvllm.engine.worker.sae_weights import SAEWeights
from lensvllm.engine.worker.score_keeper import ScoreKeeper
from lensvllm.engine.worker.site_access import Ranks, SiteAccess
from lensvllm.engine.worker.step_meter import StepMeter
from lensvllm.errors import UsageError
from lensvllm.plan.sites import Origin, site_named


class SiteBlock(WorkerBlock):
    """Every rank has one. Ranks that do not record tap only what they must change or share."""

    def __init__(
        self,
        worker: Any,
        model: DiscoveredModel,
        mark: str,
        tokens: str | None,
        stages: list[dict[str, Any]],
        hooks: list[list[Any]],
        ranges: dict[str, Any] | None = None,
        has_scores: bool = False,
    ) -> None:
        super().__init__(worker, model.structure, mark, tokens)
        config, rank = worker.vllm_config, worker.rank
        self._plan = plan = next(StagePlan.from_dict(s) for s in stages if rank in s["ranks"])
        self._model, self._ranks = model, Ranks()
        self.saes = SAEWeights(worker, plan.encodings(rank))
        self.editor = Editor(self, self._ranks, plan.edits, dict(map(tuple, hooks)), self.saes)
        _refuse_unseen_changes(model, plan, self.editor)
        self.recorder: Recorder | None = None
        self.scores: ScoreKeeper | None = None
        self._has_scores = has_scores
        self.observer: RangeObserver | None = None
        if ranges is not None:
            self.observer = RangeObserver(self, InputFinder(model, config, self._ranks), **ranges)
        if any(stage["fields"] for stage in stages):
            self.meter = StepMeter(self.schedule, self.device, config)
        self._is_recording = bool(plan.fields) and rank == plan.ranks[0]
        self._sites = [
            site
            for site in plan.taps
            if self._is_recording or self.editor.changes(site) or _is_shared_work(site)
        ]
        self.looks_inside_mlps = ranges is not None or any(
            tap.site in ("mlp_hidden", "shared_expert_out")
            or site_named(tap.site).origin is Origin.MODULE
            for tap in plan.taps
        )
        self._fired: list[int] = []
        self._rows = 0

    def open(self) -> None:
        self.files.callback(self.saes.release)
        self.saes.allocate()
        if self._is_recording:
            self.recorder = Recorder(self._plan, self.device, self.files, self.saes)
            if self._has_scores:
                self.scores = ScoreKeeper(self.recorder.folder, self._plan)

    def taps(self) -> Iterator[Tap]:
        routed: dict[int, dict[str, int]] = defaultdict(dict)
        places: dict[tuple[Any, ...], dict[int, SiteAccess]] = defaultdict(dict)
        for number, tap in enumerate(self._sites):
            if (point := tap.point) is None:
                assert tap.layer is not None
                routed[tap.layer][tap.site] = number
            else:
                place = point.module, point.method, point.is_input, point.fills_arguments
                places[place][number] = SiteAccess(point, self._ranks, self.device)
        for accesses in places.values():
            point = next(iter(accesses.values())).point
            yield from (self._tap(point, see) for see in self._callbacks(accesses))
        # These come last, so that they see a term as any change to its module has left it.
        for access in (access for accesses in places.values() for access in accesses.values()):
            for number, term in enumerate(access.point.earlier):
                keep = partial(self._keep_term, access, number)
                yield self._tap(term, self.guarded(keep, is_collective=True))
        for layer in {*routed, *(self.observer.moe_layers if self.observer else ())}:
            yield from self._router_taps(layer, routed[layer])
        if self.observer:
            yield from self.observer.taps()

    def begin(self, batch: Batch) -> None:
        self._fired = [0] * len(self._sites)
        self._rows = batch.rows
        self.editor.begin(batch)
        if self.recorder:
            self.unless_failed(self.recorder.begin, batch, self.schedule)
        if self.observer:
            self.unless_failed(self.observer.begin, batch)

    def end(self, batch: Batch, is_eager: bool) -> None:
        if self._fired.count(1) != len(self._fired):
            number = next(number for number, count in enumerate(self._fired) if count != 1)
            raise RuntimeError(
                f"the tap for {self._sites[number]} fired {self._fired[number]} times in "
                "one step, not once: the model ran by a path that bypasses it. Build the LLM "
                "with enforce_eager=True."
            )
        self.editor.end()
        if self.observer:
            self.unless_failed(self.observer.end)
        self._log_step(batch, is_eager)

    def skip(self, is_eager: bool) -> None:
        if self.recorder:
            self.recorder.skip(is_eager)

    def settle(self) -> None:
        """Finish what the steps so far have left to do, so that ``fault`` covers them."""
        if self.recorder:
            self.attempt(self.recorder.transfer.drain)
        if self.scores:
            self.attempt(self.scores.update)

    def sync(self, first_needed: int) -> dict[str, Any]:
        extent = None
        self.settle()
        if self.recorder:
            self.recorder.spool.release(first_needed)
            extent = self.recorder.spool.extent()
        return super().sync(first_needed) | {
            "extent": extent,
            "saved": self.editor.hooks.take_saved(),
        }

    def _log_step(self, batch: Batch, is_eager: bool) -> None:
        if self.recorder:
            # The spool names no request of another block.
            own = [i if i in self.schedule.requests else "" for i in batch.request_ids]
            self.unless_failed(self.recorder.end, own, is_eager)
            if self.scores:
                requests = self.schedule.requests
                self.scores.keep(i for i in own if i and requests[i].targets.wants_scores)

    def _tap(self, point: Point, see: Any) -> ModuleTap:
        return ModuleTap.at(self.structure.modules[point.module], point, see)

    def _keep_term(self, access: SiteAccess, number: int, given: Any) -> None:
        access.keep_term(number, _items(given), self.padded_rows)

    def _callbacks(self, accesses: dict[int, SiteAccess]) -> list[Any]:
        """What sees the taps of one module's input or output."""
        if any(self.editor.changes(self._sites[number]) for number in accesses):
            # One tensor can have two names, so none is recorded until all are changed.
            return [self.guarded(partial(self._see, accesses), is_collective=True)]
        return [
            self.guarded(partial(self._record_plain, number, self._sites[number].slots, access))
            if access.point.is_plain and self.recorder
            else self.guarded(partial(self._see, {number: access}), is_collective=True)
            for number, access in accesses.items()
        ]

    def _record_plain(self, number: int, slots: Any, access: SiteAccess, given: Any) -> None:
        """The usual case, kept short: the buffer adds the two halves of a stream as it copies."""
        assert self.recorder is not None
        point = access.point
        given = (given,) if isinstance(given, torch.Tensor) else given
        tensors = [given[item] for item in point.items]
        if any(tensor.shape != (self._rows, point.width) for tensor in tensors):
            tensors = [
                t[: self._rows].reshape(-1, point.width)
                for t in access.tensors(given, self.padded_rows)
            ]
        for name, slot in slots:
            self.recorder.put(name, slot, *tensors)
        self._fired[number] += 1

    def _see(self, accesses: dict[int, SiteAccess], given: Any) -> None:
        items = _items(given)
        views = [
            (self._sites[n], a, a.tensors(items, self.padded_rows)) for n, a in accesses.items()
        ]
        self.editor.change(views)
        for number, (tap, access, tensors) in zip(accesses, views, strict=True):
            if tap.slots and (self.schedule.wanted or not _is_shared_work(tap)):
                self._record(tap, access.read(tensors, slice(self._rows)))
            self._fired[number] += 1

    def _record(self, tap: TappedSite, rows: torch.Tensor) -> None:
        if self.recorder:
            for name, slot in tap.slots:
                self.unless_failed(self.recorder.put, name, slot, rows)

    def _router_taps(self, layer: int, numbers: dict[str, int]) -> Iterator[Tap]:
        experts, rule = self.structure.experts[layer][0], self._model.rule(layer)
        source, see_logits = self._model.logits_source(layer), None
        if (number := numbers.pop("router_logits", None)) is not None:
            point = Point("the router", [source[1] if source else 0], rule.experts)
            (see_logits,) = self._callbacks({number: SiteAccess(point, self._ranks, self.device)})
            if source:
                yield ModuleTap(source[0], after=see_logits)
        taps = {site: self._sites[number] for site, number in numbers.items()}
        math = ExpertMath(experts) if "expert_output_norm" in taps else None
        # vLLM applies this factor to the experts' output; Transformers has it in the weights.
        scale = experts.runner.routed_scaling_factor
        reroute = self.editor.router(layer, rule, scale, sees_logits=source is None)
        observer = self.observer if self.observer and layer in self.observer.moe_layers else None

        def see_choice(weights: torch.Tensor, ids: torch.Tensor, hidden: Any = None) -> None:
            # Some kernels ask for unsigned ids, for which torch has few operations.
            ids = ids.view(torch.int32) if ids.dtype is torch.uint32 else ids
            if reroute:
                self.attempt(reroute, weights, ids)
            if len(ids) != self._rows:
                weights, ids = weights[: self._rows], ids[: self._rows]
            if math and self.schedule.wanted:
                norms = math.output_norms(hidden[: self._rows], ids, self._ranks.add_up)
                self._record(taps["expert_output_norm"], norms)
            if "expert_ids" in taps:
                scaled = weights if scale == 1 else weights.float() * scale
                self._record(taps["expert_ids"], ids)
                self._record(taps["expert_weights"], scaled)
            if observer:
                self.unless_failed(observer.routed, layer, hidden[: self._rows], ids)
            for number in numbers.values():
                self._fired[number] += 1

        see = self.guarded(see_choice, is_collective=True)
        yield RouterTap(experts.runner, None if source else see_logits, see)


def _items(given: Any) -> Any:
    return given if isinstance(given, dict) else as_items(given)


def _refuse_unseen_changes(model: DiscoveredModel, plan: StagePlan, editor: Editor) -> None:
    """The model passes over the outputs of some gates."""
    gates = [source[0] for n in model.structure.experts if (source := model.logits_source(n))]
    for tap in plan.taps:
        if tap.point is None or tap.point.is_input or not editor.changes(tap):
            continue
        if model.structure.modules[tap.point.module] in gates:
            raise UsageError(
                f"{tap.site} may choose its experts before it returns, so a change to its output "
                "would not reach them. Change the site router_logits."
            )


def _is_shared_work(tap: TappedSite) -> bool:
    """Whether recording it takes every rank."""
    if tap.point is None:
        return tap.site == "expert_output_norm"
    return bool(tap.slots) and tap.point.is_shared
