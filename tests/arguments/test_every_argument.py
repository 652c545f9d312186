"""Every public argument reads an awkward value as one plain spelling, or refuses it at once."""

import contextlib
import tempfile
import warnings
from functools import cache
from pathlib import Path
from unittest import mock

import pytest

from lensvllm.errors import LensError, LensWarning
from tests.arguments.kinds import MOST_READ, PROBES, Endless
from tests.arguments.results import are_same, as_data
from tests.arguments.table import CALLS, NOT_CALLED, SAME_AS, USUAL, World, built
from tests.release import surface
from tests.support.fleet import MIXTRAL_HERE

LONGEST_MESSAGE = 700


@cache
def public_arguments():
    found = {
        name: [argument["name"] for argument in entry["arguments"]]
        for name, entry in surface.describe().items()
        if entry.get("arguments") and entry["kind"] != "command" and name not in NOT_CALLED
    }
    return found | {"trace[]": ["index"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("world")


@cache
def world_in(folder, llm=None):
    return World(Path(tempfile.mkdtemp(dir=folder)), llm)


def kinds_of(call, argument):
    kinds = call.kinds.get(argument, USUAL.get(argument, ()))
    return kinds if isinstance(kinds, tuple) else (kinds,)


def faults(call, arguments, world, steps=lambda: 0):
    """A line for each probe that is not read, or not refused, as the table says."""
    found = []
    for argument in arguments:
        for place, kind in enumerate(built(kind, world) for kind in kinds_of(call, argument)):
            trial = Trial(call, argument, kind, world, steps)
            for probe, make in (PROBES | kind.probes).items():
                if make and (fault := trial.fault(probe, make(kind.values))):
                    found.append(f"{argument}[{place}], {probe}: {fault}")
    return found


class Trial:
    def __init__(self, call, argument, kind, world, steps):
        self._call, self._argument, self._kind = call, argument, kind
        self._world, self._steps = world, steps
        # The call works on a good value, so a refusal is that of the probe.
        self._meanings = {repr(kind.example): self._run(kind.example)}

    def _run(self, value):
        with contextlib.chdir(tempfile.mkdtemp(dir=self._world.folder)), warnings.catch_warnings():
            warnings.simplefilter("ignore", LensWarning)
            return as_data(self._call.run(self._world, {self._argument: self._kind.put(value)}))

    def fault(self, probe, given):
        endless = given if isinstance(given, Endless) else None
        value = endless.values if endless else given
        check = self._reading if probe in self._kind.reads else self._refusal
        fault = check(probe, value)
        if endless and (count := endless.consumed()) > MOST_READ:
            return f"{count:,} values were read"
        return fault

    def _reading(self, probe, value):
        meaning = self._kind.reads[probe]
        if (key := repr(meaning)) not in self._meanings:
            self._meanings[key] = self._run(meaning)
        if value is meaning:
            return None
        try:
            result = self._run(value)
        except Exception as error:
            return f"not read: {error!r:.200}"
        has_good_keys = probe == "dict" and list(value) == self._kind.example
        if has_good_keys and are_same(result, self._meanings[repr(self._kind.example)]):
            return "read as its keys"
        return None if are_same(result, self._meanings[key]) else f"not read as {key:.80}"

    def _refusal(self, probe, value):
        before = self._steps()
        try:
            self._run(value)
        except LensError as error:
            if len(str(error)) > LONGEST_MESSAGE:
                return f"a message of {len(str(error)):,} characters: {error!r:.100}"
            return "refused only after the engine ran" if self._steps() > before else None
        except Exception as error:
            return f"no LensError: {error!r:.200}"
        return "not refused"


def test_the_table_has_every_public_argument():
    public = public_arguments()
    assert public.keys() == CALLS.keys() | SAME_AS.keys()
    assert [name for name, same in SAME_AS.items() if public[name] != public[same]] == []
    lacking = [(n, a) for n, call in CALLS.items() for a in public[n] if not kinds_of(call, a)]
    assert lacking == []


@pytest.mark.parametrize("name", [name for name, call in CALLS.items() if not call.needs_engine])
def test_without_an_engine(folder, name):
    found = faults(CALLS[name], public_arguments()[name], world_in(folder))
    assert not found, "\n".join(found)


@pytest.mark.engine(MIXTRAL_HERE)
@pytest.mark.parametrize("name", [name for name, call in CALLS.items() if call.needs_engine])
def test_with_an_engine(llm, folder, name):
    world, arguments = world_in(folder, llm), public_arguments()[name]
    with mock.patch.object(llm.llm_engine, "step", wraps=llm.llm_engine.step) as step:
        found = faults(CALLS[name], arguments, world, lambda: step.call_count)
    assert not found, "\n".join(found)
