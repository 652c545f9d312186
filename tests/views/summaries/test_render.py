import numpy as np
import pandas as pd

from lensvllm.views.summaries.render import Summary
from tests.views.cases import Markup

TABLE = pd.DataFrame({"error": [0.123456, np.nan, 2.0], "site": ["q", "k", None]})


def test_text_aligns_the_parts_in_order_and_leaves_out_empty_ones():
    summary = Summary(
        "Title",
        "2 rows",
        warnings=["Careful."],
        sentences=["It differs."],
        facts={"store": "a.zarr", "nothing at all": "", "sites": [("q", "1", "x"), ("embed", "2")]},
        tables={"errors": TABLE},
        notes=["Estimated."],
        in_brackets=True,
        most_lines=1,
    )
    assert summary.text().splitlines() == [
        "<Title: 2 rows>",
        "  - Careful.",
        "It differs.",
        "  store  a.zarr",
        "  sites  q      1",
        "         embed  2",
        "",
        "  error site",
        "  0.123    q",
        "… and 2 more.",
        "",
        "  - Estimated.",
    ]
    shown = Markup(summary.html()).text
    assert "… and 2 more." in shown
    assert "nothing at all" not in shown


def test_only_html_shows_what_is_named_for_it_and_missing_values_are_blank():
    summary = Summary(facts={"a": "kept", "b": "long"}, tables={"c": TABLE}, html_only=["b", "c"])
    assert summary.text() == "a  kept"
    assert "".join(Markup(summary.html()).text.split()) == "akeptblongerrorsite0.123qk2"


def test_users_text_stays_text_in_every_part():
    text = "<i>\x1b$x$"
    index = pd.MultiIndex.from_tuples([(text, text)], names=["mask", "domain"])
    table = pd.DataFrame({"value": [text]}, index)
    facts = {text: text, "lines": [(text, text, text)]}
    summary = Summary(text, text, [text], [text], facts, {"table": table}, [text])
    shown = Markup(summary.html())
    assert "i" not in {element["tag"] for element in shown.elements}
    assert shown.text.count("<i>\\x1b$x$") == 13
    assert summary.text().count("<i>\\x1b$x$") == 12
