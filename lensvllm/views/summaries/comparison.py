"""A comparison of two traces in plain words."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator

from lensvllm.analysis.comparing.divergence import ChangedToken, Difference, Divergence
from lensvllm.plan.sites import site_place
from lensvllm.views.captions import quoted, side_names
from lensvllm.views.markup import count, percent

_NOT_OF_THE_CHOICE = ("n", "max_tokens", "logprobs", "prompt_logprobs", "detokenize")


def sentences(found: Divergence) -> list[str]:
    parts = (_scope, _values, _routing, _predictions, _tokens, _omissions)
    return [sentence for part in parts for sentence in part(found)]


def place(difference: Difference) -> str:
    return site_place(difference.site, difference.layer)


def _scope(found: Divergence) -> Iterator[str]:
    names = zip("ab", side_names(found.a, found.b), strict=True)
    a, b = (f"{letter} ({name})" if name else letter for letter, name in names)
    pairs = len(found.matching.table)
    yield (
        f"Compared {a} with {b} over {count(found.matching.size, 'token')}"
        f"{f' in {pairs:,} pairs of requests' * (pairs > 1)}, at {', '.join(found.shared.sites)}."
    )


def _values(found: Divergence) -> Iterator[str]:
    if (first := found.first_difference) is None:
        yield (
            f"No error is above the tolerance of {found.tolerance:g}."
            if found.tolerance
            else "There is no difference: every compared value is the same, bit for bit."
        )
        return
    pairs, beyond = len(found.matching.table), f" by more than {found.tolerance:g}"
    yield (
        (f"Values differ in {len(found.differing):,} of the pairs. " if pairs > 1 else "")
        + f"They first differ{beyond * bool(found.tolerance)} in {_request(first)}, at "
        f"position {first.position} ({quoted(first.token_text)}), in {place(first)}, with an "
        f"error of {first.error:.2g}."
    )
    if (spread := found.spread).largest > 0:
        request, position = _address(found, spread.row)
        number = found.shared.layers(found.main_site)[spread.column]
        layer = "" if number is None else f", layer {number}"
        yield (
            f"The error of {found.main_site} has a median of {spread.median:.2g}, and reaches "
            f"{spread.largest:.2g} at request {request}, position {position}{layer}."
        )


def _routing(found: Divergence) -> Iterator[str]:
    if "expert_ids" not in found.shared.sites:
        return
    decisions = found.matching.size * len(found.shared.layers("expert_ids"))
    if not (flips := int(found.flip_counts.sum())):
        yield "No expert flipped."
        return
    first = found.flips(1).iloc[0]
    margin = f", where the router's margin was {first.margin:.2g}" * math.isfinite(first.margin)
    dropped, added = (" and ".join(map(str, ids)) for ids in (first.dropped, first.added))
    yield (
        f"Experts flipped in {flips:,} of {count(decisions, 'routing decision')} "
        f"({percent(flips / decisions)}). The first flip is in request {first.request}, "
        f"at position {first.position} in layer {first.layer}{margin}: a used expert {dropped}, "
        f"and b expert {added}."
    )


def _predictions(found: Divergence) -> Iterator[str]:
    if not found.other_predictions:
        return
    row = found.first_other_prediction
    request, position = _address(found, row)
    sides = zip((found.a, found.b), found.matching.places(row), strict=True)
    own, other = (
        quoted(one.vocabulary.texts([int(one.rows["top_token_ids"].variable[at, 0])])[0])
        for one, at in sides
    )
    yield (
        f"The likeliest next token differs after {count(found.other_predictions, 'token')}, first "
        f"after position {position} of request {request}: {own} against {other}."
    )


def _tokens(found: Divergence) -> Iterator[str]:
    if not found.changes:
        yield "The tokens are the same" + (
            " as far as both go, but some requests are longer than their partners."
            if found.has_other_lengths
            else "."
        )
        return
    first, pairs = next(iter(found.changes.values())), len(found.matching.table)
    yield (
        (f"Tokens differ in {len(found.changes):,} of the pairs. " if pairs > 1 else "")
        + f"The first {'generated' if first.generated else 'prompt'} token that differs is in "
        f"{_request(first)}, at position {first.position}: a has "
        f"{quoted(first.token_text)} and b has {quoted(first.token_text_b)}.{_cause(found, first)} "
        "Nothing from there on is compared; lensvllm.replay gives both sides the same tokens."
    )


def _cause(found: Divergence, change: ChangedToken) -> str:
    if not change.generated:
        return ""
    own, other = (
        json.loads(one.requests.at[request, "settings"])
        for one, request in ((found.a, change.request), (found.b, change.request_b))
    )
    gaps = {"a": change.gap, "b": change.gap_b}
    known = [f"{gap:.2g} nats in {side}" for side, gap in gaps.items() if not math.isnan(gap)]
    text = (
        f" The gap between the top two candidates was {' and '.join(known)}."
        if known
        else " Capture with sites='logprobs' to see how close that choice was."
    )
    if any(one.get("temperature") and one.get("seed") is None for one in (own, other)):
        return f"{text} It was sampled without a seed, so chance alone can explain it."
    # Greedy requests draw nothing, so their seeds do not matter.
    ignored = {*_NOT_OF_THE_CHOICE, *(() if own.get("temperature") else ("seed",))}
    names = sorted(n for n in {*own, *other} - ignored if own.get(n) != other.get(n))
    return text + f" The sampling settings differ too, in {', '.join(names)}." * bool(names)


def _omissions(found: Divergence) -> Iterator[str]:
    notes = [", ".join(found.shared.left_out)] * bool(found.shared.left_out)
    dims = {found.a.layout.site(site).plain_layer_dim for site in found.shared.sites}
    for dim, kind in (("layer", "layer"), ("moe_layer", "MoE layer")):
        if dim in dims:
            every = found.a.rows.indexes[dim].union(found.b.rows.indexes[dim])
            if alone := len(every) - found.shared.rows[0].sizes[dim]:
                notes.append(count(alone, kind))
    for side, snapshot, name in (("a", found.a, "request"), ("b", found.b, "request_b")):
        if not found.has_given_pairs and (
            alone := len(snapshot.requests) - found.matching.table[name].nunique()
        ):
            notes.append(f"{count(alone, 'request')} of {side} (see pairs=)")
    if notes:
        yield f"Left out, since only one trace has them: {'; '.join(notes)}."
    if empty := int((found.matching.lengths == 0).sum()):
        yield f"In {count(empty, 'pair')} of requests, no row could be compared."


def _address(found: Divergence, row: int) -> list[int]:
    return [found.coordinate(name, [row]).item() for name in ("request", "position")]


def _request(at: Difference | ChangedToken) -> str:
    return f"request {at.request}" + f" (b's {at.request_b})" * (at.request != at.request_b)
