"""Opens every page of the built site at a phone's width and a laptop's: `python tests/check_site.py _docs`."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

from needs import launch_chromium
from playwright.sync_api import Page, sync_playwright
from playwright.sync_api import TimeoutError as PlaywrightTimeout

WIDTHS = (390, 1280)
CHAPTER = re.compile(r"\d{3}_\w+\.html")

# Runs after the page has answered the change of width. Folded code is opened, since a reader may open it.
# The padding of inline code may reach a few pixels into the margin.
TOO_WIDE = """async () => {
    document.querySelectorAll("details").forEach((details) => { details.open = true });
    await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
    const page = document.documentElement, main = document.querySelector("main");
    const scrolls = (e) => e.scrollWidth > e.clientWidth + 1 && getComputedStyle(e).overflowX != "visible";
    const sticksOut = (e) => e.getBoundingClientRect().right > main.getBoundingClientRect().right + 6;
    const blocks = main.querySelectorAll("div, pre, table, img, svg, math, math > *, code, a:not(.anchorjs-link)");
    const found = [...blocks].filter((e) => scrolls(e) || sticksOut(e));
    if (!found.length && page.scrollWidth > page.clientWidth) return ["the page"];
    return found.slice(0, 3).map((e) => `<${e.localName}> ${e.textContent.trim().slice(0, 60)}`);
}"""


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments: object) -> None:
        pass


@contextmanager
def browsing(site: Path) -> Iterator[Page]:
    "A browser tab whose relative addresses lead to `site`."
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=site))
    Thread(target=server.serve_forever, daemon=True).start()
    with server, sync_playwright() as playwright:
        yield launch_chromium(playwright).new_page(base_url=f"http://127.0.0.1:{server.server_port}/")
        server.shutdown()


def page_faults(page: Page, name: str) -> Iterator[str]:
    page.goto(name)
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 900})
        for element in page.evaluate(TOO_WIDE):
            yield f"too wide at {width} px: {element!r}"
    texts = page.locator(".cell-code, main p").all_text_contents()
    if any(re.search(r"^(#\||:::)", text, re.MULTILINE) for text in texts):
        yield "a cell's directive shows"
    paths = page.locator("main a").evaluate_all("all => all.filter(a => a.host == location.host).map(a => a.pathname)")
    for path in paths:
        if path.endswith((".ipynb", ".md")):
            yield f"a link leads to the source {path}, and not to its page"
    if CHAPTER.fullmatch(name):
        for image in page.locator('main img:not([alt]), main img[alt=""]').all():
            yield f"{image.get_attribute('src')[:80]} has no alt text: give its cell `#| fig-alt:`"


def search_finds(page: Page, query: str, name: str) -> bool:
    page.goto("index.html")
    page.click("#quarto-search button")
    page.fill(".aa-Input", query)
    try:  # on a busy machine the panel may first show no results
        page.wait_for_selector(f'.aa-Panel a[href*="{name}"]', state="attached")
    except PlaywrightTimeout:
        return False
    return True


def main(site: Path) -> int:
    names = sorted(path.relative_to(site).as_posix() for path in site.rglob("*.html"))
    with browsing(site) as page:
        faults = [f"{name}: {fault}" for name in names for fault in page_faults(page, name)]
        if not search_finds(page, "--save-minutes", "options.html"):
            faults.append("A search for --save-minutes does not find the options page.")
    print(*faults, f"{len(names)} pages, {len(faults)} faults", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
