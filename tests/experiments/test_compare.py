"""``compare`` on stores whose every value is known."""

import shutil
import subprocess
import sys
import tracemalloc
from contextlib import closing
from dataclasses import replace
from itertools import count

import dask
import numpy as np
import pytest

from lensvllm import LensError, compare, open_trace
from lensvllm.analysis import arguments
from lensvllm.analysis.comparing import differences, divergence
from lensvllm.analysis.comparing.tallies import Spread
from lensvllm.plan.routing import RoutingRule
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.store.location import Location
from lensvllm.store.writer import Writer
from lensvllm.views.figures.static_svg import to_svg
from tests.support.traces import append_requests, header, random_sites, request, row_count

RULE = RoutingRule(8, 2)
TEXTS = [("The cat", " sat"), ("Hi", " you"), ("<b>$x$", "</b>")]
REQUESTS = [request(*texts, prompt_index=i) for i, texts in enumerate(TEXTS)]
STARTS = np.cumsum([0, *map(row_count, REQUESTS)])


@pytest.fixture
def write(tmp_path):
    names = count()

    def write(sites, requests=REQUESTS, layout=None, **options):
        head = header(sites, **{"rule": RULE if "expert_ids" in sites else None, **options})
        head = replace(head, layout=replace(head.layout, **layout or {}))
        path = tmp_path / f"{next(names)}.zarr"
        with closing(Writer(Location.parse(path), head, "w-")) as writer:
            append_requests(writer, requests, sites, head.vocabulary)
            writer.commit(complete=True)
        return open_trace(path)

    return write


def values(**options):
    return random_sites(STARTS[-1], rule=RULE, **options)


def test_a_trace_against_itself_gives_zero_even_where_it_is_not_finite(write):
    sites = values()
    sites["resid_post"][3, 1, :3] = np.nan, np.inf, -np.inf
    trace = write(sites)
    same = compare(trace, trace)
    assert same.identical
    assert same.error.dims == ("token", "layer")
    assert same.error.shape == (STARTS[-1], 3)
    assert all((one == 0).all() for one in same.errors.values())
    assert (same.first_difference, same.changed_token) == (None, None)
    assert same.flips.empty
    assert {"request", "position", "layer", "margin"} <= set(same.flips)
    assert (same.saturation == 1).all()
    assert "no difference" in same.summary
    assert "no difference" in to_svg(same.plot())
    overflowed = compare(write(values()), trace)
    assert np.argwhere(np.isinf(overflowed.error.values)).tolist() == [[3, 1]]
    assert overflowed.first_difference.error == np.inf


def test_one_planted_change_is_found_at_its_token_and_layer(write):
    a, b = values(), values()
    a["resid_post"][STARTS[1] + 3, 2] = [3, 4, 0, 0, 0, 0, 0, 0]
    b["resid_post"][STARTS[1] + 3, 2] = [3, 4, 0, 0, 0, 0, 0, 1]
    found = compare(write(a), write(b))
    first = found.first_difference
    assert (first.request, first.position, first.layer, first.site) == (1, 3, 2, "resid_post")
    assert (first.token_text, first.error) == ("y", pytest.approx(1 / 5))
    assert np.count_nonzero(found.error) == 1
    assert found.pairs.error.tolist() == pytest.approx([0, 1 / 5, 0])
    assert found.pairs.first_layer.dropna().to_dict() == {1: 2}
    assert not found.identical
    assert 'request 1, at position 3 ("y"), in resid_post of layer 2' in found.summary


def test_one_bit_counts_unless_a_tolerance_is_given(write):
    a, b = values(), values()
    a["resid_post"][1, 0, 0], b["resid_post"][1, 0, 0] = 1e-42, 2e-42
    b["resid_post"][5, 1] *= 1.5
    a, b = write(a), write(b)
    assert compare(a, b).first_difference.position == 1
    assert compare(a, b, tolerance=1e-3).first_difference.position == 5
    assert compare(a, b, tolerance=0.6).identical


def test_within_a_token_the_first_difference_follows_the_order_of_computation(write):
    b = values()
    b["resid_post"][2, 1:] += 1
    b["router_logits"][2, 1:] += 1
    b["resid_post"][3, 0] += 1
    first = compare(write(values()), write(b)).first_difference
    assert (first.position, first.layer, first.site) == (2, 1, "router_logits")


def test_image_features_enter_before_their_layer_computes_anything(write):
    a, b = ({**values(), "deepstack": values()["resid_post"]} for _ in "ab")
    for site in ("resid_post", "router_logits", "deepstack"):
        b[site][2, 1:] += 1
    assert compare(write(a), write(b)).first_difference.site == "deepstack"


