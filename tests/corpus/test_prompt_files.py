import json

import pytest

from lensvllm.corpus.prompt_files import PromptFile
from lensvllm.errors import UsageError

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
}


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return PromptFile(tmp_path / name, **options)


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
        (["1,5", "2"], ["1,5", "2"]),
        (["12345678901234567890", "1"], ["12345678901234567890", "1"]),
        (["0.5", "NaN"], [0.5, None]),
        (["NA", "EU"], ["NA", "EU"]),
        (["TRUE", "false"], [True, False]),
    ],
)
def test_a_column_becomes_numbers_only_if_nothing_is_lost(tmp_path, cells, values):
    file = read(tmp_path, "p.csv", "prompt;v\n" + "\n".join(f"x;{cell}" for cell in cells))
    assert repr(file.labels["v"]) == repr(values)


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
        ("p.jsonl", '{"text": "a", "n": 1}\n{"text": "b", "n": "x"}', "line 2: 'n' is 'x'"),
        ("p.xlsx", "PK", "is not a .txt"),
    ],
)
def test_a_faulty_file_names_the_line_and_the_cause(tmp_path, name, content, said):
    with pytest.raises(UsageError, match=said):
        read(tmp_path, name, content)
