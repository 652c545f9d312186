"""The code of the pages on views and analysis runs."""

import pytest

from tests.support.cache import ROOT
from tests.support.fleet import LLAMA
from tests.support.pages import python_blocks
from tests.support.scripts import run_cells


def run_page(page, llm, folder):
    (folder / "notebooks").symlink_to(ROOT / "notebooks")
    return run_cells(python_blocks(page), llm, folder, {"llm": llm})


@pytest.mark.engine(LLAMA)
def test_the_views_page_runs(llm, tmp_path):
    made = run_page("docs/views.md", llm, tmp_path)
    assert made["explorer"].focus.token == (4, 3)
    assert "Expert utilization" in (tmp_path / "run.html").read_text()
    assert len(made["inside"]) == 1


@pytest.mark.engine(LLAMA)
def test_the_analysis_page_runs(llm, tmp_path):
    made = run_page("docs/analysis.md", llm, tmp_path)
    assert made["weights"].query_text.values.tolist() == made["lens"].token_text.values.tolist()
