"""A block's interventions: what the workers get, what each request gets, and what came of it."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, get_args

from lensvllm.engine.client.connect import AnyClient
from lensvllm.engine.client.hook_code import hook_code
from lensvllm.engine.client.request_ledger import Roles
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.protocol import EditRun
from lensvllm.engine.server_messages import InterventionSpec
from lensvllm.errors import UsageError, WrongTypeError, warn
from lensvllm.interventions import classes as kinds
from lensvllm.interventions import resolve_activations, resolve_experts
from lensvllm.interventions.classes import Intervention
from lensvllm.interventions.deepstack import unpatched_additions
from lensvllm.interventions.first_tokens import check_attention_sink
from lensvllm.interventions.hook_digest import hook_digest
from lensvllm.interventions.resolve_activations import Resolved
from lensvllm.interventions.resolve_features import FeatureChange, SAEReader, resolve_feature
from lensvllm.interventions.served import intervention_spec
from lensvllm.interventions.targets import (
    MOST_PATCH_BYTES,
    SourceReader,
    as_plain,
    too_large,
)
from lensvllm.plan.arguments import is_several, items, short, valid_text
from lensvllm.store.request import Request

Unnamed = Intervention | Iterable[Intervention]
Interventions = Unnamed | Mapping[str, Unnamed]

_MOST_NOTES, _LONGEST_NAME = 3, 100
_RESOLVERS: dict[type, Callable[..., Resolved]] = {
    kinds.Steer: resolve_activations.resolve_steer,
    kinds.Clamp: resolve_activations.resolve_clamp,
    kinds.Ablate: resolve_activations.resolve_ablate,
    kinds.Patch: resolve_activations.resolve_patch,
    **dict.fromkeys(get_args(FeatureChange), resolve_feature),
    kinds.Hook: resolve_activations.resolve_hook,
    kinds.MaskExperts: resolve_experts.resolve_mask,
    kinds.ScaleExperts: resolve_experts.resolve_scale,
    kinds.BiasRouter: resolve_experts.resolve_bias,
    kinds.ForceRouting: resolve_experts.resolve_force,
}


class InterventionList(list[Intervention]):
    """In the order in which they apply."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        """Of those that were given in a dict, by their place."""


def as_list(*given: Any) -> InterventionList:
    found = InterventionList()
    for some in given:
        if not isinstance(some, Mapping):
            found += _checked(some)
            continue
        for name, named in some.items():
            if not isinstance(name, str) or not 0 < len(name) <= _LONGEST_NAME:
                raise WrongTypeError(
                    f"An intervention's name is text of 1 to {_LONGEST_NAME} characters, as in "
                    f"{{'happy': Steer(...)}}, not {short(name)}."
                )
            if name in found.names.values() or not (group := _checked(named)):
                raise UsageError(f"Name {name!r} once, and give it at least one intervention.")
            places = range(len(found), len(found) + len(group))
            found.names |= dict.fromkeys(places, valid_text(name, "An intervention's name"))
            found += group
    return found


def _checked(interventions: Any) -> list[Intervention]:
    several = is_several(interventions)
    given = items(interventions, "interventions") if several else [interventions]
    for one in given:
        if type(one) not in _RESOLVERS:
            raise WrongTypeError(
                f"{short(one)} is no intervention. Give an instance of lensvllm's "
                f"{', '.join(kind.__name__ for kind in _RESOLVERS)}."
            )
    return given


class InterventionPlan:
    def __init__(self, client: AnyClient, facts: ModelFacts, given: InterventionList) -> None:
        self._given = given
        self._resolved: list[Resolved] = []
        size, readers = 0, {"source": SourceReader(), "sae": SAEReader()}
        for number, one in enumerate(given):
            reading = [reader for field, reader in readers.items() if hasattr(one, field)]
            self._resolved.append(resolved := _RESOLVERS[type(one)](facts, number, one, *reading))
            size += sum(edit.values.nbytes for edit in resolved.edits if edit.values is not None)
            if size > MOST_PATCH_BYTES:
                raise too_large(size)
        for one, resolved in zip(given, self._resolved, strict=True):
            if check_attention_sink(facts, one, resolved):
                break
        numbered = list(enumerate(self._resolved))
        self.edits = [edit for resolved in self._resolved for edit in resolved.edits]
        self.saes = {key: sae for one in self._resolved for key, sae in one.saes.items()}
        self.vectors = {n: one.vectors for n, one in numbered if one.vectors is not None}
        self.hooks = [
            [n, {"code": hook_code(client, facts, one.hook), "shape": _shape(facts, one)}]
            for n, one in numbered
            if one.hook
        ]
        self.hook_digests = {str(n): hook_digest(one.hook) for n, one in numbered if one.hook}
        self._for_request: dict[int | None, list[int]] = defaultdict(list)
        for number, resolved in numbered:
            requests: Iterable[int | None] = resolved.target.requests or (None,)
            for request in set(requests) if resolved.edits else ():
                self._for_request[request].append(number)
        self._applied: Counter[int] = Counter()
        self._missed: Counter[int] = Counter()
        self._last: int | None = None
        self._saw_misfit = False
        self._unpatched = unpatched_additions(facts, given, self.edits)

    def __bool__(self) -> bool:
        return bool(self._given)

    @property
    def tells_requests_apart(self) -> bool:
        """Whether what a request gets may depend on its number."""
        return any(
            one.target.requests or one.hook or "source" in one.account for one in self._resolved
        )

    def accounts(self) -> list[dict[str, Any]]:
        """What the store says was applied."""
        accounts = [_account(*pair) for pair in zip(self._given, self._resolved, strict=True)]
        for number, name in self._given.names.items():
            accounts[number]["name"] = name
        return accounts

    def specs(self) -> list[InterventionSpec]:
        """What a server gets."""
        return [
            intervention_spec(self._given.names.get(n), r) for n, r in enumerate(self._resolved)
        ]

    def runs(self, number: int, request: Request, roles: Roles | None) -> list[EditRun]:
        chosen = sorted([*self._for_request.get(None, ()), *self._for_request.get(number, ())])
        self.warn_of_misfits(number, request, chosen)
        targets = {n: self._resolved[n].target for n in chosen}
        if roles and any(target.goes_by_role for target in targets.values()):
            request = roles(request)
        return [run for n, target in targets.items() for run in target.runs(n, number, request)]

    def warn_of_misfits(self, number: int, request: Request, chosen: Iterable[int]) -> None:
        """Once a block. ``chosen`` are the interventions that the request gets."""
        for n in () if self._saw_misfit else chosen:
            misfit = self._resolved[n].target.misfit(number, request.prompt_ids)
            if misfit := misfit or (self._unpatched.get(n) if request.media else None):
                self._saw_misfit = True
                warn(f"Intervention {n}, {misfit}")
                break

    def note_finished(self, number: int, request: Request) -> None:
        self._last = number
        self._applied.update(request.interventions)
        self._missed.update(request.missed)

    def warnings(self) -> list[str]:
        shortfalls = ((number, self._shortfall(number)) for number in range(len(self._given)))
        found = [(number, why) for number, why in shortfalls if why]
        notes = [f"Intervention {n}, {self._given[n]!r}, {why}" for n, why in found[:_MOST_NOTES]]
        if more := len(found) - len(notes):
            notes.append(f"{more} more interventions missed requests too.")
        return notes

    def _shortfall(self, number: int) -> str | None:
        resolved = self._resolved[number]
        if self._last is None or not resolved.edits:
            return None
        if missed := self._missed[number]:
            return f"left {missed} of its requests as they were: they have none of its positions."
        if not self._applied[number] and number not in self._given.names:
            return "changed nothing: none of its requests ran."
        if absent := [
            request for request in resolved.target.requests or () if request > self._last
        ]:
            return f"names request {min(absent)}, and the last that ran was {self._last}."
        return None


def _shape(facts: ModelFacts, resolved: Resolved) -> list[int]:
    return list(facts.shape(resolved.edits[0].site, resolved.edits[0].layer))


def _account(given: Intervention, resolved: Resolved) -> dict[str, Any]:
    target, edits, digest = resolved.target, resolved.edits, hashlib.sha256()
    for edit in edits:
        digest.update(b"" if edit.values is None else edit.values.tobytes())
        if edit.features:
            digest.update(repr((edit.features.encoding, edit.site, edit.layer)).encode())
    for sae in resolved.saes.values():
        digest.update(sae.digest.encode())
    return {
        "kind": type(given).__name__,
        "sites": list(dict.fromkeys(edit.site for edit in edits if not edit.features)),
        "layers": [edit.layer for edit in edits if edit.layer is not None and not edit.features],
        "requests": target.requests,
        "positions": as_plain(target.positions),
        **resolved.account,
        "digest": digest.hexdigest()[:16],
    }
