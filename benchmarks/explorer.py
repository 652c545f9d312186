"""How long the explorer takes to answer a click, and how much it sends, in a real JupyterLab.

python -m benchmarks.explorer

A click is timed in the page, from the event to the frame after the panels have changed. The same
clicks on a trace a tenth the size show what depends on the number of tokens.
"""

from __future__ import annotations

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.analysis import TOKENS, large_trace
from lensvllm.plan.features import Encoding, FeatureSet
from lensvllm.store.copy import copy_snapshot
from lensvllm.store.location import Location
from tests.support.browser import chromium, jupyterlab, offline_page

CLICKS = 12
WATCH = """() => {
  const root = document.querySelector(".lens-live");
  window.answer = new Promise((resolve) => {
    let start;
    for (const kind of ["click", "change", "keydown"])
      root.addEventListener(kind, () => (start ??= performance.now()), {once: true, capture: true});
    const observer = new MutationObserver(() => {
      observer.disconnect();
      requestAnimationFrame(() => setTimeout(() => resolve((performance.now() - start) / 1000)));
    });
    for (const panel of root.querySelectorAll("[data-panel]"))
      observer.observe(panel, {childList: true});
  });
}"""


def actions(page: Any) -> dict[str, Callable[[int], None]]:
    choose = random.Random(0)
    live = page.locator(".lens-live")

    def cell(_: int) -> None:
        place = {"x": choose.uniform(5, 400), "y": choose.uniform(5, 200)}
        live.locator("[data-panel=heatmap] [data-grid]").click(position=place)

    def token(_: int) -> None:
        live.locator("[data-position]:not(.lens-chosen)").nth(choose.randrange(100)).click()

    def search(number: int) -> None:
        live.get_by_label("Find").fill(f"{number + 1}1")
        page.keyboard.press("Enter")

    return {
        "heatmap cell": cell,
        "token": token,
        "next page": lambda _: live.get_by_label("Next page").click(),
        "search": search,
        "next match": lambda _: live.get_by_label("Next match").click(),
        "label filter": lambda n: live.locator("[name=domain]").select_option(index=1 + n % 4),
        "colour by": lambda n: live.locator("[name=by]").select_option(index=(n + 1) % 3),
        "next request": lambda _: live.locator("button[aria-label='Next request']").click(),
    }


def feature_actions(page: Any) -> dict[str, Callable[[int], None]]:
    live, usual = page.locator(".lens-live"), actions(page)

    def feature(number: int) -> None:
        live.locator("[name=column]").fill(str(1000 * number + 7))
        page.keyboard.press("Enter")

    return {
        "feature": feature,
        **{name: usual[name] for name in ("token", "label filter", "colour by")},
    }


def with_features(tokens: int) -> Location:
    """The same text, with 32 of 16,384 random features a token."""
    snapshot, random = large_trace(tokens)._snapshot, np.random.default_rng(0)
    encoding = Encoding(1 << 14, 8, 8, ("W_dec", "b_dec"), "topk", 32)
    about = FeatureSet("res", encoding, "resid_post", 0, None, 32, "")
    layout = replace(snapshot.layout, sites=()).with_features([about])

    def rows(count: int) -> dict[str, Any]:
        # A feature from each of 32 groups, with the low ones of a group the most common.
        ids = (512 * random.random((count, 32)) ** 3).astype(np.int32) + 512 * np.arange(32)
        values = -np.sort(-random.exponential(size=(count, 32)).astype(np.float32))
        parts = ids.astype(np.int32), values, np.full(count, 32, np.int32), np.zeros(count, "f4")
        return dict(zip(about.arrays, parts, strict=True))

    total, target = snapshot.rows.sizes["token"], Location.temporary()
    pieces = (rows(min(total - at, 1 << 15)) for at in range(0, total, 1 << 15))
    copy_snapshot(snapshot, target, "w-", False, layout, pieces)
    return target


def measure(
    lab: Any, browser: Any, path: str, actions: Callable[[Any], Any]
) -> dict[str, tuple[float, ...]]:
    """For each action: the median and longest seconds, and the most bytes, of an answer."""
    results, received = {}, []
    with offline_page(browser, height=1200) as page:
        page.on("websocket", lambda s: s.on("framereceived", lambda f: received.append(len(f))))
        lab.run(
            page, [f"import lensvllm.views.explorer.widget\ntrace = lensvllm.open_trace({path!r})"]
        )
        lab.command(page, "notebook:insert-cell-below")
        lab.command(page, "notebook:replace-selection", text="trace.explore()")
        received.clear()
        start = time.perf_counter()
        lab.command(page, "notebook:run-cell")
        page.wait_for_selector(".lens-live [data-position]")
        seconds = time.perf_counter() - start
        results["opening"] = (seconds, seconds, sum(received))
        for name, act in actions(page).items():
            times, sizes = [], []
            for number in range(CLICKS):
                page.evaluate(WATCH)
                received.clear()
                act(number)
                times.append(page.evaluate("window.answer"))
                page.wait_for_selector(".lens-live:not(.lens-waiting)")
                sizes.append(sum(received))
            results[name] = (statistics.median(times), max(times), max(sizes))
        lab.command(page, "notebook:shutdown-kernel")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=TOKENS)
    parser.add_argument("--features", action="store_true", help="an SAE's, in the place of experts")
    options = parser.parse_args()
    sizes = (options.tokens // 10, options.tokens)
    with tempfile.TemporaryDirectory() as folder, jupyterlab(folder) as lab, chromium() as browser:
        if options.features:
            stores = [with_features(tokens) for tokens in sizes]
            small, large = (measure(lab, browser, str(one), feature_actions) for one in stores)
        else:
            small, large = (measure(lab, browser, large_trace(n).path, actions) for n in sizes)
    print(f"{sizes[1]:,} tokens; ratios are to {sizes[0]:,} tokens")
    print(f"{'':<14}{'median s':>10}{'longest s':>11}{'ratio':>7}{'kB sent':>9}{'ratio':>7}")
    for name, (median, longest, sent) in large.items():
        print(
            f"{name:<14}{median:>10.3f}{longest:>11.3f}{median / small[name][0]:>7.2f}"
            f"{sent / 1000:>9.0f}{sent / small[name][2]:>7.2f}"
        )


if __name__ == "__main__":
    main()
