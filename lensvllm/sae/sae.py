"""``SAE``: a sparse autoencoder or transcoder as the user gives it, and where it is to read."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any

import numpy as np

from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.plan.arguments import flag, integer, short, valid_text
from lensvllm.plan.features import MOST_SETS, MOST_SLOTS, FeatureSet, check_name
from lensvllm.plan.sites import GROUPS, resolve_sites, site_named
from lensvllm.sae import libraries
from lensvllm.sae.libraries import Converted
from lensvllm.sae.plain_weights import from_arrays
from lensvllm.sae.weights import SAEPlace, Weights

_SLOTS, _SMALL, _FEW_ROWS = 512, 1024, 32
_MOST_CENTRED_SHARE = 0.02
"""A row's squared sum over its squared length. In random rows, the median is 0.45."""


@dataclass(frozen=True, eq=False, repr=False)
class SAE:
    """A sparse autoencoder or transcoder, with what its own object does not say.

    A ``sae_lens.SAE`` that knows its hook needs no such wrapper.

    Args:
        weights: A ``sae_lens.SAE``, a ``sparsify.Sae``, or a dict of arrays: ``W_enc`` (hidden,
            feature), ``b_enc``, ``W_dec`` (feature, hidden) and ``b_dec``. JumpReLU adds
            ``threshold``. A gated SAE has ``b_gate``, ``b_mag`` and ``r_mag`` for ``b_enc``. A
            transcoder may add ``W_skip`` (output, input).
        site: What it reads: a site or a module. By default the object's own hook, or else
            ``resid_post``, or ``mlp_in`` for a transcoder.
        layer: The layer of that site.
        output_site: What a transcoder predicts, in the same layer. By default ``mlp_out``. It
            makes a dict of arrays a transcoder.
        center: Subtract each row's mean over its channels, as TransformerLens's
            ``center_writing_weights`` does. By default, as the object's metadata says. A
            transcoder's target is centred, and its input only if that is the stream.
        max_active: How many active features a row has room for. By default k for TopK, all
            features up to 1,024, and otherwise 512. A row with more keeps its strongest, and warns.
        k: Makes a dict of arrays a TopK SAE.
        subtract_b_dec: Whether a dict of arrays has ``b_dec`` subtracted from its input.

    >>> SAE(weights, layer=12, k=4, subtract_b_dec=True)
    """

    weights: Any
    _: KW_ONLY
    site: str | None = None
    layer: int | None = None
    output_site: str | None = None
    center: bool | None = None
    max_active: int | None = None
    k: int | None = None
    subtract_b_dec: bool | None = None

    def __post_init__(self) -> None:
        readers = {
            "site": _vector_site,
            "layer": integer,
            "output_site": _vector_site,
            "center": flag,
            "max_active": lambda value, name: integer(value, name, 1, MOST_SLOTS),
            "k": lambda value, name: integer(value, name, 1),
            "subtract_b_dec": flag,
        }
        for name, read in readers.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, read(value, name))  # type: ignore[operator]
        self._converted()

    def direction(self, feature: int) -> np.ndarray:
        """What one unit of a feature writes: its row of the decoder, for ``unembed`` or a sweep.

        >>> unembed(llm, sae.direction(7)).token_text
        """
        weights = self._converted().weights
        return weights.decoder_rows([integer(feature, "feature", 0, weights.encoding.size - 1)])[0]

    def __repr__(self) -> str:
        options = ((field.name, getattr(self, field.name)) for field in fields(self)[1:])
        given = (f"{name}={value!r}" for name, value in options if value is not None)
        return f"SAE({', '.join([f'<{self._converted().weights.encoding}>', *given])})"

    def _converted(self) -> Converted:
        """Anew each time, since training may have gone on."""
        given = self.weights
        if isinstance(given, Mapping):
            if importlib.util.find_spec("torch") is None:
                raise UsageError("Computing features needs torch. Run: pip install torch")
            rule = self.k, self.subtract_b_dec, self.output_site is not None
            return Converted(from_arrays(given, *rule), SAEPlace())
        if libraries.is_instance(given, "sae_lens", "SAE"):
            converted = libraries.from_sae_lens(given)
        elif libraries.is_instance(given, "sparsify", "Sae"):
            converted = libraries.from_sparsify(given)
        else:
            raise WrongTypeError(
                f"An SAE is a sae_lens.SAE, a sparsify.Sae or a dict of weights, not {short(given)}"
                ". Load a published one with its library, as in sae_lens.SAE.from_pretrained."
            )
        if self.k is not None or self.subtract_b_dec is not None:
            raise UsageError("k= and subtract_b_dec= are for a dict of weights. Leave them out.")
        if self.output_site is not None and not converted.weights.encoding.is_transcoder:
            raise UsageError("This SAE is no transcoder, so leave out output_site=.")
        return converted


