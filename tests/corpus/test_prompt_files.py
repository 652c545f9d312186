import bz2
import datetime
import gzip
import json
import re
import tracemalloc

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lensvllm.corpus.prompt_files import read_prompt_file
from lensvllm.errors import LensWarning, UsageError

pytestmark = pytest.mark.filterwarnings(
    "error::lensvllm.errors.LensWarning", "ignore:.*tabs.*quotes around a value are removed"
)

PROMPTS = ["The cat, it sat; twice", 'Café "au" lait\n\n  日本', " x"]
LABELS = {"domain": ["prose", None, "code"], "year": [2020, 2021, 2022]}


def table(separator):
    lines = [
        ("prompt", "domain", "year"),
        ('"The cat, it sat; twice"', "prose", "2020"),
        ('"Café ""au"" lait\n\n  日本"', "", "2021"),
        ('" x"', "code", "2022"),
    ]
    return [separator.join(line) for line in lines]


def json_lines():
    entries = zip(PROMPTS, *LABELS.values(), strict=True)
    return [
        json.dumps({"text": p, "domain": d, "year": y}, ensure_ascii=False) for p, d, y in entries
    ]


CLEAN = {
    "commas.csv": table(","),
    "semicolons.CSV": table(";"),
    "spaced.csv": table(", "),
    "tabs.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "excel.csv": ["sep=;", *(f"{line};;" for line in table(";")), ";;;;"],
    "pandas.csv": [f"{n - 1 if n else ''},{line}" for n, line in enumerate(table(","))],
    "lines.jsonl": json_lines(),
    "lines.json": json_lines(),
    "list.json": [f"[{','.join(json_lines())}]"],
    "indented.json": json.dumps(list(map(json.loads, json_lines())), indent=1).splitlines(),
}
CLEAN["indented.jsonl"] = CLEAN["indented.json"]


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_prompt_file(tmp_path / name, **options)


@pytest.mark.parametrize("name", CLEAN)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for ending in ("\n", "\r\n", "\r"):
            for text in ("\n".join(CLEAN[name]), "\n" + "\n \n".join(CLEAN[name]) + "\n\n"):
                file = read(tmp_path, name, text.replace("\n", ending).encode(encoding))
                assert (len(file), list(file), file.labels) == (3, PROMPTS, LABELS)


@pytest.mark.parametrize("order", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text", ["一 is one", "一\n二", "가\r나", "“Hi”\nyou", "日本\nJapan", "😀 x"]
)
def test_utf_16_that_starts_beyond_latin_1_needs_its_mark_or_its_name(tmp_path, order, text):
    assert list(read(tmp_path, "p.txt", f"\ufeff{text}".encode(order))) == text.splitlines()
    assert list(read(tmp_path, "p.txt", text.encode(order), encoding=order)) == text.splitlines()
    with pytest.raises(UsageError, match=r"line \d: .*--encoding .*utf-16-le"):
        read(tmp_path, "p.txt", text.encode(order))


def test_a_text_file_has_one_prompt_a_line_exactly_as_typed(tmp_path):
    file = read(tmp_path, "p.txt", '\ufeffa, "b" \r\n\r\n\ufeff  c\u2028d\x0ce\n\x1a')
    assert (list(file), file.labels) == (['a, "b" ', "  c\u2028d\x0ce"], {})


def test_json_lines_hold_conversations_token_ids_and_uneven_labels(tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    lines = [{"messages": chat}, {"messages": chat, "meta": {"a": 1}}, chat, [5, 6], "text"]
    file = read(tmp_path, "p.jsonl", "\n".join(map(json.dumps, lines)))
    assert list(file) == [chat, chat, chat, {"prompt_token_ids": [5, 6]}, "text"]
    assert file.labels == {"meta": [None, '{"a": 1}', None, None, None]}


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["007", "8"], ["007", "8"]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["12345678901234567890", "1"], ["12345678901234567890", "1"]),
        (["0.5", "NaN"], [0.5, None]),
        (["NA", "EU"], ["NA", "EU"]),
        (["TRUE", "false"], [True, False]),
    ],
)
def test_a_column_becomes_numbers_only_if_nothing_is_lost(tmp_path, cells, values):
    file = read(tmp_path, "p.csv", "prompt;n\n" + "\n".join(f"x;{cell}" for cell in cells))
    assert repr(file.labels["n"]) == repr(values)


