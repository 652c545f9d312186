"""``knock_out``: what the loss does without the experts that a domain relies on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.engine.client.discover import discover
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.offline_llm.generation import read_prompts
from lensvllm.engine.client.token_ids import prompt_ids
from lensvllm.engine.discovery.site_lookup import require_site
from lensvllm.errors import UsageError, WrongTypeError, each_warning_once, warn
from lensvllm.experiments.expert_masks import Mask, by_name, found_masks, given_masks, random_masks
from lensvllm.interventions.classes import MaskExperts
from lensvllm.plan.arguments import flag, integer, short
from lensvllm.plan.positions import Checked, Positions, check_positions, position_runs
from lensvllm.plan.prompt_arguments import named_prompts
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.progress import count_bar
from lensvllm.recording.capture import capture
from lensvllm.recording.coverage import eager_blocks
from lensvllm.trace import Trace
from lensvllm.views.summaries.render import Summarized, Summary

if TYPE_CHECKING:
    from lensvllm.views.figures.canvas import Figure

MOST_PASSES = 1000
_AFTER_THE_FIRST = slice(1, None)


@dataclass(frozen=True, eq=False, repr=False)
class KnockOutResult(Summarized):
    """What ``knock_out`` returns. It prints as its summary and table.

    >>> with intervene(llm, MaskExperts(result.masks["code"], positions=slice(1, None))):
    ...     llm.generate(["def mean(values):"])
    """

    dataset: xr.Dataset
    """Each held-out prompt's loss in nats a token: ``baseline``, ``masked`` and ``random``.

    A loss is over every token after the first. It also has ``displaced``, ``domain``, ``tokens``
    and ``in_trace``.
    """
    masks: dict[str, Mask]
    """Each domain's experts by layer, as ``MaskExperts`` takes them."""
    random_masks: dict[str, list[Mask]]
    """The controls of each of ``masks``."""

    @cached_property
    def table(self) -> pd.DataFrame:
        """One line for each mask and held-out domain. Losses are in nats a token.

        ``increase`` is the loss under the mask minus the ``baseline``, with a ``standard_error``
        over prompts. ``random`` is the median increase under the random masks, which span
        ``random_low`` to ``random_high``. ``displaced`` is the share of the unmasked model's
        choices, in the mask's layers, that the mask forbids.

        >>> result.table.loc["code"]
        """
        lines = {}
        for name in self.masks:
            for domain, rows in _by_domain(self.dataset.sel(mask=name)).items():
                change, controls = rows.masked - rows.baseline, _random_increase(rows)
                increase, count = float(_per_token(change)), rows.sizes["prompt"]
                # Prompts are the independent units, and the mean is a ratio of their sums.
                spread = float((((change - increase) * rows.tokens / rows.tokens.sum()) ** 2).sum())
                lines[name, domain] = {
                    "baseline": float(_per_token(rows.baseline)),
                    "increase": increase,
                    "standard_error": (spread * count / (count - 1)) ** 0.5
                    if count > 1
                    else np.nan,
                    "random": np.median(controls),
                    "random_low": controls.min(),
                    "random_high": controls.max(),
                    "displaced": float(_per_token(rows.displaced)),
                }
        return pd.DataFrame.from_dict(lines, "index").rename_axis(["mask", "domain"])

    @property
    def summary(self) -> str:
        """A sentence for each mask, and one on held-out text that was in the trace.

        >>> print(result.summary)
        """
        sentences = []
        for name, mask in self.masks.items():
            lines, rows = self.table.loc[name], _by_domain(self.dataset.sel(mask=name))
            domain = name if name in rows else lines.increase.idxmax()
            own, others = lines.loc[domain], lines.increase.drop(domain)
            controls = _random_increase(rows[domain])
            error = "" if np.isnan(own.standard_error) else f" ± {own.standard_error:.2g}"
            rest = f", and on other domains by at most {others.max():+.3g}" if len(others) else ""
            sentences.append(
                f"Masking {sum(map(len, mask.values()))} {name} experts changes the loss on "
                f"{domain} by {own.increase:+.3g}{error} nats a token{rest}. That is more than "
                f"{(controls < own.increase).sum()} of {len(controls)} random masks "
                f"(median {own.random:+.3g}, from {own.random_low:+.3g} to {own.random_high:+.3g})."
            )
        return "\n".join([*sentences, *_overlap_note(self.dataset.in_trace.values)])

    def plot(self, *, theme: str | None = None) -> Figure:
        """Each mask's increase of each domain's loss, beside the random masks', for up to 144.

        >>> result.plot(theme="dark")
        """
        from lensvllm.views.figures.knock_out import knock_out

        controls = [
            _random_increase(rows)
            for name in self.masks
            for rows in _by_domain(self.dataset.sel(mask=name)).values()
        ]
        tokens, model = int(self.dataset.tokens.sum()), self.dataset.attrs["model"]
        return knock_out(self.table, np.array(controls), model, tokens, theme)

    def _summarize(self) -> Summary:
        sentences = self.summary.split("\n")
        return Summary(sentences=sentences, tables={"losses": self.table}, float_format=".3f")


