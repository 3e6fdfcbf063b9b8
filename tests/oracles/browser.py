"""Uses a report in Chromium, offline and by keyboard, and prints what it saw: `browser.py PAGE SEARCH`.

It leaves a screenshot of each colour scheme beside the page.
"""

import json
import shutil
import sys
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

# The least contrast between a text and what lies behind it, by WCAG 2.
CONTRAST = """() => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((part) => part / 255)
    .map((part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4))
    .reduce((sum, part, at) => sum + part * [0.2126, 0.7152, 0.0722][at], 0.05);
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
  };
  return Math.min(...[...document.querySelectorAll("body *")].map((node) => {
    const ratio = light(getComputedStyle(node).color) / light(behind(node));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


def tab_to(page: Page, selector: str) -> None:
    for _ in range(200):
        page.keyboard.press("Tab")
        if page.evaluate("(selector) => document.activeElement.matches(selector)", selector):
            return
    raise AssertionError(f"the keyboard does not reach {selector}")


def use(page: Page, search: str) -> dict[str, object]:
    tab_to(page, ".graph a")
    page.keyboard.press("Enter")
    page.wait_for_selector("#stage-0[open] summary:focus")
    tab_to(page, "#later")
    page.keyboard.press("Enter")
    second_page = page.inner_text("#found")
    page.keyboard.press("/")
    page.keyboard.type(search)
    return {"second_page": second_page, "found": page.locator("#events tbody tr").all_inner_texts()}


def main(file: Path, search: str) -> None:
    noise: list[str] = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(offline=True, viewport={"width": 1280, "height": 900})
        page.on("request", lambda request: noise.append(request.url))
        page.on("console", lambda message: noise.append(message.text))
        page.on("pageerror", lambda error: noise.append(error.message))
        page.on("dialog", lambda dialog: noise.append(dialog.message))
        page.goto(file.as_uri())

        backgrounds = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=file.with_suffix(f".{scheme}.png"), full_page=True)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            assert page.evaluate(CONTRAST) >= 4.5, scheme
        assert len(backgrounds) == 2

        seen = use(page, search) if search else {}
        page.evaluate("document.querySelectorAll('details').forEach((stage) => (stage.open = true))")
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        seen["text"] = page.inner_text("body")
        seen["tags"] = page.evaluate("[...document.querySelectorAll('*')].map((node) => node.localName)")
        seen["graph"] = page.eval_on_selector_all(
            ".graph a", "(all) => all.map((one) => `${one.firstChild.textContent}, ${one.classList}`)"
        )
        assert noise == [file.as_uri()], noise
        print(json.dumps(seen))


main(Path(sys.argv[1]).resolve(), sys.argv[2])
