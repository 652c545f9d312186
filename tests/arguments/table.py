"""Every public call, with arguments on which it works, and the kind of each of its arguments.

A name has the kind in ``USUAL``, unless the call gives its own. A tuple is several kinds, such as a
dict and the lists inside it. Functions of the ``World`` stand for what must be built first.
"""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from PIL import Image

import lensvllm
from lensvllm.plan.routing import RoutingRule
from lensvllm.plan.sites import SITES
from lensvllm.recording.request_options import Offer
from lensvllm.views.explorer.panels import PANELS
from tests.arguments.kinds import FLAG, NO_HUB_NAMES, TEXT, listed, number, one, several, vector
from tests.release.surface import SAMPLE
from tests.support.fleet import MIXTRAL_HERE
from tests.support.saes import plain_weights
from tests.support.traces import random_sites, random_trace, request, write_trace
from tests.support.truth import generate, greedy, reference
from tests.views import cases

ROWS, DOMAINS = 9, ["code", "prose", "code"]
PROMPTS = ["The cat sat", "Hi there"]
CONFIG = {"model_type": "gpt2", "n_layer": 2, "n_head": 2, "n_embd": 8, "vocab_size": 9}
CONFIG |= {"n_positions": 64}


class World:
    """Without an engine, ``trace`` has 3 requests of 3 rows, 3 layers, 4 experts and 2 heads."""

    def __init__(self, folder, llm=None):
        self.folder, self.llm = folder, llm

    @cached_property
    def trace(self):
        requests = [request([n, 1, 2], prompt_index=n) for n in range(3)]
        rule, store = RoutingRule(4, 2), self.folder / "trace.zarr"
        sites = random_sites(ROWS, hidden=4, rule=rule) | cases.inner(requests)
        options = {"rule": rule, "vocabulary": cases.VOCABULARY, "attributes": cases.SCALED}
        return write_trace(store, requests, sites, **options).label(domain=DOMAINS)

    @cached_property
    def unlabelled(self):
        """A copy, to be forgotten once it has been labelled."""
        store = Path(tempfile.mkdtemp(dir=self.folder)) / "copy.zarr"
        return lensvllm.open_trace(shutil.copytree(self.trace.path, store))

    @cached_property
    def encoded(self):
        return cases.encoded(self.trace, layer=1)

    @cached_property
    def pictured(self):
        return cases.pictured(self.folder / "pictured.zarr")

    @cached_property
    def sample(self):
        return lensvllm.open_trace(SAMPLE)

    @cached_property
    def cost(self):
        return self.sample.cost(peak_flops=1e12, peak_bandwidth=1e11)

    @cached_property
    def comparison(self):
        return lensvllm.compare(self.trace, self.trace, pairs=[(0, 0), (1, 1)])

    @cached_property
    def explorer(self):
        return self.encoded.explore(panels="text")

    @cached_property
    def captured(self):
        sites = ["resid_post", "router", "z"]
        with lensvllm.capture(self.llm, sites=sites) as trace:
            generate(self.llm, PROMPTS, 1)
        return trace.label(domain=DOMAINS[:2])

    @cached_property
    def ranges(self):
        with lensvllm.activation_ranges(self.llm, layers=[0, 1]) as ranges:
            generate(self.llm, PROMPTS, 1)
        return ranges.save(self.folder / "ranges.zarr")

    @cached_property
    def model(self):
        return reference(MIXTRAL_HERE.path)

    @cached_property
    def sweep(self):
        return CALLS["lensvllm.patching_sweep"].run(self, {})

    @cached_property
    def parts(self):
        return CALLS["lensvllm.attribute"].run(self, {"units": "heads"})

    @cached_property
    def scores(self):
        return CALLS["lensvllm.score"].run(self, {"completions": ["a", "b"]})

    @cached_property
    def steered(self):
        return CALLS["lensvllm.steering_sweep"].run(self, {})

    @cached_property
    def probed(self):
        prompts = [f"p{n}" for n in range(8)]
        return random_trace(self.folder / "probed.zarr", prompts).label(domain=["a", "b"] * 4)

    @cached_property
    def probes(self):
        return self.probed.probe("domain")

    @cached_property
    def knock_out(self):
        return CALLS["lensvllm.knock_out"].run(self, {})

    @cached_property
    def sensitivity(self):
        return CALLS["lensvllm.batch_sensitivity"].run(self, {})


@dataclass(frozen=True)
class Built:
    """Stands for a value or a kind that needs the world."""

    make: Callable


def built(value, world):
    return value.make(world) if isinstance(value, Built) else value


