"""``check``: prove a capture against Transformers, on the user's own model and hardware."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.analysis.arguments import is_activation
from lensvllm.analysis.comparing.differences import RANKED
from lensvllm.engine.client.discover import discover
from lensvllm.engine.client.media_notes import MediaNotes, MediaReader
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.offline_llm.generation import next_token_logprobs, run_greedy
from lensvllm.engine.client.token_ids import has_media, prompt_ids
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.discovery.site_lookup import matching_sites
from lensvllm.errors import UnsupportedError, UsageError, WrongTypeError, first_sentence
from lensvllm.experiments.compare import compare
from lensvllm.experiments.replay.replay import replay
from lensvllm.plan.arguments import integer, number, short
from lensvllm.plan.images import Images
from lensvllm.plan.prompt_arguments import named_prompts
from lensvllm.plan.routing import UNKNOWN, RoutingRule
from lensvllm.plan.sites import LOGITS, ROUTER, resolve_sites, site_named
from lensvllm.recording.capture import capture
from lensvllm.reference import load_model, reference_sites
from lensvllm.trace import Trace
from lensvllm.views.summaries.render import Summarized, Summary

PROMPTS = (
    "The lighthouse keeper climbed the stairs each evening.",
    "def area(r):\n    return 3.14 * r",
    "Twelve times twelve is",
)
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2, "quantized": 1e-1}
_TF32 = (
    "On a GPU, Triton rounds float32 products to 10 bits, which alone gives an error near 3e-3. "
    "Set TRITON_F32_DEFAULT=ieee, build the LLM again, and check once more."
)
_TIE = 1e-5
_GARBAGE, _FLIPS = 0.7, 0.03
"""An error that rounding cannot cause, and the share of rows that flipped experts may give it."""
_LOGIT_TOKENS = range(32, 64)


@dataclass(frozen=True, eq=False, repr=False)
class CheckResult(Summarized):
    """What ``check`` returns. It is true if the check passed, and prints as a summary and table.

    >>> check(llm).layers.resid_post.max()
    """

    ok: bool
    layers: pd.DataFrame
    """By layer: each site's relative error, and the share of tokens with the ``same_experts``."""
    error: float
    """The largest error in ``layers`` or of a site without layers, such as ``embed``."""
    tolerance: float
    logprob_error: float
    """The largest gap between vLLM's own log-probabilities and those of Transformers."""
    summary: str

    def __bool__(self) -> bool:
        return self.ok

    def _summarize(self) -> Summary:
        return Summary(sentences=self.summary.split("\n"), tables={"layers": self.layers})


def check(
    llm: Any,
    prompts: Sequence[Any] = PROMPTS,
    *,
    max_tokens: int = 8,
    reference: Any = None,
    tolerance: float | None = None,
    sites: str | Iterable[str] | None = None,
) -> CheckResult:
    """Capture a few prompts, and compare stream and routing with Transformers, layer by layer.

    Transformers runs on the CPU in float32, which takes 4 bytes of memory a parameter. The error
    is each token's relative L2 error. In float32 the largest counts, and expert sets must be
    equal except at ties. In half precision or quantized, rounding flips some experts, so the
    median over prompt rows and the median over generated rows count, and at most 3% of the rows
    may be off by more than 0.7. Rows that are zero on both sides prove nothing, so they are left
    out, and the check fails if no others remain.

    Args:
        llm: An ordinary ``vllm.LLM``.
        prompts: What to run: texts, lists of token ids, chats, or ``llm.generate``'s dicts.
            Chats and dicts may hold images.
        max_tokens: How many tokens to generate for each.
        reference: A checkpoint to use in the place of the engine's own, such as the original of
            a quantized one; or a Transformers model that is already loaded.
        tolerance: By default 1e-4 in float32, 0.01 in float16, 0.05 in bfloat16, 0.1 if quantized.
        sites: What to compare besides ``embed``, ``resid_post`` and ``router``, as for ``capture``.
            The summary names any that the engine or Transformers cannot show.

    >>> assert check(llm), "this model is not recorded faithfully"
    """
    client = Client(llm)
    prompts = [_for_vllm(client, *named) for named in named_prompts(prompts, "prompts").items()]
    max_tokens = integer(max_tokens, "max_tokens", 1)
    if tolerance is not None:
        tolerance = number(tolerance, "tolerance", 0)
    is_named = reference is None or isinstance(reference, str | os.PathLike)
    if not is_named and not hasattr(reference, "get_input_embeddings"):
        raise WrongTypeError(
            f"reference={short(reference)} must be a checkpoint's name or folder, or a "
            "Transformers model."
        )
    facts, config = discover(client), client.config.model_config
    seen = MediaNotes(describes=True, keeps_pictures=True)

    def run(**options: Any) -> tuple[Trace, np.ndarray]:
        with capture(llm, progress=False, **options) as trace, ExitStack() as undo:
            MediaReader(client.engine.renderer, undo, lambda: seen)
            outputs = run_greedy(client, prompts, max_tokens)
        return trace, np.concatenate([next_token_logprobs(output) for output in outputs])

    own = {"revision": config.revision, "trust_remote_code": config.trust_remote_code}
    reference, loading = (config.model, own) if reference is None else (reference, {})
    return check_sites(facts, run, reference, sites, tolerance, seen.pictures, **loading)


