"""``lensvllm collect`` and ``lensvllm info``."""

import subprocess
import sys

import pandas as pd
import pytest

from lensvllm import open_trace
from lensvllm.cli import main
from lensvllm.corpus import collect_command
from tests.support.fleet import MIXTRAL
from tests.support.stores import add, numbered, writer
from tests.support.truth import assert_values

CSV = "\ufeffprompt;domain;output\r\nThe cat;prose;a\r\n\r\nx = 1;code;b\r\n"


@pytest.mark.engine(MIXTRAL)
def test_the_command_collects_a_file_with_its_labels_and_resumes(
    llm, engine, tmp_path, monkeypatch
):
    built = []
    monkeypatch.setattr(collect_command, "build_engine", lambda *asked: built.append(asked) or llm)
    (tmp_path / "p.csv").write_bytes(CSV.encode())
    command = ["collect", "some/model", str(tmp_path / "p.csv"), str(tmp_path / "t"), "--chat"]
    command += ["--layers=-1", "--moe-layers", "all", "--max-tokens", "3", "--dtype", "float32"]
    command += ["--param", "ignore_eos=true", "--engine", "max_num_seqs=4"]
    assert main(command) == 0
    assert built == [("some/model", {"dtype": "float32", "max_num_seqs": 4})]
    (tmp_path / "p.csv").write_bytes(f"{CSV}More;prose;c".encode())
    assert main(command) == 0
    trace = open_trace(tmp_path / "t")
    assert_values(trace, engine.path)
    assert trace.requests[["domain", "label_output", "output_tokens"]].values.tolist() == [
        ["prose", "a", 3],
        ["code", "b", 3],
        ["prose", "c", 3],
    ]
    assert "".join(trace.select(role="user").dataset.token_text.values) == "The catx = 1More"
    assert trace.dataset.sizes["layer"] == 1 < trace.dataset.sizes["moe_layer"]

    assert main([*command, "--temperature", "0"]) == 1
    assert main([*command, "--mode", "w", "--seed", str(2**64 - 1)]) == 1
    (tmp_path / "p.csv").write_bytes(CSV.replace("cat", "dog").encode())
    assert main(command) == 1
    assert len(built) == 2


@pytest.mark.engine(MIXTRAL)
def test_skipped_lines_are_listed_and_are_added_once_they_are_mended(llm, tmp_path, monkeypatch):
    notes = []
    monkeypatch.setattr(collect_command, "build_engine", lambda *_: llm)
    monkeypatch.setattr(collect_command, "_note", lambda message: notes.append(str(message)))
    command = ["collect", "some/model", str(tmp_path / "p.jsonl.gz"), str(tmp_path / "t")]
    command += ["--column", "instruction,input", "--skip-bad", "--layers", "0"]
    texts = [("Greet.", ""), ("", ""), ("Translate.", "Hund"), *[("", "")] * 21]

    def run():
        records = [{"instruction": a, "input": b, "n": n} for n, (a, b) in enumerate(texts)]
        pd.DataFrame(records).to_json(tmp_path / "p.jsonl.gz", orient="records", lines=True)
        assert main(command) == 0
        return open_trace(tmp_path / "t").requests[["prompt_index", "n", "prompt"]].values.tolist()

    assert run() == [[0, 0, "Greet."], [2, 2, "Translate.\n\nHund"]]
    assert notes[0] == "Skipping line 2: 'instruction' and 'input' are empty. Fill it in."
    assert notes[20:] == [
        "Skipping 2 more: line 23, line 24.",
        "2 prompts from 'instruction' and 'input', labelled with n (integers).",
        "For line 3, the model sees this text, with no chat template:\n  'Translate.\\n\\nHund'",
    ]
    texts[1] = "Count.", ""
    assert run()[2:] == [[1, 1, "Count."]]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["none.txt", "t"], "Cannot read none.txt"),
        (["p.csv", "t", "--column", "domian"], "Did you mean 'domain'?"),
        (["p.txt", "t", "--quoting", "none"], "Drop --quoting"),
        (["p.csv", "t", "--sites", "resid"], "resid_post"),
        (["p.csv", "t", "--tokens", "generated"], "--max-tokens"),
        (["p.csv", "."], "is not a trace"),
        (["p.csv", "p.csv/t"], "Cannot write to"),
        (["p.csv", "busy"], "Another capture is writing"),
    ],
)
def test_mistakes_are_reported_before_the_model_loads(
    arguments, said, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(collect_command, "build_engine", lambda *_: pytest.fail("the model loaded"))
    (tmp_path / "p.csv").write_bytes(CSV.encode())
    with writer("busy"):
        assert main(["collect", "some/model", *arguments]) == 1
    assert said in capsys.readouterr().err
    assert not (tmp_path / "t").exists()


def test_info_tells_the_size_and_state_of_one_store_or_several(tmp_path, capsys):
    whole = numbered(tmp_path / "a", [0, 1]).label(domain=["code", "prose"]).path
    with writer(tmp_path / "b") as out:
        add(out, [2])
        out.commit()
    assert main(["info", whole, "--verify"]) == 0
    said = capsys.readouterr().out
    for fact in ("2 requests, 11 rows", "code, prose", "state    complete", "passes"):
        assert fact in said
    assert main(["info", whole, str(tmp_path / "b")]) == 0
    said = capsys.readouterr().out
    assert "3 requests, 27 rows" in said
    assert "state    incomplete" in said
    (tmp_path / "a/resid_post/c.0.0.0").unlink()
    assert main(["info", whole, "--verify"]) == main(["info", str(tmp_path)]) == 1
    assert "c.0.0.0 is missing" in capsys.readouterr().err


def test_info_prints_any_label_on_a_terminal_that_knows_only_ascii(tmp_path, monkeypatch):
    store = numbered(tmp_path / "t", [0]).label(language="日本").path
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    said = subprocess.check_output([sys.executable, "-m", "lensvllm.cli", "info", store], text=True)
    assert "language  \\u65e5\\u672c" in said
