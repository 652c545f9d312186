"""The plugin never stops an engine, opens no door, and says so when it is absent."""

import os
import subprocess
import sys
import types

import pytest

from lensvllm import LensError, capture
from lensvllm.engine import plugin
from tests.support.fleet import MIXTRAL
from tests.support.truth import generate


def test_registering_survives_a_vllm_that_has_moved_its_worker():
    code = """
import sys, types
sys.modules["vllm"] = types.ModuleType("vllm")
from lensvllm.engine.plugin import register
register()
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")


@pytest.mark.engine(MIXTRAL.but(compiled=False, env={"VLLM_PLUGINS": "other"}))
def test_a_plugin_that_was_left_out_is_named_with_its_fix(llm, tmp_path):
    with (
        pytest.raises(LensError, match="add 'lensvllm' to that list"),
        capture(llm, tmp_path / "a"),
    ):
        pytest.fail("the block was entered")
    assert list(tmp_path.iterdir()) == []
    assert len(generate(llm)) == 3


def test_a_reply_that_vllm_could_not_send_becomes_an_error(monkeypatch):
    class Revision(str):
        pass

    monkeypatch.setattr("lensvllm.__version__", Revision("main"))
    reply = plugin.call(types.SimpleNamespace(), "version", {})
    assert (reply["kind"], "Revision" in reply["error"]) == ("TypeError", True)


@pytest.mark.engine(MIXTRAL)
def test_the_workers_method_takes_no_path_and_returns_errors_as_values(llm):
    assert "VLLM_ALLOW_INSECURE_SERIALIZATION" not in os.environ
    with capture(llm) as trace:
        generate(llm)
        read = {"mark": trace._source.sink.block.mark, "rank": 0, "segment": 0, "part": "log"}
        read |= {"offset": 0, "size": 9}
        for operation, arguments in [
            ("unknown", {}),
            ("read", read | {"mark": "another"}),
            ("read", read | {"part": "../.claimed"}),
            ("read", read | {"segment": "../0"}),
        ]:
            (reply,) = llm.collective_rpc(plugin.METHOD, args=(operation, arguments))
            assert set(reply) == {"error", "kind", "traceback"}
        assert llm.collective_rpc(plugin.METHOD, args=("read", read)) == [{"value": b'{"step": '}]


@pytest.mark.engine(MIXTRAL)
def test_workers_record_no_request_that_lacks_the_captures_mark(llm, monkeypatch):
    from tests.support.inspector import on_workers

    spooled = []

    def cell():
        with capture(llm):
            monkeypatch.setattr(
                "lensvllm.engine.client.ledger_adapter.mark_request", lambda *_: None
            )
            try:
                generate(llm)
            finally:
                spooled.extend(on_workers(llm, "spooled_bytes"))

    with pytest.raises(LensError, match="never recorded"):
        cell()
    assert spooled == [0]