@dataclass(frozen=True)
class Call:
    function: Callable
    """Takes the world, and gives what is called."""
    given: dict = field(default_factory=dict)
    kinds: dict = field(default_factory=dict)
    beside: dict = field(default_factory=dict)
    """For an argument, the others that it needs. ``...`` leaves one of ``given`` out."""
    needs_engine: bool = False

    def run(self, world, changes):
        arguments = dict(self.given)
        for name in changes:
            # layer= and layers= are two names for one argument.
            arguments.pop(name.removesuffix("s") if name.endswith("s") else f"{name}s", None)
            arguments |= self.beside.get(name, {})
        arguments = {name: built(v, world) for name, v in arguments.items() if v is not ...}
        return self.function(world)(**arguments | changes)


def lazily(make):
    return Built(lambda world: one(make(world)))


LLM, TRACE, CAPTURED = (Built(lambda w, n=n: getattr(w, n)) for n in ("llm", "trace", "captured"))
A_TRACE, A_CAPTURE = lazily(lambda w: w.trace), lazily(lambda w: w.captured)
INDEX, INDICES = one(1), several(1, 2)
STORE = TEXT
DIRECTION, WIDE = vector(0.5, 1.0, -2.0, 3.0), vector(*np.linspace(-1, 1, 128).tolist())
DIRECTIONS = WIDE.with_probes(dict=lambda values: {"0": values}).reading(dict={0: WIDE.example})
STEER = lensvllm.Steer(1, WIDE.example)
PROMPT_LIST = several(*PROMPTS)
# A list of one float or truth value is no list of token ids.
PROMPT = several(40, 41, 42).reading(text="no", digits="1")

USUAL = {
    **dict.fromkeys(("center", "cosine", "first", "normalize", "raw", "weighted"), FLAG),
    **dict.fromkeys(("interactive", "match_norm", "norm", "progress", "routing"), FLAG),
    **dict.fromkeys(("layer", "layers", "moe_layer", "moe_layers"), INDICES),
    **dict.fromkeys(("request", "expert", "to", "seed", "n", "context", "min_count"), INDEX),
    **dict.fromkeys(("requests", "source_requests"), several(1, 0)),
    **dict.fromkeys(("above", "below", "tolerance", "scale", "bias"), number(2.0)),
    # An engine takes none. tests/server has what a server's key can be.
    "api_key": one(None),
    "by": listed("domain").reading(empty=None),
    "candidates": one(3),
    "direction": DIRECTION,
    "head": several(1, 0),
    "interventions": several(STEER).reading(empty=(), empty_dict=()),
    "llm": lazily(lambda world: world.llm),
    "max_tokens": INDEX,
    "mode": one("w"),
    "of": one("next"),
    "placement": (
        listed(0, 1, 1, 0).reading(series=[0, 1, 1, 0]),
        several(1, 2, 3).inside(lambda held: {0: [0], 1: held}),
    ),
    "positions": one(slice(1, None)),
    "ranks": one(2),
    "site": one("resid_post"),
    "sites": several("resid_post"),
    "store": STORE,
    "theme": one("dark"),
    "tokens": one("prompt"),
}
CALLS = {}


def add(name, function, /, given=(), beside=(), needs_engine=False, **kinds):
    CALLS[name] = Call(function, dict(given), kinds, dict(beside), needs_engine)


def add_method(name, /, given=(), beside=(), **kinds):
    """A method of the trace, or of one of its accessors."""

    add(name, attrgetter(name), given, beside, **kinds)


def add_experiment(name, given, beside=(), **kinds):
    function = getattr(lensvllm, name)
    add(f"lensvllm.{name}", lambda world: function, {"llm": LLM} | given, beside, True, **kinds)


# Reading a trace.

