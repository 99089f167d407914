"""People's jobs in the console, in Chromium. Arguments: the job, the console's origin, and what the job needs.

With ADCP_TEST_SCREENSHOTS set to a folder, `use_a_phone` saves every page there at both widths and in both themes.
"""

import csv
import os
import re
import shutil
import sys
from collections.abc import Callable
from datetime import UTC, datetime

from playwright.sync_api import Locator, Page, expect, sync_playwright

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]

# What reaches past the window's edge, or is wider than its own box, unless it is meant to scroll.
CUT_OFF = """() => [...document.querySelectorAll('header *, main *')]
    .filter(it => it.checkVisibility() && !it.closest('pre, svg, select, input'))
    .filter(it => it.getBoundingClientRect().right > innerWidth + 1
        || it.clientWidth && it.scrollWidth > it.clientWidth + 1)
    .map(it => it.outerHTML.slice(0, 120))"""


def headline(page: Page) -> Locator:
    return page.get_by_role("heading", level=1)


def follow(within: Page | Locator, name: str) -> None:
    within.get_by_role("link", name=name).first.click()


def press(page: Page, name: str) -> None:
    page.get_by_role("button", name=name).click()


def row(page: Page, text: str) -> Locator:
    return page.get_by_role("row").filter(has_text=text)


def log_in(page: Page, who: str = "operator") -> None:
    if "/console/login" not in page.url:
        page.goto("/")
    page.get_by_label("Token").fill(f"{who}-token")
    press(page, "Log in")
    expect(page.locator(".user")).to_contain_text(who)


