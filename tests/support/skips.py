"""Turns a skip or an expected failure into a failure, unless its reason is listed here."""

import re

import pytest

# Each reason, and the marker that a test must have to give it.
KNOWN = {
    r"Chromium is missing: .*": "browser",
    r"The hub cannot be reached, and \S+ is not in its cache": "hub",
    r"vLLM [\d.]+ has no V1 runner": "starts_engine",
    # Only the CPU build can run another release's Python.
    r"the installed vLLM is [\d.]+, not [\d.]+": "starts_engine",
    r"\S+ needs \d+ GPUs and there are \d+": "starts_engine",
    r"shows that the body's failure reaches pytest": "xfail",
}


def _fail_unless_known(report, node):
    if not report.skipped:
        return report
    expected = hasattr(report, "wasxfail")
    reason = report.wasxfail if expected else report.longrepr[2].removeprefix("Skipped: ")
    if not any(re.fullmatch(r, reason) and node.get_closest_marker(m) for r, m in KNOWN.items()):
        vars(report).pop("wasxfail", None)
        report.outcome = "failed"
        report.longrepr = (
            f"Skipped for a reason that tests/support/skips.py does not list: {reason}"
        )
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _fail_unless_known((yield), item)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _fail_unless_known((yield), collector)
