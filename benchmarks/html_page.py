"""The size and speed of the HTML page for a million blocks.

    python benchmarks/html_page.py [--blocks N]

Needs Playwright, and Chromium on PATH. Exits 1 if a target is missed. Times end when the frame
that shows the change has been drawn, in software, and each redraw is the median of its repeats.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from opscope.analysis.options import Options
from opscope.api.reporting import analyse
from opscope.report.html import render_page
from opscope.trace import model
from opscope.trace.sites import Frame, Site

MOST_BYTES, FIRST_VIEW_MS, REDRAW_MS = 15e6, 2000, 100
SITES, STEP = 2000, 4000
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]

FIRST_VIEW = """
const nextFrame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
window.nextFrame = nextFrame;
window.firstView = (async () => {
  while (!(document.querySelector(".chart canvas")?.width > 600)) await nextFrame();
  await nextFrame();
  return performance.now();
})();
"""

TIME_ACTIONS = """async (actions) => {
  const chart = document.querySelector("[role=slider]");
  const times = [];
  for (const action of actions) {
    const button = [...document.querySelectorAll("button")].find((b) => b.textContent === action);
    await nextFrame();
    const start = performance.now();
    if (button) button.click();
    else chart.dispatchEvent(new KeyboardEvent("keydown", { key: action }));
    await nextFrame();
    times.push(performance.now() - start);
  }
  return times;
}"""

REDRAWS = {
    "zoom": ["+", "+", "−", "−"] * 3,  # noqa: RUF001 (the button's own sign)
    "restack": ["Module", "Line", "Category"] * 3,
    "pick a moment": ["ArrowLeft"] * 9,
}


def make_trace(count: int, leaked: float) -> model.Trace:
    """Steps whose sizes, times and stacks are all random, so that little compresses."""
    rng = np.random.default_rng(0)
    trace = model.Trace("benchmark", features={"allocations", "stacks", "operators", "accesses"})
    for site in range(SITES):
        lines = rng.integers(1, 400, 20).tolist()
        stack = [Frame(f"/app/net{n % 9}.py", n, f"call{n}") for n in lines[:3]]
        stack += [Frame("/app/train.py", depth, "main") for depth in range(17)]
        trace.sites.add(Site(tuple(stack), f"layers.{site % 48}.part{site % 7}"))
        trace.layouts.add(model.Layout("float32", tuple(lines[:3]), None))
    names = np.array([trace.strings.add(f"aten::op{n}") for n in range(200)])
    kinds = np.array([trace.strings.add(n) for n in ("activation", "temporary", "gradient")])

    begin, rows = 1_750_000_000 * 10**9, np.arange(count)
    alloc_ns = begin + np.cumsum(rng.integers(2000, 60_000, count))
    site = rng.integers(1, SITES, count)
    saved = (rng.random(count) < 0.3) & (rows % STEP < STEP // 2)
    later = np.where(saved, STEP - 1 - 2 * (rows % STEP), rng.geometric(0.3, count))
    last_user = np.minimum(rows + later, count - 1)
    free_ns = alloc_ns[last_user] + rng.integers(1, 1999, count)
    free_ns[rng.random(count) < leaked] = model.NEVER
    trace.ops = model.Ops(alloc_ns - 500, alloc_ns + 500, names[site % 200], site)
    trace.blocks = model.Blocks(
        size=4 * (2 ** rng.uniform(4, 18, count)).astype(np.int64),
        device=trace.strings.add("cuda:0"),
        address=0x7F00_0000_0000 + 512 * rng.integers(0, 2**24, count),
        alloc_ns=alloc_ns,
        free_ns=free_ns,
        site=site,
        free_site=site[last_user],
        op=rows,
        category=kinds[np.where(saved, 0, 1 + site % 2)],
    )
    users = np.concatenate([rows, np.minimum(rows + 1, count - 1), last_user])
    order = np.argsort(users, kind="stable")
    roles, blocks = np.repeat([3, 0, 0], count)[order], np.tile(rows, 3)[order]
    trace.accesses = model.Accesses(users[order], blocks, roles, site[blocks])
    edges = alloc_ns[::STEP]
    trace.steps = model.Steps(edges[:-1], edges[1:], np.arange(len(edges) - 1))
    trace.processes = [model.Process(begin_ns=begin, end_ns=int(alloc_ns[-1]) + 2000)]
    return trace


def measure(browser, name: str, trace: model.Trace, file: Path) -> bool:
    analysis = analyse(trace, Options())
    started = time.process_time()
    size = file.write_bytes(render_page(analysis.report, analysis.overviews()).encode())
    print(f"{name}: {len(trace.blocks):,} blocks, written in {time.process_time() - started:.1f} s")
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    page.add_init_script(FIRST_VIEW)
    inspector = page.context.new_cdp_session(page)
    inspector.send("Performance.enable")

    def cpu_ms() -> float:
        metrics = inspector.send("Performance.getMetrics")["metrics"]
        return 1000 * next(each["value"] for each in metrics if each["name"] == "ThreadTime")

    def show(what: str, value: float, target: float, unit: str, cpu: float = 0) -> bool:
        busy = f" (main thread's CPU {cpu:.0f} ms)" if cpu else ""
        print(f"  {what:14} {value:7.1f} {unit} {value / target:5.0%} of {target:g} {unit}{busy}")
        return value <= target

    met = [show("size", size / 1e6, MOST_BYTES / 1e6, "MB")]
    page.goto(file.as_uri())
    met.append(show("first view", page.evaluate("firstView"), FIRST_VIEW_MS, "ms", cpu_ms()))
    for action, repeats in REDRAWS.items():
        before = cpu_ms()
        median = statistics.median(page.evaluate(TIME_ACTIONS, repeats))
        met.append(show(action, median, REDRAW_MS, "ms", (cpu_ms() - before) / len(repeats)))
    page.close()
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=10**6)
    count = parser.parse_args().blocks
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        met = [
            measure(browser, name, make_trace(count, leaked), Path(folder, "page.html"))
            for name, leaked in {"steady training": 0.0, "half never freed": 0.5}.items()
        ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
