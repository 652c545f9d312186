"""The manual's page on interventions runs as it is written."""

import numpy as np
import pytest

from tests.support.fleet import MIXTRAL_HERE
from tests.support.pages import python_blocks
from tests.support.scripts import run_cells
from tests.support.truth import greedy


@pytest.mark.engine(MIXTRAL_HERE)
def test_the_pages_cells_run_and_change_the_model(llm, tmp_path):
    given = {"llm": llm, "greedy": greedy(8)}
    found = run_cells(python_blocks("docs/guides/interventions.md"), llm, tmp_path, given, layer=2)
    assert found["control"].outputs[0].token_ids != found["treated"].outputs[0].token_ids
    assert list(found["ablated"].requests.interventions) == ["0", "1", "2", "3"]
    assert not np.isin(found["routed"][0].expert_ids.sel(moe_layer=2), [3, 7]).any()
    assert found["block"].saved["largest"].dims == ("token", "layer")
