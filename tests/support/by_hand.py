"""Changing a Transformers model by hand, as the reference for interventions.

Nothing here comes from lensvllm: modules are found by name, and Transformers' own gates route.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import numpy as np
import torch

from tests.support.truth import reference


@dataclass(frozen=True)
class Change:
    """``function`` maps the (position, width) values at ``positions`` to new ones.

    Two sites are special. At "mask" it is a list of experts. At "choice" it maps ids, weights and
    logits to ids and weights.
    """

    site: str
    layer: int | None
    function: Callable | list
    positions: slice | list = None

    def at(self, positions):
        return replace(self, positions=positions)

    @property
    def rows(self):
        return slice(None) if self.positions is None else self.positions


def by_hand(path, ids, changes=(), modules=()):
    """By (site, layer), the values after the changes; and "logprobs", as (position, token)."""
    model = reference(path)
    with ExitStack() as undo, torch.no_grad():
        run = _Run(model, len(ids), changes, undo)
        for name in {*modules, *(change.site for change in changes if "." in change.site)}:
            run.output(model.get_submodule(name), name, None)
        run.attach()
        logits = model(input_ids=torch.tensor([list(map(int, ids))]), use_cache=False).logits
    return run.seen | {"logprobs": logits[0].log_softmax(-1)}


def weigh(config, logits, ids):
    """The weights that a model's rule gives these experts."""
    scores = logits.sigmoid() if config.model_type == "deepseek_v3" else logits.softmax(-1)
    weights = scores.gather(1, ids)
    if getattr(config, "norm_topk_prob", True):
        weights = weights / weights.sum(1, keepdim=True)
    return weights * getattr(config, "routed_scaling_factor", 1)


def logprob_gap(output, sample, logprobs):
    """The largest error among the log-probabilities that vLLM reported, generated ones included."""
    reported = [*output.prompt_logprobs[1:], *sample.logprobs]
    assert len(reported) == len(logprobs)
    pairs = zip(reported, logprobs.numpy(), strict=True)
    return np.max([abs(e.logprob - row[token]) for some, row in pairs for token, e in some.items()])


def _child(module, *names):
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


class _Run:
    def __init__(self, model, length, changes, undo):
        self.model, self.length, self.changes, self.undo = model, length, changes, undo
        self.seen, self.gates = {}, {}

    def due(self, site, layer):
        return [change for change in self.changes if (change.site, change.layer) == (site, layer)]

    def change(self, site, layer, tensor, scale=1):
        values = tensor.reshape(self.length, -1) * scale
        for change in self.due(site, layer):
            values[change.rows] = change.function(values[change.rows])
        self.seen[site, layer] = values.clone()
        return (values / scale).view(tensor.shape)

    def after(self, module, function):
        def hook(_, __, out):
            return (function(out[0]), *out[1:]) if isinstance(out, tuple) else function(out)

        self.undo.enter_context(module.register_forward_hook(hook))

    def output(self, module, site, layer, scale=1):
        self.after(module, partial(self.change, site, layer, scale=scale))

    def input(self, module, site, layer):
        hook = lambda _, args: (self.change(site, layer, args[0]), *args[1:])  # noqa: E731
        self.undo.enter_context(module.register_forward_pre_hook(hook))

    def attach(self):
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as attentions

        layers = _child(self.model.base_model, "layers", "h")
        self.input(layers[0], "embed", None)
        for number, layer in enumerate(layers):
            self.attach_layer(number, layer)
        lookup, linear = attentions.get_interface, torch.nn.functional.linear
        attend = lambda *args: partial(self.attend, lookup(*args))  # noqa: E731
        self.undo.enter_context(mock.patch.object(attentions, "get_interface", attend))
        self.undo.enter_context(
            mock.patch("torch.nn.functional.linear", partial(self.score, linear))
        )

    def attach_layer(self, number, layer):
        attention, mlp = (
            _child(layer, "self_attn", "attn"),
            _child(layer, "mlp", "block_sparse_moe"),
        )
        scale, adders = getattr(layer, "residual_multiplier", 1), (attention, mlp)
        if hasattr(layer, "post_feedforward_layernorm"):
            adders = layer.post_attention_layernorm, layer.post_feedforward_layernorm

        def through_the_stream(added):
            stream = self.seen[("resid_post", number - 1) if number else ("embed", None)]
            middle = stream + added * scale
            return added + (self.change("resid_mid", number, middle) - middle) / scale

        self.input(_child(attention, "o_proj", "c_proj"), "z", number)
        self.output(adders[0], "attn_out", number, scale)
        self.after(adders[0], through_the_stream)
        self.output(adders[1], "mlp_out", number, scale)
        self.output(layer, "resid_post", number)
        if hasattr(mlp, "experts"):
            self.attach_experts(number, mlp)
        else:
            self.input(_child(mlp, "down_proj", "c_proj"), "mlp_hidden", number)

    def attach_experts(self, number, block):
        gate = _child(block, "gate", "router")
        self.gates[id(getattr(gate, "wg", gate).weight)] = number
        if hasattr(gate, "e_score_correction_bias"):
            bias = self.masked(number, gate.e_score_correction_bias.repeat(self.length, 1))
            self.undo.enter_context(mock.patch.dict(gate._buffers, e_score_correction_bias=bias))

        def choose(_, args):
            ids, weights, logits = (
                args[1].clone(),
                args[2].clone(),
                self.seen["router_logits", number],
            )
            for change in self.due("choice", number):
                at = change.rows
                ids[at], weights[at] = change.function(ids[at], weights[at], logits[at])
            self.seen["expert_ids", number], self.seen["expert_weights", number] = ids, weights
            return args[0], ids, weights

        self.undo.enter_context(block.experts.register_forward_pre_hook(choose))

    def masked(self, layer, scores):
        for change in self.due("mask", layer):
            for expert in change.function:
                scores[change.rows, expert] = -torch.inf
        return scores

    def score(self, linear, rows, weight, bias=None):
        output, layer = linear(rows, weight, bias), self.gates.get(id(weight))
        if layer is None:
            return output
        return self.change("router_logits", layer, self.masked(layer, output))

    def attend(self, original, module, *args, **kwargs):
        by_position = (heads.transpose(1, 2) for heads in args[:3])
        changed = (
            self.change(site, module.layer_idx, rows).transpose(1, 2)
            for site, rows in zip("qkv", by_position, strict=True)
        )
        return original(module, *changed, *args[3:], **kwargs)
