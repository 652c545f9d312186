"""Running many interventions in one batch, each on its own request, against ``by_hand``."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from lensvllm import capture, intervene
from lensvllm.plan.routing import MASKED
from tests.support.by_hand import Change, by_hand, logprob_gap
from tests.support.inspector import on_workers
from tests.support.truth import TOLERANCE, generate, relative_error, token_prompt

LOGPROB_TOLERANCE = 2e-4
LENGTH, NEW = 6, 3
PROMPT, DONOR = token_prompt(LENGTH, 1), token_prompt(LENGTH, 2)
REPORTED = {"logprobs": 2, "prompt_logprobs": 2}


def vector(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def adding(site, layer, added, positions=None):
    return Change(site, layer, lambda values: values + added.flatten(), positions)


def setting(site, layer, new, positions=None, columns=slice(None)):
    def put(values):
        values = values.clone()
        values[:, columns] = new[..., columns] if torch.is_tensor(new) else new
        return values

    return Change(site, layer, put, positions)


def fed(output, sample=0):
    """The tokens that passed through the model."""
    return [*output.prompt_token_ids, *output.outputs[sample].token_ids[:-1]]


def assert_logprobs(path, output, changes, name="", sample=0, modules=()):
    """They are those of the changes made by hand, which in turn are not the plain model's."""
    ids, reported = fed(output, sample), (output, output.outputs[sample])
    truth = by_hand(path, ids, changes, modules)
    assert logprob_gap(*reported, truth["logprobs"]) < LOGPROB_TOLERANCE, name
    if changes:
        assert logprob_gap(*reported, by_hand(path, ids)["logprobs"]) > 25 * LOGPROB_TOLERANCE, name
    return truth


def assert_cases(llm, path, cases, sites=None):
    """``cases`` gives, by name, interventions and the same changes by hand. A control is added.

    With ``sites`` the run is captured, and the trace must hold the values after the changes.
    """
    cases = {"control": ([], []), **cases}
    given = [
        replace(one, requests=number)
        for number, (some, _) in enumerate(cases.values())
        for one in (some if isinstance(some, list) else [some])
    ]
    block = capture(llm, sites=sites, interventions=given) if sites else intervene(llm, given)
    with block as trace:
        outputs = generate(llm, [PROMPT] * len(cases), NEW, **REPORTED)
    rows = trace.dataset.compute() if sites else None
    modules = [site for site in sites or () if "." in site]
    for number, (name, (_, changes)) in enumerate(cases.items()):
        changes = changes if isinstance(changes, list) else [changes]
        truth = assert_logprobs(path, outputs[number], changes, name, modules=modules)
        if sites:
            assert_recorded(rows.isel(token=rows.request.values == number), truth, name)
    return trace


def assert_recorded(rows, truth, name=""):
    at = rows.position.values
    for site, stored in rows.data_vars.items():
        dim = next((dim for dim in ("layer", "moe_layer") if dim in stored.dims), None)
        values = stored.values if dim else stored.values[:, None]
        for place, layer in enumerate(stored[dim].values.tolist() if dim else [None]):
            ours = values[:, place].reshape(len(at), -1)
            theirs = truth[site, layer].numpy()[at]
            if "slot" in stored.dims:
                ids = rows.expert_ids.values[:, place], truth["expert_ids", layer].numpy()[at]
                ours, theirs = (
                    np.take_along_axis(v, np.argsort(i), 1)
                    for v, i in zip((ours, theirs), ids, strict=True)
                )
            if site == "router_logits":
                assert ((ours < MASKED / 2) == np.isinf(theirs)).all(), (name, layer)
                ours, theirs = (np.where(np.isinf(theirs), 0, v) for v in (ours, theirs))
            empty = ~theirs.any(1)
            assert np.abs(ours[empty]).max(initial=0) < 1e-5, (name, site, layer)
            error = relative_error(ours[~empty], theirs[~empty]).max(initial=0)
            assert error < TOLERANCE, (name, site, layer)


@contextmanager
def hooks_allowed(llm, engine):
    """With vLLM's switch turned on in running workers, since a start with it costs far more."""
    if not engine.multiprocess:
        yield
        return
    on_workers(llm, "patch", "vllm.envs.VLLM_ALLOW_INSECURE_SERIALIZATION", True)
    try:
        yield
    finally:
        on_workers(llm, "unpatch")
