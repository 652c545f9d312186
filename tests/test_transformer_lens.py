"""What ``docs/coming-from.md`` says of TransformerLens, held against the library itself."""

import numpy as np
import pytest
import torch

from lensvllm import Ablate, Steer, capture
from tests.support.engines import Engine
from tests.support.fleet import LLAMA
from tests.support.treated import vector
from tests.support.truth import TOLERANCE, generate, token_prompt

GPT2, PROMPT = Engine("gpt2"), token_prompt(9)
IDS = torch.tensor([PROMPT["prompt_token_ids"]])
SAME = ("resid_post", "resid_mid", "attn_out", "mlp_out", "z", "v")


def bridge(path):
    from transformer_lens import TransformerBridge

    return TransformerBridge.boot_transformers(str(path), device="cpu", dtype=torch.float32)


def recorded(llm, **options):
    with capture(llm, tokens="prompt", **options) as trace:
        generate(llm, PROMPT, 1)
    return trace


def assert_same(ours, theirs):
    theirs = theirs.detach().numpy().reshape(ours.shape)
    np.testing.assert_allclose(ours, theirs, atol=TOLERANCE * abs(theirs).max())


@pytest.mark.engine(LLAMA)
def test_each_name_of_the_table_is_the_same_tensor(llm, engine):
    cache = bridge(engine.path).run_with_cache(IDS)[1]
    trace = recorded(llm, sites=[*SAME, "embed", "q", "k", "mlp_hidden"])
    names = {name: name for name in SAME} | {"q": "rot_q", "k": "rot_k", "mlp_hidden": "post"}
    for ours, theirs in names.items():
        assert_same(trace.dataset[ours].sel(layer=2), cache[theirs, 2])
    assert_same(trace.dataset.resid_post.sel(layer=1), cache["resid_pre", 2])
    assert_same(trace.dataset.embed, cache["resid_pre", 0])
    assert_same(trace.attention(0, layer=2), cache["pattern", 2])


@pytest.mark.engine(LLAMA)
def test_steering_and_ablating_a_head_do_what_its_hooks_do(llm, engine):
    model, added = bridge(engine.path), vector(128)
    hooks = [
        ("blocks.1.hook_resid_post", lambda stream, hook: stream + added),
        ("blocks.2.attn.hook_z", lambda z, hook: z.index_fill(2, torch.tensor([1]), 0)),
    ]
    with model.hooks(fwd_hooks=hooks):
        cache = model.run_with_cache(IDS)[1]
    trace = recorded(llm, layers=3, interventions=[Steer(1, added), Ablate(2, head=1)])
    assert_same(trace.dataset.resid_post, cache["resid_post", 3])


@pytest.mark.engine(GPT2)
def test_processed_weights_centre_the_stream_and_keep_patterns_and_the_lens(llm, engine):
    (model := bridge(engine.path)).enable_compatibility_mode()
    cache, tokens = model.run_with_cache(IDS)[1], [30, 40]
    trace = recorded(llm, sites=["resid_post", "q", "k", "lens"], logit_tokens=tokens)
    stream = trace.dataset.resid_post.sel(layer=2)
    assert abs(stream.mean("hidden")).max() > 10 * TOLERANCE * abs(stream).max()
    assert_same(stream - stream.mean("hidden"), cache["resid_post", 2])
    assert_same(trace.attention(0, layer=2), cache["pattern", 2])
    logits = cache.accumulated_resid(apply_ln=True)[1:, 0] @ model.W_U + model.b_U
    ours = trace.dataset.lens_logits.transpose("layer", "token", ...).values
    assert_same(ours[..., 0] - ours[..., 1], logits[..., tokens[0]] - logits[..., tokens[1]])
