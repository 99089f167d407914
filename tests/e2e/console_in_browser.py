"""Does what on-call would do about a stuck buy. Arguments: the API's origin, and the markup that the seller sent."""

import shutil
import sys

from playwright.sync_api import Page, expect, sync_playwright

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


def resolve_the_stuck_buy(page: Page, origin: str, markup: str) -> None:
    headline = page.get_by_role("heading", level=1)
    page.goto(origin)
    page.get_by_label("Token").fill("operator-token")
    page.get_by_role("button", name="Log in").click()
    expect(headline).to_have_text("1 operation needs a person")
    expect(page.locator(".todo")).to_contain_text("op-stuck")
    assert page.evaluate("document.cookie") == ""

    page.get_by_role("searchbox").fill("manual-1")
    page.keyboard.press("Enter")
    expect(headline).to_have_text("We do not know. A person must find out.")
    expect(headline).to_have_css("font-size", "32px")

    timeline = page.locator(".timeline")
    for words in ["Staged.", "submitted", "needs-review"]:
        expect(timeline).to_contain_text(words)
    callback = timeline.locator("li", has_text=markup).first
    callback.get_by_text("Evidence", exact=True).click()
    expect(callback.locator("pre")).to_be_visible()
    expect(callback.locator("pre")).to_contain_text(markup)
    expect(page.locator("dl")).to_contain_text(markup)
    expect(page.locator("main img, script")).to_have_count(0)

    page.get_by_role("radio", name="It was bought").check()
    page.get_by_label("Media buy id").fill("mb-by-phone")
    page.get_by_label("Note").fill("The seller's desk confirmed it.")
    page.get_by_role("button", name="Resolve").click()
    expect(headline).to_have_text("Yes, we bought it.")
    expect(timeline).to_contain_text("The seller's desk confirmed it.")

    page.get_by_role("link", name="Overview").click()
    expect(headline).to_have_text("Nothing needs a person")
    page.get_by_role("button", name="Log out").click()
    page.goto(origin)
    expect(headline).to_have_text("Log in to adcp-ledger")


def main(origin: str, markup: str) -> None:
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "there is no chromium on PATH"
    expect.set_options(timeout=30_000)
    complaints: list[str] = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        page.on("console", lambda message: complaints.append(message.text) if message.type == "error" else None)
        page.on("request", lambda request: None if request.url.startswith(origin) else complaints.append(request.url))
        resolve_the_stuck_buy(page, origin, markup)
    assert not complaints, complaints


main(*sys.argv[1:])