@each_warning_once()
def knock_out(
    llm: Any,
    experts: Trace | Mapping[Any, Mapping[int, Any]],
    held_out: Mapping[Any, Iterable[Any]],
    *,
    by: str = "domain",
    per_layer: int = 2,
    controls: int = 5,
    seed: int = 0,
    progress: bool = True,
    positions: Positions = _AFTER_THE_FIRST,
) -> KnockOutResult:
    """Mask each domain's experts, and measure every domain's loss against random masks.

    The held-out text is read once unmasked, and once under each mask and each random mask.

    Args:
        llm: An ordinary ``vllm.LLM`` of a mixture of experts.
        experts: A trace of routing with the label ``by``, in which to find each domain's experts.
            Or the experts themselves, as in ``{"code": {12: [3, 7]}}``.
        held_out: Each domain's prompts, as texts, lists of token ids or chats, of two tokens or
            more. A domain that the trace lacks is measured, and gets no mask.
        by: The trace's label that names the domains.
        per_layer: How many experts to take in each MoE layer of the trace: those with the largest
            ``contrast`` in ``trace.experts.specialization(by)``.
        controls: How many random masks to draw, each with a mask's own count in every layer.
        seed: For those draws.
        progress: Show a bar.
        positions: Where the masks apply, the random ones too: numbers, a slice or ``"all"``. The
            default spares each prompt's first token, whose experts build the attention sink.

    >>> result = knock_out(llm, trace, {"code": programs, "prose": stories})
    >>> result.plot()
    """
    client = Client(llm)
    controls, seed = integer(controls, "controls", 1), integer(seed, "seed", 0)
    per_layer, progress = integer(per_layer, "per_layer", 1), flag(progress, "progress")
    if not isinstance(by, str):
        raise WrongTypeError(f"by={short(by)} must be the name of one label, such as 'domain'.")
    domains, prompts = _held_out(client, held_out)
    positions = check_positions(positions, "positions")
    is_masked = _masked_rows(positions, prompts)
    reached = [number for number, rows in enumerate(is_masked) if rows.any()]
    facts = discover(client)
    for site in ("expert_ids", "next_logprob"):
        require_site(facts, site, (), "read")
    seen = np.zeros(len(prompts), bool)
    if isinstance(experts, Trace):
        masks = found_masks(facts, experts, by, per_layer, list(dict.fromkeys(domains)))
        seen = _in_trace(experts, client.vocabulary, prompts)
    else:
        masks = given_masks(facts, experts)
    shapes = {name: tuple((n, len(ids)) for n, ids in mask.items()) for name, mask in masks.items()}
    if (passes := 1 + len(masks) + controls * len(set(shapes.values()))) > MOST_PASSES:
        raise UsageError(
            f"This would read the held-out text {passes:,} times, and the limit is "
            f"{MOST_PASSES:,}. Use fewer domains or controls."
        )
    alike = {shapes[name]: mask for name, mask in masks.items()}
    drawn = {shape: random_masks(facts, mask, controls, seed) for shape, mask in alike.items()}
    notes = _overlap_note(seen)
    if isinstance(experts, Trace) and (other := experts.dataset.attrs["model"]) != client.model:
        notes.append(f"The experts were found in a trace of {other}, and this is {client.model}.")
    if missed := len(prompts) - len(reached):
        notes.append(
            f"{missed} of the {len(prompts)} held-out prompts have none of the positions, and "
            "count with their unmasked loss. Leave them out, or name other positions."
        )
    for note in notes:
        warn(note)

    layers = sorted({layer for mask in masks.values() for layer in mask})
    lacks_taps = {("router_logits", layer) for layer in layers} - (facts.compiled_places or set())
    with count_bar("Masking", passes, "pass", progress) as bar, eager_blocks(bool(lacks_taps)):

        def read(mask: Mask, sites: Iterable[str] = (), **options: Any) -> Trace:
            masking = [MaskExperts(mask, requests=reached, positions=positions)] if mask else []
            options |= {"tokens": "prompt", "interventions": masking}
            with capture(llm, sites=["next_logprob", *sites], progress=False, **options) as trace:
                read_prompts(client, prompts)
            bar.update()
            return trace

        plain = read({}, ["expert_ids"], moe_layers=layers)
        masked = [_losses(read(mask)) for mask in masks.values()]
        random = {shape: [_losses(read(mask)) for mask in some] for shape, some in drawn.items()}
    displaced = [_displaced(plain, mask, np.concatenate(is_masked)) for mask in masks.values()]
    dataset = xr.Dataset(
        {
            "baseline": ("prompt", _losses(plain)),
            "masked": (("mask", "prompt"), masked),
            "random": (("mask", "control", "prompt"), [random[shapes[name]] for name in masks]),
            "displaced": (("mask", "prompt"), displaced),
        },
        {
            "mask": list(masks),
            "domain": ("prompt", domains),
            "tokens": ("prompt", [len(ids) - 1 for ids in prompts]),
            "in_trace": ("prompt", seen),
        },
        {"model": client.model, "seed": seed, "positions": str(positions)},
    )
    return KnockOutResult(dataset, masks, {name: drawn[shapes[name]] for name in masks})


