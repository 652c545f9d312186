import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from lensvllm import LensError, LensWarning
from lensvllm.analysis.activations import pooling, principal_components
from lensvllm.errors import UsageError
from tests.support.traces import request, write_trace

# Rows "a b | c", layers 2 and 5.
STREAM = [[[3, 4], [4, 3]], [[1, 0], [0, 2]], [[0, -2], [0, -5]]]


@pytest.fixture
def three(tmp_path, any_blocks):
    stream = np.array(STREAM, float)
    sites = {"embed": stream[:, 0] * 2, "resid_post": stream}
    requests = [request("ab"), request("c", prompt_index=1)]
    return write_trace(tmp_path / "t", requests, sites, layers=[2, 5])


def one_layer(path, rows):
    return write_trace(path, [request("a" * len(rows))], {"resid_post": np.array(rows)[:, None]})


def test_norms_match_the_hand_values(three):
    norms = three.activations.norms()
    assert norms.chunks
    assert norms.values.tolist() == [[5, 5], [1, 2], [2, 5]]
    assert three.activations.norms(layer=5).values.tolist() == [5, 2, 5]
    assert three.activations.norms("embed", by="request").values.tolist() == [6, 4]


def test_a_huge_activation_does_not_overflow(tmp_path):
    activations = one_layer(tmp_path / "t", [[3e30, 4e30]]).activations
    assert_allclose(activations.norms(), 5e30, 1e-6)
    assert_allclose(activations.outlier_channels().rms, [[3e30, 4e30]], 1e-6)


def test_layer_similarity_is_the_mean_cosine(three):
    mean = (24 / 25 + 0 + 1) / 3
    assert_allclose(three.activations.layer_similarity(), [[1, mean], [mean, 1]])
    # Two rows centre to opposites: along (2, 4) in layer 2 and (4, 1) in layer 5.
    centred = three.select(request=0).activations.layer_similarity(center=True)
    assert_allclose(centred.sel(layer=2, other_layer=5), 12 / np.sqrt(20 * 17))


def test_outlier_channels_give_each_channel_s_size_and_the_place_of_its_peak(three):
    result = three.activations.outlier_channels(above=1.2).sel(layer=5)
    rms = np.sqrt([16 / 3, 38 / 3])
    assert_allclose(result.rms, rms)
    assert_allclose(result.ratio, rms / rms.mean())
    assert result.outlier.values.tolist() == [False, True]
    assert result.peak.values.tolist() == [4, 5]
    assert result.peak_request.values.tolist() == [0, 1]


def test_projection_is_on_the_unit_direction(three):
    project = three.activations.project
    assert_allclose(project([0, 10]), [[4, 3], [0, 2], [-2, -5]])
    assert_allclose(project([[1, 0], [0, 1]]), [[3, 3], [1, 2], [0, -5]])
    assert_allclose(project([3, 4], layer=2, cosine=True), [1, 0.6, -0.8])


def test_a_direction_s_own_layers_are_matched_by_number(three):
    direction = xr.DataArray([[0, 1], [1, 0]], {"layer": [5, 2]}, ("layer", "hidden"))
    assert_allclose(three.activations.project(direction), [[3, 3], [1, 2], [0, -5]])
    assert_allclose(three.activations.project(direction.sel(layer=5)), [3, 2, -5])
    assert_allclose(three.activations.project(direction, layer=2), [3, 1, 0])


def test_a_matrix_of_other_things_is_not_read_as_one_direction_for_each_layer(three):
    components = xr.DataArray([[0, 1], [1, 0]], dims=("component", "hidden"))
    with pytest.raises(LensError, match="a vector for each 'component', not for each layer"):
        three.activations.project(components)


def test_random_activations_are_at_every_chance_level(uniform):
    activations = uniform.activations
    assert_allclose(activations.layer_similarity(), np.eye(3), atol=0.01)
    assert_allclose(activations.project(np.ones(16), by="domain"), 0, atol=0.04)
    assert_allclose((channels := activations.outlier_channels()).ratio, channels.chance, atol=0.03)
    assert_allclose((pca := activations.pca(0)).explained, pca.chance, rtol=0.1)