def check_sites(
    facts: ModelFacts,
    run: Callable[..., tuple[Trace, np.ndarray]],
    reference: Any,
    sites: str | Iterable[str] | None = None,
    tolerance: float | None = None,
    images: Images = None,
    **loading: Any,
) -> CheckResult:
    """``run`` takes ``capture``'s options, and gives a trace and vLLM's log-probabilities.

    ``images`` is read only after that.
    """
    usual = ["embed", "resid_post", *(ROUTER if facts.is_moe else ())]
    more = [site for site in _named(facts, sites) if site not in usual]
    skipped = {site: problem for site in usual + more if (problem := facts.problem(site))}
    if set(usual + more) - set(skipped) <= {"embed"}:
        # Nothing that a layer computes could be compared, so let the capture say why.
        skipped = {}
    tapped = facts.compiled_places or set()
    if sites is None and ("resid_post", 0) in tapped and ("embed", None) not in tapped:
        # The capture would leave compiled code for it, and prove nothing about the taps.
        skipped["embed"] = "the compiled taps lack it"
    if isinstance(reference, str | os.PathLike):
        reference = load_model(reference, **loading)
    skipped |= _lacking_in(reference, facts, [s for s in usual + more if s not in skipped], more)
    sites = [site for site in usual + more if site not in skipped]
    logit_tokens = _LOGIT_TOKENS if LOGITS & set(sites) else None
    trace, logprobs = run(sites=sites, logit_tokens=logit_tokens)
    truth = replay(reference, trace, sites=[*sites, "next_logprob"], progress=False, images=images)
    logprob_error = float(np.abs(logprobs - truth.dataset["next_logprob"].to_numpy()).max())
    precision = (
        "quantized" if facts.settings.model["quantization"] else trace.dataset.attrs["dtype"]
    )
    exact = precision == "float32"
    errors = _errors(truth, trace, facts.rules if exact else {})
    tolerance = TOLERANCES[precision] if tolerance is None else tolerance
    if not errors.sizes["token"]:
        verdict = (
            "FAILED: nothing could be compared. Every row is zero on both sides, as a padding "
            "token's can be, or follows a tie between experts. Give other prompts."
        )
        layers = pd.DataFrame(index=pd.RangeIndex(facts.layer_count, name="layer"))
        return CheckResult(False, layers, np.nan, tolerance, logprob_error, verdict)
    result = _judge(errors, facts.layer_count, exact, tolerance, logprob_error)
    if exact and not result and facts.workers[0]["rounds_float32"]:
        result = replace(result, summary=f"{result.summary} {_TF32}")
    omissions = "".join(f"\nNot compared: {site}, since {why}." for site, why in skipped.items())
    return replace(result, summary=f"{result.summary} Compared: {', '.join(sites)}.{omissions}")


def _for_vllm(client: Client, name: str, prompt: Any) -> Any:
    # A dict may have more of vLLM's keys, such as cache_salt.
    is_vllms = isinstance(prompt, Mapping) and {"prompt", "prompt_token_ids"} & prompt.keys()
    if is_vllms and len(prompt) > 1:
        return prompt
    if has_media(prompt):
        return list(prompt)
    return {"prompt_token_ids": prompt_ids(client, prompt, name, "generate")}


def _named(facts: ModelFacts, sites: str | Iterable[str] | None) -> list[str]:
    names = () if sites is None else resolve_sites(sites)
    return [site for name in names for site in matching_sites(facts, name)]


def _lacking_in(
    reference: Any, facts: ModelFacts, sites: list[str], more: list[str]
) -> dict[str, str]:
    """The sites that cannot be held against the reference, each with the reason."""
    lacking, routed = {}, [site for site in sites if site_named(site).is_routing]
    try:
        shown = reference_sites(reference, [0, 0], routing=bool(routed and facts.rules))
    except UnsupportedError as error:
        lacking, routed = dict.fromkeys(routed, first_sentence(error)), []
        shown = reference_sites(reference, [0, 0], routing=False)
    theirs = (*shown["resid_post"].shape[1:], len(shown.get("moe_layer", ())))
    if theirs != (ours := (facts.layer_count, facts.hidden, len(facts.rules) * bool(routed))):
        raise UsageError(
            f"The reference has (layers, width, MoE layers) = {theirs}, and the engine {ours}. "
            "Pass the engine's own model as reference=."
        )
    for site in (site for site in more if site in sites and site not in lacking):
        if site == "lens_rank":
            lacking[site] = "rounding reorders tokens that are nearly as likely"
            continue
        try:
            values = reference_sites(
                reference, [0, 0], sites=site, routing=False, logit_tokens=_LOGIT_TOKENS
            )
        except UsageError as error:
            lacking[site] = first_sentence(error)
        else:
            shown, dim = values[site][0], site_named(site).layer_dim
            own = list(facts.having(site, range(facts.layer_count))) if dim == "layer" else ...
            if np.isnan(shown[own]).any():
                lacking[site] = "Transformers does not show it in every layer that has it"
    return lacking


