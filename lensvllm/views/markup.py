"""Users' text made inert for HTML and for plotly, and visible where it is blank."""

from __future__ import annotations

import html
import re
import unicodedata

import numpy as np

NO_MATH = "tex2jax_ignore mathjax_ignore"
"""Classes that keep Jupyter and nbconvert from typesetting ``$x$``."""

_TRUTHS = {"generated": ("prompt", "generated"), "special": ("ordinary", "special")}
_STAND_INS = {"\n": "↵", "\t": "⇥", "\r": "␍"}
# Direction overrides would reorder the page's own text around them.
_UNPRINTABLE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff\ufffe\uffff]"
)
_PLOTLY_ENTITIES = str.maketrans(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;", "$": "&#36;", "%": "&#37;"}
)


def visible(text: object) -> str:
    r"""Text on one line, with a stand-in for each control character.

    >>> print(visible("a\n\x00"))
    a↵\x00
    """
    return _UNPRINTABLE.sub(
        lambda found: _STAND_INS.get(found[0], ascii(found[0])[1:-1]), str(text)
    )


def token_name(text: str) -> str:
    """A token outside its sentence, where spaces at its ends would not show.

    >>> token_name(" cat"), token_name("  ")
    ('␣cat', '␣␣')
    >>> print(token_name(" \\xad"))
    ␣\\xad
    """
    # A soft hyphen, a joiner or an unusual space has nothing to see.
    if all(unicodedata.category(letter) in ("Zs", "Cf") for letter in text):
        text = ascii(text)[1:-1]
    return re.sub("^ +| +$", lambda found: "␣" * len(found[0]), visible(text)) or "∅"


def cell_word(text: str, limit: int = 14) -> str:
    """A token in at most ``limit`` columns. Marking the space before every word would bury them.

    >>> cell_word(" cat"), cell_word(" "), cell_word("你好世界", 5)
    ('cat', '␣', '你好…')
    """
    name = token_name(re.sub(r"^ (?=\S)", "", text))
    fitting = (shorten(name, letters) for letters in range(limit, 1, -1))
    return next((word for word in fitting if columns(word) <= limit), name[:1])


def value_word(name: str, value: object) -> str:
    """A label's or coordinate's value for a legend, where a bare True would say nothing.

    >>> value_word("generated", False), value_word("toxic", False), value_word("domain", "code")
    ('prompt', 'not toxic', 'code')
    """
    if isinstance(value, bool | np.bool_):
        return _TRUTHS.get(name, (f"not {name}", name))[int(value)]
    if name == "interventions":
        return f"under {value}" if value else "unchanged"
    return str(value)


def shorten(text: str, limit: int) -> str:
    """At most ``limit`` characters.

    >>> shorten("abcdef", 4)
    'abc…'
    """
    return text if len(text) <= limit else text[: limit - 1] + "…"


def tail(text: str, limit: int) -> str:
    """At most the last ``limit`` characters.

    >>> tail("abcdef", 4)
    '…def'
    """
    return text if len(text) <= limit else "…" + text[1 - limit :]


LETTER_WIDTH = 6.6
"""Pixels that one of ``columns`` takes in a figure."""


def columns(text: str) -> int:
    """Roughly how many Latin letters wide a text is.

    >>> columns("a猫")
    3
    """
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def for_html(text: object, limit: int = 400) -> str:
    """Text for an HTML or SVG element or attribute.

    >>> for_html('<b id="x">')
    '&lt;b id=&quot;x&quot;&gt;'
    """
    return html.escape(shorten(visible(text), limit))


def for_plotly(text: object, limit: int = 80) -> str:
    """Text in which plotly finds no tag, no formula and no template field.

    >>> for_plotly("<b>$x$ %{y}")
    '&lt;b&gt;&#36;x&#36; &#37;{y}'
    """
    return shorten(visible(text), limit).translate(_PLOTLY_ENTITIES)


def count(number: int, noun: str) -> str:
    """A number with its noun.

    >>> count(1, "token"), count(1200, "token")
    ('1 token', '1,200 tokens')
    """
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(share: float) -> str:
    """A share with as many digits as tell it from its neighbours.

    >>> percent(0.25), percent(0.03125), percent(0.0004)
    ('25%', '3.1%', '0.04%')
    """
    if 0 < share < 1e-6:
        return "<0.0001%"
    return f"{share:.0%}" if share >= 0.0995 else f"{float(f'{share * 100:.2g}'):g}%"
