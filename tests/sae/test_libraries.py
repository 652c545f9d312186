"""``trace.encode`` on stored rows, against the objects' own ``encode`` and ``decode``."""

import warnings

import numpy as np
import pytest
import torch

from lensvllm import SAE, LensError, LensWarning, compare, open_trace
from lensvllm.sae import encoder
from lensvllm.sae.sae import LoadedSAE
from tests.support.saes import SIZE, K, assert_features, plain_weights, sae_lens_sae, sparsify_sae
from tests.support.traces import request, write_trace

WIDTH, ROWS = 32, 60
MLP = "blocks.1.mlp.hook_in"
pytestmark = pytest.mark.filterwarnings("ignore:The SAE 'f' does not fit", r"ignore:\nThis SAE")


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    random = np.random.default_rng(0)
    names = "resid_post", "resid_mid", "mlp_in", "mlp_out"
    sites = {name: random.normal(0.5, 2, (ROWS, 3, WIDTH)).astype(np.float32) for name in names}
    sites["z"] = sites["resid_mid"].reshape(ROWS, 3, 4, -1) / 2
    requests = [request("x" * (ROWS // 2), prompt_index=n) for n in range(2)]
    return write_trace(tmp_path_factory.mktemp("sae") / "a.zarr", requests, sites)


def stored(trace, site, layer=1):
    return trace.dataset[site].sel(layer=layer).values


def features_of(trace, sae):
    return trace.encode({"f": sae}).features["f"]


def made(kind, *hook, **config):
    return sae_lens_sae(kind, *hook, width=WIDTH, **config)


@pytest.mark.parametrize("kind", ["standard", "jumprelu", "topk", "abstopk", "gated"])
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"apply_b_dec_to_input": False},
        {"normalize_activations": "layer_norm"},
        {"normalize_activations": "constant_norm_rescale"},
    ],
    ids=str,
)
def test_each_kind_of_sae_lens(trace, kind, config):
    sae = made(kind, **config)
    assert_features(features_of(trace, sae), sae, stored(trace, "resid_post"))


@pytest.mark.parametrize("kind", ["", "jumprelu_", "topk_"])
@pytest.mark.parametrize("skip", ["", "skip_"])
def test_each_kind_of_transcoder(trace, kind, skip):
    config = {"rescale_acts_by_decoder_norm": True} if kind == "topk_" else {}
    sae = made(f"{kind}{skip}transcoder", MLP, **config)
    assert_features(features_of(trace, sae), sae, stored(trace, "mlp_in"), stored(trace, "mlp_out"))


@pytest.mark.parametrize("activation", ["topk", "groupmax"])
@pytest.mark.parametrize("transcode", [False, True])
def test_sparsify_from_its_own_files(trace, tmp_path, activation, transcode):
    config = {"activation": activation, "transcode": transcode, "skip_connection": transcode}
    sparsify_sae(WIDTH, **config).save_to_disk(tmp_path)
    sae = type(sparsify_sae()).load_from_disk(tmp_path).requires_grad_(False)
    rows = [
        stored(trace, site) for site in (("mlp_in", "mlp_out") if transcode else ["resid_post"])
    ]
    assert_features(features_of(trace, SAE(sae, layer=1)), sae, *rows)


def test_sparsify_is_placed_by_its_name_or_by_the_traces_one_site(trace):
    sae, rows = sparsify_sae(WIDTH), stored(trace, "resid_post", 2)
    with pytest.warns(LensWarning, match="does not fit resid_post of layer 2"):
        assert_features(trace.encode({"layers.2": sae}).features["layers.2"], sae, rows)
    with pytest.raises(LensError, match=r"which of \['resid_post'.* lensvllm.SAE\(sae, site="):
        features_of(trace, sae)
    only = trace.encode({"g": made("topk")}, sites="resid_post")
    with pytest.raises(LensError, match="which layer"):
        features_of(only, sae)
    again = only.select(layer=2).encode({"f": sae})
    assert list(again.features) == ["g", "f"]
    assert_features(again.features["f"], sae, rows)


def test_hooks_give_the_site_and_layer(trace):
    for hook, site, layer in (
        ("blocks.2.hook_resid_pre", "resid_post", 1),
        ("blocks.0.hook_mlp_out", "mlp_out", 0),
        ("blocks.2.hook_mlp_in", "resid_mid", 2),
        ("model.layers.2", "resid_post", 2),
    ):
        sae = made("topk", hook)
        assert_features(features_of(trace, sae), sae, stored(trace, site, layer))
    assert LoadedSAE.of(made("topk", "blocks.0.hook_resid_pre"), "It").place.site == "embed"
    sae = made("topk")
    moved = features_of(trace, SAE(sae, site="mlp_out", layer=2))
    assert_features(moved, sae, stored(trace, "mlp_out", 2))