@pytest.mark.parametrize("odd", ["1,5", "1,234.5", "\u22123", "(3.0)", "#DIV/0!", "about 5"])
def test_a_column_that_is_nearly_numbers_stays_text_with_a_warning(tmp_path, odd):
    with pytest.warns(LensWarning, match=f"'n' is read as text, since it holds '{re.escape(odd)}'"):
        file = read(tmp_path, "p.csv", f"prompt;n;day\na;1;2024-01-02\nb;{odd};\nc;2.5;")
    assert file.labels["n"] == ["1", odd, "2.5"]


def test_the_column_and_the_encoding_can_be_named(tmp_path):
    content = ("Frage;text\n" + "é" * 200_000 + ";b").encode("cp1252")
    file = read(tmp_path, "p.csv", content, column="Frage", encoding="cp1252")
    assert (list(file), file.labels) == (["é" * 200_000], {"text": ["b"]})
    with pytest.raises(UsageError, match="'ansi1' is not an encoding"):
        read(tmp_path, "p.csv", content, encoding="ansi1")


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("p.csv", "prompt\na\ncafé".encode("cp1252"), "line 3: this is not utf-8.*--encoding"),
        ("p.txt", "a\nb\0", "line 2: there is a NUL"),
        ("p.csv", "question,domain\na,b", "line 1: no column is called 'prompt'"),
        ("p.csv", "prompt,text\na,b", "line 1: .* could each be the prompt"),
        ("p.csv", "prompt,a,a\nx,y,z", "line 1: two columns are called 'a'"),
        ("p.csv", 'prompt,a\n"x\ny",1\nb, c,2', "line 4: there are 3 values.*double quotes"),
        ("p.csv", "prompt,a\nx", "line 2: there are 1 values"),
        ("p.csv", "prompt,a,\nx,y,z", "line 2: a value stands in a column with no name"),
        ("p.csv", 'prompt,a\nx,1\n"open,2\ny,3', "line 3: a double quote is not closed"),
        ("p.csv", "prompt,a\nx,1\nprompt,a\ny,2", "line 3: this repeats the header"),
        ("p.csv", "prompt,a\n,1", "line 2: 'prompt' is empty"),
        ("p.csv", "prompt,a\n", "holds no prompts"),
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": "b",}', "line 3: this is not valid JSON"),
        ("p.jsonl", '{"prompt": "a"}\n{"text": "b"}', "line 2: there is no 'prompt'"),
        ("p.jsonl", '{"prompt": 3}', "line 1: the prompt is 3"),
        ("p.jsonl", '{"prompt": "\\ud83d"}', "line 1: .*surrogates"),
        ("p.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: .*'prompt' comes twice"),
        ("p.csv", "prompt_token_ids\n1 2", "line 2: .*must hold a JSON list"),
        ("p.csv", "messages\n[{'role': 'user'}]", "line 2: .*must hold a JSON list"),
        ("p.json", '[\n"a",\n\n"b"\n"c"]', "record 2 on line 5: this is not valid JSON"),
        ("p.json", '["a",\n{"text": "b', "record 2 on line 2: this is not valid JSON"),
        ("p.json", '["a",\n{"text": ""}]', "record 2 on line 2: 'text' is empty"),
        ("p.json", '[{"text": "a", "text": "b"}]', "record 1 on line 1: .*comes twice"),
        ("p.json", '["a"\n]\n["b"]', "line 2: the list ends here, and the file goes on"),
        ("p.json", '// saved\n[\n"a"\n]', "line 1: .*not valid JSON.*'// saved'"),
        ("p.json", '{"text": {"0": "a", "1": "b"}}', "line 1: .*several texts.*orient='records'"),
        ("p.json", '{"text": ["a", "b"]}', "line 1: .*several texts"),
        ("p.jsonl", gzip.compress(b'"a"', mtime=0), "line 1: .*compressed file's name"),
        ("p.json", "[]", "holds no prompts"),
        ("p.json", '{"data": [{"text": "a"}]}', r"line 1: .*there are \['data'\]"),
        ("p.jsonl", '{"instruction": "a", "input": ""}', "--column instruction,input"),
        ("p.jsonl", '{"conversations": [{"from": "elf", "value": ""}]}', "line 1: .*from 'elf'"),
        ("p.jsonl", '{"conversations": [{"from": "gpt"}]}', "line 1: .*no text under 'value'"),
        ("p.jsonl.gz", gzip.compress(b'"a"\n' * 100, mtime=0)[:-10], "Cannot read .* cut short"),
        ("p.jsonl.gz", '"a"', "Cannot read .* not what its ending says"),
        ("p.parquet", "prompt\na", "Cannot read .* as Parquet"),
        ("p.parquet.gz", "", "is not a .txt"),
        ("p.xlsx", "PK", "is not a .txt"),
    ],
)
def test_a_faulty_file_names_the_line_and_the_cause(tmp_path, name, content, said):
    with pytest.raises(UsageError, match=said):
        read(tmp_path, name, content)


