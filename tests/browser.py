"""Drives Debian's Chromium, which can reach only 127.0.0.1."""

import shlex
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="`apt-get install chromium` gets the browser")
TIMEOUT_MS = 120_000
expect.set_options(timeout=TIMEOUT_MS)
# Chromium asks the kernel whether it has a route to this address. While it runs, that route leads to loopback, so that
# the question is not counted as a try of dkd's.
CHROMIUM_PROBE_ROUTE = ("2001:4860:4860::8888", "dev", "lo")


@contextmanager
def browser(namespace, login=None):
    """Opens Chromium in a network namespace. Yields a page, and a list that fills with every URL that it requests."""
    script = namespace.folder / "chromium"
    command = shlex.join(namespace.command("chromium"))
    script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    script.chmod(0o755)
    namespace.run("ip", "route", "add", *CHROMIUM_PROBE_ROUTE)
    with sync_playwright() as playwright:
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        chromium = playwright.chromium.launch(executable_path=script, args=[rules], timeout=TIMEOUT_MS)
        page = chromium.new_page(viewport={"width": 1500, "height": 900}, http_credentials=login)
        page.set_default_timeout(TIMEOUT_MS)
        requested_urls = []
        page.context.on("request", lambda request: requested_urls.append(request.url))
        yield page, requested_urls
        chromium.close()
    namespace.run("ip", "route", "delete", *CHROMIUM_PROBE_ROUTE)


def fonts_of(page, selector):
    """Returns the names of the fonts that drew an element's own text."""
    session = page.context.new_cdp_session(page)
    session.send("DOM.enable")
    session.send("CSS.enable")
    root = session.send("DOM.getDocument")["root"]["nodeId"]
    node = session.send("DOM.querySelector", {"nodeId": root, "selector": selector})["nodeId"]
    return {font["familyName"] for font in session.send("CSS.getPlatformFontsForNode", {"nodeId": node})["fonts"]}
