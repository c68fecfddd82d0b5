"""Renders a report in headless Chromium."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
ALL_MEDIA_LOADED = """() => [...document.images].every(image => image.naturalWidth > 0)
    && [...document.querySelectorAll("video")].every(video => video.videoWidth > 0 && video.readyState >= 2)"""
COUNT_NONZERO_BYTES = """canvas =>
    canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.filter(Boolean).length"""


def render_page_text(path):
    """Render the page at `path` and return its text.

    Asserts that all images and videos load, that every 3D view is drawn and rotates when dragged, and that the page
    raises no error, makes no request and fits a laptop's viewport. Saves a screenshot if $DEFTLY_SCREENSHOTS names a
    directory.
    """
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("Chromium is not installed")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS) as browser,
    ):
        page = browser.new_page(offline=True)
        errors = []
        page_url = Path(path).resolve().as_uri()
        page.on("pageerror", errors.append)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: request.url.startswith(("data:", page_url)) or errors.append(request.url))
        page.goto(page_url)
        for _ in range(200):
            if page.evaluate(ALL_MEDIA_LOADED):
                break
            page.wait_for_timeout(50)
        assert page.evaluate(ALL_MEDIA_LOADED)
        if directory := os.environ.get("DEFTLY_SCREENSHOTS"):
            page.screenshot(path=Path(directory) / f"{Path(path).parent.name}-{Path(path).stem}.png", full_page=True)
        for canvas in page.locator("canvas").all():
            canvas.hover()
            initial_count = canvas.evaluate(COUNT_NONZERO_BYTES)
            page.mouse.down()
            canvas.hover(position={"x": 100, "y": 300})
            assert 1000 < initial_count != canvas.evaluate(COUNT_NONZERO_BYTES)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert errors == []
        return page.inner_text("body")
