import pytest

from tests.support.stores import shrink_files


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    """A few hundred rows then span many chunks and files."""
    shrink_files(monkeypatch.setattr)
