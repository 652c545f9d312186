"""Features on real engines and servers, against the libraries' encoding of Transformers' rows."""

import asyncio
import warnings
from contextlib import ExitStack
from importlib.metadata import entry_points
from unittest import mock

import httpx
import numpy as np
import pytest
import torch

from lensvllm import (
    SAE,
    AblateFeature,
    ClampFeature,
    LensError,
    LensWarning,
    Steer,
    SteerFeature,
    capture,
    collect,
    intervene,
    replay,
)
from lensvllm.engine.worker import sae_weights
from lensvllm.recording.block import Block
from lensvllm.reference import reference_sites
from lensvllm.sae import weights as weights_module
from tests.server.fleet import AUTHORIZED, complete, ids, on_both, on_one
from tests.support.by_hand import Change, by_hand
from tests.support.engines import Engine
from tests.support.fleet import ASYNC, LLAMA, MIXTRAL, MIXTRAL_035, PP, TP
from tests.support.saes import (
    assert_features,
    own_encoding,
    plain_weights,
    sae_lens_sae,
    sparsify_sae,
)
from tests.support.servers import KEY
from tests.support.treated import adding, assert_cases, assert_recorded, vector
from tests.support.truth import generate, greedy, reference, token_prompt

pytestmark = pytest.mark.filterwarnings("ignore:The SAE .* does not fit")
MLP = "blocks.2.mlp.hook_in"


def truth(trace, path, site, layer=None):
    """A site from Transformers, for the trace's rows."""
    rows = []
    for number, own in zip(trace.requests.index, trace, strict=True):
        found = reference_sites(reference(path), trace.token_ids(number).tolist(), sites=[site])
        rows.append(found[site][own.position.values])
    return np.concatenate(rows) if layer is None else np.concatenate(rows)[:, layer]


def several():
    return {
        "res": sae_lens_sae("jumprelu", "blocks.2.hook_resid_pre"),
        "mlp": sae_lens_sae("skip_transcoder", MLP),
        "heads": sae_lens_sae("gated", "blocks.3.attn.hook_z"),
        "layers.0": sparsify_sae(),
    }


def assert_several(trace, path, saes):
    for name, places in {
        "res": [("resid_post", 1)],
        "mlp": [("mlp_in", 2), ("mlp_out", 2)],
        "heads": [("z", 3)],
        "layers.0": [("resid_post", 0)],
    }.items():
        rows = (truth(trace, path, *place) for place in places)
        assert_features(trace.features[name], saes[name], *(r.reshape(len(r), -1) for r in rows))


@pytest.mark.engine(MIXTRAL, MIXTRAL_035, TP, PP)
def test_workers_store_the_libraries_features(llm, engine):
    with capture(llm, features=(saes := several())) as trace:
        generate(llm, [token_prompt(70), token_prompt(2, 1)], 3)
    assert_several(trace, engine.path, saes)
    assert "resid_post" not in trace.dataset
    assert trace.features["res"].experts().sizes["moe_layer"] == 4


@pytest.mark.engine(ASYNC)
async def test_an_async_engine_stores_and_changes_features(llm, engine):
    async def answer(prompt, name):
        async for _ in llm.generate(prompt, greedy(3), name):
            pass

    async with capture(llm, features=(saes := several())) as trace:
        await asyncio.gather(answer(token_prompt(70), "a"), answer(token_prompt(2, 1), "b"))
    assert_several(trace, engine.path, saes)
    given, change = feature_cases()["ablate a top k"]
    async with capture(llm, sites="resid_post", interventions=given) as trace:
        await answer(token_prompt(8), "c")
    assert_recorded(trace.dataset, by_hand(engine.path, trace.token_ids(0)[:-1], [change]))


@pytest.mark.engine(LLAMA)
def test_collect_resumes_with_the_same_sae_and_gives_what_encode_gives(llm, engine, tmp_path):
    assert "tl_vllm_capture" in {one.name for one in entry_points(group="vllm.general_plugins")}
    sae, prompts = sparsify_sae(), [token_prompt(9, n)["prompt_token_ids"] for n in range(4)]
    options = {"sites": "mlp_out", "layers": -2, "tokens": "all_but_first", "progress": False}
    collect(llm, prompts[:2], tmp_path / "a", features={"f": sae}, **options)
    with pytest.raises(LensError, match="differ in features"):
        collect(llm, prompts, tmp_path / "a", features={"f": sparsify_sae(seed=1)}, **options)
    trace = collect(llm, prompts, tmp_path / "a", features={"f": sae}, **options)
    assert_features(trace.features["f"], sae, truth(trace, engine.path, "mlp_out", 2))
    again = trace.encode({"g": sae})
    np.testing.assert_allclose(again.features["g"].dense(), trace.features["f"].dense(), atol=1e-5)
    with pytest.warns(LensWarning, match="A replay computes no features"):
        assert list(replay(llm, trace, progress=False).dataset) == ["mlp_out"]


