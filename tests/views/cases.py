"""Small traces whose right pictures are known by hand."""

import re
from html.parser import HTMLParser

import numpy as np
from PIL import Image

from lensvllm import SAE
from lensvllm.plan.images import thumbnail_of
from lensvllm.plan.routing import RoutingRule
from lensvllm.plan.sites import GROUPS
from lensvllm.plan.vocabulary import Vocabulary
from tests.support.traces import random_sites, request, row_count, write_trace

WORDS = ["the", " cat", " saw", " the", " x", " =", " 1", " 2"]
AWKWARD = [
    "<b>",
    "</script>",
    "<script>window.pwned=1</script>",
    "<img src=x onerror=window.pwned=1>",
    "$x$",
    "%{x}",
    "\n",
    "&amp;",
    '"',
    "你好",
    "😀",
]
AWKWARD_LABEL = "<i>$y$%{y}</i>"
CAT_BYTES = [b"\xe7", b"\x8c", b"\xab"]
VOCABULARY = Vocabulary.from_pieces([text.encode() for text in WORDS + AWKWARD] + CAT_BYTES)
LAYERS = (2, 5, 11)
RULE = RoutingRule(4, 2)
USUAL = ("resid_post", "expert_ids", "expert_weights")
INNER = ("q", "k", *GROUPS["lens"])
SCALED = {"attention": {str(layer): {"scale": 0.5, "problem": None} for layer in range(12)}}


def by_hand(store, sites=USUAL, attributes=SCALED, reverse=False, factor=1):
    """Request 0 is prose, "the cat saw the cat saw the cat"; 1 is code, " x = 1" and " 2 2".

    Layer 2 sends every token to experts 0 and 1. Layer 5 sends " cat" to 3 and 0, the rest of the
    prose to 1 and 0, and code to 2 and 0. Layer 11 sends prompts to 2 and 1, and the one generated
    row to 3 and 1. Weights are 0.75 and 0.25. A row's norm is (its layer + 1) * (its position + 1).
    ``inner`` gives the lens and attention. ``reverse`` swaps the requests, and ``factor``
    multiplies the stream.
    """
    requests = [request([0, 1, 2, 3, 1, 2, 3, 1]), request([4, 5, 6], [7, 7], prompt_index=1)]
    ids = np.zeros((12, 3, 2), np.int16)
    ids[:, 0] = 0, 1
    ids[:, 1, 0] = [1, 3, 1, 1, 3, 1, 1, 3, 2, 2, 2, 2]
    ids[:, 2] = 2, 1
    ids[11, 2] = 3, 1
    stream = np.zeros((12, 3, 4), np.float32)
    norms = np.outer(np.r_[1:9, 1:5], np.add(LAYERS, 1))
    stream[:8, :, 0], stream[8:, :, 1] = norms[:8], norms[8:]
    arrays = {
        "embed": stream[:, 0],
        "resid_post": stream * factor,
        "router_logits": np.random.default_rng(0).standard_normal((12, 3, 4), np.float32),
        "expert_ids": ids,
        "expert_weights": np.broadcast_to(np.float32([0.75, 0.25]), ids.shape),
        **inner(requests),
    }
    if reverse:
        requests, arrays = requests[::-1], {n: np.roll(v, 4, 0) for n, v in arrays.items()}
    routed = any(site.startswith(("expert", "router")) for site in sites)
    trace = write_trace(
        store,
        requests,
        {site: arrays[site] for site in sites},
        layers=LAYERS if {"resid_post", *INNER} & set(sites) else (),
        moe_layers=LAYERS if routed else (),
        rule=RULE if routed else None,
        vocabulary=VOCABULARY,
        attributes=attributes,
    )
    return trace.label(domain=["prose", "code"][:: -1 if reverse else 1])


