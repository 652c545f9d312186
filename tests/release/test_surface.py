"""Code written for any release must still find every name, argument and flag that it used."""

import argparse
import json
from pathlib import Path

import pytest

import lensvllm
from tests.release import surface

RELEASES = sorted(Path(__file__).parent.glob("*/surface.json"))


@pytest.fixture(scope="module")
def current():
    return surface.describe()


@pytest.fixture(scope="module")
def trace():
    return lensvllm.open_trace(surface.SAMPLE)


@pytest.mark.parametrize("file", RELEASES, ids=lambda file: file.parent.name)
def test_the_released_surface_is_kept(file, current):
    assert surface.breaks(json.loads(file.read_text()), current) == []


def test_the_explorer_takes_its_released_options(trace):
    layer = int(trace.dataset.moe_layer[1])
    options = {"layer": layer, "by": "domain", "filters": {"domain": trace.requests.domain[0]}}
    options |= {"request": 0, "page": 0, "token": (0, 2), "head": None}
    opened = trace.explore(panels=["text"], expert=3, **options)
    options["view"] = opened.focus.view
    moved = trace.widgets.text()
    moved.show(column=3, **options)
    for explorer in (opened, moved, trace.widgets.text(expert=3, **options)):
        assert {name: getattr(explorer.focus, name) for name in options} == options
        assert explorer.focus.column == 3
    assert trace.explore(panels="text", channel=158).focus.column == 158


def test_the_report_takes_its_released_options(trace, tmp_path):
    options = {"title": "A title", "theme": "dark", "by": "domain", "interactive": False}
    page = trace.select(request=[0, len(trace) - 1]).report(tmp_path / "page.html", **options)
    assert "A title" in page.read_text("utf-8")


def _breaks(describe, old, new):
    return surface.breaks(describe("x", old), describe("x", new))


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda a, b=1, *, c=2, d=3, e=4: 0, None),
        (lambda a, b=1, e=4, *, c=2, d=3: 0, None),
        (lambda a=None, b=1, *, c=2, d=3: 0, None),
        (lambda a, *, c=2, d=3: 0, "b is gone"),
        (lambda z, b=1, *, c=2, d=3: 0, "a is gone"),
        (lambda a, b=5, *, c=2, d=3: 0, "the default of b was 1, and is 5"),
        (lambda a, b, *, c=2, d=3: 0, "the default of b was 1, and is None"),
        (lambda a, *, b=1, c=2, d=3: 0, "the kind of b"),
        (lambda a, e=4, b=1, *, c=2, d=3: 0, "the order"),
        (lambda a, b=1, *, d=3, c=2: 0, "the order"),
        (lambda a, b=1, *, c=2, d=3, e: 0, "e is new and required"),
    ],
)
def test_a_changed_function_is_judged(function, complaint):
    found = _breaks(surface.describe_export, lambda a, b=1, *, c=2, d=3: 0, function)
    assert complaint in found[0] if complaint else found == []


def test_a_lost_member_or_base_is_found():
    def make(*bases, **members):
        return type("Result", bases, {"__module__": "lensvllm", **members})

    old = make(table=property(len), plot=lambda self, theme="light": 0, __len__=lambda self: 0)
    assert _breaks(surface.describe_members, old, make(old, extra=1)) == []
    assert _breaks(surface.describe_members, old, make(table=lambda self: 0, plot=old.plot)) == [
        "x.__len__ is gone",
        "x.table: kind was attribute, and is function",
    ]
    assert _breaks(surface.describe_export, make(KeyError), make(IndexError)) == [
        "x: bases lost KeyError"
    ]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"--mode": {"choices": "awx", "default": "a"}, "--new": {}}, None),
        ({}, "x run --mode is gone"),
        ({"--mode": {"choices": "aw", "default": "w"}}, "default was 'a'"),
        ({"--mode": {"choices": "a", "default": "a"}}, "choices lost w"),
        ({"--mode": {"choices": "aw", "default": "a"}, "--new": {"required": True}}, "required"),
    ],
)
def test_a_changed_command_is_judged(flags, complaint):
    def make(flags):
        parser = argparse.ArgumentParser()
        run = parser.add_subparsers().add_parser("run")
        for flag, settings in flags.items():
            run.add_argument(flag, **settings)
        return parser

    old = make({"--mode": {"choices": "aw", "default": "a"}})
    found = _breaks(surface.describe_command, old, make(flags))
    assert complaint in found[0] if complaint else found == []
