"""Runs a notebook's cells, or a script, on an engine that a test has started already."""

import ast
import contextlib
import io
import json
import runpy
import shutil
import sys
from unittest import mock

from tests.support.cache import ROOT


@contextlib.contextmanager
def _in_place_of_a_new_engine(llm, folder):
    """``vllm.LLM(...)`` gives ``llm``. Yields what is printed."""
    shutil.copytree(ROOT / "notebooks" / "data", folder / "data", dirs_exist_ok=True)
    build = llm if callable(llm) else lambda *_, **__: llm
    with (
        mock.patch("vllm.LLM", build),
        mock.patch("plotly.graph_objects.Figure.show", lambda figure, *_, **__: figure.to_json()),
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        yield printed


def run_cells(cells, llm, folder, variables=None, **overrides):
    """Run cells of code in order, and return their variables.

    ``llm`` may be a function that takes ``LLM``'s arguments. A variable named in ``overrides``
    gets that value after every cell, so a test can shrink what an early cell sets.
    """
    variables = {"__name__": "__main__", "display": _show, **(variables or {})}
    with _in_place_of_a_new_engine(llm, folder):
        for number, code in enumerate(cells):
            body, name = ast.parse(code).body, f"<cell {number}>"
            last = body.pop().value if body and isinstance(body[-1], ast.Expr) else None
            exec(compile(ast.Module(body, []), name, "exec"), variables)
            if last is not None:
                _show(eval(compile(ast.Expression(last), name, "eval"), variables))
            variables.update(overrides)
    return variables


def _show(value):
    repr(value)
    if type(value).__module__.startswith("lensvllm") and hasattr(value, "_repr_html_"):
        value._repr_html_()


def run_notebook_on(name, llm, folder, **overrides):
    cells = json.loads((ROOT / "notebooks" / name).read_text())["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    return run_cells(code, llm, folder, **overrides)


def run_example_on(name, llm, folder, *arguments):
    """Run a script under ``examples/``, and return what it printed."""
    path = str(ROOT / "examples" / name)
    with (
        _in_place_of_a_new_engine(llm, folder) as printed,
        mock.patch.object(sys, "argv", [path, *arguments]),
    ):
        runpy.run_path(path, run_name="__main__")
    return printed.getvalue()
