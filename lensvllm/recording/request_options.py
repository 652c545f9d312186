"""What one request to a block on a server can ask for, in its body or through its URL."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lensvllm.analysis.rows.labelling import TAKEN_NAMES, check_new_names, layout_names
from lensvllm.engine.protocol import MOST_LABELS
from lensvllm.errors import TooLargeError, UsageError, WrongTypeError, did_you_mean
from lensvllm.plan.arguments import flag, is_several, items, number, plain, short, valid_text
from lensvllm.plan.layout import Layout

_LONGEST_LABEL, _LONGEST_IN_URL = 1024, 4096
_LARGEST_FACTOR, _LARGEST_INTEGER = 1e30, 2**53
_KEYS = ("interventions", "labels", "scores")
_KINDS = {str: "text", bool: "truth values", int: "numbers", float: "numbers"}


@dataclass(frozen=True)
class RequestOptions:
    interventions: dict[str, float] | None = None
    """The factor of each that is chosen. ``None`` is all, as they are."""
    labels: dict[str, Any] = field(default_factory=dict)
    scores: bool = False

    @property
    def label_kinds(self) -> dict[str, str]:
        return {name: _KINDS[type(value)] for name, value in self.labels.items()}


@dataclass(frozen=True)
class Offer:
    """What a block lets its requests ask for."""

    names: dict[str, bool]
    """Of its interventions: whether each takes a factor."""
    layout: Layout | None

    def options(self, given: Any, defaults: RequestOptions | None = None) -> RequestOptions:
        """Checked. Labels add to those of ``defaults``, and the other options replace theirs."""
        if not isinstance(given, Mapping):
            raise WrongTypeError(
                f"The field 'lensvllm' must be an object with any of {', '.join(_KEYS)}, not "
                f"{short(given)}."
            )
        if unknown := [key for key in given if key not in _KEYS]:
            raise UsageError(
                f"The field 'lensvllm' has no option {short(unknown[0])}."
                f"{did_you_mean(unknown[0], _KEYS)} Its options are {', '.join(_KEYS)}."
            )
        old, (chosen, labels, scores) = defaults or RequestOptions(), map(given.get, _KEYS)
        return RequestOptions(
            old.interventions if chosen is None else self._factors(chosen),
            old.labels | ({} if labels is None else self._labels(labels)),
            old.scores if scores is None else self._scores(scores),
        )

    def url(self, block_url: str, given: dict[str, Any]) -> str:
        if (options := self.options(given)) == RequestOptions():
            return f"{block_url}/v1"
        text = base64.urlsafe_b64encode(json.dumps(vars(options)).encode()).decode().rstrip("=")
        if len(text) > _LONGEST_IN_URL:
            raise TooLargeError(
                f"These options take {len(text):,} characters of the URL, and the limit is "
                f"{_LONGEST_IN_URL:,}. Send long labels in each request's body."
            )
        return f"{block_url}.{text}/v1"

    def options_in_url(self, text: str) -> RequestOptions:
        """``text`` follows the dot, if the URL has one."""
        try:
            given = json.loads(base64.urlsafe_b64decode(f"{text}==")) if text else {}
        except (ValueError, RecursionError):
            raise UsageError(
                "The options in this URL are cut off or damaged. Use the whole of what "
                "base_url_with() returns."
            ) from None
        return self.options(given)

    def _factors(self, given: Any) -> dict[str, float]:
        if isinstance(given, Mapping):
            pairs = list(given.items())
        else:
            names = items(given, "interventions") if is_several(given) else [given]
            pairs = [(name, 1.0) for name in names]
        if not self.names:
            raise UsageError(
                "This block has no named interventions to choose from. Give it a dict of them, as "
                "in intervene(url, {'happy': Steer(...)})."
            )
        factors = {}
        for name, factor in pairs:
            if not isinstance(name, str) or name not in self.names:
                raise UsageError(
                    f"This block has no intervention {short(name)}.{did_you_mean(name, self.names)}"
                    f" Choose from {', '.join(map(repr, self.names))}."
                )
            limits = -_LARGEST_FACTOR, _LARGEST_FACTOR
            factors[name] = float(number(factor, f"The factor of {name!r}", *limits))
            if factors[name] != 1 and not self.names[name]:
                raise UsageError(
                    f"{name!r} takes no factor, as only Steer, SteerFeature and BiasRouter do. "
                    "Give it 1, or leave it out."
                )
        return factors

    def _labels(self, given: Any) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            raise WrongTypeError(f"labels must give each name a value, unlike {short(given)}.")
        if not given:
            return {}
        if self.layout is None:
            raise UsageError("This block stores nothing to label. Use capture, or send no labels.")
        if len(given) > MOST_LABELS:
            raise TooLargeError(f"A request has at most {MOST_LABELS} labels. Send fewer.")
        check_new_names(given, "{'task': 'math'}", TAKEN_NAMES | layout_names(self.layout))
        values = ((name, plain(value)) for name, value in given.items() if value is not None)
        return {name: _label_value(name, value) for name, value in values}

    def _scores(self, given: Any) -> bool:
        layout = self.layout
        is_projected = layout and any(site.is_projected for site in layout.each_site())
        if (scores := flag(given, "scores")) and (not layout or layout.pooled or not is_projected):
            raise UsageError(
                "This block has no scores for each token. Enter capture with project=, and "
                "without pool=."
            )
        return scores


def _label_value(name: str, value: Any) -> Any:
    if type(value) not in _KINDS:
        raise WrongTypeError(
            f"The label {name!r} must be text, a number or a truth value, not {short(value)}."
        )
    if isinstance(value, str) and len(valid_text(value, f"The label {name!r}")) > _LONGEST_LABEL:
        raise TooLargeError(f"The label {name!r} has over {_LONGEST_LABEL} characters. Shorten it.")
    if type(value) is int and abs(value) > _LARGEST_INTEGER:
        raise UsageError(f"The label {name!r} is an integer beyond 2**53. Send it as text.")
    return number(value, f"The label {name!r}") if type(value) is float else value