def test_an_sae_of_heads_is_left_as_it_was(trace):
    sae = made("standard", "blocks.1.attn.hook_z", reshape_activations="hook_z")
    features, rows = features_of(trace, sae), stored(trace, "z")
    assert sae(torch.as_tensor(rows)).shape == rows.shape
    assert_features(features, sae, rows)


def test_what_transformer_lens_does_to_a_site_is_done_too(trace):
    sae = made("jumprelu", about={"model_from_pretrained_kwargs": {"center_writing_weights": True}})
    rows = stored(trace, "resid_post")
    assert_features(features_of(trace, sae), sae, rows - rows.mean(1, keepdims=True))
    assert_features(features_of(trace, SAE(sae, center=False)), sae, rows)
    about = {"model_name": "gemma-2-2b", "hook_name_out": "blocks.1.hook_mlp_out"}
    sae = made("jumprelu_transcoder", "blocks.1.ln2.hook_normalized", about=about)
    normed = torch.rms_norm(torch.as_tensor(stored(trace, "resid_mid")), [WIDTH], eps=1e-6)
    assert_features(features_of(trace, sae), sae, normed.numpy(), stored(trace, "mlp_out"))


def test_a_transcoder_of_a_centred_model_reads_its_input_as_it_is(trace):
    rows, targets = stored(trace, "mlp_in"), stored(trace, "mlp_out")
    about = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
    sae = made("transcoder", MLP)
    for given in (made("transcoder", MLP, about=about), SAE(sae, center=True)):
        assert_features(features_of(trace, given), sae, rows, targets - targets.mean(1)[:, None])


def test_an_old_label_of_gemma_scope_2s_transcoders_is_corrected():
    about = {"hf_hook_name": "model.layers.1.pre_feedforward_layernorm.output"}
    about |= {"hook_name_out": "blocks.1.hook_mlp_out"}
    sae = made("jumprelu_transcoder", "blocks.1.hook_mlp_in", about=about)
    assert LoadedSAE.of(sae, "It").place.site == "mlp_in"


@pytest.mark.parametrize("kind", ["standard", "jumprelu", "topk", "gated", "skip_transcoder"])
def test_plain_weights_as_files_have_them(trace, tmp_path, kind):
    is_transcoder = "transcoder" in kind
    sae = made(kind, *[MLP] * is_transcoder)
    options = {"output_site": "mlp_out"} if is_transcoder else {"subtract_b_dec": True}
    options |= {"layer": 1, "k": K if kind == "topk" else None}
    rows = [stored(trace, s) for s in (("mlp_in", "mlp_out") if is_transcoder else ["resid_post"])]
    weights = sae.state_dict()
    turned = weights | {name: weights[name].T for name in ("W_enc", "W_dec")}
    np.savez(tmp_path / "params", **{name.lower(): one.double() for name, one in weights.items()})
    with np.load(tmp_path / "params.npz") as lower_case:
        for given in (weights, turned, lower_case):
            site = None if is_transcoder else "resid_post"
            assert_features(features_of(trace, SAE(given, site=site, **options)), sae, *rows)


def test_half_precision_weights_are_computed_in_float32(trace):
    sae = made("topk").to(torch.bfloat16)
    features = features_of(trace, sae)
    assert_features(features, sae.float(), stored(trace, "resid_post"))


def test_a_million_features_are_encoded_in_pieces_and_read_lazily(trace, monkeypatch):
    monkeypatch.setattr(encoder, "_CELLS", 1 << 22)
    few, sae = trace.select(position=slice(5)), sparsify_sae(WIDTH, num_latents=1 << 20)
    features = features_of(few, SAE(sae, site="resid_post", layer=1))
    values, ids, _ = sae.encode(torch.as_tensor(stored(few, "resid_post")))
    np.testing.assert_array_equal(np.sort(features.ids), ids.sort().values)
    assert features.dense().shape == (10, 1 << 20)
    one = features.dense().sel(feature=int(ids[3, 0]))
    assert float(one[3]) == pytest.approx(float(values[3, 0]), rel=1e-5)
    assert len(features.dead()) == (1 << 20) - len(ids.unique())


