"""The code of the guides that read the sample runs."""

import pytest

from tests.support.cache import ROOT
from tests.support.fleet import MIXTRAL
from tests.support.pages import python_blocks
from tests.support.scripts import run_cells


def run_page(page, llm, folder):
    (folder / "notebooks").symlink_to(ROOT / "notebooks")
    return run_cells(python_blocks(page), llm, folder, {"llm": llm})


@pytest.mark.engine(MIXTRAL)
def test_the_views_page_runs(llm, tmp_path):
    made = run_page("docs/guides/views.md", llm, tmp_path)
    assert made["explorer"].focus.token == (4, 3)
    assert "Expert utilization" in (tmp_path / "run.html").read_text()
    assert set(made["explorer"].selection.requests.domain) == {"math"}


@pytest.mark.engine(MIXTRAL)
def test_the_pages_on_selecting_and_experts_run(llm, tmp_path):
    made = run_page("docs/guides/selecting.md", llm, tmp_path)
    assert made["text"].dataset.position.min() == 1
    made = run_cells(python_blocks("docs/guides/experts.md"), llm, tmp_path, {"llm": llm})
    assert made["table"].loc[("math", made["layer"], made["expert"]), "contrast_low"] > 0.3
    assert (made["added"] > 0).all()
