"""A DataFrame or a Hugging Face ``Dataset`` as the prompts of ``collect``."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from lensvllm import LensWarning, collect
from lensvllm.corpus.prompts import Corpus
from lensvllm.errors import UsageError
from lensvllm.store.corpus import Collected
from tests.support.fleet import LLAMA
from tests.support.truth import assert_values

BIG = 1234567890123456789
COLUMNS = {"text": ["a", "b", "c"], "id": [BIG, None, BIG + 1], "score": [0.1, 0.2, None]}


def dataset(columns):
    from datasets import Dataset

    return Dataset.from_dict(columns)


def read(table, labels=None, column=None):
    corpus = Corpus(table, labels, column)
    items = corpus.remaining(Collected.read(None, "w"), 1, io.BytesIO())
    decoded = {name: label.decode().tolist() for name, label in corpus.labels.items()}
    gapped = {n: [None if pd.isna(v) else v for v in values] for n, values in decoded.items()}
    return {"text": [item.prompt for item in items], **gapped}


def test_rows_are_read_in_the_order_that_the_table_shows():
    backwards = {name: values[::-1] for name, values in COLUMNS.items()}
    frame = pd.DataFrame({**COLUMNS, "id": pd.array(COLUMNS["id"], "Int64")})
    assert read(frame[::-1]) == read(frame.set_index("text")[::-1]) == backwards
    assert read(frame.convert_dtypes(dtype_backend="pyarrow")) == COLUMNS
    for kind in (None, "numpy", "pandas", "arrow"):
        assert read(dataset(COLUMNS).select([2, 1, 0]).with_format(kind)) == backwards


def test_a_dataset_s_transform_and_chosen_columns_hold():
    shouted = dataset(COLUMNS).with_transform(
        lambda rows: {"text": [*map(str.upper, rows["text"])]}
    )
    assert read(shouted) == {"text": ["A", "B", "C"]}
    assert read(dataset(COLUMNS).with_format("numpy", ["text"])) == {"text": ["a", "b", "c"]}


def test_cells_may_hold_arrays_and_dates_and_given_labels_come_first():
    frame = pd.DataFrame({"ids": [np.array([5, 6])], "day": np.array(["2024-01-02"], "M8[ns]")})
    assert read(frame.assign(kind="old"), {"kind": "new", "more": [1]}, "ids") == {
        "text": [{"prompt_token_ids": [5, 6]}],
        "day": ["2024-01-02 00:00:00"],
        "kind": ["new"],
        "more": [1],
    }


def test_sharegpt_turns_are_chats_in_a_table_and_in_one_of_its_columns():
    columns = {"conversations": [[{"from": "human", "value": "Hi"}]]}
    frame, records = dataset(columns).to_pandas(), dataset(columns).to_list()
    for given in (frame, frame.conversations, dataset(columns), columns["conversations"]):
        assert read(given) == {"text": [[{"role": "user", "content": "Hi"}]]}
    with pytest.raises(UsageError, match="Prompt 0: a turn is from 'elf'"):
        read([[{"from": "elf", "value": "Hi"}]])
    with pytest.raises(UsageError, match=r"pandas.DataFrame\(records\)"):
        read(records)


@pytest.mark.parametrize(
    ("table", "column", "said"),
    [
        (pd.DataFrame({"question": ["a"]}), None, r"there are \['question'\]. column= chooses"),
        (pd.DataFrame({"text": ["a", 3]}), None, "The DataFrame, row 1: the prompt is 3"),
        (pd.DataFrame([["a", "b"]], columns=["text"] * 2), None, "two columns are called 'text'"),
        (pd.DataFrame({"text": []}), None, "holds no prompts"),
        (pd.DataFrame({"a": ["x"]}), ["a", "b"], "no column is called 'b'"),
        (pd.DataFrame({"a": ["x"]}), {"a": 1}, "must be text"),
        (pd.DataFrame({"a": ["x"]}), {"a"}, "in order"),
        (pd.DataFrame({"a": ["x"]}), [], "column is empty"),
        ([{"text": "a"}], "text", "needs a DataFrame"),
        (pa.table({"a": [1, 2]}), None, "table of pyarrow.*to_pandas"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused_at_once(table, column, said):
    with pytest.raises(UsageError, match=said):
        Corpus(table, None, column)


@pytest.mark.engine(LLAMA)
def test_collect_records_a_table_with_its_labels_and_resumes(llm, engine, tmp_path):
    columns = {
        "instruction": ["Greet.", None, "Translate.", "Count."],
        "input": ["", None, "Hund", None],
        "output": ["Hi", "", "dog", "1"],
        "id": [BIG + n for n in range(4)],
    }
    options = {"column": ["instruction", "input"], "layers": 1, "progress": False}
    for table in (pd.DataFrame(columns)[:3], dataset(columns)):
        with pytest.warns(LensWarning) as caught:
            trace = collect(llm, table, tmp_path / "t", **options)
        assert [str(warning.message)[:20] for warning in caught] == [
            "The column 'output' ",
            "Prompt 1 is left out",
        ]
    assert_values(trace, engine.path)
    assert trace.requests[["prompt_index", "prompt", "label_output", "id"]].values.tolist() == [
        [0, "Greet.", "Hi", BIG],
        [2, "Translate.\n\nHund", "dog", BIG + 2],
        [3, "Count.", "1", BIG + 3],
    ]