add("trace[]", lambda w: lambda index: w.trace[index], index=INDEX)
add_method("trace.token_ids")
add_method("trace.pool", how=one("last"))
add_method("trace.logit_lens", {"request": 0})
# A range picks from the layers that a trace has.
_RECORDED = dict.fromkeys(("layer", "layers"), INDICES.reading(huge_range=[0, 1, 2]))
add_method("trace.attention", {"request": 0, "layer": 1}, request=INDICES, **_RECORDED)
add(
    "trace.probe",
    attrgetter("probed.probe"),
    {"label": "domain", "layers": 1},
    label=one("domain"),
    held_out=one(0.5),
    penalty=number(2.0),
    max_rows=one(15),
    **_RECORDED,
)
add("lensvllm.Probes.plot", attrgetter("probes.plot"))
add("lensvllm.Probes.scores", attrgetter("probes.scores"), trace=lazily(attrgetter("probed")))
add_method("trace.batches", {"layer": 1}, size=one(4), memory=one(1000), **_RECORDED)
add_method("trace.save", {"store": "copy", "progress": False}, context=FLAG)
add_method("trace.search", {"text": "cat"}, text=one("cat"))
add_method(
    "trace.report",
    {"path": "page.html", "interactive": False},
    path=one("page.html"),
    context=FLAG,
    title=TEXT.with_probes(long_text=None, empty_text=None, digits=None),
    by=listed("domain").with_probes(empty=None),
)
add(
    "trace.cost",
    lambda world: world.sample.cost,
    {"peak_flops": 1e12, "peak_bandwidth": 1e11},
    peak_flops=one(2e12),
    peak_bandwidth=one(2e12),
)
add("trace.cost().plot", lambda world: world.cost.plot)
_BY_VALUE = {"float": [1], "floats": [1], "huge_range": slice(0, None), "long_list": [1, 2]}
add(
    "trace.select",
    lambda w: lambda conditions=(), **more: w.trace.select(**dict(conditions), **more),
    where=several(*[True, False, True] * 3).reading(bools=[True] * ROWS),
    conditions=(
        INDICES.reading(**_BY_VALUE).inside(lambda value: {"request": value}),
        several(-1, 1)
        .inside(lambda value: {"position": value})
        .reading(**_BY_VALUE | {"long_list": [-1, 1]}),
        several("code").reading(long_list="code").inside(lambda value: {"domain": value}),
        INDICES.reading(huge_range=[0, 1, 2]).inside(lambda value: {"layer": value}),
    ),
)


def _label_kind(values, keys):
    """Whatever is one value is that of every request or row."""
    count = len(values)
    single = {"text": "no", "digits": "1", "empty_text": "", "long_text": "x" * 100_000}
    reads = {probe: [value] * count for probe, value in single.items()}
    reads |= {"true": [True] * count, "bools": True, "float": [1.0] * count, "floats": 1.0}
    reads |= {"nan": None, "dict": values}
    by_key = {"dict": lambda values: dict(reversed(list(zip(keys, values, strict=True))))}
    return several(*values).reading(**reads, empty_dict=None).with_probes(**by_key)


def _labelling(method):
    def label(world, **arguments):
        if "labels" in arguments:
            arguments = {"mark": arguments["labels"]}
        getattr(world.unlabelled, method)(**arguments)
        labels = vars(world).pop("unlabelled")._snapshot.labels
        return {name: label.decode().tolist() for name, label in labels.items()}

    return lambda world: partial(label, world)


_ROW_KEYS = [(number, position) for number in range(3) for position in range(3)]
add("trace.label", _labelling("label"), labels=_label_kind(list("abc"), range(3)))
add(
    "trace.label_tokens",
    _labelling("label_tokens"),
    labels=_label_kind(list("abcdefghi"), _ROW_KEYS),
)
add(
    "trace.label_spans",
    _labelling("label_spans"),
    {"name": "mark", "spans": [(0, 0, 2)]},
    name=TEXT,
    text=one("prompt"),
    spans=(
        several((0, 0, 2), (1, 0, 1)).with_probes(long_list=None),
        several((0, 2)).with_probes(long_list=None).inside(lambda spans: {1: spans}),
        several(1, 0, 2).inside(lambda span: [span]),
    ),
)
add(
    "lensvllm.open_trace",
    lambda world: lensvllm.open_trace,
    store=Built(lambda world: listed(world.trace.path)),
)
add(
    "lensvllm.compare",
    lambda world: lensvllm.compare,
    {"a": TRACE, "b": TRACE, "sites": "resid_post"},
    a=A_TRACE,
    b=A_TRACE,
    pairs=(several((0, 0), (1, 1)), several(1, 1).inside(lambda pair: [pair])),
)
add("compare().plot", attrgetter("comparison.plot"), pair=INDEX)
add(
    "lensvllm.estimate_cost",
    lambda world: lensvllm.estimate_cost,
    {"model": CONFIG, "input_len": 4, "output_len": 2},
    **dict.fromkeys(("batch", "input_len", "output_len", "tensor_parallel"), INDEX),
    **dict.fromkeys(("dtype", "kv_cache_dtype"), one("float16")),
    model=one(CONFIG).with_probes(**NO_HUB_NAMES),
    quantization=one("int4"),
)