def test_the_order_of_a_tokens_experts_does_not_count(write):
    b = values()
    b |= {site: b[site][..., ::-1] for site in ("expert_ids", "expert_weights")}
    assert compare(write(values()), write(b)).identical
    b["expert_weights"] = values()["expert_weights"]
    assert compare(write(values()), write(b)).first_difference.site == "expert_weights"


def test_a_flip_is_listed_with_its_experts_and_margins_and_lowers_saturation(write):
    sides, row = [values(), values()], STARTS[2] + 4
    scores = ([0.4, 0.21, 0.19] + [0.04] * 5, [0.4, 0.15, 0.25] + [0.04] * 5)
    for sites, shares in zip(sides, scores, strict=True):
        sites["router_logits"][row, 1] = np.log(shares)
        sites["expert_ids"], sites["expert_weights"] = RULE.choose(sites["router_logits"])
    found = compare(*(write(sites, moe_layers=[1, 5, 6]) for sites in sides))
    (flip,) = found.flips.itertuples()
    assert (flip.request, flip.position, flip.layer) == (2, 4, 5)
    assert (flip.dropped, flip.added) == ((1,), (2,))
    assert (flip.margin, flip.margin_b) == pytest.approx((0.02, 0.10), rel=1e-4)
    assert found.saturation.values == pytest.approx([1, 1 - 0.5 / STARTS[-1], 1])
    dense = np.array([[0.4, 0.21, 0], [0.4, 0, 0.25]]) / [[0.61], [0.65]]
    expected = np.linalg.norm(dense[1] - dense[0]) / np.linalg.norm(dense[0])
    assert found.errors.expert_weights[row, 1] == pytest.approx(expected, rel=1e-4)
    assert "a used expert 1, and b expert 2" in found.summary
    dots = found.plot(site="router_logits").data[1]
    assert (list(dots.x), list(dots.y)) == ([4], [5])
    without_logits = (write({"expert_ids": sites["expert_ids"]}) for sites in sides)
    assert compare(*without_logits).flips.margin.isna().tolist() == [True]


def predictions(first, second, rows=10):
    ids, logprobs = np.tile([1, 2], (rows, 1)), np.tile([-1.0, -9], (rows, 1))
    ids[8], logprobs[8] = (first, second), (-1, -1 - first / 1000)
    return {"next_logprob": -np.ones(rows), "top_token_ids": ids, "top_logprobs": logprobs}


def test_comparison_stops_at_the_first_changed_token_and_gives_its_gap(write):
    layout, stream = {"widths": {"candidate": 2}}, random_sites(10)
    a = write(stream | predictions(97, 105), [request("The cat", " sat")], layout)
    stream["resid_post"][9] += 1
    b = write(stream | predictions(105, 97), [request("The cat", " sit")], layout)
    found = compare(a, b)
    change = found.changed_token
    assert (change.position, change.token_text, change.token_text_b) == (9, "a", "i")
    assert change.generated
    assert (change.gap, change.gap_b) == pytest.approx((0.097, 0.105), rel=1e-4)
    assert found.error.position.values.tolist() == list(range(9))
    assert not found.error.any()
    assert np.isnan(found.errors.next_logprob.values).tolist() == [False] * 8 + [True]
    assert found.errors.top_token_ids.values.tolist() == [0] * 8 + [1]
    assert "0.097 nats in a" in found.summary
    assert np.isnan(compare(a.select(position=slice(5)), b).changed_token.gap)


def test_the_summary_tells_prompts_sampling_and_length_apart(write):
    def against(output, prompt="The cat", **settings):
        items = [request("The cat", " sat"), request(prompt, output, settings=settings)]
        return compare(*(write(random_sites(row_count(item)), [item]) for item in items))

    assert "first prompt token that differs" in against(" sat", "The dog").summary
    assert "sampled without a seed" in against(" sit", temperature=1.0).summary
    assert "settings differ too, in top_k" in against(" sit", top_k=3).summary
    shorter = against(" s")
    assert (shorter.changed_token, shorter.identical) == (None, False)
    assert "longer than their partners" in shorter.summary