def test_a_feature_without_room_is_never_passed_over(trace):
    sae = made("standard")
    dense = sae.encode(torch.as_tensor(stored(trace, "resid_post"))).numpy()
    most = (dense > 0).sum(1).max()
    with pytest.warns(LensWarning, match=f"only the 8 strongest.*max_active={most}"):
        features = features_of(trace, SAE(sae, max_active=8))
    np.testing.assert_array_equal(features.count, (dense > 0).sum(1))
    with pytest.warns(LensWarning, match="are missing"):
        np.testing.assert_array_equal(features.ids, np.argsort(-dense)[:, :8])
    assert "are missing" in repr(features)
    measures = features.dense, features.density, features.dead, lambda: features.examples(0)
    for measure in (*measures, lambda: features.values):
        with pytest.warns(LensWarning, match="are missing"):
            measure()


def test_a_wrong_site_layer_or_centring_is_loud_and_the_right_one_quiet(trace):
    def remembering(rows, **place):
        units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        weights = {"W_enc": units.T, "b_enc": np.zeros(ROWS), "W_dec": units, "b_dec": 0 * rows[0]}
        return {"g": SAE(weights, k=1, **{"site": "resid_post", "layer": 1} | place)}

    rows = stored(trace, "resid_post")
    centred = rows - rows.mean(1, keepdims=True)
    with warnings.catch_warnings(action="error"):
        for right in (remembering(rows), remembering(centred, center=True)):
            assert float(trace.encode(right).features["g"].error.max()) < 1e-6
    for place in ({"layer": 2}, {"site": "resid_mid"}):
        with pytest.warns(LensWarning, match="does not fit .* reconstruction error is"):
            trace.encode(remembering(rows, **place))
    with pytest.warns(LensWarning, match="trained on centred rows"):
        trace.encode(remembering(centred))


def test_an_object_that_encodes_otherwise_is_refused(trace):
    for change in (lambda acts: acts * 1.01, lambda acts: acts * (acts > 1)):
        sae = made("standard")
        sae.hook_sae_acts_post.register_forward_hook(lambda _, __, acts, f=change: f(acts))
        with pytest.raises(LensError, match="own encode disagrees"):
            features_of(trace, sae)


def test_what_cannot_be_computed_is_refused_with_the_fix(trace):
    weights, place = plain_weights(WIDTH), {"layer": 1, "site": "resid_post"}
    plain = {"subtract_b_dec": False, **place}
    gemma = {"model_name": "gemma-2-2b"}
    folded = {"model_from_pretrained_kwargs": {"fold_ln": True}}
    for make, said in (
        (lambda: made("matching_pursuit"), "'matching_pursuit'.*its site"),
        (lambda: made("topk", normalize_activations="expected_average_only_in"), "from_pretrained"),
        (lambda: made("topk", "blocks.1.attn.hook_q"), "hook_q, which is no site"),
        (lambda: made("topk", "blocks.1.attn.hook_z", about={"hook_head_index": 0}), "one head"),
        (lambda: made("transcoder", MLP, about=folded), "fold_ln"),
        (lambda: made("topk", "blocks.1.ln2.hook_normalized", about=gemma), "it reconstructs"),
        (lambda: made("topk", "blocks.7.hook_resid_post"), "layer=7 was not recorded"),
        (lambda: made("topk", "blocks.1.hook_attn_out"), "Capture again with"),
        (lambda: sae_lens_sae("topk", width=16), "reads 16 channels, and resid_post has 32"),
        (lambda: SAE(made("topk"), k=3), "for a dict of weights"),
        (lambda: SAE(made("topk"), layer=-1), "the layer's own number"),
        (lambda: SAE(weights, **place), "subtract_b_dec="),
        (lambda: SAE(weights | {"scale": [1]}, **plain), "An SAE has W_enc"),
        (lambda: SAE(weights | {"b_enc": np.zeros(5)}, **plain), "has shape"),
        (lambda: SAE(weights | {"b_enc": np.full(SIZE, np.nan)}, **plain), "b_enc holds NaN"),
        (lambda: SAE(weights, k=SIZE + 1, **plain), "k=193"),
        (lambda: "gpt2-small-res-jb", "from_pretrained"),
    ):
        with pytest.raises(LensError, match=said):
            features_of(trace, make())
    for features in ({}, made("topk"), {"a/b": made("topk")}, weights):
        with pytest.raises(LensError, match="features="):
            trace.encode(features)


