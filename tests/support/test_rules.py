"""The suite's own rules: no skip goes unnoticed, and no engine or browser starts unmarked."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.support.cache import ROOT
from tests.support.engines import Unavailable
from tests.support.hub import fetch

SKIPS = """
import pytest

NO_CHROMIUM = "Chromium is missing: install it"

@pytest.fixture
def absent(): pytest.skip("no fixture")
def test_passes(): pass
def test_call(): pytest.skip("later")
def test_fixture(absent): pass
def test_import(): pytest.importorskip("no_such_module")
def test_xfail(): pytest.xfail("later")
@pytest.mark.skipif(True, reason="later")
def test_marker(): pass
@pytest.mark.parametrize("x", [])
def test_no_cases(x): pass
def test_borrowed_reason(): pytest.skip(NO_CHROMIUM)
@pytest.mark.browser
def test_known(): pytest.skip(NO_CHROMIUM)
"""
NEEDS = """
import pytest
from tests.support.engines import Engine, Host
from tests.support.hub import fetch

@pytest.fixture
def browser(): pass
@pytest.fixture
def page(browser): pass
def test_passes(): pass
def test_page(page): pass
@pytest.mark.engine(Engine("llama"))
def test_engine(llm): pass
def test_host(): Host(Engine("llama")).start()
def test_fetch(): fetch("openai-community/gpt2")
def test_chromium():
    from tests.support.browser import chromium
    with chromium(): pass
"""


def run_suite(folder, files, *options):
    """Run these files under this suite's conftest. Give what each test, or module, came to."""
    for name, text in files.items():
        (folder / name).write_text(text)
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--junitxml=out.xml"]
    # Without a folder of its own, it would first clear away those of earlier runs.
    command.append(f"--basetemp={folder / 'temp'}")
    variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    variables |= {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = subprocess.run([*command, *options], cwd=folder, env=variables, capture_output=True)
    assert run.returncode == pytest.ExitCode.TESTS_FAILED, run.stdout
    cases = ElementTree.parse(folder / "out.xml").iter("testcase")
    return {c.get("name"): "".join(f"{e.tag}: {e.text}" for e in c) or "passed" for c in cases}


@pytest.mark.parametrize("options", [(), ("-p", "xdist", "-n", "1")], ids=["alone", "xdist"])
def test_every_kind_of_skip_fails_unless_its_reason_is_known(tmp_path, options):
    files = {"test_a.py": SKIPS, "test_b.py": "import pytest; pytest.importorskip('no_such_one')"}
    found = run_suite(tmp_path, files, "--continue-on-collection-errors", *options)
    assert found.pop("test_passes") == "passed"
    assert found.pop("test_known").startswith("skipped")
    assert len(found) == 8
    for name, outcome in found.items():
        assert outcome.startswith(("failure: Skipped for a", "error: Skipped for a")), name


def test_the_fast_tests_leave_out_what_is_marked_and_fail_what_should_be(tmp_path):
    (selection,) = [
        line.partition(":=")[2]
        for line in (ROOT / "Makefile").read_text().splitlines()
        if line.startswith("FAST :=")
    ]
    found = run_suite(tmp_path, {"test_a.py": NEEDS}, "-m", selection)
    assert found.pop("test_passes") == "passed"
    markers = {"test_host": "starts_engine", "test_fetch": "hub", "test_chromium": "browser"}
    assert found.keys() == markers.keys()
    for name, marker in markers.items():
        assert f"This test needs @pytest.mark.{marker}," in found[name]


@pytest.mark.starts_engine
def test_a_script_cannot_start_an_engine_from_an_unmarked_test(tmp_path):
    script = """
import subprocess, sys
from tests.support.engines import Engine

def test_script():
    code = f"import vllm; vllm.LLM(**{Engine('llama').arguments()})"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-500:]
"""
    found = run_suite(tmp_path, {"test_a.py": script})
    assert "This test needs @pytest.mark.starts_engine," in found["test_script"]


@pytest.mark.hub
def test_only_a_hub_out_of_reach_makes_a_model_unavailable(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(Unavailable, match="cannot be reached"):
        fetch("openai-community/gpt2")
    with pytest.raises(ValueError, match="Repo id"):
        fetch("not/a/name")