_WEIGHTS, _WIDE_SAE = (
    plain_weights(4, 6),
    lensvllm.SAE(plain_weights(128), layer=1, k=4, subtract_b_dec=True),
)
_SAE = lensvllm.SAE(_WEIGHTS, layer=1, subtract_b_dec=True)
add(
    "lensvllm.SAE",
    lambda world: lambda **given: world.trace.encode({"f": lensvllm.SAE(**given)}),
    {"weights": _WEIGHTS, "site": "resid_post", "layer": 1, "subtract_b_dec": False},
    weights=(
        one(_WEIGHTS).with_probes(dict=lambda values: {"W_enc": [1.0]}),
        DIRECTION.inside(lambda bias: _WEIGHTS | {"b_dec": bias}),
    ),
    **dict.fromkeys(("layer", "max_active", "k"), INDEX),
    output_site=one("resid_post"),
    subtract_b_dec=FLAG,
)
add("lensvllm.SAE.direction", lambda world: _SAE.direction, feature=INDEX)
add_method(
    "trace.encode",
    {"features": {"f": _SAE}},
    features=(one({"f": _SAE}), one(_SAE).inside(lambda sae: {"f": sae})),
    sites=several("resid_post").reading(empty=()),
    context=FLAG,
)
_OF_FEATURES = {"feature": INDEX, "features": INDICES, "distinct": one("request")}
_OF_FEATURES |= {"order": one("share"), "confidence": one(0.5), "resamples": one(21)}
for _name, _given in {
    **{name: {} for name in ("dense", "density", "mean", "dead", "experts")},
    **{name: {"feature": 1} for name in ("examples", "top_tokens")},
    "expert_pairs": {"min_count": 1},
    "contrast": {"by": "domain", "resamples": 20},
}.items():
    add(
        f"lensvllm.Features.{_name}",
        lambda world, name=_name: getattr(world.encoded.features["res"], name),
        _given,
        **_OF_FEATURES | _RECORDED | ({"by": listed("domain")} if _name == "contrast" else {}),
        below=number(0.5),
    )
add(
    "lensvllm.fit_figure",
    lambda world: lensvllm.fit_figure,
    {"figure": Built(lambda world: world.trace.plot.load()), "width": 300},
    figure=lazily(lambda world: world.trace.plot.load()),
    width=one(400),
)

_IDS = INDICES.reading(empty=())
for _name in ("decode", "pieces", "texts", "is_special"):
    add_method(f"trace.vocabulary.{_name}", ids=_IDS.with_probes(long_list=None))
_LOGITS = DIRECTION.with_probes(long_list=None)
for _name in ("choose", "ranking", "scores", "weights"):
    add(
        f"trace.rules[layer].{_name}",
        lambda world, name=_name: getattr(world.trace.rules[0], name),
        {"logits": DIRECTION.example} | ({"ids": [1, 2]} if _name == "weights" else {}),
        logits=DIRECTION,
        ids=listed(1, 2).reading(series=[1, 2]).with_probes(long_list=None),
    )
add(
    "trace.rules[layer].is_masked",
    lambda world: world.trace.rules[0].is_masked,
    # It takes each number by itself, so any shape has a meaning.
    logits=_LOGITS.reading(true=0.0, float=0.0, nan=0.0, empty=()),
)

# These give a value for each row, or each group's mean. With no names, all rows are one group.
_MEANS = {"by": listed("domain").reading(empty=())}
for _name in ("layer_similarity", "outlier_channels"):
    add_method(f"trace.activations.{_name}", **_RECORDED)
add_method("trace.activations.norms", **_RECORDED, **_MEANS)
add_method("trace.activations.project", {"direction": DIRECTION.example}, **_RECORDED, **_MEANS)
add_method("trace.activations.pca", {"layer": 1}, layer=several(1), components=INDEX)

for _name in ("agreement", "balance_loss", "counts", "dead", "max_violation"):
    add_method(f"trace.experts.{_name}")
for _name in ("entropy", "margin"):
    add_method(f"trace.experts.{_name}", **_MEANS)
for _name in ("token_dependence", "overloaded", "repetition", "scores", "utilization"):
    add_method(f"trace.experts.{_name}")
for _name in ("experts.balancedness", "experts.rank_load", "plot.load"):
    add_method(f"trace.{_name}", {"ranks": 2})
for _name in ("coactivation", "transitions"):
    add_method(f"trace.experts.{_name}", **_RECORDED)
    add_method(f"trace.plot.{_name}", {"layer": 0}, layer=INDEX)
_CELL = {"layer": 1, "expert": 1}
add_method("trace.experts.examples", _CELL, layer=INDEX, distinct=one("request"))
add_method("trace.experts.top_tokens", _CELL, layer=INDEX, order=one("share"))
add_method(
    "trace.experts.specialization",
    {"by": "domain", "resamples": 20},
    by=listed("domain"),
    confidence=one(0.5),
    resamples=one(21),
)
add_method(
    "trace.experts.vocabulary_specialization",
    {"min_count": 1},
    token_ids=INDICES,
    **_RECORDED,
)

