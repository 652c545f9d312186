"""``patching_sweep``: which activations of one prompt bring its answer back in another."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice, product
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from lensvllm.analysis.comparing.matching import shared_start
from lensvllm.engine.client.discover import discover
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.offline_llm.generation import read_prompts
from lensvllm.engine.client.token_ids import prompt_ids, single_token
from lensvllm.engine.client.unembed import read_out
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.discovery.site_lookup import layers_by_site, require_site, resolve_moe_layers
from lensvllm.errors import UsageError, WrongTypeError, each_warning_once, warn
from lensvllm.interventions.classes import Patch
from lensvllm.interventions.resolve_activations import site_places
from lensvllm.plan.argument_aliases import NOT_GIVEN, one_spelling
from lensvllm.plan.arguments import flag, is_several, short
from lensvllm.plan.layers import Layers, resolve_layers
from lensvllm.plan.positions import Positions, check_positions, position_runs
from lensvllm.plan.sites import SITES, Place
from lensvllm.progress import count_bar
from lensvllm.recording.capture import capture
from lensvllm.recording.coverage import eager_blocks
from lensvllm.views.summaries.render import Summarized, Summary

if TYPE_CHECKING:
    from lensvllm.views.figures.canvas import Figure

MOST_CELLS = 100_000
CELLS_PER_CALL = 512
_LOGITS_AT_ONCE = 1 << 22
_FRACTION_BITS = {"bfloat16": 7, "float16": 10}


@dataclass(frozen=True, eq=False, repr=False)
class PatchingResult(Summarized):
    """What ``patching_sweep`` returns. It prints as its summary.

    >>> sweep.recovered.sel(position=3).to_series()
    """

    patched: xr.DataArray
    """(layer, position): the metric of the corrupted prompt with that one cell patched."""
    clean: float
    corrupted: float
    """The metric of each prompt as it is."""

    @property
    def recovered(self) -> xr.DataArray:
        """``patched``, scaled so that the corrupted prompt is 0 and the clean one is 1.

        >>> sweep.recovered.max("position")
        """
        share = (self.patched - self.corrupted) / (self.clean - self.corrupted)
        return share.rename("recovered").assign_attrs(self.patched.attrs)

    @property
    def summary(self) -> str:
        """The two baselines, and the positions where a patch brings back most.

        >>> print(sweep.summary)
        """
        shares, about = self.recovered, self.patched.attrs
        dim, best = shares.dims[0], shares.values.max(0)
        lines = [
            f"The {about['metric']} is {self.clean:.3g} on the clean prompt, whose likeliest next "
            f"token is {about['prediction']!r}, and {self.corrupted:.3g} on the corrupted one.",
            f"Of that gap, patching {about['site']} recovers at most:",
        ]
        for place in np.argsort(-best, kind="stable")[:3]:
            column = shares.isel(position=place)
            lines.append(
                f"  {best[place]:.0%} at position {column.position.item()}, "
                f"{column.token_text.item()!r} ({dim} {column[dim].values[column.values.argmax()]})"
            )
        return "\n".join(lines)

    def plot(self, *, theme: str | None = None) -> Figure:
        """Layer by token: the share of the gap that each patch recovers, as a plotly figure.

        >>> sweep.plot(theme="dark")
        """
        from lensvllm.views.figures.patching import patching

        return patching(self.recovered, self.patched, self.clean, self.corrupted, theme)

    def _summarize(self) -> Summary:
        return Summary(sentences=self.summary.split("\n"))


@each_warning_once()
@eager_blocks()
def patching_sweep(
    llm: Any,
    clean: Any,
    corrupted: Any,
    answers: Iterable[str | int] | None = None,
    *,
    site: str = "resid_post",
    layers: Layers = None,
    positions: Positions = None,
    metric: Callable[[np.ndarray], Any] | None = None,
    progress: bool = True,
    layer: Layers = NOT_GIVEN,
) -> PatchingResult:
    """Run the corrupted prompt once for each layer and position, with the clean value put in there.

    Each cell is a request of its own, and hundreds share one call of the engine.

    Args:
        llm: An ordinary ``vllm.LLM``.
        clean: The prompt that gives the values: a text, a list of token ids, or a chat. A chat
            that ends with the assistant goes on inside that message.
        corrupted: The prompt that gets them. It has as many tokens.
        answers: The right and the wrong next token, as texts or ids. The default metric is the
            logit of the first minus that of the second.
        site: Any site that ``Patch`` takes. A glob of modules gives a row for each module.
        layers: An int, a slice or a sequence. Default: all that have the site.
        positions: Numbers or a slice; negatives count from the end. Default: all.
        metric: In the place of ``answers``, a function from the next token's logits, a numpy
            vector over the vocabulary, to one number.
        progress: Show a bar.

    >>> clean, corrupted = "The capital of France is", "The capital of Japan is"
    >>> sweep = patching_sweep(llm, clean, corrupted, (" Paris", " Tokyo"))
    >>> sweep.plot()
    """
    layers, client = one_spelling(layers, layer), Client(llm)
    progress = flag(progress, "progress")
    good = prompt_ids(client, clean, "clean", "predict")
    bad = prompt_ids(client, corrupted, "corrupted", "predict")
    vocabulary = client.vocabulary
    texts = vocabulary.texts(good), vocabulary.texts(bad)
    first = _first_difference(good, bad, *texts)
    columns, facts = _positions(positions, len(good)), discover(client)
    require_site(facts, "logits", (None,), "read")
    runner, places = _MetricRunner(client, facts, answers, metric), _places(facts, site, layers)
    if len(places) * len(columns) > MOST_CELLS:
        raise UsageError(
            f"{len(places)} layers by {len(columns):,} positions is more than the limit of "
            f"{MOST_CELLS:,} cells. Narrow the sweep with layers= or positions=."
        )
    ends = runner.final_streams([good, bad], [])
    high, low = runner.measure(ends)
    prediction = vocabulary.texts([runner.check_gap(ends, high, low)])[0]
    names, numbered = [name for name, _ in places], [n for _, n in places if n is not None]
    with capture(llm, sites=names, layers=numbered or None, progress=False) as source:
        read_prompts(client, [good])
    # Before the prompts part, their activations are the same, so a patch there changes nothing.
    cells = [
        cell
        for cell in product(range(len(places)), range(len(columns)))
        if columns[cell[1]] >= first
    ]
    values = np.full((len(places), len(columns)), low)
    with count_bar("Patching", len(cells), "cell", progress) as bar:
        for start in range(0, len(cells), CELLS_PER_CALL):
            batch = cells[start : start + CELLS_PER_CALL]
            patches = [
                Patch(source, places[row][1], names[row], positions=columns[at], requests=request)
                for request, (row, at) in enumerate(batch)
            ]
            streams = runner.final_streams([bad] * len(batch), patches)
            values[tuple(zip(*batch, strict=True))] = runner.measure(streams)
            bar.update(len(batch))
    dim = str(SITES[site].layer_dim) if numbered else "site"
    coordinates = {
        dim: numbered or names,
        "position": columns,
        "token_text": ("position", [texts[0][position] for position in columns]),
        "corrupted_text": ("position", [texts[1][position] for position in columns]),
    }
    about = {"model": client.model, "site": site, "metric": runner.name, "prediction": prediction}
    return PatchingResult(
        xr.DataArray(values, coordinates, (dim, "position"), "patched", about), high, low
    )


class _MetricRunner:
    """Runs prompts, and takes the metric of their next tokens' logits."""

    def __init__(self, client: Client, facts: ModelFacts, answers: Any, metric: Any) -> None:
        self._client, self._facts, self._is_own = client, facts, metric is not None
        if (answers is None) == (metric is None):
            raise UsageError(
                "patching_sweep needs either answers=(right, wrong), for a logit difference, or "
                f"metric=, a function of the logits; got {'both' if self._is_own else 'neither'}."
            )
        if self._is_own:
            if not callable(metric):
                raise WrongTypeError(
                    f"metric={short(metric)} must be a function from the logits to a number."
                )
            self._tokens, self._metric = list(range(facts.vocabulary_size)), metric
            own = getattr(metric, "__name__", "")
            self.name = f"metric {own}" if own.isidentifier() else "metric"
        else:
            self._tokens, self._metric = _answers(client, answers), lambda pair: pair[0] - pair[1]
            right, wrong = client.vocabulary.texts(self._tokens)
            self.name = f"logit of {right!r} minus {wrong!r}"

    def final_streams(self, prompts: list[list[int]], patches: list[Patch]) -> np.ndarray:
        """What the head reads. It is far smaller than a vocabulary of logits for each cell."""
        llm, kept = self._client.llm, {"sites": "resid_post", "layers": -1, "tokens": "last_prompt"}
        with capture(llm, interventions=patches, progress=False, **kept) as trace:  # type: ignore[arg-type]
            read_prompts(self._client, prompts)
        return trace.dataset["resid_post"].values[:, 0]

    def measure(self, streams: np.ndarray) -> list[float]:
        count = max(_LOGITS_AT_ONCE // len(self._tokens), 1)
        pieces = (streams[start : start + count] for start in range(0, len(streams), count))
        return [self._number(row) for piece in pieces for row in self._read(piece)["logits"]]

    def check_gap(self, ends: np.ndarray, clean: float, corrupted: float) -> int:
        """Every share is a share of this gap. Returns the clean prompt's likeliest next token."""
        if clean == corrupted:
            raise UsageError(
                f"The {self.name} is {clean:.6g} on both prompts, so a patch has nothing to "
                "recover. Choose prompts or answers that the model tells apart."
            )
        found = self._read(ends)
        dtype = str(self._client.config.model_config.dtype).removeprefix("torch.")
        if dtype in _FRACTION_BITS and not self._is_own:
            step = 2 ** (np.floor(np.log2(np.abs(found["logits"]).max())) - _FRACTION_BITS[dtype])
            if (share := step / abs(clean - corrupted)) > 0.05:
                warn(
                    f"In {dtype}, these logits move in steps of {step:g}, which is {share:.0%} of "
                    "the gap between the prompts. For a finer map, use dtype='float32'."
                )
        return int(found["token_ids"][0, 0])

    def _read(self, streams: np.ndarray) -> dict[str, np.ndarray]:
        return read_out(self._client, self._facts, streams, np.array(-1), 1, self._tokens)

    def _number(self, logits: np.ndarray) -> float:
        given = self._metric(logits.astype(np.float64))
        value = given.item() if getattr(given, "shape", None) == () else given
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise UsageError(f"The {self.name} must be one finite number, and is {given!r:.80}.")
        return float(value)


def _answers(client: Client, answers: Any) -> list[int]:
    is_list = is_several(answers) and not isinstance(answers, set | frozenset)
    if not is_list or len(pair := list(islice(answers, 3))) != 2:
        raise UsageError(
            f"answers={short(answers)} must be a pair: the right next token, then the wrong one, "
            "as in answers=(' Mary', ' John')."
        )
    ids = [single_token(client, one, f"answers[{place}]") for place, one in enumerate(pair)]
    if ids[0] == ids[1]:
        raise UsageError(f"Both answers are token {ids[0]}. Give a right and a wrong one.")
    return ids


def _first_difference(good: list[int], bad: list[int], *texts: list[str]) -> int:
    if good == bad:
        raise UsageError("clean and corrupted are the same tokens. Change one of the prompts.")
    first = shared_start(good, bad)
    if len(good) != len(bad):
        ours, theirs = (one[first : first + 6] for one in texts)
        raise UsageError(
            f"clean has {len(good)} tokens and corrupted has {len(bad)}, so their positions do not "
            f"line up. From position {first}, they read {ours} and {theirs}. Swap words for "
            "others of as many tokens."
        )
    return first


def _positions(positions: Positions, length: int) -> list[int]:
    checked = check_positions(positions, "positions")
    runs = position_runs(checked, length)
    if not isinstance(checked, list):
        runs = [range(run.start, min(run.stop, length), run.step) for run in runs]
    chosen = sorted({position for run in runs for position in run})
    if not chosen or chosen[0] < 0 or chosen[-1] >= length:
        raise UsageError(
            f"positions={short(positions)} is out of range: the prompts have positions 0 to "
            f"{length - 1} (-1 is the last)."
        )
    return chosen


def _places(facts: ModelFacts, site: Any, layers: Layers) -> list[Place]:
    known = SITES.get(site) if isinstance(site, str) else None
    if known and known.is_routing:
        layers = resolve_moe_layers(facts, layers, "layers")
    elif known and known.layer_dim:
        numbers = resolve_layers(layers, facts.layer_count, facts.model, "layers")
        layers = layers_by_site(facts, [site], numbers, layers, "change")[site]
    return site_places(facts, site, layers)
