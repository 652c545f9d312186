import subprocess
import sys
from dataclasses import replace

from tests.support.traces import random_sites, random_trace, write_trace
from tests.views import cases
from tests.views.cases import Markup


def test_the_repr_says_what_the_trace_holds_and_what_to_try(trace):
    for shown in (repr(trace), Markup(trace._repr_html_()).text):
        for fact in (
            "test/model",
            "2 requests, 12 rows",
            "2, 5, 11",
            "(token: 12, moe_layer: 3, slot: 2)",
            "top 2 of 4",
            "prose, code",
            "trace.plot.expert_utilization(by='domain')",
        ):
            assert fact in shown


def test_a_dense_trace_is_not_told_to_plot_experts(dense):
    assert "expert" not in repr(dense).replace(dense.path, "")
    assert "trace.plot.norms()" in repr(dense)


def test_a_selection_says_that_it_is_one(trace):
    shown = repr(trace.select(domain="code"))
    assert "1 request, 4 rows" in shown
    assert "A selection from 2 requests, 12 rows" in shown
    assert "prose" not in shown


def test_an_empty_trace_says_how_to_fill_it(tmp_path):
    empty = write_trace(tmp_path / "t.zarr", [], random_sites(0))
    for shown in (repr(empty), empty._repr_html_()):
        assert "No rows yet" in shown
        assert "trace.explore" not in shown


def test_recomputed_ids_and_an_unfinished_capture_are_noted(tmp_path, trace):
    noted = random_trace(tmp_path / "t.zarr", ["ab"], replace(cases.RULE, recomputed=True))
    noted._snapshot.attributes["complete"] = False
    for note in ("Incomplete", "were recomputed"):
        assert note in repr(noted)
        assert note in noted._repr_html_()
        assert note not in repr(trace)


def test_markup_in_prompts_labels_and_names_stays_text(awkward):
    shown = Markup(awkward._repr_html_())
    assert {element["tag"] for element in shown.elements} <= {
        "div",
        "b",
        "span",
        "table",
        "tr",
        "td",
    }
    for text in ("<b></script>", cases.AWKWARD_LABEL, "<u>$m$"):
        assert text in shown.text


def test_the_repr_imports_no_plotting_library(trace):
    code = (
        f"import sys, lensvllm; t = lensvllm.open_trace({trace.path!r}); repr(t); t._repr_html_()\n"
        "assert not {'plotly', 'ipywidgets', 'anywidget'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_one_layer_is_not_written_like_a_count(trace):
    words = " ".join(repr(trace.select(layer=11, moe_layer=5)).split())
    assert "layer 11 routing layer 5: top 2" in words


def test_the_repr_outlives_the_working_folder(trace, tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert str(trace.path) in repr(trace)
