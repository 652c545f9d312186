"""What compiled taps can change, each beside the same change by hand in Transformers."""

import torch

from lensvllm import Ablate, BiasRouter, MaskExperts, Steer
from tests.support.by_hand import Change
from tests.support.treated import LENGTH, adding, setting, vector

STREAM = ["embed", "resid_post", "attn_out", "resid_mid", "mlp_out"]
MASK = [0, 1, 2, 5]
ONE, OTHER = vector(128), vector(128, seed=1)
_PLANE = torch.linalg.qr(torch.stack([ONE, OTHER], 1)).Q


def _normed(x):
    return x + x.norm(dim=1)[:, None] * ONE / ONE.norm() / 2


def _flat(x):
    return x - x @ _PLANE @ _PLANE.T


def stream_cases():
    """Few enough that the control and all of these decode in one step of the fixed buffers."""
    late = slice(LENGTH, None)
    return {
        "steer": (Steer([0, -1], ONE), [adding("resid_post", n, ONE) for n in (0, 3)]),
        "steer some positions": (
            Steer(1, ONE, 2.0, positions=[2, LENGTH + 1]),
            adding("resid_post", 1, 2 * ONE, [2, LENGTH + 1]),
        ),
        "match the norm while decoding": (
            Steer(1, ONE, 0.5, match_norm=True, positions=late),
            Change("resid_post", 1, _normed, late),
        ),
        "zero": (Ablate(2), setting("resid_post", 2, 0)),
        "add, project out and add": (
            [Steer(2, ONE), Ablate(2, direction=torch.stack([ONE, OTHER])), Steer(2, OTHER)],
            Change("resid_post", 2, lambda x: _flat(x + ONE) + OTHER),
        ),
    }


def addition_cases():
    places = [("embed", None), ("attn_out", 1), ("resid_mid", 2), ("mlp_out", 3)]
    cases = {
        f"steer {site}": (Steer(layer, OTHER, site=site), adding(site, layer, OTHER))
        for site, layer in places
    }
    return cases | {"zero attn_out": (Ablate(2, "attn_out"), setting("attn_out", 2, 0))}


def router_cases(experts=8):
    favour = torch.zeros(experts).index_fill(0, torch.tensor([3, 6]), 3.0)
    return {
        "mask": (
            MaskExperts({1: MASK, -1: [7, 4]}),
            [Change("mask", 1, MASK), Change("mask", 3, [7, 4])],
        ),
        "bias": (BiasRouter({2: [3, 6]}, 3), adding("router_logits", 2, favour)),
        "mask, then bias": (
            [MaskExperts({2: [3, 0]}), BiasRouter({2: [3, 6]}, 3)],
            [Change("mask", 2, [3, 0]), adding("router_logits", 2, favour)],
        ),
    }


def unfit_case():
    """Two terms that each read the row have no place in the fixed buffers' formula."""
    given = [Ablate(1, direction=torch.stack([ONE, OTHER])), Steer(1, ONE, 0.5, match_norm=True)]
    return {
        "project out, then match": (given, Change("resid_post", 1, lambda x: _normed(_flat(x))))
    }
