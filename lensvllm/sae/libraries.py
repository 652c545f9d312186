"""The objects of SAELens and sparsify as plain tensors, and the proof that they encode alike."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from lensvllm.errors import UnsupportedError, UsageError
from lensvllm.sae.weights import SAEPlace, Weights

_SAE_LENS_KINDS = {
    **dict.fromkeys(("standard", "gated", "jumprelu", "transcoder", "skip_transcoder"), "relu"),
    **dict.fromkeys(("jumprelu_transcoder", "jumprelu_skip_transcoder"), "relu"),
    **dict.fromkeys(("topk", "topk_transcoder", "topk_skip_transcoder"), "topk"),
    "abstopk": "abstopk",
}
_HOOKS = {
    **{f"hook_{site}": site for site in ("resid_post", "resid_mid", "attn_out", "mlp_out")},
    "hook_mlp_in": "resid_mid",
    "attn.hook_z": "z",
    "mlp.hook_in": "mlp_in",
    "mlp.hook_post": "mlp_hidden",
}
_GEMMAS_NORM = "ln2.hook_normalized"
_FOLDED = {"z": "fold_value_biases", "mlp_in": "fold_ln"}
CENTRED = ("embed", "resid_post", "resid_mid", "attn_out", "mlp_out")
_MODULE = re.compile(r"(?:\w+\.)*(?:layers|h)\.(\d+)(\.\w[\w.]*)?")
_TRIAL_ROWS = 16


@dataclass(frozen=True)
class Converted:
    weights: Weights
    place: SAEPlace
    encode: Callable[[Any], Any] | None = None
    """The object's own, from rows to (row, feature)."""
    wants_bos: bool = False


def is_instance(given: Any, module: str, name: str) -> bool:
    """With no import: whoever holds such an object has imported its library."""
    return isinstance(given, getattr(sys.modules.get(module), name, ()))


def from_sae_lens(sae: Any) -> Converted:
    config, about = sae.cfg, sae.cfg.metadata
    if (kind := config.architecture()) not in _SAE_LENS_KINDS:
        raise UnsupportedError(
            f"This SAE's architecture is {kind!r}, and lensvllm computes only "
            f"{', '.join(_SAE_LENS_KINDS)}. Save a BatchTopK SAE with save_inference_model, and "
            "load that. For another kind, capture its site and call the SAE's own encode."
        )
    normalization = config.normalize_activations
    if normalization not in ("none", "constant_norm_rescale", "layer_norm"):
        raise UnsupportedError(
            f"This SAE has normalize_activations={normalization!r}, whose statistics are not in "
            "its weights. Load it with SAE.from_pretrained, or call its "
            "fold_activation_norm_scaling_factor or fold_activation_whitening."
        )
    is_transcoder, selection = "transcoder" in kind, _SAE_LENS_KINDS[kind]
    tensors = {name: getattr(sae, name, None) for name in ("b_enc", "W_dec", "b_dec", "W_skip")}
    tensors |= {"W_enc": sae.W_enc.T, "threshold": sae.threshold if "jumprelu" in kind else None}
    tensors["b_in"] = sae.b_dec if config.apply_b_dec_to_input and not is_transcoder else None
    if kind == "gated":
        tensors |= {"b_gate": sae.b_gate, "gain": sae.r_mag.float().exp(), "b_enc": sae.b_mag}
    if getattr(config, "rescale_acts_by_decoder_norm", False):
        decoder = sae.W_dec.detach().float()
        gain = decoder.norm(dim=-1)
        tensors |= {"gain": gain, "b_enc": sae.b_enc * gain}
        tensors["W_dec"] = decoder / gain.masked_fill(gain == 0, 1)[:, None]
    place, processing = _hook_place(about, is_transcoder), about.model_from_pretrained_kwargs or {}
    if place.site and about.hook_name.endswith(_GEMMAS_NORM) and normalization == "none":
        normalization = "rms"
    is_centred = bool(processing.get("center_writing_weights"))
    weights = Weights.of(
        tensors,
        selection=selection,
        k=0 if selection == "relu" else config.k,
        center=is_centred and place.site in CENTRED,
        center_target=is_centred and (is_transcoder or place.site in CENTRED),
        normalization=normalization,
        is_transcoder=is_transcoder,
    )
    return Converted(weights, place, partial(_sae_lens_encode, sae), bool(about.prepend_bos))


def from_sparsify(sae: Any) -> Converted:
    if sae.W_dec is None:
        raise UsageError("This SAE has no decoder. Load it without decoder=False.")
    tensors = {name: getattr(sae, name) for name in ("W_dec", "b_dec", "W_skip")}
    tensors |= {"W_enc": sae.encoder.weight, "b_enc": sae.encoder.bias}
    tensors["b_in"] = None if sae.cfg.transcode else sae.b_dec
    rule = {"selection": sae.cfg.activation, "k": sae.cfg.k, "is_transcoder": sae.cfg.transcode}
    if rule["selection"] not in ("topk", "groupmax"):
        raise UnsupportedError(
            f"This SAE's activation is {rule['selection']!r}, and lensvllm computes only 'topk' "
            "and 'groupmax'. Capture its site, and call the SAE's own encode."
        )
    return Converted(Weights.of(tensors, **rule), SAEPlace(), partial(_sparsify_encode, sae))


