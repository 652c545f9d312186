"""``check``: prove a capture against Transformers, on the user's own model and hardware."""

from __future__ import annotations

import html
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.engine.client import Client
from lensvllm.engine.prompts import next_token_logprobs, run_greedy
from lensvllm.engine.survey import survey
from lensvllm.errors import UnsupportedError, UsageError
from lensvllm.plan.routing import UNKNOWN, RoutingRule
from lensvllm.plan.sites import ROUTER, SITES
from lensvllm.recording.capture import capture
from lensvllm.reference import load_model, reference_sites

PROMPTS = (
    "The lighthouse keeper climbed the stairs each evening.",
    "def area(r):\n    return 3.14 * r",
    "Twelve times twelve is",
)
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2, "quantized": 1e-1}
_TIE = 1e-5
_GARBAGE, _FLIPS = 0.7, 0.03
"""An error that rounding cannot cause, and the share of rows that flipped experts may give it."""
_SITE_COLUMNS = ("resid_post", "router_logits", "expert_weights")


@dataclass(frozen=True, repr=False)
class CheckResult:
    """What ``check`` returns. It is true if the check passed, and prints as a verdict and table."""

    ok: bool
    layers: pd.DataFrame
    """By layer: each site's relative error, and the share of tokens with the ``same_experts``."""
    error: float
    """The largest error in ``layers`` or of ``embed``."""
    tolerance: float
    logprob_error: float
    """The largest gap between vLLM's own log-probabilities and those of Transformers."""
    verdict: str

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"{self.verdict}\n\n{self.layers.to_string(float_format='{:.3g}'.format, na_rep='')}"

    def _repr_html_(self) -> str:
        table = self.layers.to_html(float_format="{:.3g}".format, na_rep="")
        return f"<p>{html.escape(self.verdict)}</p>{table}"


def check(
    llm: Any,
    prompts: Sequence[Any] = PROMPTS,
    *,
    max_tokens: int = 8,
    reference: Any = None,
    tolerance: float | None = None,
) -> CheckResult:
    """Capture a few prompts, and compare every available site with Transformers, layer by layer.

    Transformers runs on the CPU in float32, which takes 4 bytes of memory a parameter. The error
    is each token's relative L2 error. In float32 the largest counts, and expert sets must be
    equal except at ties. In half precision or quantized, rounding flips some experts, so the
    median over prompt rows and the median over generated rows count, and at most 3% of the rows
    may be off by more than 0.7.

    Args:
        llm: An ordinary ``vllm.LLM``.
        prompts: What to run: texts, or anything else that ``llm.generate`` takes.
        max_tokens: How many tokens to generate for each.
        reference: A checkpoint to use in the place of the engine's own, such as the original of
            a quantized one; or a Transformers model that is already loaded.
        tolerance: By default 1e-4 in float32, 0.01 in float16, 0.05 in bfloat16, 0.1 if quantized.

    >>> assert check(llm), "this model is not recorded faithfully"  # doctest: +SKIP
    """
    client = Client(llm)
    prompts = [prompts] if isinstance(prompts, str | dict) else list(prompts)
    if not prompts or max_tokens < 1:
        raise UsageError("check needs at least one prompt, and max_tokens of at least 1.")
    facts, config = survey(client), client.config.model_config
    asked = ["embed", "resid_post", *(ROUTER if facts.is_moe else ())]
    skipped = {site: problem for site in asked if (problem := facts.problem(site))}
    if set(asked) - set(skipped) <= {"embed"}:
        # Nothing that a layer computes could be compared, so let the capture say why.
        skipped = {}
    if reference is None:
        options = {"revision": config.revision, "trust_remote_code": config.trust_remote_code}
        reference = load_model(client.model, **options)
    elif isinstance(reference, str | os.PathLike):
        reference = load_model(reference)
    if routed := [site for site in asked if SITES[site].is_routing and site not in skipped]:
        try:
            reference_sites(reference, [0, 0])
        except UnsupportedError as error:
            skipped |= dict.fromkeys(routed, str(error).split(". ")[0])
    sites = [site for site in asked if site not in skipped]
    routing = any(SITES[site].is_routing for site in sites)
    with capture(llm, sites=sites, progress=False) as trace:
        outputs = run_greedy(client, prompts, max_tokens)
    precision = "quantized" if config.quantization else trace.dataset.attrs["dtype"]
    exact = precision == "float32"
    compared, gaps = [], [np.zeros(1)]
    for number, (rows, output) in enumerate(zip(trace, outputs, strict=True)):
        truth = reference_sites(reference, trace.token_ids(number), routing=routing)
        compared.append(_compare(rows.compute(), truth, facts.rules if exact else {}))
        logprobs = next_token_logprobs(output)
        gaps.append(np.abs(logprobs - truth["logprobs"][: len(logprobs)]))
    errors = xr.concat(compared, "position")
    tolerance = TOLERANCES[precision] if tolerance is None else tolerance
    result = _judge(errors, facts.layer_count, exact, tolerance, float(np.concatenate(gaps).max()))
    omissions = "".join(f"\nNot compared: {site}, since {why}." for site, why in skipped.items())
    return replace(result, verdict=f"{result.verdict} Compared: {', '.join(sites)}.{omissions}")


