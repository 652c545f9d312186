import pytest

from tests.views import cases


@pytest.fixture(scope="package")
def trace(tmp_path_factory):
    return cases.by_hand(tmp_path_factory.mktemp("views") / "hand.zarr")


@pytest.fixture(scope="package")
def dense(tmp_path_factory):
    return cases.by_hand(tmp_path_factory.mktemp("views") / "dense.zarr", ["resid_post"])


@pytest.fixture(scope="package")
def awkward(tmp_path_factory):
    return cases.awkward(tmp_path_factory.mktemp("views") / "awkward.zarr")


@pytest.fixture(scope="package")
def full(tmp_path_factory):
    return cases.by_hand(tmp_path_factory.mktemp("views") / "full.zarr", cases.USUAL + cases.INNER)


@pytest.fixture(scope="package")
def awkward_inside(tmp_path_factory):
    return cases.awkward(tmp_path_factory.mktemp("views") / "inside.zarr", with_inner=True)


@pytest.fixture(scope="module")
def browser():
    # By module, because Playwright's event loop would break asyncio in the tests that follow.
    from tests.support.browser import chromium

    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    """A page that fails its test if it asks the network for anything."""
    from tests.support.browser import offline_page

    with offline_page(browser, height=1400) as opened:
        yield opened
        assert opened.refused == []
        assert opened.evaluate("window.pwned") is None
