"""Headless Chromium, for the tests of the HTML report and for the pictures in docs/."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

PROGRAM = shutil.which("chromium")


@contextlib.contextmanager
def chromium():
    """It can look up no host, so nothing that it does leaves this machine."""
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=PROGRAM, args=flags)
        with contextlib.closing(browser):
            yield browser
