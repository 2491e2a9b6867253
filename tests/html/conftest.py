import shutil

import numpy as np
import pytest

from opscope.trace import model
from opscope.trace.sites import Frame, Site

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]

COUNT_PIXELS = """(canvas, name) => {
  const probe = document.createElement("canvas").getContext("2d");
  probe.fillStyle = getComputedStyle(canvas).getPropertyValue(`--${name}`);
  probe.fillRect(0, 0, 1, 1);
  const [wanted] = new Uint32Array(probe.getImageData(0, 0, 1, 1).data.buffer);
  const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
  copy.drawImage(canvas, 0, 0);
  const pixels = new Uint32Array(copy.getImageData(0, 0, canvas.width, canvas.height).data.buffer);
  return pixels.reduce((count, pixel) => count + (pixel === wanted), 0);
}"""


class View:
    """An open page, and all that it has logged or asked for."""

    def __init__(self, page, file):
        self.page, self.complaints, self.requests = page, [], []
        page.set_default_timeout(60_000)
        page.on("console", lambda message: self.complaints.append(message.text))
        page.on("pageerror", lambda error: self.complaints.append(error.stack))
        page.on("request", lambda request: self.requests.append(request.url))
        page.goto(file.as_uri())
        self.requests.remove(file.as_uri())
        page.wait_for_selector("main > *", state="attached")
        self.settle()

    def settle(self):
        for _ in range(3):  # a width is observed in one frame, and drawn in the next
            self.page.evaluate("new Promise(requestAnimationFrame)")

    def card(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def press(self, title, name):
        self.card(title).get_by_role("button", name=name, exact=True).click()

    def rows(self, name):
        rows = self.page.get_by_role("table", name=name, exact=True).locator("tbody tr")
        return rows.evaluate_all("rows => rows.map(r => [...r.cells].map(c => c.textContent))")

    def amounts(self, title):
        """The exact amounts of a card's rows."""
        titles = self.card(title).locator("li > b").evaluate_all("all => all.map(b => b.title)")
        return [int(title.replace(",", "")) for title in titles]

    def pixels(self, title, colour):
        """How many pixels of a card's first canvas have one of the theme's colours."""
        self.settle()
        return self.card(title).locator("canvas").first.evaluate(COUNT_PIXELS, colour)

    def legend(self):
        items = self.card("Memory").locator(".legend button")
        return dict(
            items.evaluate_all("all => all.map(b => [b.title.trim(), b.lastChild.innerText])")
        )


@pytest.fixture(scope="module")  # no longer: Playwright's event loop would be in other tests' way
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    playwright.expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=chromium, args=FLAGS)
        yield launched.new_context(viewport={"width": 1440, "height": 900})


@pytest.fixture
def show(browser):
    """Opens a file. The test fails if the page logs anything or makes a request."""
    views = []

    def open_view(file):
        views.append(View(browser.new_page(), file))
        return views[-1]

    yield open_view
    for view in views:
        view.page.close()
        assert (view.complaints, view.requests) == ([], [])


@pytest.fixture
def random_trace():
    def make(seed, count):
        """Blocks on one device, with ties in time, and some that begin before or end after it."""
        rng = np.random.default_rng(seed)
        trace = model.Trace("test", features={"allocations", "stacks"})
        sites = [
            trace.sites.add(Site((Frame("/app/net.py", line, "f"),), f"layers.{line}"))
            for line in range(1, 12)
        ]
        categories = [trace.strings.add(name) for name in ("parameter", "activation", "cache")]
        begin = 1_750_000_000_000_000_001  # too large for a double
        alloc_ns = begin + rng.integers(0, 20 * count, count)
        free_ns = alloc_ns + 1 + rng.integers(0, 2 ** rng.integers(1, 16, count))
        free_ns[rng.random(count) < 0.1] = model.NEVER
        alloc_ns[rng.random(count) < 0.05] = model.BEFORE
        trace.blocks = model.Blocks(
            size=rng.integers(0, 2 ** rng.integers(1, 30, count)),
            device=trace.strings.add("cuda:0"),
            alloc_ns=alloc_ns,
            free_ns=free_ns,
            site=rng.choice(sites, count),
            category=rng.choice(categories, count),
        )
        return trace

    return make
