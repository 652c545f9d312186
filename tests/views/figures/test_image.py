"""The figure that lays values over an image, and the places behind it."""

import numpy as np
import pytest

from lensvllm import LensError, open_trace
from lensvllm.views.figures.static_svg import to_svg
from tests.views.cases import pictured


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return pictured(tmp_path_factory.mktemp("pictured") / "trace.zarr")


def test_places_follow_the_tiles_past_the_text_between_them(trace, tmp_path):
    places = trace.select(request=1, position=slice(2, None)).image_places()
    assert places.image.values.tolist() == [0, 0, 0, -1, 0, 0, 0, 0, 0, -1]
    x = [0.375, 0.125, 0.375, np.nan, 0.625, 0.875, 0.625, 0.875, 0.5, np.nan]
    np.testing.assert_array_equal(places.x, x)
    np.testing.assert_array_equal(places.y[:3], [0.25, 0.75, 0.75])
    np.testing.assert_array_equal(places.width[-3:-1], [0.25, 1])
    left = trace.select(where=trace.image_places().x < 0.5)
    assert left.dataset.position.values.tolist() == [1, 2, 3, 4]
    saved = trace.select(request=1).save(tmp_path / "saved", progress=False)
    for one in (saved, open_trace([trace.path, saved.path]).select(request=2)):
        assert one.image().getpixel((0, 0)) == (255, 0, 0)
    assert "thumbnails" not in trace.requests


def test_each_value_lies_over_its_rows_place(trace):
    values = trace.dataset.position.astype(float).rename("<b>place")
    for given in (values, trace[1].position.astype(float).rename("<b>place")):
        figure = trace.plot.image(given)
        assert [one.z.tolist() for one in figure.data] == [[[1, 2], [3, 4]], [[6, 7], [8, 9]]]
        assert [one.x.tolist() for one in figure.data] == [[0.125, 0.375], [0.625, 0.875]]
    assert figure.layout.yaxis.range == (1, 0)
    assert "<b>" not in figure.layout.title.text
    assert figure.layout.images[0].source in to_svg(figure)
    assert trace.plot.image(values, tiles="whole").data[0].z.tolist() == [[10]]


def test_token_ids_are_written_as_text_and_missing_rows_stay_clear(trace):
    figure = trace.plot.image(trace.select(position=slice(2, None)).dataset.token_id)
    assert [[word.strip("·␣ ") for word in line] for line in figure.data[0].text] == [
        ["", "saw"],
        ["the", "x"],
    ]
    assert np.isnan(figure.data[0].z[0, 0])


def test_what_cannot_be_drawn_says_why(trace):
    rows = trace.dataset
    for values, options, said in (
        (rows.resid_post, {}, "Choose along the others"),
        (rows.position.values, {}, "must be a DataArray"),
        (rows.position, {"request": 0}, "Request 0 has no image"),
        (rows.position, {"image": 1}, "image=1 is not there"),
        (trace.select(modality="text").dataset.position, {}, "lacks the rows of image 0"),
        (rows.position.assign_coords(token_id=rows.token_id + 1), {}, "of other tokens"),
    ):
        with pytest.raises(LensError, match=said):
            trace.plot.image(values, **options)