def module_place(name: str, is_transcoder: bool) -> SAEPlace:
    """sparsify's objects do not know their place, but ``load_many`` names each by its module.

    >>> module_place("layers.3", False), module_place("layers.3.mlp", False).site
    (SAEPlace(site='resid_post', layer=3, output_site=None, problem=''), '*layers.3.mlp')
    """
    if not (match := _MODULE.fullmatch(name)):
        return SAEPlace()
    if not is_transcoder:
        return SAEPlace(f"*{name}") if match[2] else SAEPlace("resid_post", int(match[1]))
    if match[2] in (".mlp", ".feed_forward", ".block_sparse_moe"):
        return SAEPlace("mlp_in", int(match[1]), f"*{name}")
    return SAEPlace(problem=f"it reads the input of {name}, which is no site")


def require_same_encoding(converted: Converted) -> None:
    """Raise unless our arithmetic gives the object's own features, on rows of many lengths."""
    import torch

    if converted.encode is None:
        return
    encoder, like = converted.weights.encoder(), converted.weights.tensors["W_enc"]
    noise = torch.randn(_TRIAL_ROWS, like.shape[1], generator=torch.Generator().manual_seed(0))
    rows = ((noise + 0.2) * torch.logspace(-1.5, 2.5, _TRIAL_ROWS)[:, None]).to(like.device)
    with torch.no_grad():
        ours = encoder.dense(rows)
        theirs = converted.encode(encoder.as_trained(rows).to(like.dtype)).float()
    # Rounding moves features across a threshold, so values are compared where both have them.
    both, either = (ours != 0) & (theirs != 0), (ours != 0) | (theirs != 0)
    gaps, sizes = ((ours - theirs) * both).norm(dim=-1), (theirs * both).norm(dim=-1)
    tolerance, most_moved = (1e-3, 0.01) if like.element_size() > 2 else (0.1, 0.2)
    gap, moved = (gaps / sizes).nan_to_num().max(), int((either & ~both).sum())
    if gap > tolerance or moved > max(most_moved * int(either.sum()), 2):
        raise UnsupportedError(
            f"This SAE's own encode disagrees with the arithmetic of a {converted.weights.encoding}"
            f": on trial rows, {moved:,} of {int(either.sum()):,} active features differ, and the "
            f"others by up to {gap:.1%}. Remove any hooks from it. If it is a subclass, capture "
            "its site and call its own encode."
        )


def _hook_place(about: Any, is_transcoder: bool) -> SAEPlace:
    if not (hook := about.hook_name):
        return SAEPlace()
    is_gemma, processing = (
        "gemma" in str(about.model_name),
        about.model_from_pretrained_kwargs or {},
    )
    site, layer = _hook_site(hook, is_gemma)
    # Older releases of sae_lens name the hook of Gemma Scope 2's transcoders wrongly.
    if site == "resid_mid" and "pre_feedforward_layernorm.output" in str(about.hf_hook_name):
        site = "mlp_in"
    output, output_layer = _hook_site(about.hook_name_out or "", is_gemma)
    problem = ""
    if site is None or about.hook_head_index is not None:
        problem = f"it reads {'one head of ' * bool(site)}{hook}, which is no site"
    elif hook.endswith(_GEMMAS_NORM) and not is_transcoder:
        problem = f"it reconstructs {hook}, which is no site"
    elif is_transcoder and about.hook_name_out and (output is None or output_layer != layer):
        problem = f"it predicts {about.hook_name_out}, which is no site of the layer that it reads"
    elif processing.get(_FOLDED.get(site)):
        problem = f"it was trained with {_FOLDED[site]}=True, which changes {site}"
    return SAEPlace(problem=problem) if problem else SAEPlace(site, layer, output)


def _hook_site(hook: str, is_gemma: bool) -> tuple[str | None, int | None]:
    if hook == "hook_embed":
        # In other models, embed may hold positions too.
        return ("embed" if is_gemma else None), None
    if not (match := re.fullmatch(r"blocks\.(\d+)\.(.+)", hook)):
        place = module_place(hook, False)
        return place.site, place.layer
    layer, leaf = int(match[1]), match[2]
    if leaf == "hook_resid_pre":
        return ("resid_post", layer - 1) if layer else ("embed", None)
    return "resid_mid" if is_gemma and leaf == _GEMMAS_NORM else _HOOKS.get(leaf), layer


def _sae_lens_encode(sae: Any, rows: Any) -> Any:
    # encode keeps the size of a head and the rows' norms for a later decode.
    state = dict(vars(sae))
    try:
        return sae.encode(rows[:, None] if sae.hook_z_reshaping_mode else rows).to_dense()
    finally:
        vars(sae).clear()
        vars(sae).update(state)


def _sparsify_encode(sae: Any, rows: Any) -> Any:
    values, ids, _ = sae.encode(rows)
    return values.new_zeros(len(rows), sae.num_latents).scatter_(1, ids, values)