@pytest.mark.parametrize("name", ["p.json", "p.jsonl"])
@pytest.mark.parametrize(
    "content", ['```json\n[\n"a",\n"b"\n]\n```', '\n{\n "text": "a",\n "tags": [\n  "b"\n ]\n}']
)
def test_a_part_of_an_indented_value_never_passes_as_a_prompt(tmp_path, name, content):
    with pytest.raises(UsageError, match="line 2: a value of several lines starts here"):
        read(tmp_path, name, content, skip_bad=True)


def jsonl(*records):
    return "\n".join(map(json.dumps, records))


@pytest.mark.parametrize("name", ["commas.csv", "lines.jsonl", "list.json"])
def test_a_compressed_file_reads_as_the_plain_one(tmp_path, name):
    data = "\r\n".join(CLEAN[name]).encode("utf-8-sig")
    packed = {
        "gz": gzip.compress(data[:40]) + gzip.compress(data[40:]),
        "bz2": bz2.compress(data),
        "zst": pa.compress(data, "zstd", asbytes=True),
    }
    for ending, content in packed.items():
        file = read(tmp_path, f"{name}.{ending}", content)
        assert (list(file), file.labels) == (PROMPTS, LABELS)


@pytest.mark.parametrize("piece", [1, 2, 7])
def test_a_json_list_may_be_cut_into_pieces_anywhere(tmp_path, monkeypatch, piece):
    monkeypatch.setattr("lensvllm.corpus.formats.json_files._PIECE", piece)
    content = ' \n[ "a ], \ufeff\\"b" ,\n[5, 60]\n, 12.5e1,{"text": "\\ud83d\\ude00"}\n]\n'
    file = read(tmp_path, "p.json", content, skip_bad=True)
    assert list(file) == ['a ], \ufeff"b', {"prompt_token_ids": [5, 60]}, None, "😀"]
    ((place, problem),) = file.skipped.items()
    assert (place, problem[:20]) == ("record 3 on line 4", "the prompt is 125.0.")


def test_parquet_keeps_the_types_of_its_columns(tmp_path):
    frame = pd.DataFrame({"prompt": PROMPTS, **LABELS}, index=[7, 3, 4])
    frame["id"] = pd.array([2**63 - 1, None, 2**63 - 2], "Int64")
    frame["day"], frame["tags"] = datetime.date(2024, 1, 2), [["a"], [], None]
    frame["image"] = [{"bytes": b"x"}] * 3
    frame.to_parquet(tmp_path / "p.parquet", row_group_size=2)
    with pytest.warns(LensWarning, match="'image' is left out, and the model does not see it"):
        file = read_prompt_file(tmp_path / "p.parquet")
    assert list(file) == PROMPTS
    assert file.labels == LABELS | {
        "id": [2**63 - 1, None, 2**63 - 2],
        "day": ["2024-01-02"] * 3,
        "tags": ['["a"]', "[]", None],
    }


