"""A page in headless Chromium."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def opened(path):
    """Fails if the page logs an error, opens a dialog or asks for anything but itself."""
    program, troubles = shutil.which("chromium") or shutil.which("chromium-browser"), []
    assert program, "install Chromium"
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=program, args=offline).new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda trouble: troubles.append(trouble))
        page.on("request", lambda asked: asked.url == path.as_uri() or troubles.append(asked.url))
        page.goto(path.as_uri())
        yield page
    assert troubles == []