@pytest.mark.engine(Engine("gemma2"))
def test_sparsify_reads_its_modules_own_output_before_a_post_norm(llm, engine):
    saes = {"layers.1.mlp": sparsify_sae(), "layers.2.mlp": sparsify_sae(transcode=True)}
    with capture(llm, features=saes) as trace:
        generate(llm)
    own = [truth(trace, engine.path, f"model.layers.{n}.mlp") for n in (1, 2)]
    assert_features(trace.features["layers.1.mlp"], saes["layers.1.mlp"], own[0])
    entering = truth(trace, engine.path, "model.layers.2.pre_feedforward_layernorm")
    assert_features(trace.features["layers.2.mlp"], saes["layers.2.mlp"], entering, own[1])


@pytest.mark.engine(LLAMA)
def test_a_capture_warns_of_a_wrong_layer_lost_features_and_a_missing_bos(llm):
    with capture(llm, layers=1) as plain:
        generate(llm, token_prompt(30), 1)
    rows = plain.dataset.resid_post.values[:, 0]
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    weights = {"W_enc": units.T, "b_enc": np.zeros(30), "W_dec": units, "b_dec": np.zeros(128)}

    def warned(sae):
        with warnings.catch_warnings(record=True, action="always") as caught:
            with capture(llm, features={"f": sae}):
                generate(llm, token_prompt(30), 1)
            return " ".join(str(one.message) for one in caught)

    assert not warned(SAE(weights, layer=1, k=1))
    assert "does not fit mlp_out of layer 3" in warned(SAE(weights, site="mlp_out", layer=3, k=1))
    assert "only the 2 strongest are stored" in warned(SAE(weights, layer=1, max_active=2))
    assert "begin with the BOS" in warned(sae_lens_sae("topk", about={"prepend_bos": True}))


@pytest.mark.engine(LLAMA)
def test_a_refusal_names_its_fix_and_leaves_no_store(llm, tmp_path):
    sae = sae_lens_sae("topk")
    for options, said in (
        ({"features": {"f": sparsify_sae()}}, "which layer it reads"),
        ({"features": {"f": sae}, "layers": 2}, "would record nothing"),
        ({"features": {"f": sae}, "pool": "mean"}, "Leave pool= out"),
        ({"features": {"f": SAE(sae, layer=9)}}, "has layers 0 to 3"),
        ({"features": {"f": SAE(sae, site="mlp_hidden")}}, "reads 128 channels, .* has 256"),
        ({"features": {"f": SAE(sae, site="*.mlp")}}, "Give one of these"),
        ({"interventions": AblateFeature(sae, 192)}, "features 0 to 191"),
        ({"interventions": ClampFeature(sae, [1, 2], [3.0])}, "one for each"),
    ):
        with pytest.raises(LensError, match=said):
            capture(llm, tmp_path / "a", **options).__enter__()
    with mock.patch.object(sae_weights, "spare_bytes", return_value=1 << 20):
        block = capture(llm, tmp_path / "a", features={"f": sae})
        with pytest.raises(LensError, match="gpu_memory_utilization"):
            block.__enter__()
    assert not (tmp_path / "a").exists()
    assert generate(llm)


def changing(sae, new, layer=1, positions=None):
    """By the library: decode the changed features, and add the error back."""

    def change(rows):
        dense, decoded, _ = own_encoding(sae, rows)
        sae.encode(rows)
        return sae.decode(new(dense.clone())) + rows - decoded

    return Change("resid_post", layer, change, positions)


def setting(features, values):
    return lambda dense: dense.index_copy(
        1, torch.tensor(features), torch.tensor(values).expand(len(dense), -1)
    )


def feature_cases():
    top, jump = sae_lens_sae("topk"), sae_lens_sae("jumprelu", seed=1)
    normed = sae_lens_sae("topk", normalize_activations="layer_norm")
    many, more = list(range(0, 192, 3)), 20 * torch.eye(192)[7]
    return {
        "steer": (SteerFeature(top, 7, 20), changing(top, lambda dense: dense + more)),
        "steer, normalized": (SteerFeature(normed, 7, 20), changing(normed, lambda d: d + more)),
        "ablate a top k": (AblateFeature(top, many), changing(top, setting(many, [0.0] * 64))),
        "ablate": (AblateFeature(jump, many), changing(jump, setting(many, [0.0] * 64))),
        "clamp": (
            ClampFeature(normed, [9, 4], [15.0, -3.0], positions=[2, 6]),
            changing(normed, setting([9, 4], [15.0, -3.0]), positions=[2, 6]),
        ),
    }


