"""The code in the README and the manual runs, and its links lead somewhere."""

import ast
import re

import pytest

import lensvllm
from tests.server.fleet import MOE, OTHER, VECTOR
from tests.support.cache import ROOT
from tests.support.fleet import ASYNC, LLAMA, MIXTRAL_HERE
from tests.support.pages import python_blocks
from tests.support.scripts import run_cells
from tests.support.servers import KEY, NAME
from tests.support.truth import PROMPTS, greedy

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The tiny model has four layers, and the tests of remote stores start the real servers.
LOOPBACK = {"processes": False, "dashboard_address": None, "protocol": "tcp", "host": "127.0.0.1"}
STAND_INS = {
    "12": "2",
    "s3://": "memory://",
    '"tcp://scheduler:8786"': "**LOOPBACK",
    "num_workers=4": "num_workers=0",
}


def cells_of(page):
    pattern = "|".join(rf"(?<![\w.]){re.escape(old)}" for old in STAND_INS)
    return [re.sub(pattern, lambda found: STAND_INS[found[0]], c) for c in python_blocks(page)]


def run_page(page, llm, folder, **variables):
    return run_cells(cells_of(page), llm, folder, {"lensvllm": lensvllm, "llm": llm, **variables})


@pytest.mark.engine(MIXTRAL_HERE)
def test_the_readme_captures_and_the_format_page_reads_that_store(llm, tmp_path):
    run_page("README.md", llm, tmp_path)
    trace = lensvllm.open_trace(tmp_path / "run.zarr").label(domain=["prose", "code"])
    read = run_page("docs/format.md", llm, tmp_path)
    assert read["labels"] == {"domain": ["prose", "code"]}
    assert read["token_ids"][1].tolist() == trace.token_ids(1).tolist()


@pytest.mark.engine(MIXTRAL_HERE)
def test_the_recording_page_runs(llm, tmp_path):
    given = {
        "prompts": PROMPTS,
        "params": greedy(2),
        "messages": [{"role": "user", "content": "A"}],
    }
    made = run_page("docs/recording.md", llm, tmp_path, **given)
    assert (len(made["trace"]), made["vectors"].shape) == (4, (3, 1, 128))
    assert made["scores"].dataset.direction.values.tolist() == ["first"]


@pytest.mark.engine(MIXTRAL_HERE)
def test_the_probes_page_runs(llm, tmp_path):
    made = run_page("docs/probes.md", llm, tmp_path)
    assert made["scored"].dataset.direction.values.tolist() == ["sad"]
    assert made["steered"].kl.shape == (1, 2, 5)
    assert made["direction"].dims == ("layer", "hidden")


@pytest.mark.engine(LLAMA)
def test_the_compiled_taps_page_runs(llm, tmp_path):
    given = {"prompts": PROMPTS, "params": greedy(2), "vector": [1.0] * 128}
    assert len(run_page("docs/compiled-taps.md", llm, tmp_path, **given)["trace"]) == len(PROMPTS)


@pytest.mark.engine(ASYNC)
async def test_the_async_page_runs(llm, tmp_path, monkeypatch):
    monkeypatch.setattr(type(llm), "from_engine_args", lambda _: llm)
    monkeypatch.setattr("vllm.AsyncEngineArgs", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)
    (cell,) = cells_of("docs/async.md")
    await eval(compile(cell, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), made := {})
    assert made["trace"].requests.api_id.tolist() == ["france", "spain"]


@pytest.mark.server(MOE)
def test_the_servers_page_runs(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = {"key": KEY, "model": NAME, "happy": VECTOR, "formal": OTHER}
    for cell in cells_of("docs/servers.md"):
        exec(cell.replace("http://host:8000", server.url), made)
    assert made["trace"].requests.interventions.tolist() == ["0", ""]
    assert made["scores"] == made["trace"][0].resid_post_projection.values.tolist()


@pytest.mark.engine(MIXTRAL_HERE)
def test_the_corpora_page_runs(llm, tmp_path):
    seen = []
    given = {
        "texts": PROMPTS,
        "domains": ["a", "b", "a"],
        "rank": 0,
        "jobs": 1,
        "LOOPBACK": LOOPBACK,
    }
    made = run_page("docs/corpora.md", llm, tmp_path, train=seen.append, **given)
    assert sum(map(len, seen)) == 3 * made["rows"].dataset.sizes["token"]
    assert made["counts"].domain.values.tolist() == ["a", "b"]


@pytest.mark.engine(MIXTRAL_HERE)
def test_the_prompts_page_runs(llm, tmp_path):
    requests = run_page("docs/prompts.md", llm, tmp_path)["trace"].requests
    assert requests[["prompt", "id"]].values.tolist() == [["Greet.", 7], ["Translate.\n\nHund", 8]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