@pytest.mark.parametrize("index", [pd.RangeIndex(5, 11, 2), pd.Index([9, 2, 4])])
def test_a_named_index_that_pandas_saved_as_parquet_is_a_label(tmp_path, index):
    pd.DataFrame({"text": PROMPTS}, index.rename("id")).to_parquet(tmp_path / "p.parquet")
    assert read_prompt_file(tmp_path / "p.parquet").labels == {"id": list(index)}


@pytest.mark.parametrize("name", ["p.json", "p.jsonl.gz", "p.parquet"])
def test_prompts_are_never_all_in_memory(tmp_path, name):
    texts, path = [f"{n} {'word ' * 1000}" for n in range(2000)], tmp_path / name
    if name == "p.parquet":
        options = {"compression": None, "use_dictionary": False, "write_batch_size": 16}
        pq.write_table(pa.table({"text": texts}), path, **options)
    else:
        with (gzip.open if name.endswith(".gz") else open)(path, "wt") as out:
            out.write(json.dumps(texts) if name == "p.json" else jsonl(*texts))
    before, held = pa.total_allocated_bytes(), 0
    tracemalloc.start()
    try:
        for prompt, text in zip(read_prompt_file(path), texts, strict=True):
            assert prompt == text
            held = max(held, pa.total_allocated_bytes() - before)
        held += tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert held < sum(map(len, texts)) * 0.7


STRAY_QUOTES = [('"Well, he said', "a"), ("two", "b"), ('it is 6"', "c"), ("four", "d")]


@pytest.mark.parametrize("name", ["p.tsv", "p.csv"])
@pytest.mark.parametrize("order", [1, -1])
def test_quotes_that_would_merge_rows_with_tabs_need_a_choice(tmp_path, name, order):
    content = "\n".join("\t".join(row[::order]) for row in [("prompt", "kind"), *STRAY_QUOTES])
    for skip_bad in (False, True):
        with pytest.raises(UsageError, match=r"line 2: .*closes on line 4.*--quoting none"):
            read(tmp_path, name, content, skip_bad=skip_bad)
    file = read(tmp_path, name, content, quoting="none")
    assert list(zip(file, file.labels["kind"], strict=True)) == STRAY_QUOTES
    assert len(read(tmp_path, name, content, quoting="csv")) == 2


@pytest.mark.parametrize(
    ("name", "content", "said", "enclosed", "as_typed"),
    [
        ("p.csv", 'text,n\n"a,1\nb",2', "line 2: .*closes on line 3", ["a,1\nb"], ['"a', 'b"']),
        ("p.tsv", 'text\n"a\nb"', "line 2: .*closes on line 3", ["a\nb"], ['"a', 'b"']),
        ("p.tsv", 'text\tn\n"Hi"\t1', "line 2: .*quotes .* are removed", ["Hi"], ['"Hi"']),
    ],
)
def test_other_doubtful_quotes_enclose_a_value_with_a_warning(
    tmp_path, name, content, said, enclosed, as_typed
):
    with pytest.warns(LensWarning, match=f"{said}.*--quoting none"):
        assert list(read(tmp_path, name, content)) == enclosed
    assert list(read(tmp_path, name, content, quoting="csv")) == enclosed
    assert list(read(tmp_path, name, content, quoting="none")) == as_typed


def test_quoting_none_is_refused_for_a_file_that_is_quoted(tmp_path):
    with pytest.raises(UsageError, match="'prompt'; there are \\['\"prompt\"'"):
        read(tmp_path, "p.tsv", '"prompt"\t"n"\n"a"\t"b"', quoting="none")
    with pytest.raises(UsageError, match=r"line 2: .*drop --quoting none"):
        read(tmp_path, "p.tsv", 'prompt\tn\n"a\nb"\t1', quoting="none")


