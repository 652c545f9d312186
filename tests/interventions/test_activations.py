"""Steering, ablating and patching give what the same change by hand gives in Transformers."""

import numpy as np
import pytest
import torch

from lensvllm import Ablate, BiasRouter, MaskExperts, Patch, ScaleExperts, Steer, capture, intervene
from tests.engine.discovery.test_families import BACK_END, DEEPSEEK, LLAMA, MIXTRAL
from tests.engine.discovery.test_sublayer_sites import DENSE_TP
from tests.recording.test_parallel import PP, TP
from tests.support.by_hand import Change, by_hand
from tests.support.engines import Engine
from tests.support.fleet import LLAMAS, MIXTRALS
from tests.support.treated import (
    DONOR,
    LENGTH,
    PROMPT,
    REPORTED,
    adding,
    assert_cases,
    setting,
    vector,
)
from tests.support.truth import generate

STREAM = ["embed", "resid_post", "attn_out", "resid_mid", "mlp_out"]
HEADS = ["q", "k", "v", "z"]
EVERY_SITE = [*STREAM, *HEADS, "mlp_hidden"]
LACKS = {"cohere": ["resid_mid"], "deepseek_v3": HEADS}
HEAD_DIM = 32


def donate(llm, path, sites):
    """Another prompt's trace, and its values by hand."""
    with capture(llm, sites=sites) as trace:
        generate(llm, DONOR, 1)
    return trace, by_hand(path, DONOR["prompt_token_ids"], modules=[s for s in sites if "." in s])


def site_cases(site, layer, source, donor):
    theirs = donor[site, layer]
    # Added to every key alike, a vector would change no attention pattern.
    added, later = vector(theirs.shape[1]), slice(1, None)
    return {
        f"steer {site}": (
            Steer(layer, added, 2.0, site=site, positions=later),
            adding(site, layer, 2 * added, later),
        ),
        f"patch {site}": (
            Patch(source, layer, site, positions=[2, -1], source_positions=[4, 0]),
            setting(site, layer, theirs[[4, 0]], [2, LENGTH - 1]),
        ),
    }


def stream_cases(source, donor):
    one, other, each = vector(128), vector(128, seed=1), vector(2, 128, seed=2)
    plane = torch.linalg.qr(torch.stack([one, other], 1)).Q
    mean = donor["resid_post", 2].mean(0)
    return {
        "last layer": (Steer(-1, one), adding("resid_post", 3, one)),
        "a vector for each layer, as given": (
            Steer([2, 0], each),
            [adding("resid_post", 2, each[0]), adding("resid_post", 0, each[1])],
        ),
        "match the norm": (
            Steer(1, one, 0.5, match_norm=True),
            Change("resid_post", 1, lambda x: x + x.norm(dim=1)[:, None] * one / one.norm() / 2),
        ),
        "match the norm of a vector whose square overflows": (
            Steer(1, one * 1e30, 0.5, match_norm=True),
            Change("resid_post", 1, lambda x: x + x.norm(dim=1)[:, None] * one / one.norm() / 2),
        ),
        "zero": (Ablate(2, "attn_out"), setting("attn_out", 2, 0)),
        "mean": (Ablate(2, mean=source, positions=3), setting("resid_post", 2, mean, [3])),
        "project a plane out": (
            Ablate([0, 2], direction=torch.stack([one, other, one + other])),
            [Change("resid_post", n, lambda x: x - x @ plane @ plane.T) for n in (0, 2)],
        ),
    }


def unit_cases(sites, source, donor):
    """The units lie on both ranks of two."""
    cases, heads = {}, [*range(HEAD_DIM), *range(3 * HEAD_DIM, 4 * HEAD_DIM)]
    if "z" in sites:
        last = heads[HEAD_DIM:]
        cases["heads"] = Ablate(2, head=[3, 0]), setting("z", 2, 0, columns=heads)
        cases["a head's patch"] = (
            Patch(source, 1, head=3),
            setting("z", 1, donor["z", 1], slice(LENGTH), last),
        )
        cases["a key head's mean"] = (
            Ablate(1, "k", head=0, mean=source),
            setting("k", 1, donor["k", 1].mean(0), columns=heads[:HEAD_DIM]),
        )
    if "mlp_hidden" in sites:
        neurons = list(range(5, 256, 7))
        cases["neurons"] = Ablate(1, neuron=neurons), setting("mlp_hidden", 1, 0, columns=neurons)
    return cases


@pytest.mark.engine(
    LLAMAS[0],
    *(Engine(name) for name in ("granite_moe", "gpt2", "cohere")),
    Engine("llama", options=BACK_END),
    DEEPSEEK,
    DENSE_TP,
    TP,
    PP,
)
def test_every_site_is_changed_as_by_hand_and_recorded_after_the_change(llm, engine):
    lacks = [*LACKS.get(engine.model, []), *["mlp_hidden"] * llm.model_config.is_moe]
    sites = [site for site in EVERY_SITE if site not in lacks]
    source, donor = donate(llm, engine.path, sites)
    cases = stream_cases(source, donor) | unit_cases(sites, source, donor)
    for site in sites:
        # Layer 1 ends the first of two pipeline stages.
        cases |= site_cases(site, None if site == "embed" else 1, source, donor)
    assert_cases(llm, engine.path, cases, sites)