def test_pca_matches_the_hand_values(tmp_path, any_blocks):
    rows = np.array([[6, 8], [-6, -8], [4, -3], [-4, 3]]) + 1000.0
    result = one_layer(tmp_path / "t", rows).activations.pca()
    assert_allclose(result.direction, [[0.6, 0.8], [0.8, -0.6]])
    assert_allclose(result.explained, [0.8, 0.2])
    assert_allclose(result.projection, [[10, 0], [-10, 0], [0, 5], [0, -5]], atol=1e-9)
    assert result.position.values.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("widest_exact", [2048, 8])
@pytest.mark.parametrize("shape", [(900, 400), (10, 400), (900, 100)])
def test_pca_agrees_with_a_full_svd_by_either_solver(tmp_path, monkeypatch, widest_exact, shape):
    monkeypatch.setattr(principal_components, "WIDEST_EXACT", widest_exact)
    rows = np.random.default_rng(0).standard_normal(shape) / np.arange(1, shape[1] + 1) ** 0.3
    result = one_layer(tmp_path / "t", rows).activations.pca(0, 3)
    _, sizes, directions = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
    assert_allclose(result.explained, sizes[:3] ** 2 / (sizes**2).sum(), 1e-6)
    assert_allclose(abs(result.direction.values @ directions[:3].T), np.eye(3), atol=1e-4)


def test_pca_warns_when_a_few_rows_hold_the_variance(tmp_path, recwarn):
    rows = np.random.default_rng(0).standard_normal((200, 8))
    rows[0] *= 1000
    activations = one_layer(tmp_path / "t", rows).activations
    assert activations.pca(normalize=True).explained[0] < 0.3
    assert not [w for w in recwarn if w.category is LensWarning]
    with pytest.warns(LensWarning, match=r"position=slice\(1, None\)"):
        activations.pca()


def test_pca_refuses_rows_that_are_not_finite(tmp_path):
    with pytest.raises(UsageError, match="NaN or infinity"):
        one_layer(tmp_path / "t", [[1, 2], [np.inf, 0], [3, 1]]).activations.pca()


@pytest.mark.parametrize("batch_cells", [1, 1 << 23])
def test_pool_gives_each_request_s_mean_or_last_selected_row(three, monkeypatch, batch_cells):
    monkeypatch.setattr(pooling, "BATCH_CELLS", batch_cells)
    mean = three.label(kind=["p", "q"]).pool("resid_post")
    assert mean.dims == ("request", "layer", "hidden")
    assert mean.values.tolist() == [[[2, 2], [2, 2.5]], STREAM[2]]
    assert mean.kind.values.tolist() == ["p", "q"]
    assert three.pool("resid_post", how="last").values.tolist() == STREAM[1:]
    part = three.select(token_text=["a", "c"], layer=5).pool("resid_post", how="last")
    assert part.values.tolist() == [[[4, 3]], [[0, -5]]]
    assert three.select(request=1).pool("embed").request.values.tolist() == [1]


def test_pool_refuses_a_result_past_its_limit(uniform, monkeypatch):
    monkeypatch.setattr(pooling, "MOST_BYTES", 1000)
    with pytest.raises(UsageError, match=r"select\(layer="):
        uniform.pool()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.activations.norms("resid_pots"), "Did you mean 'resid_post'"),
        (lambda t: t.activations.norms("embed"), "was not recorded"),
        (lambda t: t.activations.norms("expert_ids"), r"see trace\.experts"),
        (lambda t: t.activations.pca(), "takes one layer"),
        (lambda t: t.activations.pca(9), "has layers 0 to 2"),
        (lambda t: t.activations.pca(0, 17), "16 at most"),
        (lambda t: t.activations.project(np.ones(5)), r"needs \(16,\) or \(3, 16\)"),
        (lambda t: t.activations.project(np.zeros(16)), "is zero"),
        (lambda t: t.activations.project("up"), "must be numbers"),
        (lambda t: t.pool(how="max"), "'mean' or 'last'"),
        (lambda t: t.pool("expert_ids"), "takes no mean of expert_ids"),
    ],
)
def test_bad_arguments_say_what_to_do(uniform, call, message):
    with pytest.raises(UsageError, match=message):
        call(uniform)
