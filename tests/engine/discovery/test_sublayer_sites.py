"""The sites inside layers are whole and right, however ranks and steps divide the work."""

import numpy as np
import pytest

from lensvllm import LensError, capture, describe
from lensvllm.plan.attention import AttentionRule
from lensvllm.reference import reference_sites
from tests.engine.discovery.test_families import DEEPSEEK, LACKS, assert_offers, record_all
from tests.recording.test_parallel import EP, PP, TP
from tests.support.engines import Engine
from tests.support.fleet import MIXTRALS
from tests.support.releases import installed
from tests.support.truth import (
    TOLERANCE,
    assert_adds_up,
    assert_matches,
    assert_patterns,
    generate,
    reference,
    relative_error,
    token_prompt,
)

# Both ranks hold its one head of keys and values.
DENSE_TP = Engine("gemma2", tp=2)


@pytest.mark.engine(TP, PP, EP, DENSE_TP)
def test_two_workers_give_every_site_whole(llm, engine):
    assert_offers(llm, LACKS[engine.model])
    trace, outputs = record_all(llm)
    assert_matches(trace, outputs, engine.path)
    assert_adds_up(trace.dataset.compute())
    assert_patterns(trace, engine.path)


@pytest.mark.engine(*MIXTRALS)
def test_a_chunked_prefill_on_a_compiled_engine_gives_every_row(llm, engine):
    sites = ["attn_out", "resid_mid", "mlp_out", "q", "k", "v", "z", "lens", "logprobs"]
    with capture(llm, sites=sites, layers=[1, 3]) as trace:
        outputs = generate(llm, [token_prompt(129), token_prompt(2, 1)], 2)
    assert len(set(trace[0].step.values)) >= 4
    assert_matches(trace, outputs, engine.path)
    assert_patterns(trace, engine.path)


@pytest.mark.engine(Engine("qwen3_moe"), DEEPSEEK)
def test_mlp_hidden_of_a_mixed_model_is_offered_in_its_dense_layers(llm, engine):
    dense = 1 if engine.model == "qwen3_moe" else 0
    with pytest.raises(LensError, match=f"mixture of experts.* layers that have it: {dense}\\."):
        capture(llm, sites="mlp_hidden", layers=[0, 1]).__enter__()
    with capture(llm, sites="mlp_hidden") as trace:
        outputs = generate(llm)
    assert trace.dataset.layer.values.tolist() == [dense]
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(Engine("gemma2"), Engine("gpt_oss"), Engine("granite_moe"))
def test_each_part_of_an_attention_rule_matters(llm, engine):
    """Otherwise these models would prove nothing about windows, caps, sinks and scales."""
    with capture(llm, sites=["q", "k"], layers=0) as trace:
        generate(llm, token_prompt(21), 1)
    rows, rule = trace[0].sel(layer=0).compute(), trace.dataset.attrs["attention"]["0"]
    given = rows.q.values, rows.k.values, rows.position.values
    usual = vars(AttentionRule(rows.sizes["head_dim"] ** -0.5))
    pattern = AttentionRule(**rule).pattern(*given)
    gaps = {
        part: np.abs(AttentionRule(**rule | {part: usual[part]}).pattern(*given) - pattern).max()
        for part in usual
    }
    expected = {
        "gemma2": {"scale", "window", "soft_cap"},
        "gpt_oss": {"window", "sinks"},
        "granite_moe": {"scale"},
    }
    assert {part for part, gap in gaps.items() if gap > 100 * TOLERANCE} == expected[engine.model]


@pytest.mark.engine(Engine("bloom"))
def test_alibi_leaves_the_heads_recordable_and_the_pattern_refused(llm, engine):
    with capture(llm, sites=["q", "k", "v", "z"], layers=2) as trace:
        generate(llm, token_prompt(9), 3)
    rows, attention = trace[0].sel(layer=2).compute(), "transformer.h.2.self_attention"
    model, names = reference(engine.path), [f"{attention}.query_key_value", f"{attention}.dense"]
    fused, added = map(reference_sites(model, rows.token_id.values, sites=names).get, names)
    # The checkpoint keeps each head's query, key and value together.
    for site, truth in zip("qkv", fused.reshape(11, 4, 3, 32).transpose(2, 0, 1, 3), strict=True):
        assert relative_error(rows[site].values, truth).max() < TOLERANCE
    weight, bias = (p.detach().numpy() for p in model.get_submodule(names[1]).parameters())
    assert relative_error(rows.z.values.reshape(11, 128) @ weight.T + bias, added).max() < TOLERANCE
    assert "ALiBi" in trace.dataset.attrs["attention"]["2"]["problem"]


@pytest.mark.engine(DEEPSEEK if installed()[1] else DEEPSEEK.but(dtype="bfloat16"))
def test_latent_attention_is_refused_by_name_and_describe_says_so_once(llm):
    with pytest.raises(LensError, match=r"Cannot record q .* latent attention \(MLA\)"):
        capture(llm, sites=["q", "k"]).__enter__()
    description = describe(llm)
    for text in (repr(description), description._repr_html_()):
        assert text.count("MLA") == 1
        assert "No q, k, v, z" in text
        assert "lens_probs" not in text
    assert len(repr(description).splitlines()) < 40