def _held_out(client: Client, held_out: Any) -> tuple[list[str], list[list[int]]]:
    """The domain and the tokens of each prompt."""
    if not isinstance(held_out, Mapping) or not held_out:
        raise WrongTypeError(
            "held_out must be a dict of each domain's prompts, as in {'code': [...], "
            f"'prose': [...]}}; got {short(held_out)}."
        )
    domains, prompts = [], []
    for domain, given in by_name(held_out, "held_out").items():
        for name, prompt in named_prompts(given, f"held_out[{short(domain)}]").items():
            if len(ids := prompt_ids(client, prompt, name, "read")) < 2:
                raise UsageError(f"{name} has one token, and so none to predict. Give more text.")
            domains.append(domain)
            prompts.append(ids)
    return domains, prompts


def _masked_rows(positions: Checked, prompts: list[list[int]]) -> list[np.ndarray]:
    """For each prompt, which of its rows the masks apply to."""
    masked = [np.zeros(len(ids), bool) for ids in prompts]
    for rows in masked:
        for run in position_runs(positions, len(rows)):
            if run.start >= 0:
                rows[run.start : run.stop : run.step] = True
    if not any(rows[:-1].any() for rows in masked):
        raise UsageError(
            f"With positions={short(positions)}, no mask could change the loss: only the tokens "
            "before a prompt's last predict its text. Give longer prompts, or other positions."
        )
    return masked


def _in_trace(trace: Trace, vocabulary: Vocabulary, prompts: list[list[int]]) -> np.ndarray:
    """By text, so that a chat template around a prompt, or another tokenization, hides nothing."""
    requests = trace.requests.query("rows > 0")
    recorded, found = "\0".join(requests["prompt"] + requests["output"]), []
    for ids in prompts:
        # The special tokens that a tokenizer puts around a text are not in the stored text.
        plain = np.flatnonzero(~vocabulary.is_special(np.array(ids)))
        text = vocabulary.decode(ids[plain[0] : plain[-1] + 1]).strip() if len(plain) else ""
        found.append(bool(text) and text in recorded)
    return np.array(found)


def _overlap_note(seen: np.ndarray) -> list[str]:
    note = (
        f"{seen.sum()} of the {len(seen)} held-out prompts are in the trace in which the experts "
        "were found, which can inflate the effect. result.dataset.in_trace marks them."
    )
    return [note] if seen.any() else []


def _by_prompt(trace: Trace, values: np.ndarray) -> np.ndarray:
    """Each prompt's mean, without its last row: what follows that is no part of the text."""
    ends = trace.requests["rows"].to_numpy().cumsum()
    return np.array([rows[:-1].mean(dtype=np.float64) for rows in np.split(values, ends[:-1])])


def _losses(trace: Trace) -> np.ndarray:
    return -_by_prompt(trace, trace.dataset["next_logprob"].values)


def _displaced(trace: Trace, mask: Mask, is_masked: np.ndarray) -> np.ndarray:
    chosen = trace.dataset["expert_ids"]
    shares = [chosen.sel(moe_layer=n, drop=True).isin(ids).mean("slot") for n, ids in mask.items()]
    return _by_prompt(trace, xr.concat(shares, "moe_layer").mean("moe_layer").values * is_masked)


def _by_domain(rows: xr.Dataset) -> dict[str, xr.Dataset]:
    domains = rows["domain"].values
    return {name: rows.isel(prompt=domains == name) for name in dict.fromkeys(domains.tolist())}


def _per_token(values: xr.DataArray) -> xr.DataArray:
    return (values * values.tokens).sum("prompt", skipna=False) / values.tokens.sum()


def _random_increase(rows: xr.Dataset) -> np.ndarray:
    return _per_token(rows.random - rows.baseline).values
