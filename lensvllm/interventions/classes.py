"""The changes that can be made to a model while it runs, as plain data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, InitVar, dataclass, fields
from typing import Any

from lensvllm.errors import WrongTypeError
from lensvllm.plan.argument_aliases import NOT_GIVEN, one_spelling
from lensvllm.plan.arguments import items, short
from lensvllm.plan.layers import Layers
from lensvllm.plan.positions import PositionsByRequest

Requests = int | Iterable[int] | None
UnitsByLayer = Mapping[Any, int | Iterable[int]]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Intervention:
    """What every intervention takes: where it applies. By default, that is everywhere.

    Args:
        requests: Request numbers, as the trace gives them: from 0, in the order submitted.
        positions: Numbers, a slice, ``"prompt"``, ``"generated"``, ``"sampling"``,
            ``"last_prompt"``, a role such as ``"user"``, or a modality such as ``"image"``.
            Negatives count from the end of the prompt. A dict, as in ``{0: [3], 1: [2]}``, gives
            each request its own, and leaves other requests alone.

    >>> Steer(12, [0.5, 0.5], requests=[0, 2], positions="sampling")
    Steer(layer=12, vector=[0.5, 0.5], requests=[0, 2], positions='sampling')
    """

    requests: Requests = None
    positions: PositionsByRequest = None

    # Interventions that have no layers pass no alias.
    def __post_init__(self, layer_alias: Layers = NOT_GIVEN) -> None:  # noqa: RUF033
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name in ("layer", "layers"):
                value = one_spelling(value, layer_alias, default=field.default)
            if value is NOT_GIVEN:
                raise WrongTypeError(f"{type(self).__name__} needs {field.name}=.")
            # An intervention can be used again, and a generator cannot.
            object.__setattr__(self, field.name, _lasting(value, field.name))

    def __repr__(self) -> str:
        given = (
            f"{field.name}={_short(value)}"
            for field in sorted(fields(self), key=lambda field: bool(field.kw_only))
            if (value := getattr(self, field.name)) is not field.default
        )
        return f"{type(self).__name__}({', '.join(given)})"


@dataclass(frozen=True, eq=False, repr=False)
class Steer(Intervention):
    """Add ``scale`` times a vector to a site, in one layer or several.

    With ``match_norm``, what is added is ``scale`` times as long as the row that it is added to.
    Several layers share one vector, or take one each.

    >>> Steer(12, happy - sad, scale=0.2, match_norm=True)
    """

    layer: Layers = NOT_GIVEN
    vector: Any = NOT_GIVEN
    scale: float = 1.0
    _: KW_ONLY
    site: str = "resid_post"
    match_norm: bool = False
    layers: InitVar[Layers] = NOT_GIVEN


@dataclass(frozen=True, eq=False, repr=False)
class Clamp(Intervention):
    """Set each row's signed length along a direction to ``value``, or keep it within bounds.

    The direction is scaled to length 1, and the rest of the row stays as it is. Several layers
    share one direction and one number, or take one each.

    >>> Clamp(12, refusal, 0.0), Clamp([11, 12], refusal, min=-2.0, max=[4.0, 5.0])
    """

    layer: Layers = NOT_GIVEN
    direction: Any = NOT_GIVEN
    value: Any = None
    _: KW_ONLY
    min: Any = None
    max: Any = None
    site: str = "resid_post"
    layers: InitVar[Layers] = NOT_GIVEN


@dataclass(frozen=True, eq=False, repr=False)
class Ablate(Intervention):
    """Zero a site, or set it to a ``mean``, or project a ``direction`` out of it.

    Args:
        layer: Layers. Or a dict with each layer's own heads, as in ``{9: [6, 9], 10: [0]}``; with
            the site ``mlp_hidden``, its neurons.
        site: By default ``resid_post``; with heads ``z``, and with neurons ``mlp_hidden``.
        head: Only these heads of ``q``, ``k``, ``v`` or ``z``. ``k`` and ``v`` count key-value
            heads.
        neuron: Only these columns of any other site.
        mean: A vector of the whole site, or a trace whose rows are all averaged. ``positions``
            does not narrow that trace, so select its rows.
        direction: A vector, or a matrix with one a row. The space that they span is projected out.

    >>> Ablate(5, "attn_out"), Ablate({9: [2, 3], 10: [0]})
    >>> Ablate(5, head=3, mean=trace.select(position=slice(1, None)), positions=slice(1, None))
    >>> Ablate(slice(None), direction=refusal)
    """

    layer: Layers | UnitsByLayer = NOT_GIVEN
    site: str | None = None
    _: KW_ONLY
    head: int | Iterable[int] | None = None
    neuron: int | Iterable[int] | None = None
    mean: Any = None
    direction: Any = None
    layers: InitVar[Layers] = NOT_GIVEN


@dataclass(frozen=True, eq=False, repr=False)
class Patch(Intervention):
    """Put in the values that a ``source`` trace holds of a site, or those of an array.

    ``source_requests`` is one request for all, or one for each of ``requests``. By default it is
    the source's only request, or else the one with the same number. ``source_positions`` pairs
    with ``positions`` in the same way. By default, every row that the source has goes to its own
    position, with a warning if the prompts do not line up. ``head``, ``neuron`` and a dict of
    layers are as for ``Ablate``.

    An array is one row for all positions, or has a row for each of ``positions``. It may hold just
    the heads or neurons that are named.

    >>> Patch(clean, 12, positions=-1, source_requests=0, requests=[1, 2])
    """

    source: Any
    layer: Layers | UnitsByLayer = NOT_GIVEN
    site: str | None = None
    _: KW_ONLY
    source_requests: Requests = None
    source_positions: PositionsByRequest = None
    head: int | Iterable[int] | None = None
    neuron: int | Iterable[int] | None = None
    layers: InitVar[Layers] = NOT_GIVEN


@dataclass(frozen=True, eq=False, repr=False)
class SteerFeature(Intervention):
    """Add ``scale`` to the activation of an SAE's feature, or of several.

    ``sae`` is as for ``capture(features=...)``, and gives the site and layer. The stream changes by
    the feature's row of the decoder, so it keeps the SAE's error. A transcoder changes its output.

    >>> SteerFeature(sae, 7, 4.0, positions=slice(1, None))
    """

    sae: Any
    feature: int | Iterable[int]
    scale: float | Iterable[float] = 1.0


@dataclass(frozen=True, eq=False, repr=False)
class ClampFeature(Intervention):
    """Set the activation of an SAE's feature to ``value``. Otherwise it is like ``SteerFeature``.

    >>> ClampFeature(sae, [3, 7], [0.0, 10.0], positions="sampling")
    """

    sae: Any
    feature: int | Iterable[int]
    value: float | Iterable[float]


@dataclass(frozen=True, eq=False, repr=False)
class AblateFeature(Intervention):
    """Take out what an SAE's feature writes, where it is active. Other rows keep their bits.

    >>> AblateFeature(sae, 7)
    """

    sae: Any
    feature: int | Iterable[int]


@dataclass(frozen=True, eq=False, repr=False)
class MaskExperts(Intervention):
    """Never choose these experts, given by layer. The model's own rule picks among the rest.

    >>> MaskExperts({12: [3, 7]})
    MaskExperts(experts={12: [3, 7]})
    """

    experts: Mapping[int, Any]


@dataclass(frozen=True, eq=False, repr=False)
class ScaleExperts(Intervention):
    """Multiply the weights of these experts where they are chosen. 0 removes without rerouting.

    A layer has a list of experts, which share ``scale``, or a dict with a scale for each.

    >>> ScaleExperts({12: [3, 7]}, 0.0), ScaleExperts({12: {3: 2.0}})
    """

    experts: Mapping[int, Any]
    scale: float | None = None


@dataclass(frozen=True, eq=False, repr=False)
class BiasRouter(Intervention):
    """Add to the gate's logits of these experts, to favour or disfavour them.

    A layer has a list of experts, which share ``bias``, or a dict with a bias for each.

    >>> BiasRouter({12: [3, 7]}, 2.0), BiasRouter({12: {3: -1.0}})
    """

    experts: Mapping[int, Any]
    bias: float | None = None


@dataclass(frozen=True, eq=False, repr=False)
class ForceRouting(Intervention):
    """Use the experts of a ``source`` trace, or those given by layer, whatever the router says.

    Rows pair up as for ``Patch``. Given ids are one set for all rows, or one for each of
    ``positions``. The weights follow from this run's logits by the model's own rule, unless
    ``weights`` asks for the trace's.

    >>> ForceRouting(rollout), ForceRouting({12: [3, 7]}, positions=-1)
    """

    source: Any
    layers: Layers = None
    _: KW_ONLY
    source_requests: Requests = None
    source_positions: PositionsByRequest = None
    weights: bool = False
    layer: InitVar[Layers] = NOT_GIVEN


@dataclass(frozen=True, eq=False, repr=False)
class Hook(Intervention):
    """Call your own function on a site's rows. It may return their replacement.

    ``fn(rows)`` gets ``rows.values``, a float32 tensor with a row for each of ``rows.request``,
    ``rows.position`` and ``rows.token_id``; and ``rows.site`` and ``rows.layer``.
    Changing the values and returning ``None`` is an error. ``rows.save(name=tensor)`` keeps
    a small result for each row, which comes back labelled in the
    block's ``saved``.

    This sends code to the workers. It needs an engine in this process, or vLLM's own
    ``VLLM_ALLOW_INSECURE_SERIALIZATION=1``, set before the LLM is built.

    >>> Hook(lambda rows: rows.values.clamp(-50, 50), "mlp_out", [3, 4])
    """

    fn: Callable[[Any], Any]
    site: str = "resid_post"
    layers: Layers = None
    _: KW_ONLY
    layer: InitVar[Layers] = NOT_GIVEN


def _lasting(value: Any, argument: str) -> Any:
    if isinstance(value, dict):
        return {key: _lasting(part, argument) for key, part in value.items()}
    return items(value, argument) if isinstance(value, Iterator) else value


def _short(value: Any) -> str:
    if getattr(value, "shape", ()):
        return f"<array {tuple(value.shape)}>"
    if hasattr(value, "W_dec") or (isinstance(value, Mapping) and "W_dec" in value):
        return "<SAE>"
    if hasattr(value, "dataset"):
        return "<trace>"
    text = getattr(value, "__name__", None) or short(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
