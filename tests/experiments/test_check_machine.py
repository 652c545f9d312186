"""``lensvllm check`` passes a sound engine, and fails one whose steering does nothing."""

import contextlib
import io

import pytest

from lensvllm.cli import main
from tests.support.fleet import MIXTRAL_HERE


def run_command(llm, monkeypatch):
    monkeypatch.setattr("vllm.LLM", lambda *_, **__: llm)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main(["check", "some/model"])
    lines = printed.getvalue().splitlines()
    return status, [line[:6] for line in lines if line.startswith(("Passed", "FAILED"))]


@pytest.mark.engine(MIXTRAL_HERE)
def test_the_command_fails_only_the_part_that_is_broken(llm, monkeypatch):
    assert run_command(llm, monkeypatch) == (0, ["Passed"] * 5)
    monkeypatch.setattr("lensvllm.engine.worker.site_access.SiteAccess.write", lambda *_: None)
    # Compiled taps still steer, and so differ from the eager capture.
    assert run_command(llm, monkeypatch) == (1, ["Passed", "FAILED", "Passed", "FAILED", "Passed"])
