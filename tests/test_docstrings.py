"""Every public name has an example in its docstring, and every example runs."""

import inspect

import pytest

import lensvllm
from tests.support.engines import Unavailable
from tests.support.examples import DEEP, Docstring, docstrings, run
from tests.support.fleet import LLAMA

ALL = list(docstrings())


def cases(needs_engine, compiles=False):
    return [
        pytest.param(one, id=str(one), marks=[pytest.mark.hub] if one.needs_hub else [])
        for one in ALL
        if one.needs_engine == needs_engine and ("compile_taps(" in one.text) == compiles
    ]


@pytest.mark.parametrize("docstring", cases(needs_engine=False))
def test_example_runs_on_the_sample(docstring, tmp_path):
    try:
        run(docstring, tmp_path)
    except Unavailable as error:
        pytest.skip(str(error))


@pytest.mark.engine(DEEP)
@pytest.mark.parametrize("docstring", cases(needs_engine=True))
def test_example_runs_on_an_engine(llm, docstring, tmp_path):
    run(docstring, tmp_path, llm)


@pytest.mark.engine(LLAMA)
@pytest.mark.parametrize("docstring", cases(needs_engine=True, compiles=True))
def test_example_runs_on_a_compiled_engine(llm, docstring, tmp_path):
    run(docstring, tmp_path, llm)


@pytest.mark.parametrize("package", [lensvllm, lensvllm.reference], ids=lambda p: p.__name__)
def test_every_public_name_has_an_example_among_those_that_run(package):
    running = {inspect.cleandoc(one.text) for one in ALL if one.examples}
    assert [n for n in package.__all__ if inspect.getdoc(getattr(package, n)) not in running] == []


@pytest.mark.parametrize(
    ("text", "error", "said"),
    [
        (">>> len(trace)\n14", AssertionError, "but gives\n15"),
        (">>> 1\n>>> trace.no_such_thing", AttributeError, "no_such_thing"),
        (">>> no_such_name", NameError, "no_such_name"),
        (">>> trace  # doctest: +SKIP", AssertionError, "no doctest directive"),
    ],
)
def test_a_wrong_or_skipped_example_fails(tmp_path, text, error, said):
    with pytest.raises(error, match=said):
        run(Docstring("lensvllm", "", text), tmp_path)
