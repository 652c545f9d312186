"""The cells of a patching sweep: its layers, by its positions, its heads or both."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.errors import UsageError
from lensvllm.experiments.questions import Prompt
from lensvllm.interventions.classes import Patch
from lensvllm.interventions.resolve_activations import site_places
from lensvllm.plan.arguments import choice, is_several, items, short
from lensvllm.plan.layers import Layers, lasting_layers
from lensvllm.plan.positions import Checked, Positions, check_positions, position_runs
from lensvllm.plan.sites import site_named
from lensvllm.plan.tokens import shared_start
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.trace import Trace

_AXES = ("position", "head")
_VARIES = "\u2026"


class Cells:
    def __init__(
        self,
        facts: ModelFacts,
        site: str,
        layers: Layers,
        positions: Positions,
        over: Any,
        lengths: list[int],
    ) -> None:
        """``lengths`` has that of each pair's prompts."""
        named = items(over, "over", "a list of names", most=64) if is_several(over) else [over]
        if not (axes := {choice(one, "over", _AXES) for one in named}):
            raise UsageError("over is empty. Give 'position', 'head' or both.")
        layers = lasting_layers(layers, "layers")
        places = site_places(facts, site, layers, "layers")
        self._places = sorted(places, key=lambda place: place[1] or 0)
        self.sites = [name for name, _ in self._places]
        self.layers = [layer for _, layer in self._places if layer is not None]
        self._named = check_positions(positions, "positions")
        self._own = [_positions(self._named, length) for length in lengths]
        dim = str(site_named(site).layer_dim) if self.layers else "site"
        self._labels: dict[str, list[Any]] = {dim: self.layers or self.sites}
        if "position" in axes:
            self._labels["position"] = self._shared_positions(lengths)
        shapes = {facts.shape(*place) for place in self._places}
        if "head" in axes:
            if len(counts := {shape[0] for shape in shapes if len(shape) == 2}) != 1:
                raise UsageError(
                    f"over='head' needs a site with as many heads in every layer, and {site} is "
                    "not one. Give site='z', 'q', 'k' or 'v', in layers of one kind."
                )
            self._labels["head"] = list(range(counts.pop()))
        self.dims, self.shape = tuple(self._labels), tuple(map(len, self._labels.values()))
        rows = 1 if "position" in axes else max(map(len, self._own))
        self.most_bytes = 4 * rows * max(facts.width(*place) for place in self._places)
        """Of the values that one request is sent."""

    def last_position(self, cell: tuple[int, ...], pair: int) -> int:
        return self._own[pair][cell[1] if "position" in self._labels else -1]

    def patch(
        self, source: Trace, cell: tuple[int, ...], requests: Sequence[int], pairs: Sequence[int]
    ) -> Patch:
        at = {dim: labels[n] for (dim, labels), n in zip(self._labels.items(), cell, strict=True)}
        site, layer = self._places[cell[0]]
        own = (self._own[pair] for pair in pairs)
        where = at["position"] if "position" in at else dict(zip(requests, own, strict=True))
        paired: dict[str, Any] = {"requests": requests, "source_requests": pairs}
        return Patch(source, layer, site, head=at.get("head"), positions=where, **paired)

    def coordinates(
        self, vocabulary: Vocabulary, good: list[Prompt], bad: list[Prompt]
    ) -> dict[str, Any]:
        """A token's text is an ellipsis where the pairs differ in it."""
        found: dict[str, Any] = dict(self._labels)
        if "position" not in found:
            return found
        for name, prompts in (("token_text", good), ("corrupted_text", bad)):
            tokens = ({prompt.ids[at] for prompt in prompts} for at in found["position"])
            texts = [_VARIES if len(ids) > 1 else vocabulary.texts([*ids])[0] for ids in tokens]
            found[name] = "position", texts
        return found

    def _shared_positions(self, lengths: list[int]) -> list[int]:
        """Counted from the start, or else from the end."""
        from_end = [[at - n for at in own] for own, n in zip(self._own, lengths, strict=True)]
        for counted in (self._own, from_end):
            if all(own == counted[0] for own in counted):
                return counted[0]
        raise UsageError(
            f"The pairs have {min(lengths)} to {max(lengths)} tokens, so their positions do not "
            "line up. Use pairs of one length, or count from the end, as with positions=-1."
        )


def first_differing_position(vocabulary: Vocabulary, good: Prompt, bad: Prompt) -> int:
    if good.ids == bad.ids:
        raise UsageError(
            f"{good.name} and {bad.name} are the same tokens. Change one of the prompts."
        )
    first = shared_start(good.ids, bad.ids)
    if len(good.ids) != len(bad.ids):
        ours, theirs = (vocabulary.texts(one.ids[first : first + 6]) for one in (good, bad))
        raise UsageError(
            f"{good.name} has {len(good.ids)} tokens and {bad.name} has {len(bad.ids)}, so their "
            f"positions do not line up. From position {first}, they read {ours} and {theirs}. Swap "
            "words for others of as many tokens."
        )
    return first


def _positions(checked: Checked, length: int) -> list[int]:
    runs = position_runs(checked, length)
    if not isinstance(checked, list):
        runs = [range(run.start, min(run.stop, length), run.step) for run in runs]
    chosen = sorted({position for run in runs for position in run})
    if not chosen or chosen[0] < 0 or chosen[-1] >= length:
        raise UsageError(
            f"positions={short(checked)} is out of range: the prompts have positions 0 to "
            f"{length - 1} (-1 is the last)."
        )
    return chosen