def _errors(truth: Trace, trace: Trace, rules: dict[int, RoutingRule]) -> xr.Dataset:
    """Each token's errors; NaN where it cannot be judged. Ties are allowed for under ``rules``."""
    errors, expected = compare(truth, trace).errors, truth.dataset
    kept = ~_blank_rows(truth, errors)
    for site in map(str, list(errors.data_vars)):
        values = expected[site].variable
        if site in RANKED:
            errors[f"same_{site}"] = (errors[site] < 1).astype(float)
            errors = errors.drop_vars(site)
        elif values.ndim == errors[site].ndim:
            # A single number's error is absolute, and one near 0 has no relative error.
            errors[site] = errors[site] / np.maximum(abs(values.compute()), 1)
        else:
            # To ``compare``, two sides that have both overflowed are the same.
            is_finite = (abs(values) < np.inf).all(values.dims[errors[site].ndim :]).compute()
            errors[site] = errors[site].where(is_finite, np.inf)
    if "expert_ids" not in errors:
        return errors.isel(token=kept)
    same = errors["expert_ids"] == 0
    errors = errors.drop_vars("expert_ids").assign(same_experts=same.astype(float))
    if "expert_weights" in errors:
        errors["expert_weights"] = errors["expert_weights"].where(same)
    # After a tie that the two settle differently, the rest of the request may rightly differ.
    requests, flips = errors["request"].to_numpy(), np.argwhere(~same.to_numpy() & kept[:, None])
    for row, slot in flips[np.unique(requests[flips[:, 0]], return_index=True)[1]]:
        rule = rules.get(int(errors["moe_layer"][slot]))
        if rule is not None and rule.scoring != UNKNOWN and "router_logits" in expected:
            ranking = np.sort(rule.ranking(expected["router_logits"][row, slot].to_numpy()))
            if ranking[-rule.top_k] - ranking[-rule.top_k - 1] < _TIE * abs(ranking[-rule.top_k]):
                kept[row:] &= requests[row:] != requests[row]
    return errors.isel(token=kept)


def _blank_rows(truth: Trace, errors: xr.Dataset) -> np.ndarray:
    """The rows in which all that the layers compute is zero on both sides, as under any weights."""
    computed = [
        site.name
        for site in truth._snapshot.layout.each_site()
        if site.name == "router_logits" or (site.name != "embed" and is_activation(site))
    ]
    blank = np.full(errors.sizes["token"], bool(computed))
    for site in computed:
        for values in (errors[site].variable, truth.dataset[site].variable):
            blank &= (values == 0).all(values.dims[1:]).to_numpy()
    return blank


def _judge(
    errors: xr.Dataset, layer_count: int, exact: bool, tolerance: float, logprob_error: float
) -> CheckResult:
    def summary(site: str) -> xr.DataArray:
        if site.startswith("same_"):
            return errors[site].mean("token")
        if exact:
            return errors[site].max("token")
        return errors[site].groupby("generated").median("token").max("generated")

    def is_bad(site: str, value: Any) -> Any:
        if not site.startswith("same_"):
            return value > tolerance
        # Tokens can be as near a tie as experts, and their ties are not looked for.
        return value < (0.5 if not exact else 1 if site == "same_experts" else 1 - _FLIPS)

    table, unlayered = pd.DataFrame(index=pd.RangeIndex(layer_count, name="layer")), {}
    fails, error = pd.Series(False, table.index), 0.0
    for site in map(str, errors.data_vars):
        if (found := summary(site)).ndim:
            table[site] = found.to_series()
            fails |= is_bad(site, table[site])
        else:
            unlayered[site] = is_bad(site, float(found))
        if not site.startswith("same_"):
            error = float(np.nanmax([error, *np.ravel(found)]))
    if "resid_post" in errors:
        # A median would let nearly half of the rows be garbage.
        fails |= ((errors["resid_post"] > _GARBAGE).mean("token") > _FLIPS).to_series()
    places = ["the embedding"] * unlayered.pop("embed", False)
    places += [f"layer {layer}" for layer in fails.index[fails]]
    places += [site.removeprefix("same_") for site, bad in unlayered.items() if bad]
    verdict = (
        f"{'FAILED' if places else 'Passed'}: over {errors.sizes['token']} tokens, the "
        f"{'largest' if exact else 'worst median'} relative error against Transformers is "
        f"{error:.2g} (tolerance {tolerance:g})."
    )
    if places:
        verdict += f" The two part at {places[0]}. " + (
            f"vLLM's own log-probabilities differ from Transformers' too, by up to "
            f"{logprob_error:.2g}, so the two libraries compute different things for this model; "
            "a trace shows what vLLM computes."
            if logprob_error
            > (np.clip(error, tolerance, 10 * tolerance) if exact else 10 * tolerance)
            else f"Their log-probabilities differ by only {logprob_error:.2g}, so do not trust "
            "this model's traces, and please report it."
        )
    return CheckResult(not places, table, error, tolerance, logprob_error, verdict)