@dataclass(frozen=True)
class LoadedSAE:
    """An SAE whose encoding has been checked. Only a model or a trace can settle its place."""

    called: str
    """How errors name it."""
    weights: Weights
    place: SAEPlace
    max_active: int | None
    wants_bos: bool
    is_centring_known: bool

    @classmethod
    def of(cls, given: Any, called: str, name: str = "") -> LoadedSAE:
        sae = given if isinstance(given, SAE) else SAE(given)
        converted = sae._converted()
        weights, own = converted.weights, converted.place
        if libraries.is_instance(sae.weights, "sparsify", "Sae"):
            own = libraries.module_place(name, weights.encoding.is_transcoder)
        if own.problem and sae.site is None:
            raise UsageError(
                f"{called} has no place in the model: {own.problem}. To have it read a site all "
                "the same, give lensvllm.SAE(sae, site=..., layer=...)."
            )
        site = sae.site or own.site
        has_layers = site is None or site_named(site).layer_dim is not None
        place = SAEPlace(
            site,
            own.layer if sae.layer is None and has_layers else sae.layer,
            sae.output_site or own.output_site,
        )
        if sae.center is not None:
            reads_stream = not weights.encoding.is_transcoder or site in libraries.CENTRED
            centred = replace(
                weights.encoding, center=sae.center and reads_stream, center_target=sae.center
            )
            weights = replace(weights, encoding=centred)
        libraries.require_same_encoding(replace(converted, weights=weights))
        is_known = sae.center is not None or weights.encoding.center_target
        return cls(called, weights, place, sae.max_active, converted.wants_bos, is_known)

    def completed(self, sites: Sequence[str] = (), layer: int | None = None) -> SAEPlace:
        """Its place. If it knows nothing of one, that is the one site and layer recorded."""
        own, is_transcoder = self.place, self.weights.encoding.is_transcoder
        sites = sites if own.layer is None else ()
        site = own.site or ("mlp_in" if is_transcoder else next(iter(sites), "resid_post"))
        if not (own.site or is_transcoder) and len(sites) > 1:
            raise UsageError(
                f"{self.called} does not say which of {short(list(sites))} it reads. Give "
                "lensvllm.SAE(sae, site=..., layer=...)."
            )
        if site_named(site).layer_dim is None:
            if own.layer is not None:
                raise UsageError(
                    f"{self.called} reads {site}, which has no layers. Leave out layer=."
                )
            layer = None
        elif (layer := layer if own.layer is None else own.layer) is None:
            raise UsageError(
                f"{self.called} does not say which layer it reads. Give "
                f"lensvllm.SAE(sae, layer=...), with site= unless that is {site}."
            )
        return SAEPlace(site, layer, (own.output_site or "mlp_out") if is_transcoder else None)

    def feature_set(self, name: str, place: SAEPlace) -> FeatureSet:
        encoding = self.weights.encoding
        usual = encoding.k or (encoding.size if encoding.size <= _SMALL else _SLOTS)
        slots = min(self.max_active or usual, encoding.k or encoding.size)
        where = str(place.site), place.layer, place.output_site
        return FeatureSet(name, encoding, *where, slots, self.weights.digest)

    def centring_doubt(self) -> str | None:
        """A decoder that has only ever had to write centred rows learns to be centred itself."""
        if self.is_centring_known or self.weights.encoding.normalization == "layer_norm":
            return None
        rows = self.weights.decoder_rows(range(min(self.weights.encoding.size, _SMALL)))
        rows = rows[rows.any(1)].astype(float)
        shares = rows.sum(1) ** 2 / (rows**2).sum(1)
        if len(rows) < _FEW_ROWS or np.median(shares) > _MOST_CENTRED_SHARE:
            return None
        return (
            f"{self.called} seems to have been trained on centred rows, as with TransformerLens's "
            "center_writing_weights, and the model's rows are not centred. Give "
            "lensvllm.SAE(sae, center=True), or center=False if you know better."
        )


def load_features(features: Any) -> dict[str, LoadedSAE]:
    """What ``features=`` names."""
    if not isinstance(features, Mapping) or "W_enc" in features:
        raise WrongTypeError(
            f"features= names each SAE, as in features={{'res': sae}}; got {short(features)}."
        )
    if not 0 < len(features) <= MOST_SETS:
        raise UsageError(f"features= takes 1 to {MOST_SETS} SAEs, not {len(features):,}.")
    for name in features:
        check_name(name)
    return {
        name: sae if isinstance(sae, LoadedSAE) else LoadedSAE.of(sae, f"The SAE {name!r}", name)
        for name, sae in features.items()
    }


def _vector_site(site: Any, argument: str) -> str:
    resolve_sites(site := valid_text(site, argument))
    if site in GROUPS or not site_named(site).holds_activations:
        raise UsageError(f"{argument}={site!r} holds no activations. Give one such as 'mlp_out'.")
    return str(site)