def transcoder_case():
    sae, seen, many = sae_lens_sae("topk_skip_transcoder", MLP), {}, list(range(0, 192, 2))

    def read(rows):
        seen["dense"] = sae.encode(rows)
        return rows

    def write(rows):
        return (
            rows - sae.decode(seen["dense"]) + sae.decode(setting(many, [0.0] * 96)(seen["dense"]))
        )

    module = "model.layers.2.post_attention_layernorm"
    return AblateFeature(sae, many), [Change(module, None, read), Change("mlp_out", 2, write)]


@pytest.mark.engine(LLAMA, TP)
def test_a_changed_feature_is_decoded_with_the_error_kept(llm, engine):
    module = "model.layers.2.post_attention_layernorm"
    cases = feature_cases() | {"transcoder": transcoder_case()}
    cases["mlp_in"] = Steer(2, vector(128), site="mlp_in"), adding(module, None, vector(128))
    trace = assert_cases(llm, engine.path, cases, ["resid_post"])
    assert "added to feature 7 of an SAE on resid_post in layer 1" in repr(trace)


@pytest.mark.engine(TP)
def test_features_of_a_shared_site_pass_over_steps_that_are_only_changed(llm):
    features = {"z": sae_lens_sae("topk", "blocks.1.attn.hook_z")}
    with capture(llm, features=features, tokens="prompt", interventions=Steer(2, vector(128))) as t:
        generate(llm, [token_prompt(5)], 3)
    assert t.features["z"].count.shape == (5,)


@pytest.mark.engine(LLAMA)
def test_a_change_of_features_minds_the_centring(llm, tmp_path):
    weights = plain_weights(128)
    weights["W_dec"] -= weights["W_dec"].mean(1, keepdims=True)

    def run(center):
        change = AblateFeature(SAE(weights, layer=1, subtract_b_dec=True, center=center), 7)
        with capture(llm, tmp_path / "run.zarr", mode="a", interventions=change):
            generate(llm, [token_prompt(5)], 1)

    with pytest.warns(LensWarning, match="trained on centred rows"):
        run(None)
    with pytest.raises(LensError, match="Cannot append"):
        run(True)


@pytest.mark.engine(Engine("granite4"))
def test_an_mlp_in_that_is_not_the_mlps_alone_cannot_be_changed(llm):
    with pytest.raises(LensError, match="also the stream"):
        intervene(llm, Steer(1, vector(128), site="mlp_in")).__enter__()


@on_both
def test_a_server_takes_the_weights_in_pieces(server, monkeypatch):
    monkeypatch.setattr(weights_module, "_PIECE_VALUES", 10_000)
    with capture(server.url, features=(saes := several()), sites=[], api_key=KEY) as trace:
        for seed in range(2):
            complete(server.openai(trace.base_url), ids(40, seed))
    assert_several(trace, server.path, saes)


@on_one
def test_a_server_changes_features(server):
    cases = feature_cases() | {"transcoder": transcoder_case()}
    named = {name: given for name, (given, _) in cases.items()}
    with intervene(server.url, named, api_key=KEY) as block:
        client = server.openai(block.base_url)
        for name, (_, changes) in cases.items():
            choice = complete(client, ids(6), 3, {"interventions": name}, logprobs=0).choices[0]
            changes = changes if isinstance(changes, list) else [changes]
            found = by_hand(server.path, ids(6) + choice.token_ids[:-1], changes)["logprobs"]
            expected = found[[5, 6, 7], choice.token_ids]
            np.testing.assert_allclose(choice.logprobs.token_logprobs, expected, atol=2e-4)


@on_one
def test_a_server_refuses_too_large_an_sae_and_never_reads_unsent_weights(server, monkeypatch):
    rows = torch.zeros(1, 128).expand(1 << 22, -1)
    huge = {"W_enc": rows, "W_dec": rows, "b_enc": rows[:, 0], "b_dec": rows[0]}
    too_large = capture(server.url, features={"f": SAE(huge, layer=1, k=1)}, api_key=KEY)
    monkeypatch.setattr(weights_module.Weights, "digest", "")
    with pytest.raises(LensError, match="--max-sae-mb"):
        too_large.__enter__()
    blocks, opened = [], ExitStack()
    monkeypatch.setattr(Block, "_send_saes", lambda block: blocks.append(block))
    trace = opened.enter_context(capture(server.url, features={"f": several()["res"]}, api_key=KEY))
    for piece in (("W_enc", 8, bytes(4)), ("b_enc", 0, bytes(4000)), ("x", 0, b"")):
        with pytest.raises(LensError, match="does not continue"):
            blocks[0].workers.load_weights("f", *piece)
    body = {"prompt": ids(4), "max_tokens": 1}
    httpx.post(f"{trace.base_url}/completions", json=body, headers=AUTHORIZED)
    with pytest.raises(LensError, match="before all the SAE's weights"):
        opened.close()
    assert complete(server.openai(), ids(4)).choices
