"""The calls that write a release's stores, and a digest of what is read from them.

Only the public API is used, so that later releases can run this. Tests append with the same
calls, so a released entry must keep its arguments.
"""

import contextlib
import hashlib
import json

import numpy as np

import lensvllm

MODEL = "tiny-mixtral"
"""The relative path under which the stores' engine loaded the checkpoint "mixtral"."""

PROMPTS = ["The capital of France is", "Hello wörld!", "def add(first, second):"]
CORPUS = [f"Prompt {number}" for number in range(20)]
_DIRECTIONS = np.arange(2 * 128, dtype=np.float32).reshape(2, 128) % 7 - 3
_SIGNS = np.concatenate([np.eye(128), -np.eye(128)])
_SAE = {"W_enc": _SIGNS.T, "b_enc": np.zeros(256), "W_dec": _SIGNS, "b_dec": np.zeros(128)}
_SHARED = {"layers": [1, 2], "progress": False}

CAPTURES = {
    "plain": {},
    "labelled": {},
    "pooled": {"sites": "resid_post", "pool": "mean"},
    "projected": {"sites": "resid_post", "project": {"up": _DIRECTIONS[0], "on": _DIRECTIONS[1]}},
    "interventions": {
        "interventions": [
            lensvllm.Steer(1, _DIRECTIONS[0], scale=0.5, positions="generated"),
            lensvllm.MaskExperts({2: [0, 3]}),
        ]
    },
    "lens": {"sites": ["resid_post", "lens", "logprobs"], "candidates": 3, "logit_tokens": [7, 9]},
    "features": {"sites": ["mlp_in", "z"], "features": {"res": lensvllm.SAE(_SAE, layer=1)}},
}


def _params():
    from vllm import SamplingParams

    return SamplingParams(max_tokens=3, temperature=0, ignore_eos=True)


def capture(llm, name, store, mode="w-"):
    with lensvllm.capture(llm, store, mode=mode, **_SHARED, **CAPTURES[name]) as trace:
        llm.generate(PROMPTS[:2], _params(), use_tqdm=False)
        llm.chat([{"role": "user", "content": PROMPTS[2]}], _params(), use_tqdm=False)
    return trace


def collect(llm, store, prompts=CORPUS):
    labels = {"parity": ["even", "odd"] * (len(CORPUS) // 2)}
    return lensvllm.collect(llm, prompts, store, params=_params(), labels=labels, **_SHARED)


def write_all(llm, folder):
    """Write each store as ``folder/<name>``."""

    def cut_short():
        yield from CORPUS[:15]
        raise KeyboardInterrupt

    for name in CAPTURES:
        capture(llm, name, folder / name)
    trace = lensvllm.open_trace(folder / "labelled")
    trace.label(domain=["prose", None, "code"], score=[0.5, 1.5, 2.5])
    trace.label_tokens(early=trace.dataset.position.values < 2)
    trace.label_spans("entity", [(0, 15, 21, "country")])
    with contextlib.suppress(KeyboardInterrupt):
        collect(llm, folder / "interrupted", cut_short())
    with lensvllm.activation_ranges(llm, layers=1) as ranges:
        llm.generate(PROMPTS, _params(), use_tqdm=False)
    ranges.save(folder / "ranges")


def trace_digests(trace):
    """The type, shape and a hash of everything that a trace gives, by name."""
    requests, steps = trace.requests.reset_index(), trace.steps.reset_index()
    read = {f"dataset.{name}": values for name, values in trace.dataset.variables.items()}
    read |= {f"requests.{name}": requests[name] for name in requests}
    read |= {f"steps.{name}": steps[name] for name in steps}
    read |= {f"token_ids({number})": trace.token_ids(number) for number in requests.request}
    read |= {f"rules[{layer}]": str(rule) for layer, rule in trace.rules.items()}
    read["vocabulary"] = trace.vocabulary.texts(range(len(trace.vocabulary)))
    read["complete"] = trace.complete
    return {name: _digest(values) for name, values in read.items()}


def ranges_digests(ranges):
    statistics = ("absmax", "min", "max", "mean", "variance", "count")
    read = {f"{s}({name})": getattr(ranges, s)(name) for name in ranges.names for s in statistics}
    return {name: _digest(values) for name, values in read.items()}


def _digest(values):
    values = np.asarray(values)
    if values.dtype.kind in "OUT":
        # Versions of pandas differ in whether missing text is None or NaN.
        dtype, plain = "object", [None if v != v else v for v in values.ravel().tolist()]
    else:
        dtype, plain = values.dtype.name, values.ravel().tolist()
    return f"{dtype} {values.shape} {hashlib.sha256(json.dumps(plain).encode()).hexdigest()[:16]}"