def test_sharegpt_records_are_chats_in_every_format(tmp_path):
    said = [("system", "Be brief"), ("human", "Hi"), ("gpt", "Hello")]
    turns = [{"from": who, "value": text, "weight": 1} for who, text in said]
    frame = pd.DataFrame({"id": ["x"], "conversations": [turns]})
    frame.to_json(tmp_path / "p.json", orient="records")
    frame.to_parquet(tmp_path / "p.parquet")
    frame.assign(conversations=json.dumps(turns)).to_csv(tmp_path / "p.csv")
    for name in ("p.json", "p.parquet", "p.csv"):
        file = read_prompt_file(tmp_path / name)
        assert file.labels == {"id": ["x"]}
        assert list(file) == [
            [
                {"role": "system", "content": "Be brief"},
                {"role": "user", "content": "Hi"},
                {"role": "assistant", "content": "Hello"},
            ]
        ]
    assert list(read(tmp_path, "p.jsonl", jsonl({"text": "a", "conversations": turns}))) == ["a"]
    with pytest.warns(LensWarning, match="does not see the column 'system'"):
        read(tmp_path, "p.jsonl", jsonl({"conversations": turns, "system": "Be kind"}))


ALPACA = jsonl(
    {"instruction": "Greet."},
    {"instruction": "Add 1.", "input": 0},
    {"instruction": "Shout.", "input": " "},
    {"instruction": "Translate.", "input": "Hund"},
)


def test_a_prompt_can_be_made_of_several_columns(tmp_path):
    for column in (["instruction", "input"], "instruction,input"):
        file = read(tmp_path, "p.jsonl", ALPACA, column=column)
        assert list(file) == ["Greet.", "Add 1.\n\n0", "Shout.", "Translate.\n\nHund"]
        assert file.labels == {}
    with (
        pytest.warns(LensWarning, match="'input' is read as text"),
        pytest.warns(LensWarning, match=r"not see the column 'input'.* instruction,input"),
    ):
        assert "Hund" in read(tmp_path, "p.jsonl", ALPACA, column="instruction").labels["input"]
    with pytest.warns(LensWarning, match=r"not see the column 'instruction'.* instruction,input"):
        read(tmp_path, "p.csv", "instruction,input\nTranslate.,Hund", column="input")
    with pytest.raises(UsageError, match=r"no column is called 'inptu'.*Did you mean 'input'"):
        read(tmp_path, "p.jsonl", ALPACA, column="instruction,inptu")
    with pytest.raises(UsageError, match="Only texts can be put together"):
        read(tmp_path, "p.jsonl", jsonl({"a": "x", "b": [1]}), column="a,b")
    assert list(read(tmp_path, "p.csv", '"a,b",a,b\nx,y,z', column="a,b")) == ["x"]


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ([4, "1/2", None, 0.5], ["4", "1/2", None, "0.5"]),
        ([1, True, float("nan")], ["1", "true", None]),
        ([2**64, 1], ["18446744073709551616", "1"]),
        ([2**53 + 1, 0.5], ["9007199254740993", "0.5"]),
    ],
)
def test_a_column_that_no_kind_of_label_holds_exactly_is_text(tmp_path, given, kept):
    with pytest.warns(LensWarning, match="'answer' is read as text"):
        file = read(tmp_path, "p.jsonl", jsonl(*({"text": "x", "answer": v} for v in given)))
    assert file.labels["answer"] == kept


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.jsonl", '\n{"text": "a", "n": 1}\n{"text": ""}\n{"tex\n{"text": "b", "n": 2}'),
        ("p.csv", "text,n\na,1\n,x\ntoo,many,cells\nb,2"),
    ],
)
def test_bad_rows_can_be_skipped_and_the_others_keep_their_places(tmp_path, name, content):
    with pytest.raises(UsageError, match=r"line 3: 'text' is empty.*--skip-bad"):
        read(tmp_path, name, content)
    file = read(tmp_path, name, content, skip_bad=True)
    assert (list(file), file.labels) == (["a", None, None, "b"], {"n": [1, None, None, 2]})
    assert list(file.skipped) == ["line 3", "line 4"]
    with pytest.raises(UsageError, match="no column is called 'other'"):
        read(tmp_path, name, content, column="other", skip_bad=True)
