"""Runs tests marked ``engine`` inside a host process that holds a real ``vllm.LLM``.

``@pytest.mark.engine(*engines, timeout=300, fresh=False)`` runs the test once an engine. With
``fresh=True`` the engine is thrown away afterwards. The fixtures ``llm`` and ``monkeypatch`` are
the host's own; other fixtures and parameters are pickled, so changes to them do not come back.
Such a test may be a coroutine.

``@pytest.mark.server(*served, fresh=False)`` runs the test here, once for each real ``server``.

Both markers take ``matrix=``: further engines or servers, which only ``--long`` runs. So it does
tests marked ``long``, and no others.

``support/needs.py`` has the markers that keep a test out of ``make test-fast``, and
``support/skips.py`` the only reasons for which a test may be skipped.
"""

import gc
import inspect
import os
import sys
import warnings

import pytest

os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
# Each test has one core, and the idle threads of torch and numpy would only spin on the other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# nbformat would spend seconds building this optional grammar for URLs, which no test checks.
sys.modules.setdefault("rfc3987_syntax", None)
# Thousands of stores would each wait for the disk. store/test_flush.py checks the calls.
os.fsync = os.fstat

HOST_FIXTURES = ("llm", "monkeypatch")
PROCESS_BOUND_FIXTURES = ("capsys", "capfd", "caplog", "recwarn", "request")


class _Hosts:
    """Keeps one engine alive at a time, and remembers those that would not start."""

    def __init__(self):
        self.host = None
        self.broken = {}
        self.starts = []

    def get(self, engine):
        from tests.support.engines import HostError, Unavailable

        if engine in self.broken:
            raise self.broken[engine]
        if self.host is None or self.host.engine != engine:
            self.stop()
            self.host = engine.host()
        if self.host.pid is None:
            try:
                self.host.start()
            except (HostError, Unavailable) as error:
                self.broken[engine] = error
                raise
            self.starts.append(self.host.start_seconds)
        return self.host

    def stop(self):
        if self.host is not None:
            self.host.stop()


HOSTS = pytest.StashKey[_Hosts]()


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run what is left out for its time")


def pytest_configure(config):
    config.addinivalue_line("markers", "engine(*engines, matrix, timeout, fresh): use real engines")
    config.addinivalue_line("markers", "long: runs in make test-long, and not in make test")
    config.addinivalue_line("markers", "server(*served, matrix, fresh): use real vLLM servers")
    config.stash[HOSTS] = _Hosts()
    config.pluginmanager.import_plugin("tests.support.needs")
    config.pluginmanager.import_plugin("tests.support.skips")


def pytest_sessionfinish(session):
    session.config.stash[HOSTS].stop()


def pytest_terminal_summary(terminalreporter, config):
    if starts := config.stash[HOSTS].starts:
        terminalreporter.write_line(f"{len(starts)} engine starts took {sum(starts):.0f} s")


@pytest.fixture(scope="module", autouse=True)
def _spare_the_garbage_collector():
    """Without this, each full collection walks every object of torch and Transformers again."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def llm(request):
    """Stands in for the host's ``vllm.LLM``, which only the test's body can see."""
    if not request.node.get_closest_marker("engine"):
        pytest.fail("The llm fixture needs @pytest.mark.engine(...).", pytrace=False)


@pytest.fixture
def server(request, served):
    """A running ``support.servers.Server``. It must outlive the test, unless that is ``fresh``."""
    from tests.support.engines import Unavailable

    hosts = request.config.stash[HOSTS]
    try:
        server = hosts.get(served)
    except Unavailable as error:
        pytest.skip(str(error))
    yield server
    is_fresh = request.node.get_closest_marker("server").kwargs.get("fresh")
    if is_fresh or not server.is_healthy():
        log = server.log_tail()
        hosts.stop()
        assert is_fresh, f"The server has died:\n{log}"


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("server"):
        metafunc.parametrize("served", _with_matrix(marker), ids=str)
    if marker := metafunc.definition.get_closest_marker("engine"):
        if "engine" not in metafunc.fixturenames:
            metafunc.fixturenames.append("engine")
        metafunc.parametrize("engine", _with_matrix(marker), ids=str)


def _with_matrix(marker):
    from tests.support.fleet import SLOW

    more = marker.kwargs.get("matrix", ())
    return [
        pytest.param(one, marks=[pytest.mark.long] * (one in (*more, *SLOW)))
        for one in (*marker.args, *more)
    ]


def _engine_of(item):
    return item.callspec.params["engine"] if item.get_closest_marker("engine") else None


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Put each engine's tests together, and in one process, so that it starts once.

    Engines that need a vLLM imported in their own way form the longest groups, so they go first.
    """
    first_seen, chosen, others = {}, [], []
    for item in items:
        (chosen if bool(item.get_closest_marker("long")) == config.option.long else others).append(
            item
        )
    config.hook.pytest_deselected(items=others)
    items[:] = chosen

    def place(item):
        served = item.get_closest_marker("server") and item.callspec.params["served"]
        if (engine := served or _engine_of(item)) is None:
            return 1, first_seen.setdefault(item.path, len(first_seen))
        number = first_seen.setdefault(engine, len(first_seen))
        if engine.imports[1:] == (False, ()):
            return 2, number
        return 0, first_seen.setdefault(engine.imports, len(first_seen)), number

    for item in items:
        item.add_marker(pytest.mark.xdist_group(str(place(item)[1])))
    result = yield
    items.sort(key=place)
    return result


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if (engine := _engine_of(pyfuncitem)) is None:
        return None
    from tests.support.engines import CALL_TIMEOUT, HostError, Unavailable
    from tests.support.host import run_test

    names = inspect.signature(pyfuncitem.obj).parameters.keys() & pyfuncitem.funcargs.keys()
    if pyfuncitem.cls or names & set(PROCESS_BOUND_FIXTURES):
        pytest.fail(
            f"An engine test is a plain function that takes none of {PROCESS_BOUND_FIXTURES}.",
            pytrace=False,
        )
    local = [name for name in names if name in HOST_FIXTURES]
    arguments = {name: pyfuncitem.funcargs[name] for name in names if name not in local}
    call = pyfuncitem.module.__name__, pyfuncitem.originalname, arguments, local
    settings = pyfuncitem.get_closest_marker("engine").kwargs
    hosts = pyfuncitem.config.stash[HOSTS]
    caught = []
    try:
        timeout = settings.get("timeout", CALL_TIMEOUT)
        outcome, caught = hosts.get(engine).run(run_test, *call, timeout=timeout)
    except Unavailable as error:
        outcome = "skip", str(error)
    except HostError as error:
        outcome = "fail", str(error)
    if settings.get("fresh"):
        hosts.stop()
    for warning in caught:
        warnings.warn_explicit(*warning)
    match outcome:
        case "fail", report:
            pytest.fail(report, pytrace=False)
        case "skip", reason:
            pytest.skip(reason)
        case "xfail", reason:
            pytest.xfail(reason)
    return True
