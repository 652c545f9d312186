"""``describe``: what can be recorded from an engine, and what it would take."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from lensvllm.engine.client.connect import AnyClient, connect, model_facts
from lensvllm.engine.client.hook_code import why_no_hooks
from lensvllm.engine.client.provenance import model_provenance, run_provenance
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.errors import UsageError
from lensvllm.plan.layers import format_layers
from lensvllm.plan.sites import GROUPS, LOGITS, SITES, site_named
from lensvllm.recording.options import CaptureOptions
from lensvllm.recording.planning import plan_recording
from lensvllm.units import format_bytes
from lensvllm.views.summaries.render import Summarized, Summary


@dataclass(frozen=True, eq=False, repr=False)
class Description(Summarized):
    """What ``describe`` returns. It prints a group of sites, such as ``lens``, as one line.

    >>> describe(llm).sites.query("available")
    """

    facts: pd.Series
    """The model, its layers, experts and routing rule, the engine, and the bytes a token."""
    sites: pd.DataFrame
    """For each site: ``available``, ``bytes_per_token`` over its layers, and ``why_not``."""
    workers: pd.DataFrame
    """For each rank: its pipeline stage, device and layers."""
    modules: pd.DataFrame
    """Like ``sites``, for each module whose output can be named as one. It is not printed."""
    layers: pd.DataFrame
    """For each layer: its ``kind``, such as ``Mamba + MoE``, and the sites that it ``lacks``."""

    def _summarize(self) -> Summary:
        sizes, reasons = self._folded()
        sites = pd.Series(sizes, name="bytes a token").map("{:,}".format)
        return Summary(
            facts=self.facts.to_dict(),
            tables={"sites": sites.rename_axis("site").to_frame(), "workers": self.workers},
            notes=[f"No {names}: {why}" for names, why in reasons.items()],
        )

    def _folded(self) -> tuple[dict[str, int], dict[str, str]]:
        """The available sites' sizes, and why others are not. Like sites of a group are merged."""
        sizes: dict[str, int] = defaultdict(int)
        refused: dict[str, dict[str, None]] = defaultdict(dict)
        alike = (g for g, sites in GROUPS.items() if self.sites.why_not[[*sites]].nunique() == 1)
        groups = {site: group for group in alike for site in GROUPS[group]}
        for site, _, size, why_not in self.sites.itertuples():
            if why_not:
                refused[why_not][groups.get(site, site)] = None
            else:
                sizes[groups.get(site, site)] += size
        return sizes, {", ".join(sites): f"{why.rstrip('.')}." for why, sites in refused.items()}


def describe(llm: Any, *, api_key: str | None = None) -> Description:
    """An engine's layers, experts, routing rule and workers, and the sites that it offers.

    The first call on an engine runs one short request, to learn the model numerically. ``llm`` may
    be a server's URL, with its ``api_key``.

    >>> describe(llm).sites.loc["resid_post", "bytes_per_token"]
    """
    client = connect(llm, api_key)
    facts = model_facts(client)
    names = [site for site in SITES if site != "deepstack" or facts.deepstack_layers]
    sites = pd.DataFrame([_site(facts, site) for site in names]).set_index("site")
    workers = pd.DataFrame(
        {
            "rank": worker["rank"],
            "stage": worker["stage"],
            "device": worker["device"],
            "layers": format_layers([layer["number"] for layer in worker["stream"]["layers"]]),
        }
        for worker in facts.workers
    ).set_index("rank")
    modules = pd.DataFrame([_site(facts, name) for name in facts.modules])
    modules = modules.set_index("site").rename_axis("module")
    lacks = [", ".join(s for s in names if not facts.having(s, [n])) for n in facts.kinds]
    layers = pd.DataFrame({"kind": facts.kinds, "lacks": pd.Series(lacks, list(facts.kinds))})
    return Description(
        _summary(client, facts), sites, workers, modules, layers.rename_axis("layer")
    )


def _size(facts: ModelFacts, site: str | None) -> int:
    logit_tokens = 0 if site in LOGITS else None
    return plan_recording(
        facts, CaptureOptions(site, logit_tokens=logit_tokens)
    ).layout.bytes_per_token


def _site(facts: ModelFacts, site: str) -> dict[str, Any]:
    try:
        size, why_not = _size(facts, site), ""
    except UsageError as error:
        size, why_not = 0, facts.problem(site) or str(error)
        if site_named(site).layer_dim and facts.problem(site):
            layers = facts.layers_with(site)
            why_not += f"; the layers that have it are {format_layers(layers)}" if layers else ""
    return {"site": site, "available": not why_not, "bytes_per_token": size, "why_not": why_not}


def _tapped(facts: ModelFacts) -> str:
    layers: dict[str, list[int]] = defaultdict(list)
    for site, layer in sorted(facts.compiled_places or ()):
        layers[site] += [] if layer is None else [layer]
    return "; ".join(f"{site} {format_layers(own)}".rstrip() for site, own in layers.items())


def _by_layers(values: Mapping[int, object]) -> str:
    layers = defaultdict(list)
    for layer, value in sorted(values.items()):
        layers[str(value)].append(layer)
    return "; ".join(
        text if len(layers) == 1 else f"layer{'s' * (len(some) > 1)} {format_layers(some)}: {text}"
        for text, some in layers.items()
    )


def _summary(client: AnyClient, facts: ModelFacts) -> pd.Series:
    model, run = model_provenance(facts), run_provenance(facts)
    parallel = run["parallel"]
    try:
        size = f"{format_bytes(_size(facts, None))} with the default sites"
    except UsageError:
        size = "the default sites are not all available"
    lines = {
        "model": f"{facts.model} ({run['engine']['model_class']})",
        "dtype": ", ".join(filter(None, (model["dtype"], model["quantization"]))),
        "layers": f"{facts.layer_count}, of width {facts.hidden}",
        "kinds": _by_layers(facts.kinds),
        "MoE layers": format_layers(sorted(facts.rules)),
        "experts": ", ".join(sorted({str(rule.experts) for rule in facts.rules.values()})),
        "routing": _by_layers(facts.rules),
        "engine": f"vLLM {run['versions']['vllm']}, model runner {run['engine']['runner']}",
        "workers": f"{len(facts.workers)}: tensor parallel {parallel['tensor']}, pipeline "
        f"parallel {parallel['pipeline']}{', expert parallel' if parallel['expert'] else ''}",
        "engines": f"{parallel['data']}, data parallel" if "data" in parallel else "",
        "compiled taps": _tapped(facts),
        "bytes a token": size,
        "Hook": f"not allowed: {why}" if (why := why_no_hooks(client, facts)) else "allowed",
    }
    return pd.Series({name: value for name, value in lines.items() if value})
