"""Holding a trace against Transformers and against vLLM's own outputs."""

from functools import cache

import numpy as np

from lensvllm.plan.attention import AttentionRule
from lensvllm.plan.sites import OWN_LAYER_DIMS, READ_OUT
from lensvllm.reference import load_model, reference_sites

TOLERANCE = 1e-4
PROMPTS = ["The cat sat on the mat.", "Hi", "def add(a, b):\n    return a + b"]


@cache
def reference(path):
    import torch

    model = load_model(path)
    if model.config.model_type == "bloom":
        # vLLM runs BLOOM with the exact GELU, and Transformers with an approximation of it.
        for layer in model.transformer.h:
            layer.mlp.gelu_impl = torch.nn.GELU()
    return model


def greedy(max_tokens, **options):
    from vllm import SamplingParams

    return SamplingParams(
        **{"temperature": 0, "ignore_eos": True, **options}, max_tokens=max_tokens
    )


def generate(llm, prompts=PROMPTS, max_tokens=4, **options):
    return llm.generate(prompts, greedy(max_tokens, **options), use_tqdm=False)


def token_prompt(length, seed=0):
    """Ordinary tokens of any tiny checkpoint."""
    return {"prompt_token_ids": np.random.default_rng(seed).integers(20, 250, length).tolist()}


def sequences(outputs):
    """(prompt ids, output ids) for each request, in the order that a trace must have."""
    return [
        (list(output.prompt_token_ids), list(getattr(sample, "token_ids", [])))
        for output in outputs
        for sample in (output.outputs if isinstance(output.outputs, list) else [None])
    ]


def relative_error(values, truth):
    return np.linalg.norm(values - truth, axis=-1) / np.linalg.norm(truth, axis=-1)


def assert_rows(trace, outputs):
    """Every request has each of its rows once, with vLLM's own token ids."""
    expected = sequences(outputs)
    assert list(trace.requests.index) == list(range(len(expected)))
    for rows, (prompt, output) in zip(trace, expected, strict=True):
        ids, count = prompt + output, len(prompt) + max(len(output) - 1, 0)
        assert rows.position.values.tolist() == list(range(count))
        assert rows.token_id.values.tolist() == ids[:count]
        assert rows.next_token_id.values.tolist() == [*ids[1:], -1][:count]
        assert rows.generated.values.tolist() == [p >= len(prompt) for p in range(count)]


def assert_values(trace, path):
    """Every stored value matches Transformers in float32."""
    assert len(trace)
    for number, rows in zip(trace.requests.index, trace, strict=True):
        assert_request_values(rows.compute(), trace.token_ids(number), path)


def assert_request_values(rows, ids, path):
    if not len(at := rows.position.values):
        return
    truth = reference_sites(
        reference(path),
        ids.tolist(),
        sites=list(rows.data_vars),
        candidates=rows.sizes.get("candidate", 1),
        logit_tokens=rows.logit_token.values if "logit_token" in rows.dims else None,
    )
    for site in rows.data_vars:
        expected, values = truth[site][at], rows[site].values
        for dim in {"layer", *OWN_LAYER_DIMS} & set(rows[site].dims):
            expected = expected[:, rows[dim].values]
        if "moe_layer" in rows[site].dims:
            expected = expected[:, np.searchsorted(truth["moe_layer"], rows.moe_layer.values)]
        assert values.shape == expected.shape, site
        if site == "expert_ids":
            np.testing.assert_array_equal(np.sort(values, -1), np.sort(expected, -1))
        elif site in READ_OUT:
            assert_read_out(site, values, expected)
        else:
            assert relative_error(values, expected).max() < TOLERANCE, site
    if "expert_ids" in rows and "expert_weights" in rows:
        # Sorted by id, each weight must still be its own expert's.
        layers = np.searchsorted(truth["moe_layer"], rows.moe_layer.values)
        theirs = (truth[site][at][:, layers] for site in ("expert_ids", "expert_weights"))
        ours = rows.expert_ids.values, rows.expert_weights.values
        by_id = [np.take_along_axis(w, np.argsort(i, -1), -1) for i, w in (ours, theirs)]
        assert relative_error(*by_id).max() < TOLERANCE


def assert_read_out(site, values, expected):
    if values.dtype.kind == "f":
        np.testing.assert_allclose(values, expected, rtol=TOLERANCE, atol=TOLERANCE, err_msg=site)
    else:
        # Rounding may swap two tokens that all but tie.
        assert (values != expected).sum() <= 2 + values.size // 200, site
        assert site != "lens_rank" or np.abs(values - expected).max() <= 1


def assert_matches(trace, outputs, path):
    assert_rows(trace, outputs)
    assert_values(trace, path)


def assert_likeliest(model, ids, start):
    """From ``start``, each token is Transformers' first choice, but for bfloat16's rounding."""
    import torch

    ids = torch.tensor(ids).long()
    with torch.no_grad():
        logits = model(input_ids=ids[None]).logits[0, start - 1 : -1]
    behind = logits.amax(1) - logits.gather(1, ids[start:, None])[:, 0]
    assert behind.max() < 0.5, behind


def assert_adds_up(rows, tolerance=TOLERANCE):
    added = (one.rename({one.dims[1]: "layer"}) for one in (rows.attn_out, rows.mlp_out))
    added = sum(one.reindex(layer=rows.layer, fill_value=0) for one in added)
    stream = rows.embed + added.cumsum("layer")
    stream = stream.transpose(*rows.resid_post.dims)
    assert relative_error(stream.values, rows.resid_post.values).max() < tolerance


def assert_patterns(trace, path):
    """Each layer's rule, on the first request's q and k, gives Transformers' eager attention."""
    import torch

    rows, rules = trace[0].compute(), trace.dataset.attrs["attention"]
    ids = torch.tensor(rows.token_id.values)[None].long()
    with torch.no_grad():
        truth = reference(path)(input_ids=ids, output_attentions=True).attentions
    assert list(rules) == [str(layer) for layer in rows.layer.values]
    for layer, plain in rules.items():
        rule, one = AttentionRule(**plain), rows.sel(layer=int(layer))
        assert rule.problem is None
        pattern = rule.pattern(one.q.values, one.k.values, rows.position.values)
        np.testing.assert_allclose(pattern, truth[int(layer)][0], atol=TOLERANCE)