def test_a_store_of_features_is_saved_joined_compared_and_read_by_xarray(trace, tmp_path):
    import xarray as xr

    sae, rows = made("jumprelu"), stored(trace, "resid_post")
    first = trace.encode({"f": sae}, tmp_path / "a.zarr")
    assert list(xr.open_zarr(first.path).data_vars) == sorted(first.dataset.data_vars)
    second = first.select(request=1).save(tmp_path / "b.zarr")
    joined = open_trace([first.path, second.path])
    assert_features(joined.features["f"], sae, np.concatenate([rows, rows[ROWS // 2 :]]))
    other = trace.encode({"f": made("jumprelu", seed=1)}, tmp_path / "c.zarr")
    with pytest.raises(LensError, match="differ in features"):
        open_trace([first.path, other.path])
    with pytest.raises(LensError, match="different SAEs"):
        compare(first, other)
    moved = trace.encode({"f": SAE(sae, layer=2)})
    a, b = (one.features["f"].dense().values for one in (first, moved))
    gaps = np.linalg.norm(a - b, axis=1) / np.linalg.norm(a, axis=1)
    np.testing.assert_allclose(compare(first, moved).errors.f_feature_values, gaps, rtol=1e-5)


def changed(trace, folder, change):
    sites = {"resid_post": trace.dataset.resid_post.values.copy()}
    change(sites["resid_post"])
    requests = [request("x" * (ROWS // 2), prompt_index=n) for n in range(2)]
    return write_trace(folder / "changed.zarr", requests, sites)


@pytest.mark.filterwarnings("ignore:The SAE .* does not fit")
def test_features_differ_first_in_the_earliest_layer_whatever_their_names(trace, tmp_path):
    saes = {f"embed_{n}": made("topk", f"blocks.{n}.hook_resid_post") for n in (2, 0)}
    other = changed(trace, tmp_path, lambda stream: stream[4].__imul__(2))
    first = compare(trace.encode(saes), other.encode(saes)).first_difference
    assert (first.position, first.layer, first.site) == (4, 0, "embed_0_feature_values")


@pytest.mark.parametrize("kind", ["topk", "standard"])
def test_a_row_of_nan_has_no_active_feature_and_is_a_difference(trace, tmp_path, kind):
    saes = {"f": made(kind)}
    broken = changed(trace, tmp_path, lambda stream: stream[4].fill(np.nan)).encode(saes)
    features = broken.features["f"]
    assert (int(features.count[4]), int(features.ids[4].max())) == (0, -1)
    assert np.isnan(features.error[4])
    first = compare(trace.encode(saes), broken).first_difference
    assert (first.position, first.error) == (4, np.inf)
    assert compare(broken, broken).first_difference is None


def test_rows_that_both_hold_an_infinity_are_still_compared(trace, tmp_path):
    """The first feature overflows in both, as the other three go from 3, 4, 0 to 0, 4, 4."""
    eye, zeros = np.eye(WIDTH), np.zeros(WIDTH)
    weights = {
        "W_enc": eye * [1e30, *[1] * (WIDTH - 1)],
        "W_dec": eye,
        "b_enc": zeros,
        "b_dec": zeros,
    }

    def encoded(name, row):
        def put(stream):
            stream[4, 1] = [*row, *zeros[4:]]

        (folder := tmp_path / name).mkdir()
        return changed(trace, folder, put).encode({"f": SAE(weights, layer=1)})

    first = encoded("a", [1e30, 3, 4, 0])
    for name, row, error in (("b", [1e30, 0, 4, 4], 1), ("c", [0, 3, 4, 1e38], np.inf)):
        found = compare(first, encoded(name, row)).first_difference
        assert (found.position, found.error) == (4, pytest.approx(error))


def test_what_would_misread_features_is_loud(trace, tmp_path):
    whole = trace.encode({"f": made("standard")})
    with pytest.warns(LensWarning, match="are missing"):
        cut = trace.encode({"f": SAE(made("standard"), max_active=2)})
    with pytest.warns(LensWarning, match="are missing"):
        compare(whole, cut)
    with pytest.raises(LensError, match=r"features\['f'\].mean"):
        whole.pool("f_feature_values")
    with pytest.raises(LensError, match=r"dense\(\) to fit"):
        whole.activations.norms(site="f_feature_values")
    with pytest.raises(LensError, match="another name"):
        whole.label(feature=["a", "b"]).features["f"].density(by="feature")
    with pytest.warns(LensWarning, match="whole prompts and outputs"):
        trace.select(position=3).encode({"f": made("topk")}, tmp_path / "part.zarr")


@pytest.mark.filterwarnings("ignore:The SAE .* does not fit")
def test_an_sae_may_be_named_like_a_part_of_a_store(trace):
    parts = [trace.encode({"corpus": made("topk"), "labels": made("topk")}) for _ in range(2)]
    joined = open_trace([part.path for part in parts]).label(kind=list("abab"))
    assert joined.features["corpus"].ids.shape == joined.features["labels"].ids.shape == (120, K)