def encoded(trace, layer=5):
    """With the stream's channels as features: in ``by_hand``, 0 for prose and 1 for code."""
    eye, zeros = np.eye(4), np.zeros(4)
    sae = SAE({"W_enc": eye, "W_dec": eye, "b_enc": zeros, "b_dec": zeros}, layer=layer)
    return trace.encode({"res": sae}, sites=list(trace.dataset.data_vars))


def inner(requests):
    """The lens and attention in three layers.

    The first two layers repeat the token (50%, then the next one at 25%), and the last predicts the
    next (90%, then its own at 5%). Head 0 looks at all tokens alike. Head 1 looks at the one
    before, but in the last layer at the first.
    """
    positions = np.concatenate([np.arange(row_count(item)) for item in requests])
    own = np.concatenate([item.token_ids[: row_count(item)] for item in requests])
    following = np.concatenate([np.append(i.token_ids, -1)[1 : row_count(i) + 1] for i in requests])
    pair, units = np.column_stack([own, following.clip(0)]), np.eye(positions.max() + 1)
    q = np.zeros((len(own), 3, 2, len(units)))
    q[:, :2, 1], q[:, 2, 1] = 100 * units[positions - 1, None], 100 * units[0]
    is_known = following[:, None] >= 0
    return {
        "q": q,
        "k": np.broadcast_to(units[positions, None, None], (len(own), 3, 1, len(units))),
        "lens_token_ids": np.stack([pair, pair, pair[:, ::-1]], 1),
        "lens_probs": np.tile([[0.5, 0.25], [0.5, 0.25], [0.9, 0.05]], (len(own), 1, 1)),
        "lens_entropy": np.tile([2.0, 1.5, 0.5], (len(own), 1)),
        "lens_logprob": np.where(is_known, np.log([0.25, 0.25, 0.9]), np.nan),
        "lens_rank": np.where(is_known, [1, 1, 0], -1),
    }


def awkward(store, with_inner=False):
    """Markup in the tokens, a label and the model's name; the last three tokens spell 猫."""
    requests = [request(range(len(WORDS), len(VOCABULARY))), request([0, 1, 2], prompt_index=1)]
    sites = random_sites(sum(map(row_count, requests)), rule=RULE)
    sites |= inner(requests) if with_inner else {}
    trace = write_trace(
        store, requests, sites, rule=RULE, vocabulary=VOCABULARY, model="<u>$m$", attributes=SCALED
    )
    return trace.label(domain=[AWKWARD_LABEL, "plain"])


class Markup(HTMLParser):
    """The elements of some HTML or SVG, each as a dict of its attributes, ``tag`` and ``text``."""

    def __init__(self, markup):
        super().__init__()
        self.elements, self._open, self.text = [], [], ""
        self.feed(re.sub("<style>.*?</style>", "", markup, flags=re.DOTALL))

    def handle_starttag(self, tag, attributes):
        self.elements.append({**dict(attributes), "tag": tag, "text": ""})
        if tag not in ("br", "img", "input"):
            self._open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert self._open.pop()["tag"] == tag

    def handle_data(self, data):
        self.text += data
        for element in self._open:
            element["text"] += data

    def having(self, attribute, value=None):
        return [e for e in self.elements if attribute in e and value in (None, e[attribute])]


def pictured(store):
    """Request 1 has a red image of 40 x 28 pixels: two tiles of 2 x 2 rows, and one row for all."""
    picture = Image.new("RGB", (40, 28), "red")
    grids = (2, [0, 0, 0.5, 1]), (2, [0.5, 0, 1, 1]), (1, [0, 0, 1, 1])
    medium = {"modality": "image", "hash": "", "spans": [[1, 5], [6, 11]], "size": [40, 28]}
    medium["tiles"] = [{"lines": side, "columns": side, "box": box} for side, box in grids]
    shown = {"media": [medium], "thumbnails": [thumbnail_of(picture)]}
    requests = [request([0, 1]), request([*range(8), *range(4)], prompt_index=1, **shown)]
    sites = random_sites(14, hidden=4) | inner(requests)
    return write_trace(store, requests, sites, vocabulary=VOCABULARY)
