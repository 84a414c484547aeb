"""The router's page, in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.checkpoints import SMOLLM
from support.scripted import scripted_service
from support.servers import TINY, served

expect.set_options(timeout=60_000)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("pageerror", (errors := []).append)
        yield page
        assert not errors


def test_it_asks_for_the_key_shows_the_fleet_and_fetches_nothing_from_outside(tiny, page):
    page.on("request", (requests := []).append)
    with served(tiny("gemma3"), *TINY, "--api-key=sesame", access=["sesame"]) as service:
        page.goto(service.url)
        for key, shown in (("wrong", "That key is not valid."), ("sesame", "Saved by attention windows")):
            expect(page.locator("main")).to_be_hidden()
            page.get_by_label("API key").fill(key)
            page.get_by_role("button", name="Unlock").click()
            expect(page.get_by_text(shown)).to_be_visible()
        expect(page.get_by_role("cell", name="ready")).to_have_count(2)
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#usage")).to_contain_text("42 tokens in, 0 of them cached")
        # 11 blocks of 4 KiB and 3 of 8 KiB moved, and 8 of 8 KiB did not.
        expect(page.locator("#moved")).to_have_text("68 KiB")
        expect(page.locator("#saved")).to_have_text("64 KiB (48%)")
        service.children["context"].kill()
        expect(page.locator("#status")).to_have_text("degraded")
        assert all(request.url.startswith(service.url) for request in requests)


def test_model_output_stays_text(page):
    with scripted_service(SMOLLM) as service:
        service.worker.script = '<img src=x onerror="document.title=1"><b>bold</b>'
        page.goto(service.url)
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#reply")).to_have_text(service.worker.script)
        assert page.locator("#reply *").count() == 0