def test_pairs_hold_one_request_against_many_in_any_order(write):
    one = random_sites(10)["resid_post"]
    many = np.concatenate([one * (1 + n / 10) for n in range(4)])
    a, b = write({"resid_post": one}, REQUESTS[:1]), write({"resid_post": many}, REQUESTS[:1] * 4)
    found = compare(a, b, pairs=((0, n) for n in (3, 0, 1)))
    assert found.pairs.request_b.tolist() == [3, 0, 1]
    assert found.pairs.error.tolist() == pytest.approx([0.3, 0, 0.1], abs=1e-6)
    assert found.error.request_b.values.tolist() == [3] * 10 + [0] * 10 + [1] * 10
    assert "3 requests of b (see pairs=)" in compare(a, b).summary


def test_selections_joins_and_other_layers_meet_in_what_both_hold(write):
    stream = values(layers=4)["resid_post"]
    a = write(values(layers=4))
    other = stream[:, [1, 3, 0]].copy()
    other[STARTS[2] + 7, 1] *= 2
    first = write({"resid_post": other[: STARTS[1]]}, REQUESTS[:1], layers=[1, 3, 9])
    rest = write({"resid_post": other[STARTS[1] :]}, REQUESTS[1:], layers=[1, 3, 9])
    joined = open_trace([first.path, rest.path])
    found = compare(a.select(generated=True), joined.select(request=[0, 2]))
    assert found.error.layer.values.tolist() == [1, 3]
    assert found.error.position.values.tolist() == [7, 8, 9, 6, 7, 8]
    assert np.argwhere(found.error.values).tolist() == [[4, 1]]
    assert (found.first_difference.request, found.first_difference.layer) == (2, 3)
    assert "router_logits, expert_ids, expert_weights; 3 layers; 1 request of a" in found.summary
    assert compare(a.select(layer=1), joined).identical
    assert list(compare(a, a, sites="router").errors) == list(values())[1:]


def test_what_cannot_be_compared_is_refused_with_the_reason(write):
    a, stream = write(values()), {"resid_post": values()["resid_post"]}
    reversed_bytes = Vocabulary.from_pieces([bytes([255 - i]) for i in range(256)])
    wide = RoutingRule(16, 2)
    cases = {
        "needs a Trace, and got a Dataset": (a.dataset, {}),
        "'hidden': 8} in a.*'hidden': 16} in b": (write(values(hidden=16)), {}),
        "Cannot compare router_logits": (write(random_sites(24, rule=wide), rule=wide), {}),
        "nothing in common.*of layers 7 to 9": (write(stream, layers=[7, 8, 9]), {}),
        "different tokenizers": (write(stream, vocabulary=reversed_bytes), {}),
        "from its first token": (write(random_sites(2), [request("no")]), {}),
        "one mean a request": (write(stream, layout={"pooled": True}), {}),
        "request 5 of trace b": (a, {"pairs": [(0, 5)]}),
        "holds 0, which is no pair": (a, {"pairs": (0, 1)}),
        "pairs is empty": (a, {"pairs": []}),
        "Did you mean 'resid_post'": (a, {"sites": "resid_pos"}),
        "tolerance=-1": (a, {"tolerance": -1}),
    }
    for message, (b, options) in cases.items():
        with pytest.raises(LensError, match=message):
            compare(a, b, **options)
    with pytest.raises(LensError, match="share no request number"):
        compare(a.select(request=0), a.select(request=1))
    with pytest.raises(LensError, match="no row in common"):
        compare(a.select(generated=True), a.select(generated=False))
    dense = compare(a, write(stream))
    for ask in (lambda: dense.flips, lambda: dense.saturation):
        with pytest.raises(LensError, match="needs expert_ids"):
            ask()
    for options in ({"pair": 3}, {"site": "embed"}):
        with pytest.raises(LensError, match=r"not a line|was not compared"):
            dense.plot(**options)


def test_tokens_stay_text_in_the_page_and_the_figure(write):
    pieces = Vocabulary.from_pieces([b"<img src=x>", b"<b>", b"$x$"])
    sides = [
        write(random_sites(2, seed=n), [request([0], [0, n])], vocabulary=pieces) for n in (1, 2)
    ]
    joined = open_trace([side.path for side in sides])
    found = compare(joined, joined, pairs=[(0, 1), (1, 0)])
    assert "&lt;img" in found._repr_html_()
    assert "&lt;b&gt;</td>" in found._repr_html_()
    layout = found.plot().layout
    for text in (found._repr_html_(), layout.title.subtitle.text, *layout.xaxis.ticktext):
        assert "<img" not in text
        assert "<b>" not in text