for _name in ("layer_similarity", "norms", "outlier_channels", "token_norms"):
    add_method(f"trace.plot.{_name}")
for _name in ("projection", "token_projection"):
    add_method(f"trace.plot.{_name}", {"direction": DIRECTION.example})
add_method("trace.plot.attention", layer=INDEX)
add_method("trace.plot.head_scores", score=one("first_token"))
add_method("trace.plot.token_dependence")
add_method(
    "trace.plot.expert_utilization", beside={"difference": {"by": "domain"}}, difference=FLAG
)
add_method("trace.plot.logit_lens", color=one("rank"))
add_method("trace.plot.pca", layer=INDEX)
add_method("trace.plot.routing_map", color=one("weight"))
add_method("trace.plot.token_path", position=INDEX)
add("trace.image", attrgetter("pictured.image"), image=one(0))
add(
    "trace.plot.image",
    attrgetter("pictured.plot.image"),
    {"values": Built(attrgetter("pictured.dataset.position"))},
    values=lazily(attrgetter("pictured.dataset.position")),
    image=one(0),
    tiles=one("whole"),
)


def _show(world, **changes):
    world.explorer.show(**changes)
    return vars(world).pop("explorer")


_FOCUS = {
    **dict.fromkeys(("channel", "column", "head", "layer", "page"), INDEX),
    "feature": INDEX,
    "by": one("domain"),
    "filters": (
        one({"domain": "code"}).reading(empty_dict={}),
        one("code").inside(lambda value: {"domain": value}),
    ),
    "search": TEXT,
    "token": listed(1, 2),
    "view": one("resid_post"),
}
add(
    "trace.explore",
    attrgetter("encoded.explore"),
    {"panels": "text"},
    panels=several("text").reading(empty=None),
    color=one("position").with_probes(series=None),
    **_FOCUS,
)
CALLS["trace.explore"].kinds["beside"] = A_TRACE
add("trace.explore().show", lambda world: partial(_show, world), **_FOCUS)
add("trace.widgets.text", attrgetter("encoded.widgets.text"), **_FOCUS)


def _served(world):
    """As a block on a server leaves it."""
    trace = lensvllm.open_trace(world.trace.path)
    layout = replace(trace._snapshot.layout, sites=(SCORES.name,), custom=(SCORES,))
    trace._base_url = partial(Offer({"a": True, "b": True}, layout).url, "http://127.0.0.1")
    return trace.base_url_with


SCORES = SITES["resid_post"].projected()
add(
    "trace.base_url_with",
    _served,
    interventions=(
        several("a", "b").reading(empty=[], empty_dict=[]),
        number(2.0).inside(lambda factor: {"a": factor}),
    ),
    labels=one({"mark": "a"}).with_probes(dict=None).reading(empty_dict=None),
    scores=FLAG,
)

# With an engine.


def _answer(llm):
    """The next token's likeliest candidates, which any change to the model moves."""
    outputs = generate(llm, PROMPTS, 1, logprobs=3)
    return [{i: p.logprob for i, p in one.outputs[0].logprobs[0].items()} for one in outputs]


def _in_block(block):
    def run(llm, **arguments):
        with block(llm, **arguments) as result:
            generate(llm, PROMPTS[:1], 1)
        return result

    return lambda world: run


def _intervene(llm, interventions=(), api_key=None):
    with lensvllm.intervene(llm, interventions, api_key=api_key):
        return _answer(llm)


def _save_in_a_hook(world, results):
    import torch

    rows = lensvllm.Rows(torch.zeros(2, 4), "resid_post", 0, *torch.zeros(3, 2))
    rows.save(result=results)
    return rows._saved


def add_intervention(kind, given, beside=(), **kinds):
    def function(world):
        return lambda **arguments: _intervene(world.llm, kind(**arguments))

    kinds = {"positions": _POSITIONS} | kinds
    add(f"lensvllm.{kind.__name__}", function, given, beside, True, **kinds)


def _by_layer(inner, **reads):
    """A dict by layer, and what it holds."""
    whole = one({1: inner.example}).with_probes(dict=None).reading(**reads)
    return whole, inner.inside(lambda value: {1: value})


_POSITIONS = several(1, 0).reading(dict={1: [1], 0: [1]})
_RECORDING = {
    "order": one("finished"),
    "features": one({"f": _WIDE_SAE}),
    "pool": one("mean"),
    "project": DIRECTIONS,
    "logit_tokens": Built(
        lambda w: (
            several(40, 41)
            .reading(digits=w.llm.get_tokenizer().encode("1")[-1:])
            .with_probes(text=lambda values: "no such token")
        )
    ),
}


