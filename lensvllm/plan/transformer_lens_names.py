"""What TransformerLens's names of activations stand for here, for error messages."""

from __future__ import annotations

_STREAM_BEFORE = "'resid_post' of the layer before, and 'embed' for layer 0"
_PATTERN = "capture sites=['q', 'k'], and trace.attention(request, layer) gives the pattern"
_MODULE = "name the module, as lensvllm.describe(llm).modules lists it"
_BEFORE_ROTARY = "'{}', except that it is recorded after any rotary embedding"
_EQUIVALENTS = {
    **{name: f"is {name!r}" for name in ("resid_mid", "resid_post", "attn_out", "mlp_out")},
    **dict.fromkeys(
        ("resid_pre", "attn_in", "q_input", "k_input", "v_input"), f"is {_STREAM_BEFORE}"
    ),
    "embed": "is 'embed', except that any learned position embedding is included",
    "pos_embed": f"is a part of 'embed'. For it alone, {_MODULE}",
    "q": f"is {_BEFORE_ROTARY.format('q')}",
    "k": f"is {_BEFORE_ROTARY.format('k')}",
    "rot_q": "is 'q'",
    "rot_k": "is 'k'",
    "v": "is 'v'",
    "z": "is 'z'",
    "pattern": f"is not stored: {_PATTERN}",
    "attn_scores": f"is not stored: {_PATTERN}, after the softmax",
    "result": "is not stored: capture 'z', and multiply each head's by its part of the output "
    "projection",
    "mlp_in": "is 'resid_mid'; the site 'mlp_in' comes after the norm",
    **dict.fromkeys(("post", "mlp_post"), "is 'mlp_hidden'"),
    **dict.fromkeys(
        ("pre", "mlp_pre", "pre_linear"), f"comes out of the MLP's first projection: {_MODULE}"
    ),
    **dict.fromkeys(
        ("normalized", "scale"), f"lies inside a norm. For the norm's output, {_MODULE}"
    ),
    "expert_indices": "is 'expert_ids'",
    "expert_weights": "scores all experts: capture 'router', and use "
    "trace.experts.scores(raw=True)",
}


def transformer_lens_advice(name: object) -> str:
    """For a name that is no site here: a sentence, with a leading space; or nothing.

    >>> transformer_lens_advice("blocks.3.attn.hook_z")
    " TransformerLens's z is 'z'. Choose the layer by its number, with layers=."
    """
    if not isinstance(name, str):
        return ""
    path, _, last = name.rpartition(".")
    own = last.removeprefix("hook_")
    if own not in _EQUIVALENTS or (path and own == last):
        return ""
    layer = " Choose the layer by its number, with layers=." * path.startswith("blocks.")
    return f" TransformerLens's {own} {_EQUIVALENTS[own]}.{layer}"