def test_stores_are_read_in_blocks_and_a_long_request_keeps_its_spike(write, monkeypatch):
    monkeypatch.setattr("lensvllm.analysis.rows.blockwise.SHARD_BYTES", 1 << 20)
    stream, long = np.ones((8000, 2, 512), np.float32), [request("x" * 8000)]
    a = write({"resid_post": stream}, long)
    stream[7001, 1] = 3
    b = write({"resid_post": stream}, long)
    tracemalloc.start()
    try:
        with dask.config.set(num_workers=2):
            found = compare(a, b)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < stream.nbytes / 2
    assert (found.first_difference.position, found.first_difference.error) == (7001, 2)
    cells = found.plot().data[0].customdata
    assert (cells.shape, cells.max()) == ((2, 250), 2)


def test_a_large_comparison_keeps_no_errors_and_finds_the_same(write, monkeypatch):
    changed = values()
    for name, places in (("resid_post", np.s_[11:, 1:]), ("router_logits", np.s_[[12, 20], 1])):
        changed[name][places] = values(seed=1)[name][places]
    changed["expert_ids"], changed["expert_weights"] = RULE.choose(changed["router_logits"])
    a, b = write(values()), write(changed)
    small = compare(a, b)
    monkeypatch.setattr(divergence, "KEPT_ERRORS", 0)
    monkeypatch.setattr(differences, "_RUN_CELLS", 16)
    large = compare(a, b)
    errors = small.error.values
    row, layer = np.unravel_index(errors.argmax(), errors.shape)
    at = small.error[row]
    assert (
        f"median of {np.median(errors):.2g}, and reaches {errors.max():.2g} at request "
        f"{int(at.request)}, position {int(at.position)}, layer {layer}."
    ) in large.summary
    assert large.pairs.first_position.dropna().to_dict() == {1: 1, 2: 0}
    assert large.pairs.flips.tolist() == [0, 1, 1]
    assert (large.summary, large.first_difference) == (small.summary, small.first_difference)
    assert large.plot(2).to_json() == small.plot(2).to_json()
    assert all(getattr(large, n).equals(getattr(small, n)) for n in ("pairs", "flips", "errors"))
    assert large.saturation.identical(small.saturation)

    monkeypatch.setattr(arguments, "MOST_CELLS", 50)
    largest = compare(a, b)
    assert largest.summary == small.summary
    with pytest.raises(LensError, match="every error of resid_post needs a table of 24 x 3"):
        _ = largest.error


def test_a_small_comparisons_errors_outlive_the_stores(write):
    a, b = write(values()), write(values(seed=1))
    found, expected = compare(a, b), compare(a, b).errors
    for trace in (a, b):
        shutil.rmtree(trace.path)
    assert found.errors.identical(expected)


def test_the_median_of_passing_errors_rounds_as_that_of_all_of_them():
    random = np.random.default_rng(0)
    edges = np.float32([0.125, 0.375, 1.05, 9.95, 995, 1e-45, 3e37])
    near = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, np.inf)])
    for case in range(200):
        pool = [near[case % 7 :: 7], [*near, 0, np.inf], random.lognormal(size=9)][case % 3]
        errors = np.float32([*random.choice(pool, random.integers(1, 8)), np.nan])[:, None]
        spread = Spread()
        for start in range(0, len(errors), 3):
            spread.add(start, errors[start : start + 3])
        assert f"{spread.median:.2g}" == f"{np.nanmedian(errors):.2g}"
        assert (spread.largest, spread.row) == (np.nanmax(errors), np.nanargmax(errors))


def test_comparing_imports_neither_torch_nor_vllm(write):
    code = (
        "import sys, lensvllm; sys.modules.update(torch=None, vllm=None, transformers=None); "
        "found = lensvllm.compare(*map(lensvllm.open_trace, sys.argv[1:])); "
        "print(found, len(found.flips)); assert 'plotly' not in sys.modules; found.plot()"
    )
    paths = write(values()).path, write(values(seed=1)).path
    done = subprocess.run([sys.executable, "-c", code, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Experts flipped" in done.stdout


def test_selections_with_other_gaps_are_matched_row_by_row(write):
    a, b = values(), values()
    b["resid_post"] *= 1 + np.arange(STARTS[-1], dtype=np.float32)[:, None, None]
    kept = np.random.default_rng(0).random((2, STARTS[-1])) < 0.7
    found = compare(write(a).select(where=kept[0]), write(b).select(where=kept[1]))
    # A row's error is its number in the whole trace.
    np.testing.assert_allclose(found.error[:, 0], np.flatnonzero(kept.all(0)), rtol=1e-5)