def _planned_taps(**arguments):
    """Compiling takes seconds, and no argument has a part in it."""
    skipped = dict.fromkeys(("TapProof", "_step"), mock.DEFAULT)
    with mock.patch.multiple(import_module("lensvllm.compiled_taps.compile_taps"), **skipped):
        return lensvllm.compile_taps(**arguments).sites


_SMALL = {"sites": "resid_post", "layers": 1, "progress": False}
_BESIDE = {
    "candidates": {"sites": "logprobs"},
    **{name: {"sites": "expert_ids"} for name in ("moe_layer", "moe_layers")},
}
add(
    "lensvllm.capture",
    _in_block(lensvllm.capture),
    {"llm": LLM} | _SMALL,
    _BESIDE,
    True,
    **_RECORDING,
)
add(
    "lensvllm.compile_taps",
    lambda world: _planned_taps,
    {"llm": LLM} | _SMALL,
    _BESIDE,
    True,
)
add_experiment(
    "collect",
    {"prompts": PROMPTS, "store": None} | _SMALL,
    _BESIDE | {"column": {"prompts": pd.DataFrame({"a": PROMPTS, "b": PROMPTS[::-1]})}},
    **_RECORDING,
    column=several("a", "b"),
    # A corpus may be of any length, and is read only as the engine has room.
    prompts=PROMPT_LIST.with_probes(endless=None, long_list=None),
    params=Built(lambda world: several(greedy(1), greedy(2))),
    # This engine takes none. tests/corpus has what it can be.
    lora_request=one(None).with_probes(generator=None, series=None),
    labels=(
        one({"mark": ["a", "b"]}).with_probes(dict=None).reading(empty_dict=None),
        _label_kind(["a", "b"], range(2))
        .refusing("dict", "empty_dict", "generator")
        .inside(lambda values: {"mark": values}),
    ),
)
add(
    "lensvllm.replay",
    lambda world: lensvllm.replay,
    {"model": LLM, "trace": CAPTURED} | _SMALL,
    _BESIDE,
    True,
    model=Built(lambda world: one(world.llm).with_probes(**NO_HUB_NAMES)),
    trace=A_CAPTURE,
    images=several(Image.new("RGB", (2, 2))).reading(empty=None),
    logit_tokens=_RECORDING["logit_tokens"],
)
add("lensvllm.intervene", lambda world: _intervene, {"llm": LLM}, (), True)
add(
    "lensvllm.activation_ranges",
    _in_block(lensvllm.activation_ranges),
    {"llm": LLM, "layers": 1, "experts": False},
    needs_engine=True,
    experts=FLAG,
)
add(
    "lensvllm.describe",
    lambda world: lambda **given: repr(lensvllm.describe(**given)),
    {"llm": LLM},
    needs_engine=True,
)
add_experiment("unembed", {"vectors": WIDE.example}, vectors=WIDE)
add_experiment(
    "check",
    {"prompts": PROMPTS[:1], "max_tokens": 1, "reference": Built(attrgetter("model"))},
    prompts=PROMPT_LIST.reading(text=["no"], digits=["1"]),
    reference=Built(lambda world: one(world.model).with_probes(**NO_HUB_NAMES)),
)
add_experiment(
    "patching_sweep",
    {"clean": [40, 41, 42], "corrupted": [40, 50, 42], "answers": (60, 61), "layers": 1}
    | {"positions": 1, "progress": False},
    {"metric": {"answers": ...}},
    clean=several(40, 41, 42),
    corrupted=several(40, 50, 42),
    answers=several(60, 61),
    metric=one(np.max),
    positions=several(1),
    over=several("position"),
)
# One prompt may be a text, and so may one completion.
_ONE_OR_MORE = PROMPT_LIST.reading(text=["no"], digits=["1"])
add_experiment(
    "attribute",
    {"prompts": [40, 41], "answers": (60, 61), "units": []},
    prompts=_ONE_OR_MORE,
    answers=several(60, 61),
    units=several("heads").reading(empty=[]),
    uncapped=FLAG,
    interventions=several(lensvllm.Ablate(1, "mlp_out")).reading(empty=(), empty_dict=()),
)
add_experiment(
    "score", {"prompts": [40], "completions": [41]}, prompts=_ONE_OR_MORE, completions=_ONE_OR_MORE
)
add_experiment(
    "steering_sweep",
    {"prompts": [40], "vector": WIDE.example, "layers": 1, "scales": 2}
    | {"params": Built(lambda world: greedy(1))},
    prompts=_ONE_OR_MORE,
    vector=WIDE,
    scales=several(2.0, 3.0).reading(float=1, floats=1),
    positions=several(0),
    params=lazily(lambda world: greedy(1)),
)
add("lensvllm.Attribution.plot", attrgetter("parts.plot"), needs_engine=True, units=one("heads"))
add("lensvllm.Attribution.top", attrgetter("parts.top"), needs_engine=True)
add("lensvllm.Scores.plot", attrgetter("scores.plot"), needs_engine=True, prompt=INDEX)
add("lensvllm.SteeringResult.plot", attrgetter("steered.plot"), needs_engine=True)
add_experiment(
    "knock_out",
    {"experts": {"a": {1: [1]}}, "held_out": {"a": PROMPTS[:1]}, "controls": 1, "progress": False},
    {name: {"experts": CAPTURED, "held_out": {"code": ["A b c"]}} for name in ("by", "per_layer")},
    experts=(
        one({"a": {1: [1]}}).with_probes(dict=None),
        *(
            kind.inside(lambda value, put=kind.put: {"a": put(value)})
            for kind in _by_layer(INDICES)
        ),
    ),
    held_out=(
        one({"a": PROMPTS}).with_probes(dict=None),
        PROMPT_LIST.with_probes(text=None, digits=None).inside(lambda prompts: {"a": prompts}),
    ),
    by=one("domain"),
    per_layer=INDEX,
    controls=INDEX,
    positions=several(1),
)
add_experiment(
    "batch_sensitivity",
    {
        "prompt": [40, 41],
        "batch_sizes": (1, 2),
        "max_tokens": 1,
        "sites": "resid_post",
        "layers": 1,
    },
    prompt=PROMPT,
    batch_sizes=INDICES,
    params=lazily(lambda world: greedy(1)),
    # Only as many are read as fill the largest batch.
    others=PROMPT_LIST.reading(endless=PROMPTS, long_list=PROMPTS),
)
for _name, _result in (
    ("patching_sweep", "sweep"),
    ("knock_out", "knock_out"),
    ("batch_sensitivity", "sensitivity"),
):
    add(f"{_name}().plot", attrgetter(f"{_result}.plot"), needs_engine=True, batch_size=INDEX)