def search(page: Page, text: str) -> None:
    page.get_by_role("searchbox").fill(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def download(page: Page) -> list[dict[str, str]]:
    with page.expect_download() as started:
        follow(page, "Export as CSV")
    with open(started.value.path(), newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def resolve_a_stuck_buy(page: Page, markup: str) -> None:
    log_in(page)
    expect(headline(page)).to_have_text("1 order needs a person")
    expect(page.locator(".banner.bad")).to_contain_text("Credential refused")
    assert page.evaluate("document.cookie") == ""
    search(page, "manual-1")
    expect(headline(page)).to_have_text("We do not know. A person must find out.")
    callback = page.locator(".timeline li", has_text=markup).first
    callback.get_by_text("Evidence", exact=True).click()
    expect(callback.locator("pre")).to_contain_text(markup)
    expect(page.locator(".about")).to_contain_text(markup)
    expect(page.locator("main img, script")).to_have_count(0)

    press(page, "Ask the seller now")
    expect(page.locator(".notice.warn")).to_contain_text("Nothing new was learned")
    page.reload()
    expect(page.locator(".notice")).to_have_count(0)

    follow(page, "Record the outcome")
    page.get_by_role("radio", name="It was bought").check()
    page.get_by_label("Note").fill("The seller's desk confirmed it.")
    press(page, "Record the outcome")
    expect(page.locator(".field", has_text="Media buy id").locator(".error")).to_contain_text("must name the media buy")
    expect(page.get_by_label("Note")).to_have_value("The seller's desk confirmed it.")
    page.get_by_label("Media buy id").fill("mb-by-phone")
    page.get_by_role("button", name="Record the outcome").dblclick()
    expect(headline(page)).to_have_text("Yes, we bought it.")
    expect(page.locator(".banner.bad")).to_have_count(0)
    expect(page.locator(".timeline")).to_contain_text("The seller's desk confirmed it.")


def find_an_order(page: Page, task_id: str, second_buy: str) -> None:
    log_in(page, "viewer")
    for text in ["spring LAUNCH", "Launch", "\u200bSpring Launch\u00a0", "SYNC-po-77", "po-77"]:
        search(page, text)
        expect(page.locator("main")).to_contain_text("op-spring")
    search(page, task_id)
    expect(headline(page)).to_have_text("Not confirmed yet. The seller has it.")
    search(page, second_buy)
    expect(headline(page)).to_have_text("Yes, but it is disputed.")

    follow(page, "Orders")
    page.get_by_label("Seller").select_option("news")
    page.get_by_label("State").select_option("completed")
    for name in ["Settled from", "Settled through"]:
        page.get_by_label(name).fill(datetime.now(UTC).date().isoformat())
    press(page, "Filter")
    expect(page.locator("tbody tr")).to_have_count(2)
    for wrong in ["/console/no/such/page", "/console/operations/acme/nothing", "/consol"]:
        page.goto(wrong)
        expect(headline(page)).to_have_text("Not Found")


def see_what_it_is_and_send_it(page: Page) -> None:
    log_in(page, "buyer")
    page.goto("/console/operations/acme/async-1")
    send, cancel = (page.get_by_role("link", name=name) for name in ["Send it", "Cancel it for good"])
    colour = "it => getComputedStyle(it).backgroundColor"
    assert send.evaluate(colour) != cancel.evaluate(colour)
    for _ in ["beside the headline", "beside Send"]:
        order = page.get_by_role("complementary", name="The order")
        expect(order).to_contain_text("65,001.00 USD")
        expect(order).to_contain_text(re.compile(r"Flight\s*As soon as possible to \d{4}"))
        expect(order.get_by_role("listitem")).to_have_count(4)
        if send.count():
            send.click()
    page.get_by_role("button", name="Send it to the seller").dblclick()
    # Nothing is pressed from here on: the page refreshes itself until the seller has answered.
    expect(headline(page)).to_have_text("Yes, we bought it.")
    expect(page.locator(".banner.bad")).to_have_count(0)

    other_tab = page.context.new_page()
    page.goto("/console/operations/acme/sync-2?do=dispatch")
    other_tab.goto("/console/operations/acme/sync-2?do=cancel")
    press(other_tab, "Cancel it for good")
    expect(headline(other_tab)).to_have_text("No, this bought nothing.")
    press(page, "Send it to the seller")
    expect(page.locator(".notice")).to_contain_text("Nothing was")
    expect(page.locator(".banner.good")).to_have_count(0)


def approve(page: Page) -> None:
    log_in(page)
    follow(page, "To approve")
    expect(row(page, "sync-large")).to_contain_text("65,001.00 USD")
    follow(row(page, "sync-large"), "Approve")
    page.get_by_label("Note").fill("Within the plan.")
    page.get_by_role("button", name="Approve").dblclick()
    expect(headline(page)).to_have_text("Yes, we bought it.")
    expect(page.locator(".banner.bad")).to_have_count(0)
    follow(page, "Approvals")
    follow(row(page, "sync-unwanted"), "Decline")
    press(page, "Decline")
    expect(headline(page)).to_have_text("No, this bought nothing.")

    for number in [1, 2]:
        page.goto("/console/operations/acme/pause2-1")
        expect(page.locator(".answer cite")).to_have_text(f"The seller's question {number}")
        follow(page, "Yes, go ahead")
        press(page, "Yes, go ahead")
    expect(headline(page)).to_have_text("Yes, we bought it.")

    follow(page, "Approvals")
    follow(row(page, "pause-3"), "Yes, go ahead")
    page.get_by_text("For experts").click()
    page.get_by_label("Changes to the request").fill('{"ext": {"approved": false}}')
    press(page, "Yes, go ahead")
    expect(page.locator(".error")).to_contain_text("reads like a no")
    follow(page, "Go back")
    follow(page, "No, decline")
    press(page, "No, decline")
    expect(headline(page)).to_have_text("No, this bought nothing.")


def close_the_month(page: Page) -> None:
    log_in(page, "viewer")
    follow(page, "Orders")
    page.get_by_label("Request").select_option(label="Purchases only")
    press(page, "Filter")
    expect(page.locator("tbody tr")).to_have_count(4)
    expect(page.locator(".card footer")).to_contain_text("500.50 EUR and 2,000.00 USD")
    orders = {it["id"]: it for it in download(page)}
    assert len(orders) == 4 and (orders["sync-euro"]["amount"], orders["sync-euro"]["currency"]) == ("500.50", "EUR")
    assert orders["formula"]["natural_key"] == "'=1+1" and orders["reject-1"]["committed"] == ""

    follow(page, "Money")
    follow(page, datetime.now(UTC).strftime("%B %Y"))
    expect(row(page, "Total in USD")).to_contain_text("2,000.00 USD")
    expect(row(page, "Total in EUR")).to_contain_text("500.50 EUR")
    expect(row(page, "of 10,000.00 USD")).to_contain_text("8,000.00 USD left")
    assert {it["currency"]: it["committed"] for it in download(page)} == {"EUR": "500.50", "USD": "2000.00"}


def watch_delivery(page: Page) -> None:
    log_in(page)
    follow(page, "Freeze sending")
    page.get_by_label("Note").fill("Audit")
    press(page, "Freeze")
    for section in ["Overview", "Approvals", "Orders", "Money", "Events", "Media buys"]:
        follow(page.get_by_role("navigation", name="Sections"), section)
        expect(page.locator(".banner.warn").first).to_contain_text("Sending is frozen")
    expect(page.locator("tbody .pill.good")).to_have_count(0)
    row(page, "over budget").get_by_role("link").click()
    expect(headline(page)).to_have_text("It has spent 500.00 USD more than its budget.")
    for stop, status in [("Pause it", "paused"), ("Cancel it for good", "canceled")]:
        follow(page, stop)
        press(page, stop)
        expect(page.locator(".about")).to_contain_text(status)
    expect(page.locator("tbody tr a")).to_have_text(["The purchase", "Pause", "Cancel"])
    follow(page, "The purchase")
    expect(headline(page)).to_have_text("We bought it, and it has since been canceled.")
    follow(page, "Thaw")
    press(page, "Thaw")
    expect(page.locator("main")).not_to_contain_text("Sending is frozen")


def use_a_phone(page: Page, *paths: str) -> None:
    log_in(page, "admin")
    folder = os.environ.get("ADCP_TEST_SCREENSHOTS")
    for path in paths:
        assert (reply := page.goto(f"/console{path}")) and reply.ok, path
        for width in [375, 1280]:
            page.set_viewport_size({"width": width, "height": 800})
            assert not (cut := page.evaluate(CUT_OFF)), (path, width, cut)
            for theme in ("light", "dark") if folder else ():
                page.emulate_media(color_scheme=theme)
                name = re.sub(r"\W+", "-", path)[1:40] or "overview"
                page.screenshot(path=f"{folder}/{name}-{width}-{theme}.png", full_page=True)


def log_in_behind_tls(page: Page) -> None:
    log_in(page, "buyer")
    assert page.url.startswith("https://") and all(it["secure"] and it["httpOnly"] for it in page.context.cookies())
    older_tab = page.context.new_page()
    older_tab.goto("/console")
    page.goto("/console/operations/acme/sync-1?do=dispatch")
    page.context.clear_cookies(name="adcp_ledger_session")
    press(page, "Send it to the seller")
    expect(page.locator(".banner")).to_contain_text("Nothing was done")
    log_in(page, "colleague")
    expect(headline(page)).to_have_text("Not yet. Nothing has been bought.")

    copied = page.context.cookies()
    press(older_tab, "Log out")
    expect(headline(older_tab)).to_have_text("Log in to adcp-ledger")
    page.context.add_cookies(copied)
    page.goto("/console")
    expect(headline(page)).to_have_text("Log in to adcp-ledger")


def main(job: Callable[..., None], origin: str, *arguments: str) -> None:
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "there is no chromium on PATH"
    expect.set_options(timeout=45_000)
    complaints: list[str] = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        context = browser.new_context(base_url=origin, ignore_https_errors=True)
        context.on("console", lambda it: complaints.append(it.text) if "Content Security" in it.text else None)
        context.on("request", lambda it: None if it.url.startswith(origin) else complaints.append(it.url))
        job(context.new_page(), *arguments)
    assert not complaints, complaints


main(globals()[sys.argv[1]], *sys.argv[2:])