def _compare(
    rows: xr.Dataset, truth: dict[str, np.ndarray], rules: dict[int, RoutingRule]
) -> xr.Dataset:
    """Each token's errors; NaN where it cannot be judged. Ties are allowed for under ``rules``."""
    ours = {str(site): rows[site].values for site in rows.data_vars}
    theirs = {site: truth.get(site, np.empty(0))[: rows.sizes["position"]] for site in ours}
    for site in ours:
        if ours[site].shape != theirs[site].shape:
            raise UsageError(
                f"The reference gives {site} the shape {theirs[site].shape}, and the engine "
                f"{ours[site].shape}. Pass the engine's own model as reference=."
            )
    errors = xr.Dataset(coords=rows.drop_dims(["slot", "expert"], errors="ignore").coords)
    if "expert_ids" in ours:
        for side in (ours, theirs):
            by_id = np.argsort(side["expert_ids"], -1)
            for site in side.keys() & {"expert_ids", "expert_weights"}:
                side[site] = np.take_along_axis(side[site], by_id, -1)
        same = (ours.pop("expert_ids") == theirs["expert_ids"]).all(-1)
        errors["same_experts"] = ("position", "moe_layer"), same.astype(float)
    for site, values in ours.items():
        gap, size = (np.linalg.norm(x, axis=-1) for x in (values - theirs[site], theirs[site]))
        error = np.nan_to_num(gap / np.maximum(size, 1e-30), nan=np.inf)
        errors[site] = rows[site].dims[:-1], error
    if "same_experts" not in errors:
        return errors
    if "expert_weights" in errors:
        errors["expert_weights"] = errors["expert_weights"].where(same)
    # After a tie that the two settle differently, the rest of the request may rightly differ.
    for position, slot in np.argwhere(~same)[:1]:
        rule = rules.get(int(rows.moe_layer[slot]))
        if rule is not None and rule.scoring != UNKNOWN:
            ranking = np.sort(rule.ranking(truth["router_logits"][position, slot]))
            if ranking[-rule.top_k] - ranking[-rule.top_k - 1] < _TIE * abs(ranking[-rule.top_k]):
                return errors.isel(position=slice(position))
    return errors


def _judge(
    errors: xr.Dataset, layer_count: int, exact: bool, tolerance: float, logprob_error: float
) -> CheckResult:
    def summary(error: xr.DataArray) -> xr.DataArray:
        if exact:
            return error.max("position")
        return error.groupby("generated").median("position").max("generated")

    table = pd.DataFrame(index=pd.RangeIndex(layer_count, name="layer"))
    for site in _SITE_COLUMNS:
        if site in errors:
            table[site] = summary(errors[site]).to_series()
    embed = float(summary(errors["embed"])) if "embed" in errors else 0.0
    error = float(np.nanmax([embed, *table.to_numpy().ravel()]))
    fails = (table > tolerance).any(axis=1)
    if "resid_post" in errors:
        # A median would let nearly half of the rows be garbage.
        fails |= ((errors["resid_post"] > _GARBAGE).mean("position") > _FLIPS).to_series()
    if "same_experts" in errors:
        table["same_experts"] = errors["same_experts"].mean("position").to_series()
        fails |= table["same_experts"] < (1 if exact else 0.5)
    ok = embed <= tolerance and not fails.any()
    verdict = (
        f"{'Passed' if ok else 'FAILED'}: over {errors.sizes['position']} tokens, the "
        f"{'largest' if exact else 'worst median'} relative error against Transformers is "
        f"{error:.2g} (tolerance {tolerance:g})."
    )
    if not ok:
        first = "the embedding" if embed > tolerance else f"layer {fails.idxmax()}"
        verdict += f" The two part at {first}. " + (
            f"vLLM's own log-probabilities differ from Transformers' too, by up to "
            f"{logprob_error:.2g}, so the two libraries compute different things for this model; "
            "a trace shows what vLLM computes."
            if logprob_error > 10 * tolerance
            else f"Their log-probabilities differ by only {logprob_error:.2g}, so do not trust "
            "this model's traces, and please report it."
        )
    return CheckResult(bool(ok), table, error, tolerance, logprob_error, verdict)