_PROJECTION = "layers.1.self_attn.q_proj"
for _name in ("absmax", "count", "max", "mean", "min", "variance"):
    add(
        f"open_ranges().{_name}",
        attrgetter(f"ranges.{_name}"),
        needs_engine=True,
        name=one(_PROJECTION),
    )
add(
    "open_ranges().plot.outlier_channels",
    attrgetter("ranges.plot.outlier_channels"),
    needs_engine=True,
    name=one("q_proj"),
)
add("open_ranges().save", attrgetter("ranges.save"), {"store": "copy"}, needs_engine=True)
add(
    "lensvllm.open_ranges",
    lambda world: lensvllm.open_ranges,
    needs_engine=True,
    store=lazily(lambda world: (world.ranges, world.folder / "ranges.zarr")[1]),
)

add(
    "lensvllm.reference.load_model",
    lambda world: lensvllm.reference.load_model,
    {"name_or_path": Built(lambda world: MIXTRAL_HERE.path)},
    needs_engine=True,
    name_or_path=Built(lambda world: one(MIXTRAL_HERE.path).with_probes(**NO_HUB_NAMES)),
    # A folder has no revisions, so any name of one does.
    revision=TEXT.with_probes(empty_text=None, long_text=None, digits=None),
    dtype=one("bfloat16"),
    trust_remote_code=FLAG,
)
add(
    "lensvllm.reference.reference_sites",
    lambda world: lensvllm.reference.reference_sites,
    {"model": Built(attrgetter("model")), "token_ids": [40, 41]},
    needs_engine=True,
    model=lazily(attrgetter("model")),
    token_ids=PROMPT.with_probes(long_text=lambda values: "x" * 400_000),
    sites=several("q").reading(empty=()),
    logit_tokens=Built(lambda world: built(_RECORDING["logit_tokens"], world).reading(empty=())),
)

