"""The markers that keep a test out of ``make test-fast``. A test that lacks one fails."""

import os

import pytest

MARKERS = {
    "starts_engine": "starts vLLM, or loads its workers; implied by the engine marker",
    "browser": "starts Chromium; implied by the browser and page fixtures",
    "hub": "needs a model from the Hugging Face hub; implied by an engine of such a model",
}

_missing = set()


def _advice(marker):
    return f"This test needs @pytest.mark.{marker}, which keeps it out of make test-fast."


def require(marker):
    """Fail the running test unless it has the marker. Outside a test, do nothing."""
    if marker in _missing:
        pytest.fail(_advice(marker))


def pytest_configure(config):
    for marker, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: {meaning}")


def pytest_itemcollected(item):
    if item.get_closest_marker("engine"):
        item.add_marker("starts_engine")
        if item.callspec.params["engine"].on_hub:
            item.add_marker("hub")
    if item.get_closest_marker("server"):
        item.add_marker("starts_engine")
    if "browser" in item.fixturenames:
        item.add_marker("browser")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    _missing.update(marker for marker in MARKERS if not item.get_closest_marker(marker))
    with pytest.MonkeyPatch.context() as patch:
        if "starts_engine" in _missing:
            # This reaches scripts and kernels too. vLLM expects a number, and quotes what it got.
            patch.setitem(os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING", _advice("starts_engine"))
        try:
            return (yield)
        finally:
            _missing.clear()
