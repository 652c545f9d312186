"""A trace's interventions in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from lensvllm.plan.layers import format_layers
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.markup import count, shorten

_SHOWN = 5
_LONGEST_LIST = 40

Record = Mapping[str, Any]


def changes(snapshot: Snapshot) -> list[tuple[str, str]]:
    """The number and a sentence for each of the first few that changed a selected request."""
    records = snapshot.attributes.get("interventions") or []
    if not records:
        return []
    applied: Counter[str] = Counter()
    for numbers, times in snapshot.requests["interventions"].value_counts().items():
        applied.update(dict.fromkeys(str(numbers).split(","), times))
    order = sorted(range(len(records)), key=lambda number: not applied[str(number)])
    total = count(len(snapshot.requests), "request")
    lines = [
        (str(n), f"{_action(records[n])}{_place(records[n])}; {applied[str(n)]:,} of {total}")
        for n in sorted(order[:_SHOWN])
    ]
    if more := len(order[_SHOWN:]):
        lines.append(("…", f"{more:,} more in trace.dataset.attrs['interventions']"))
    return lines


def _action(record: Record) -> str:
    site = " and ".join(record.get("sites", ()))
    for unit in ("head", "neuron"):
        if unit in record:
            site = f"{_some(unit, record[unit])} of {site}"
        elif each := record.get(f"{unit}s_by_layer"):
            site = f"{count(sum(len(set(own)) for own in each.values()), unit)} of {site}"
    by_layer = record.get("experts") or {}
    named = [sorted(map(int, experts)) for experts in by_layer.values()]
    experts = "some experts"
    if named and all(some == named[0] for some in named):
        experts = _some("expert", named[0])
    match record["kind"], record.get("how"):
        case "Steer", _:
            length = " of the row's length" * bool(record.get("match_norm"))
            return f"added {record['scale']:g} times a vector{length} to {site}"
        case "Ablate", "zero":
            return f"zeroed {site}"
        case "Ablate", "mean":
            return f"set {site} to a mean"
        case "Ablate", _:
            return f"projected a direction out of {site}"
        case "Patch", _:
            return f"patched {site} from {'a trace' if 'source' in record else 'an array'}"
        case "Clamp", _:
            return f"clamped {site} along a direction"
        case "SteerFeature" | "ClampFeature" | "AblateFeature", _:
            verb = {"S": "added to", "C": "clamped", "A": "ablated"}[record["kind"][0]]
            return f"{verb} {_some('feature', record['features'])} of an SAE on {site}"
        case "Hook", _:
            return f"ran the hook {shorten(record['fn'], _LONGEST_LIST)} on {site}"
        case "MaskExperts", _:
            return f"masked {experts}"
        case "ScaleExperts", _:
            return f"scaled the weight of {experts}{_amount(by_layer)}"
        case "BiasRouter", _:
            return f"moved the logit of {experts}{_amount(by_layer)}"
        case "ForceRouting", _:
            return "forced the choice of experts" + " and weights" * bool(record.get("weights"))
    return f"applied {record['kind']} to {site}"


def _amount(by_layer: Mapping[str, Mapping[str, float]]) -> str:
    amounts = {amount for experts in by_layer.values() for amount in experts.values()}
    return f" by {amounts.pop():g}" if len(amounts) == 1 else ""


def _place(record: Record) -> str:
    layers, positions = record.get("layers"), record.get("positions")
    words = f" in {_some('layer', layers)}" if layers else ""
    if isinstance(positions, dict):
        return f"{words}, at each request's own positions"
    if isinstance(positions, list):
        return f"{words}, at {_some('position', positions)}"
    return words if positions in (None, "all") else f"{words}, at positions={positions}"


def _some(noun: str, numbers: Sequence[int]) -> str:
    distinct = sorted(set(numbers))
    if len(listed := format_layers(distinct)) > _LONGEST_LIST:
        return count(len(distinct), noun)
    return f"{noun}{'s' * (len(distinct) != 1)} {listed}"