_Z = {"head": {"site": "z"}, "layer": {"site": None}, "layers": {"site": None}}
_HEADS_BY_LAYER = (
    INDICES.reading(dict={1: [1], 2: [1]}),
    several(1, 0).reading(empty=()).inside(lambda heads: {1: heads}),
)
_SOURCE_POSITIONS = several(1, 0).with_probes(dict=lambda values: {0: values}).reading(dict=[1, 0])
# An intervention keeps a generator as a list, so that it can be used again.
_KEPT = WIDE.reading(generator=WIDE.example)
_UNITS = {"head": several(1, 0).reading(empty=()), "neuron": INDICES.reading(empty=())}
_UNITS |= {"layer": _HEADS_BY_LAYER, "layers": _HEADS_BY_LAYER}
add_intervention(lensvllm.Steer, {"layer": 1, "vector": WIDE.example}, vector=_KEPT)
_BOUNDS = several(2.0).reading(float=1, floats=1)
add_intervention(
    lensvllm.Clamp,
    {"layer": 1, "direction": WIDE.example, "value": 3.0},
    {name: {"value": ...} for name in ("min", "max")},
    direction=_KEPT,
    **dict.fromkeys(("value", "min", "max"), _BOUNDS),
)
add_intervention(
    lensvllm.Ablate,
    {"layer": 1, "site": "mlp_out"},
    _Z,
    **_UNITS,
    mean=_KEPT,
    direction=DIRECTIONS.reading(dict=WIDE.example, generator=WIDE.example),
)
add_intervention(
    lensvllm.Patch,
    {
        "source": CAPTURED,
        "layer": 1,
        "site": "resid_post",
        "source_requests": 0,
        "source_positions": 0,
    },
    _Z | {"source_positions": {"positions": [0, 1]}},
    **_UNITS,
    source=A_CAPTURE,
    source_positions=_SOURCE_POSITIONS,
)
add_intervention(
    lensvllm.ForceRouting,
    {"source": CAPTURED, "source_requests": 0, "source_positions": 0},
    {
        "source_positions": {"positions": [0, 1]},
        "source": dict.fromkeys(("source_requests", "source_positions"), ...),
    },
    source=_by_layer(INDICES, empty_dict={}),
    source_positions=_SOURCE_POSITIONS,
    weights=FLAG,
)
add_intervention(
    lensvllm.Hook,
    {"fn": lambda rows: rows.values / 2, "layers": 1},
    fn=one(lambda rows: -rows.values),
)
_FEATURE = {"sae": one(_WIDE_SAE), "feature": INDICES}
add_intervention(lensvllm.AblateFeature, {"sae": _WIDE_SAE, "feature": range(192)}, **_FEATURE)
for _kind, _name in ((lensvllm.SteerFeature, "scale"), (lensvllm.ClampFeature, "value")):
    add_intervention(
        _kind, {"sae": _WIDE_SAE, "feature": 1, _name: 9}, **_FEATURE, **{_name: _BOUNDS}
    )
_EXPERTS = _by_layer(INDICES.reading(empty=()), empty_dict={})
add_intervention(lensvllm.MaskExperts, {"experts": {1: [1, 2]}}, experts=_EXPERTS)
add_intervention(lensvllm.ScaleExperts, {"experts": {1: [1, 2]}, "scale": 3.0}, experts=_EXPERTS)
add_intervention(lensvllm.BiasRouter, {"experts": {1: [1, 2]}, "bias": 3.0}, experts=_EXPERTS)
add(
    "Hook(fn).rows.save",
    lambda world: partial(_save_in_a_hook, world),
    needs_engine=True,
    results=several(0.5, 2.0).reading(
        floats=np.ones(2), bools=np.ones(2, bool), complex=[1 + 1j, 1 + 1j]
    ),
)

# The same function under another name.
SAME_AS = {
    "intervene().base_url_with": "trace.base_url_with",
    "lensvllm.Intervened.base_url_with": "trace.base_url_with",
    "lensvllm.BatchSensitivity.plot": "batch_sensitivity().plot",
    "lensvllm.Comparison.plot": "compare().plot",
    "lensvllm.Explorer.show": "trace.explore().show",
    "lensvllm.KnockOutResult.plot": "knock_out().plot",
    "lensvllm.PatchingResult.plot": "patching_sweep().plot",
    "lensvllm.RunCost.plot": "trace.cost().plot",
    **{
        f"{owner}.{name}": f"open_ranges().{name}"
        for owner in ("lensvllm.Ranges", "activation_ranges()")
        for name in ("absmax", "count", "max", "mean", "min", "save", "variance")
    },
    **{f"trace.widgets.{name}": "trace.widgets.text" for name in PANELS if name != "text"},
}
# The constructors of results are private, and Intervention is only the base of the others.
NOT_CALLED = {
    f"lensvllm.{name}"
    for name in (
        *("BatchSensitivity", "CheckResult", "Comparison", "CostEstimate", "Description"),
        *("Explorer", "Intervened", "Intervention", "KnockOutResult", "PatchingResult"),
        "Features",
        *("CompiledTaps", "Ranges", "RunCost", "Attribution", "Probes", "Scores", "SteeringResult"),
    )
}