@pytest.mark.engine(*MIXTRALS[:2], LLAMAS[2], DENSE_TP, PP)
def test_a_block_that_records_nothing_makes_the_same_changes(llm, engine):
    source, donor = donate(llm, engine.path, ["resid_post", "z", "k"])
    cases = stream_cases(source, donor) | unit_cases(["z"], source, donor)
    assert_cases(llm, engine.path, cases | site_cases("resid_post", 1, source, donor))


@pytest.mark.engine(LLAMA, DENSE_TP, TP, PP)
def test_modules_are_changed_whether_whole_fused_sharded_or_partial(llm, engine):
    mlp = "mlp.shared_expert" if llm.model_config.is_moe else "mlp"
    parts = "self_attn.o_proj", "self_attn.v_proj", f"{mlp}.up_proj", f"{mlp}.down_proj"
    names = [f"model.layers.2.{part}" for part in parts]
    source, donor = donate(llm, engine.path, names)
    cases = {k: v for name in names for k, v in site_cases(name, None, source, donor).items()}
    cases["a glob"] = (
        Ablate(None, "model.layers.[03].*.o_proj", neuron=range(64)),
        [setting(f"model.layers.{n}.{parts[0]}", None, 0, columns=slice(64)) for n in (0, 3)],
    )
    if llm.model_config.is_moe:
        whole = f"model.layers.1.{mlp}"
        cases["shared experts"] = Ablate(1, "shared_expert_out"), setting(whole, None, 0)
    assert_cases(llm, engine.path, cases, names)


@pytest.mark.engine(LLAMA)
def test_changes_apply_in_the_order_given_even_under_two_names_for_one_tensor(llm, engine):
    added, module = vector(128), "model.layers.1.mlp"
    steer, zero = Steer(1, added, site="mlp_out"), Ablate(1, "mlp_out")
    steered, zeroed = setting("mlp_out", 1, added), setting("mlp_out", 1, 0)
    cases = {
        "zero, then steer": ([zero, steer], steered),
        "steer, then zero": ([steer, zero], zeroed),
        "the module, then the site": ([Ablate(None, module), steer], steered),
        "the site, then the module": ([steer, Ablate(None, module)], zeroed),
    }
    assert_cases(llm, engine.path, cases, ["mlp_out"])
    for intervention, site in [(Ablate(None, module), "mlp_out"), (zero, module)]:
        with capture(llm, sites=[site, "embed"], interventions=intervention) as trace:
            generate(llm, PROMPT, 1)
        assert not trace.dataset[site].sel({"layer": 1} if site == "mlp_out" else {}).values.any()


@pytest.mark.engine(MIXTRAL, MIXTRAL.but(dtype="bfloat16"), DEEPSEEK.but(dtype="float16"))
def test_scale_zero_an_empty_mask_and_their_like_change_no_bit(llm):
    def run(*interventions):
        with capture(llm, interventions=interventions) as trace:
            outputs = generate(llm, [PROMPT, DONOR], 3, **REPORTED)
        return trace, [(o.prompt_logprobs, o.outputs[0].logprobs) for o in outputs]

    plain, expected = run()
    trace, logprobs = run(
        Steer(None, vector(128), 0),
        Steer(1, vector(128), 0.0, site="resid_mid", match_norm=True),
        Ablate(2, "mlp_out", neuron=[]),
        Patch(plain, [1, 2]),
        MaskExperts({}),
        MaskExperts({1: []}),
        ScaleExperts({2: range(8)}, 1),
        BiasRouter({2: range(8)}, 0),
    )
    assert logprobs == expected
    for site in plain.dataset.data_vars:
        np.testing.assert_array_equal(trace.dataset[site], plain.dataset[site])


@pytest.mark.engine(MIXTRAL.but(dtype="bfloat16"), DEEPSEEK.but(dtype="float16"))
def test_in_half_precision_a_vector_is_added_in_the_units_of_the_trace(llm, engine):
    added = vector(128)
    with capture(llm, layers=1, interventions=Steer(1, added.bfloat16(), 3, requests=1)) as trace:
        generate(llm, [PROMPT] * 2, 1)
    control, steered = (rows.resid_post.values[:, 0] for rows in trace)
    expected = control + 3 * added.bfloat16().float().numpy()
    np.testing.assert_allclose(steered, expected, rtol=2**-8, atol=1e-6)


@pytest.mark.engine(MIXTRAL)
def test_vectors_may_be_lists_numpy_torch_or_xarray(llm):
    with capture(llm, layers=[1, 2]) as source:
        generate(llm, DONOR, 1)
    means = source.dataset.resid_post.mean("token")
    own = means.sel(layer=2).values
    kinds = [own, own.tolist(), torch.tensor(own, requires_grad=True), means, means.T, means[1]]
    with intervene(llm, [Steer(2, kind, requests=n) for n, kind in enumerate(kinds)]):
        outputs = generate(llm, [PROMPT] * (len(kinds) + 1), 1, logprobs=0)
    *steered, plain = (output.outputs[0].cumulative_logprob for output in outputs)
    assert steered == pytest.approx([steered[0]] * len(kinds), abs=1e-5)
    assert abs(plain - steered[0]) > 1e-2
