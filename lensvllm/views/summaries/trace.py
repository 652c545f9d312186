"""A trace's repr. It reads only the small tables."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import numpy as np

from lensvllm.analysis.activations import attention, logit_lens
from lensvllm.analysis.arguments import is_activation
from lensvllm.plan.layers import format_layers
from lensvllm.plan.routing import MASKED
from lensvllm.plan.sites import OWN_LAYER_DIMS
from lensvllm.store.snapshot import Snapshot
from lensvllm.store.waiting import WaitingArrays
from lensvllm.units import format_bytes
from lensvllm.views.captions import model_name, row_count
from lensvllm.views.markup import count, shorten
from lensvllm.views.summaries.interventions import changes
from lensvllm.views.summaries.render import Fact, Summary

_SHOWN_REQUESTS = 3
_SHOWN_VALUES = 5
_SHOWN_SITES = 32


def summarize(snapshot: Snapshot) -> Summary:
    """What the trace holds, and what to try next."""
    contents: dict[str, Fact] = {
        "sites": _sites(snapshot),
        "changes": changes(snapshot),
        "labels": _labels(snapshot),
        "requests": _first_requests(snapshot),
        "try": [(call, f"# {why}") for call, why in _suggestions(snapshot)],
    }
    return Summary(
        f"Trace of {model_name(snapshot)}",
        f"{count(len(snapshot.requests), 'request')}, {count(row_count(snapshot), 'row')}",
        warnings=_warnings(snapshot),
        facts={**_facts(snapshot), **contents},
        html_only=["requests"],
        in_brackets=True,
    )


def routing_rules(snapshot: Snapshot) -> str:
    rules = "; ".join(dict.fromkeys(map(str, snapshot.rules.values())))
    layers = snapshot.layout.moe_layers
    return f"layer{'s' * (len(layers) > 1)} {format_layers(layers)}: {rules}"


def _facts(snapshot: Snapshot) -> dict[str, str]:
    layout = snapshot.layout
    volume = format_bytes(row_count(snapshot) * layout.bytes_per_token)
    settings = [snapshot.attributes.get(name) for name in ("dtype", "quantization")]
    place = snapshot.stored.place
    # The working folder may have been deleted.
    with suppress(OSError):
        place = place.removeprefix(f"{Path.cwd()}/")
    return {
        "store": place,
        "rows": "one a request, the mean over " * layout.pooled
        + f'tokens="{layout.tokens}", {volume} before compression'
        + "".join(f", computed in {setting}" for setting in settings[:1] if setting)
        + "".join(f", quantized with {setting}" for setting in settings[1:] if setting),
        "layer" + "s" * (len(layout.layers) > 1): format_layers(layout.layers or ()),
        **{
            dim: format_layers(some)
            for dim, some in layout.layer_axes.items()
            if dim in OWN_LAYER_DIMS
        },
        "routing": routing_rules(snapshot) if layout.moe_layers else "",
        "features": "; ".join(f"{f.name}: {f.encoding}, on {f.place}" for f in layout.features),
        "along": shorten(", ".join(map(str, layout.coordinates.get("direction", ()))), 80),
    }


def _warnings(snapshot: Snapshot) -> list[str]:
    """What a reader must know before trusting the numbers."""
    found = []
    if not snapshot.attributes.get("complete", True):
        found.append(
            "Incomplete: the capture is still running or was cut short. Each request here is whole."
        )
    if isinstance(snapshot.stored, WaitingArrays):
        found.append(
            f"The last {count(len(snapshot.stored.places), 'request')} finished behind an "
            "unfinished one, and may get other numbers. Tell them by prompt_index."
        )
    if any(rule.recomputed for rule in snapshot.rules.values()):
        found.append(
            "Expert ids were recomputed by vLLM's router, because a fused kernel routes "
            "internally. They can differ from the kernel's own at near ties."
        )
    if records := snapshot.attributes.get("interventions"):
        found.append(
            "Recorded under interventions. trace.requests.interventions has each request's."
        )
        has_logits = any(site.startswith("router_logits") for site in snapshot.layout.sites)
        if has_logits and any(record["kind"] == "MaskExperts" for record in records):
            found.append(f"A masked expert's router logit is {MASKED:g}, also in any mean.")
    if snapshot.request_numbers is not None:
        whole = snapshot.all_requests
        found.append(
            f"A selection from {count(len(whole), 'request')}, "
            f"{count(int(whole['rows'].sum()), 'row')}."
        )
    if not row_count(snapshot):
        found.append(
            "No rows yet. Call llm.generate or llm.chat inside the capture block."
            if snapshot.request_numbers is None and not len(snapshot.requests)
            else "No rows. Loosen select(), or capture with another tokens=."
        )
    return found


def _sites(snapshot: Snapshot) -> list[tuple[str, str, str]]:
    layout = snapshot.layout
    sizes = layout.sizes | {"token": row_count(snapshot)}
    lines = [
        (
            name,
            "(" + ", ".join(f"{d}: {sizes[d]:,}" for d in ("token", *layout.site(name).dims)) + ")",
            layout.site(name).meaning,
        )
        for name in layout.sites[:_SHOWN_SITES]
    ]
    more = len(layout.sites[_SHOWN_SITES:])
    return lines + [("…", f"{more} more in trace.dataset", "")] * bool(more)


def _labels(snapshot: Snapshot) -> list[tuple[str, str]]:
    described = []
    for name, label in snapshot.labels.items():
        values = label.values
        if label.over == "request":
            values = snapshot.requests[name].dropna().unique()
        else:
            rows = snapshot.row_numbers
            codes = np.unique(label.codes if rows is None else label.codes[rows])
            values = np.asarray(values)[codes[codes >= 0]]
        shown = ", ".join(shorten(str(value), 24) for value in values[:_SHOWN_VALUES])
        more = f", … ({len(values):,} values)" if len(values) > _SHOWN_VALUES else ""
        described.append((name, shown + more + (" (by token)" if label.over == "token" else "")))
    return described


def _first_requests(snapshot: Snapshot) -> list[tuple[str, str, str]]:
    table = snapshot.requests
    lines = [
        (str(number), shorten(line["prompt"], 64), shorten(f"→ {line['output']}", 44))
        for number, line in table.head(_SHOWN_REQUESTS).iterrows()
    ]
    if len(table) > _SHOWN_REQUESTS:
        lines.append(("…", f"{len(table) - _SHOWN_REQUESTS:,} more in trace.requests", ""))
    return lines


def _suggestions(snapshot: Snapshot) -> list[tuple[str, str]]:
    if not row_count(snapshot):
        return []
    layout = snapshot.layout
    few = [
        name
        for name, label in snapshot.labels.items()
        if 2 <= len(np.unique(label.values)) <= _SHOWN_VALUES
    ]
    calls = [("trace.explore()", "linked views of the text and what was recorded")]
    by = f"by={few[0]!r}" if few else ""
    if layout.pooled:
        site = layout.sites[0]
        calls = [(f"trace.pool({site!r})", "the means, by request and with its labels")]
        if is_activation(kind := layout.site(site)) and len(kind.vector_dims) == 1:
            given = ", ".join(filter(None, (by, f"site={site!r}")))
            calls.append((f"trace.plot.pca({given})", "the requests on two components"))
    elif "expert_ids" in layout.sites:
        calls.append((f"trace.plot.expert_utilization({by})", "which experts the tokens visit"))
    elif "resid_post" in layout.sites:
        calls.append(("trace.plot.norms()", "how the stream grows from layer to layer"))
    if layout.features:
        calls.append((f"trace.features[{layout.features[0].name!r}]", "measures of the features"))
    if set(logit_lens.NEEDED) <= set(layout.sites):
        calls.append(("trace.plot.logit_lens()", "what each layer would predict"))
    if set(attention.NEEDED) <= set(layout.sites) and layout.tokens in ("all", "prompt"):
        rules = snapshot.attributes.get("attention", {})
        if known := [n for n in layout.layers if str(n) in rules and not rules[str(n)]["problem"]]:
            layer = known[len(known) // 2]
            calls.append((f"trace.plot.attention(layer={layer})", "where each head looks"))
    if not snapshot.labels:
        calls.append(("trace.label(domain=[...])", "one value a request, for by= and select()"))
    return [*calls, ("trace.dataset", "every row, as a lazy xarray.Dataset")]
