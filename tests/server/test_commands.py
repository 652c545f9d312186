"""``lensvllm serve`` and ``lensvllm check URL``, and what is wrong before a server is reached."""

import os
import subprocess
import sys
from contextlib import nullcontext

import pytest

import lensvllm
from lensvllm import Steer, capture
from lensvllm.cli import main
from lensvllm.engine.api_server.launch import _allowed_plugins
from lensvllm.errors import ServerError, UnsupportedError, UsageError
from lensvllm.server.settings import VARIABLE, Settings, take_own_flags
from tests.server.fleet import EMBEDDING, MOE, MOES, NAMED, VECTOR, WIDE, complete, ids, on_one
from tests.support.servers import KEY, Served, free_port
from tests.support.truth import assert_values

TAPPED = ("--compile-taps", "--tap-layers", "1:3", "--no-eager-blocks")


def verdicts(capsys, *words):
    status = main(["check", *words])
    return status, [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]


@pytest.mark.server(MOE, WIDE, EMBEDDING, matrix=[*MOES, NAMED])
def test_check_passes_a_sound_server(server, capsys):
    status, found = verdicts(capsys, server.url, "--api-key", KEY, "--reference", server.path)
    first = ["Not checked" if server.engine == EMBEDDING else "Passed"] * 2
    assert (status, [one for one in found if one != "Not compared"]) == (0, first + ["Passed"] * 2)


@on_one
def test_check_fails_a_server_that_steers_wrongly_or_gives_wrong_rows(server, capsys, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    with monkeypatch.context() as patch:
        patch.setattr("lensvllm.recording.request_options.Offer._factors", lambda *_: {})
        assert verdicts(capsys, server.url) == (1, ["Passed", "Not checked", "FAILED", "Passed"])
    monkeypatch.setattr("lensvllm.recording.assembly._all_layers", lambda parts: -parts[0])
    assert verdicts(capsys, server.url) == (1, ["FAILED", "Not checked", "FAILED", "Passed"])


@pytest.mark.server(WIDE, matrix=[Served("llama", compiled=True, spawn=True, flags=TAPPED)])
def test_a_server_says_which_taps_it_has_and_may_refuse_other_blocks(server):
    is_strict = "--no-eager-blocks" in server.engine.flags
    taps = lensvllm.describe(server.url, api_key=KEY).facts["compiled taps"]
    assert taps == ("resid_post 1, 2" if is_strict else "resid_post 0 to 3")
    with capture(server.url, api_key=KEY, layers=2, interventions=Steer(1, 0 * VECTOR)) as trace:
        complete(server.openai(trace.base_url), ids(9))
    assert not trace.steps.eager.any()
    assert_values(trace, server.path)
    refused = pytest.raises(UnsupportedError, match="--no-eager-blocks")
    with (
        pytest.warns(lensvllm.LensWarning, match="--tap- flags"),
        refused if is_strict else nullcontext(),
        capture(server.url, api_key=KEY, sites="mlp_out", layers=2) as trace,
    ):
        complete(server.openai(trace.base_url), ids(9))
    assert is_strict or trace.steps.eager.all()


@pytest.mark.starts_engine
def test_serve_finds_the_platform_in_a_new_process_and_lists_both_kinds_of_flag():
    command = [sys.executable, "-m", "lensvllm.cli", "serve", "--help=ParallelConfig"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "--compile-taps" in run.stdout.partition("--tensor-parallel-size")[0] != run.stdout


def test_own_flags_go_to_the_environment_and_all_others_to_vllm(monkeypatch):
    monkeypatch.setenv(VARIABLE, "--max-blocks 3 --lease-seconds 9")
    theirs = ["a/model", "--max-num-seqs", "12", "--api-key", "secret", "-tp", "2", "--max"]
    own = ["--tap-layers=-2:", "--compile-taps", "--tap-sites", "embed,router", "--max-blocks", "7"]
    assert take_own_flags([*theirs[:3], *own, *theirs[3:]]) == theirs
    assert "secret" not in os.environ[VARIABLE]
    expected = Settings(True, ["embed", "router"], slice(-2, None), max_blocks=7, lease_seconds=9)
    assert Settings.from_environment() == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-blocks 0", "--max-blocks=0"),
        ("--max-blocks many", "invalid int"),
        ("--lease-seconds nan", "--lease-seconds=nan"),
        ("--tap-layers 3", "need --compile-taps"),
        ("--compile-taps --tap-layers x", "is not a list such as"),
        ("--compile-taps --tap-sites resid", "no site 'resid'"),
    ],
)
def test_a_wrong_flag_is_refused_before_the_model_loads(flags, message, capsys, monkeypatch):
    monkeypatch.setenv(VARIABLE, "")
    assert main(["serve", "a/model", *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_serve_keeps_the_plugins_that_vllm_would_load(monkeypatch):
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    assert {"lensvllm", "lora_filesystem_resolver"} <= set(_allowed_plugins())
    monkeypatch.setenv("VLLM_PLUGINS", "mine")
    assert _allowed_plugins() == ["mine"]


@pytest.mark.parametrize(
    ("url", "key", "message"),
    [
        ("127.0.0.1:8000", None, "as in 'http://host:8000'"),
        ("http://", None, "is not a server's URL"),
        ("http://127.0.0.1:port", None, "is not a server's URL"),
        ("http://127.0.0.1:1/?key=a", None, "is not a server's URL"),
        ("http://me:secret@127.0.0.1:1", None, "Pass api_key= instead"),
        ("http://127.0.0.1:1/v1/lensvllm/b/0/v1", None, "cannot be nested"),
        ("http://127.0.0.1:1", "secret\nkey", "one line of ASCII"),
        ("http://127.0.0.1:1", b"secret", "must be text"),
    ],
)
def test_a_wrong_url_or_key_is_named_and_no_secret_is_quoted(url, key, message):
    with pytest.raises(UsageError, match=message) as error, capture(url, api_key=key):
        pass
    assert "secret" not in str(error.value)


def test_a_server_that_is_not_there_is_an_error_at_once(tmp_path):
    url = f"http://127.0.0.1:{free_port()}"
    with (
        pytest.raises(ServerError, match="has not answered \\("),
        capture(url, tmp_path / "a.zarr"),
    ):
        pass
    assert list(tmp_path.iterdir()) == []
